// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::Device;
use crate::{bindings, prelude::*};
use kernel::error::from_err_ptr;

/// A `struct ib_pd` without a global rkey. Dropping it sleeps.
///
/// # Invariants
///
/// The PD is ours to free.
pub(crate) struct Pd(*mut bindings::ib_pd);

impl Pd {
    /// Sleeps.
    ///
    /// # Safety
    ///
    /// The device must outlive the PD, and the PD its QPs and MRs.
    pub(crate) unsafe fn new(device: &Device) -> Result<Self> {
        let owner = c"rdma_rw_rs".as_char_ptr();
        // SAFETY: The device is valid.
        from_err_ptr(unsafe { bindings::__ib_alloc_pd(device.as_raw(), 0, owner) }).map(Self)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_pd {
        self.0
    }

    pub(crate) fn device(&self) -> &Device {
        // SAFETY: The field is constant, and the device outlives the PD.
        unsafe { Device::from_raw((*self.0).device) }
    }

    /// Names mapped local memory, by its DMA address and length.
    pub(crate) fn sge(&self, (addr, length): (u64, u32)) -> bindings::ib_sge {
        // SAFETY: By the type invariant the PD exists, and the field is constant.
        let lkey = unsafe { (*self.0).local_dma_lkey };
        bindings::ib_sge { addr, length, lkey }
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::ib_dealloc_pd_user(self.0, core::ptr::null_mut()) };
    }
}

/// The name of the module that allocated a PD.
///
/// # Safety
///
/// `pd` must be a kernel PD that outlives `'a`.
pub(crate) unsafe fn owner<'a>(pd: *mut bindings::ib_pd) -> &'a CStr {
    // SAFETY: The field is constant.
    let name = unsafe { (*pd).res.kern_name };
    if name.is_null() {
        return c"";
    }
    // SAFETY: It is a string of the module, which outlives its PDs.
    unsafe { CStr::from_char_ptr(name) }
}
