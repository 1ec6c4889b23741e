// SPDX-License-Identifier: GPL-2.0

//! A reference to a QP that its owner may destroy at any time, without telling the library.

use super::{Device, Qp};
use crate::bindings::{self, ib_device, ib_qp, rdma_restrack_entry};
use core::{mem::offset_of, ops::Deref, ptr};
use kernel::{device, error::from_err_ptr, sync::aref::ARef};

/// Names a QP as `rdma resource show` does, through ib_core's resource tracking.
///
/// # Invariants
///
/// `device` was registered, and `_memory` keeps its structure allocated.
#[derive(Clone)]
pub(crate) struct WeakQp {
    device: *mut ib_device,
    _memory: ARef<device::Device>,
    identity: Identity,
}

// SAFETY: The pointer is only passed to functions that do their own locking.
unsafe impl Send for WeakQp {}
// SAFETY: As for `Send`.
unsafe impl Sync for WeakQp {}

/// A later QP can have the same address and number, but a PD's id comes round only after 2^32.
#[derive(Clone, PartialEq)]
struct Identity {
    address: usize,
    qp: u32,
    pd: u32,
}

impl Identity {
    fn of(qp: &Qp) -> Self {
        // SAFETY: Both ids are constant, and a PD outlives its QPs.
        let (id, pd) = unsafe { ((*qp.as_raw()).res.id, (*qp.pd()).res.id) };
        Self {
            address: qp.as_raw().addr(),
            qp: id,
            pd,
        }
    }
}

/// # Safety
///
/// The entry's object must be fully created, and nothing may be destroying it.
unsafe fn is_tracked(entry: *const rdma_restrack_entry) -> bool {
    // SAFETY: The two flags change only when the object is created and destroyed. Others change
    // the entry's count at any time, so this forms no reference to it.
    unsafe { (*entry).valid && rdma_restrack_entry::no_track_raw(entry) == 0 }
}

impl WeakQp {
    /// `None` if ib_core does not track the QP or its PD, as after an allocation of its own failed.
    ///
    /// # Safety
    ///
    /// Nothing may be destroying the QP.
    pub(crate) unsafe fn new(qp: &Qp) -> Option<Self> {
        // SAFETY: Nothing is destroying the QP, as the caller promises, and a PD outlives its QPs.
        let tracked = unsafe {
            is_tracked(&raw const (*qp.as_raw()).res) && is_tracked(&raw const (*qp.pd()).res)
        };
        let device = qp.device().as_raw();
        // INVARIANT: A QP's device is registered.
        tracked.then(|| Self {
            device,
            // SAFETY: The device outlives the QP, so it has a reference. Each member of the union
            // starts with its `struct device`.
            _memory: unsafe {
                device::Device::get_device((&raw mut (*device).__bindgen_anon_1).cast())
            },
            identity: Identity::of(qp),
        })
    }

    pub(crate) fn is(&self, qp: &Qp) -> bool {
        self.is_on(qp.device()) && self.identity == Identity::of(qp)
    }

    /// Its device, which may no longer be registered.
    pub(crate) fn device(&self) -> &Device {
        // SAFETY: By the type invariant.
        unsafe { Device::from_raw(self.device) }
    }

    pub(crate) fn is_on(&self, device: &Device) -> bool {
        ptr::eq(self.device, device.as_raw())
    }

    /// The QP, unless its destruction has begun. Does not sleep.
    pub(crate) fn upgrade(&self) -> Option<HeldQp> {
        // SAFETY: The structure is allocated, by the type invariant.
        if !unsafe { bindings::rs_shim_ib_device_try_get(self.device) } {
            return None;
        }
        let (kind, id) = (bindings::RDMA_RESTRACK_QP, self.identity.qp);
        // SAFETY: The reference keeps the device registered, and so its tables.
        let entry = unsafe { bindings::rdma_restrack_get_byid(self.device, kind, id) };
        // SAFETY: The reference is ours. A device outlives its QPs, so the entry needs none.
        unsafe { bindings::ib_device_put(self.device) };

        let entry = from_err_ptr(entry).ok()?;
        // INVARIANT: The entry is of a QP, and the call took a reference on it.
        let held = HeldQp(entry.wrapping_byte_sub(offset_of!(ib_qp, res)).cast());
        // SAFETY: The field is constant. The number may now be that of a QP without a PD.
        let has_pd = !unsafe { (*held.0).pd }.is_null();
        (has_pd && self.is(&held)).then_some(held)
    }
}

/// A QP whose destruction waits until this is dropped.
///
/// # Invariants
///
/// It owns a reference on the QP's tracking entry, for which `ib_destroy_qp()` waits before it
/// frees anything. Outside this file, the QP is a kernel QP with a PD.
pub(crate) struct HeldQp(*mut ib_qp);

impl Deref for HeldQp {
    type Target = Qp;

    fn deref(&self) -> &Qp {
        // SAFETY: By the type invariant.
        unsafe { Qp::from_raw(self.0) }
    }
}

impl Drop for HeldQp {
    fn drop(&mut self) {
        // SAFETY: The reference is ours, by the type invariant.
        unsafe { bindings::rdma_restrack_put(&raw mut (*self.0).res) };
    }
}
