// SPDX-License-Identifier: GPL-2.0

//! Follows what dma-iommu enters into a function's page table.
//!
//! No interface reads an entry's permissions back, and `dma_iova_link` has no tracepoint. So the
//! operations of that one table are wrapped, which also lets a mapping fail on request.

use kernel::{prelude::*, sync::Arc};

use super::{
    ledger::{Ledger, Mapping},
    pci::{self, Claim, Use},
};
use crate::bindings::{self, pt_iommu, pt_iommu_ops};

#[repr(C)]
struct Wrapper {
    /// First, so that the table's pointer to it leads here.
    ops: pt_iommu_ops,
    original: *const pt_iommu_ops,
    ledger: Arc<Ledger>,
}

/// # Invariants
///
/// `table` is the page table of the claimed function, and its operations are in `wrapper`.
pub(super) struct Tap {
    table: *mut pt_iommu,
    wrapper: KBox<Wrapper>,
    claim: Claim,
}

// SAFETY: The pointers lead to a table that lives as long as the function, and to a constant.
unsafe impl Send for Tap {}
// SAFETY: Sharing it gives out only a raw pointer.
unsafe impl Sync for Tap {}

impl Tap {
    pub(super) fn on_any(id: pci::Id, ledger: &Arc<Ledger>) -> Result<Self> {
        let claim = Claim::any(id, Use::Dma)?;
        // SAFETY: The claim keeps the device alive.
        let table = unsafe { bindings::strict_iommu_table(claim.device()) };
        if table.is_null() {
            return Err(ENODEV);
        }
        // SAFETY: The table is alive, and so are its operations, which are constant.
        let (original, mut ops) = unsafe {
            let original = *bindings::strict_iommu_ops(table);
            (original, original.read())
        };
        ops.map_range = Some(map_range);
        ops.unmap_range = Some(unmap_range);
        let wrapper = Wrapper {
            ops,
            original,
            ledger: ledger.clone(),
        };
        let wrapper = KBox::new(wrapper, GFP_KERNEL)?;
        // SAFETY: Only the claim's holder maps for this function, so the table is idle.
        unsafe { *bindings::strict_iommu_ops(table) = (&raw const *wrapper).cast() };
        // INVARIANT: They were just installed.
        Ok(Self {
            table,
            wrapper,
            claim,
        })
    }

    pub(super) fn device(&self) -> *mut bindings::device {
        self.claim.device()
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // SAFETY: The table is alive, and idle again since the verbs device is gone.
        unsafe { *bindings::strict_iommu_ops(self.table) = self.wrapper.original };
    }
}

/// # Safety
///
/// `table` must be that of a [`Tap`] that outlives `'a`.
unsafe fn unwrap<'a>(table: *mut pt_iommu) -> (&'a pt_iommu_ops, &'a Ledger) {
    // SAFETY: By the invariant of `Tap`, the table points to the start of a `Wrapper`.
    unsafe {
        let wrapper = &*(*bindings::strict_iommu_ops(table)).cast::<Wrapper>();
        (&*wrapper.original, &wrapper.ledger)
    }
}

/// # Safety
///
/// Only for the IOMMU core, on the table of a [`Tap`].
unsafe extern "C" fn map_range(
    table: *mut pt_iommu,
    address: u64,
    physical: u64,
    length: u64,
    protection: c_uint,
    flags: bindings::gfp_t,
    mapped: *mut usize,
) -> c_int {
    // SAFETY: The IOMMU core found this function in the table's operations.
    let (original, ledger) = unsafe { unwrap(table) };
    let mapping = Mapping {
        address,
        physical,
        length,
        readable: protection & bindings::IOMMU_READ != 0,
        writable: protection & bindings::IOMMU_WRITE != 0,
    };
    let Some(map) = original.map_range else {
        return ENODEV.to_errno();
    };
    if ledger.lock().fault_strikes() || ledger.lock().add(mapping).is_err() {
        return ENOMEM.to_errno();
    }
    // SAFETY: The arguments are those that the core meant for this function.
    let status = unsafe { map(table, address, physical, length, protection, flags, mapped) };
    if status != 0 {
        ledger.lock().remove(mapping);
    }
    status
}

/// # Safety
///
/// Only for the IOMMU core, on the table of a [`Tap`].
unsafe extern "C" fn unmap_range(
    table: *mut pt_iommu,
    address: u64,
    length: u64,
    gather: *mut bindings::iommu_iotlb_gather,
) -> usize {
    // SAFETY: The IOMMU core found this function in the table's operations.
    let (original, ledger) = unsafe { unwrap(table) };
    ledger.lock().remove_range(address, length);
    // SAFETY: The arguments are those that the core meant for this function.
    let call = |unmap: unsafe extern "C" fn(_, _, _, _) -> _| unsafe {
        unmap(table, address, length, gather)
    };
    original.unmap_range.map_or(0, call)
}
