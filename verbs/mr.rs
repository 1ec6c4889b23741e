// SPDX-License-Identifier: GPL-2.0

//! Memory regions for fast registration.

use super::Qp;
use crate::{bindings, prelude::*};
use core::ptr::NonNull;
use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    types::Opaque,
};

/// The type and capacity of an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MrShape {
    /// `IB_MR_TYPE_MEM_REG`: pages with no gap between them.
    Pages {
        /// The most pages.
        depth: u32,
    },
    /// `IB_MR_TYPE_SG_GAPS`: any list of ranges.
    Gaps {
        /// The most ranges.
        depth: u32,
    },
    /// `IB_MR_TYPE_INTEGRITY`: data with protection information.
    Integrity {
        /// The most data entries.
        depth: u32,
        /// The most entries of protection information.
        protection_depth: u32,
    },
}

/// A `struct ib_mr` for fast registration.
///
/// It is not `Sync`: whoever took it from its pool is its only user.
#[repr(transparent)]
pub struct Mr(Opaque<bindings::ib_mr>);

impl Mr {
    /// Allocates an MR in the QP's PD. Sleeps.
    pub(crate) fn allocate(qp: &Qp, shape: MrShape) -> Result<NonNull<bindings::ib_mr>> {
        // SAFETY: The PD outlives the QP.
        let mr = unsafe {
            match shape {
                MrShape::Pages { depth } => {
                    bindings::ib_alloc_mr(qp.pd(), bindings::IB_MR_TYPE_MEM_REG, depth)
                }
                MrShape::Gaps { depth } => {
                    bindings::ib_alloc_mr(qp.pd(), bindings::IB_MR_TYPE_SG_GAPS, depth)
                }
                MrShape::Integrity {
                    depth,
                    protection_depth,
                } => bindings::ib_alloc_mr_integrity(qp.pd(), depth, protection_depth),
            }
        };
        NonNull::new(from_err_ptr(mr)?).ok_or(ENOMEM)
    }

    /// Frees an MR, or leaks it if the device refuses. Sleeps.
    ///
    /// # Safety
    ///
    /// The caller must own `raw`, which is on no list, and not use it again.
    pub(crate) unsafe fn free(raw: NonNull<bindings::ib_mr>) {
        // SAFETY: The caller gives the MR up.
        let status = unsafe { bindings::ib_dereg_mr_user(raw.as_ptr(), core::ptr::null_mut()) };
        if status != 0 {
            pr_warn!("leaking an MR that the device would not free: error {status}\n");
        }
    }

    /// Borrows an MR.
    ///
    /// # Safety
    ///
    /// `raw` must be a fast-registration MR that no other thread uses or frees during `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *mut bindings::ib_mr) -> &'a Self {
        // SAFETY: `Self` is transparent, and the caller vouches for `raw`.
        unsafe { &*raw.cast() }
    }

    /// The C structure.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::ib_mr {
        self.0.get()
    }

    #[inline]
    pub(crate) fn lkey(&self) -> u32 {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).lkey }
    }

    /// Sets the byte of both keys that is the consumer's to choose.
    #[inline]
    pub(crate) fn set_key_byte(&self, byte: u8) {
        let raw = self.as_raw();
        // SAFETY: This thread is the MR's only user.
        unsafe {
            (*raw).lkey = (*raw).lkey & !0xff | u32::from(byte);
            (*raw).rkey = (*raw).rkey & !0xff | u32::from(byte);
        }
    }

    #[inline]
    pub(crate) fn advance_key(&self) {
        self.set_key_byte((self.lkey() as u8).wrapping_add(1));
    }

    /// Whether the device may hold the MR as valid, so that registering it would fail.
    #[inline]
    pub(crate) fn needs_invalidation(&self) -> bool {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).need_inval }
    }

    #[inline]
    pub(crate) fn set_needs_invalidation(&self, needed: bool) {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).need_inval = needed };
    }

    /// The address of the first mapped byte, as the MR's keys name it.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).iova }
    }

    /// How many bytes are mapped.
    #[inline]
    pub(crate) fn length(&self) -> u64 {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).length }
    }

    /// Loads the first `entries` staged ranges as the MR's page list, and returns how many of
    /// them fitted whole. Does not sleep.
    ///
    /// # Safety
    ///
    /// The ranges must be DMA-mapped, and no key of the MR may be in use: some drivers change
    /// what a valid key reaches at once.
    #[inline]
    pub(crate) unsafe fn map(&self, staged: &mut MrScratch, entries: usize) -> Result<usize> {
        // SAFETY: The list has `DEPTH` entries, and the caller vouches for the rest. The offset
        // stays zero, since siw would move the MR's address by it, but not its data.
        let mapped = unsafe {
            bindings::ib_map_mr_sg(
                self.as_raw(),
                staged.0.as_ptr().cast(),
                entries.min(MrScratch::DEPTH) as c_int,
                core::ptr::null_mut(),
                PAGE_SIZE as c_uint,
            )
        };
        usize::try_from(mapped).map_err(|_| Error::from_errno(mapped))
    }
}

/// This CPU's list for handing ranges to [`Mr::map`], which spares each transfer a list of its
/// own. The holder must not sleep, nor take it a second time.
///
/// # Invariants
///
/// The CPU's scratch lock is held, and the pointer is to its list.
pub(crate) struct MrScratch(NonNull<[bindings::scatterlist; Self::DEPTH]>);

impl MrScratch {
    pub(crate) const DEPTH: usize = bindings::RS_MAX_MR_DEPTH as usize;

    /// For process context only.
    #[inline]
    pub(crate) fn lock() -> Self {
        // SAFETY: The module holds a `ScratchAllocation` for as long as it can be called.
        // INVARIANT: The shim takes the lock and returns the list, which is never null.
        Self(unsafe { NonNull::new_unchecked(bindings::rs_shim_scratch_lock()) }.cast())
    }

    /// The first `depth` entries, or all of them.
    #[inline(always)]
    pub(crate) fn entries(&mut self, depth: usize) -> &mut [StagedRange] {
        // SAFETY: The lock makes the list ours, and `StagedRange` is transparent.
        unsafe { core::slice::from_raw_parts_mut(self.0.as_ptr().cast(), depth.min(Self::DEPTH)) }
    }
}

/// A scatterlist entry of which only the DMA address and length are ever set.
#[repr(transparent)]
pub(crate) struct StagedRange(bindings::scatterlist);

impl StagedRange {
    #[inline(always)]
    pub(crate) fn set(&mut self, address: u64, length: u32) {
        self.0.dma_address = address;
        #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
        let field = &mut self.0.dma_length;
        #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
        let field = &mut self.0.length;
        *field = length;
    }
}

impl Drop for MrScratch {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: The lock is held, and by this thread, since the type is not `Send`.
        unsafe { bindings::rs_shim_scratch_unlock() };
    }
}

/// The memory behind every CPU's [`MrScratch`].
pub(crate) struct ScratchAllocation(());

impl ScratchAllocation {
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new() -> Result<Self> {
        // SAFETY: Nothing uses the lists yet.
        to_result(unsafe { bindings::rs_shim_scratch_alloc() }).map(|()| Self(()))
    }
}

impl Drop for ScratchAllocation {
    fn drop(&mut self) {
        // SAFETY: The module is going, so nothing uses the lists any more.
        unsafe { bindings::rs_shim_scratch_free() };
    }
}
