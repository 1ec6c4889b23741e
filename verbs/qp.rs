// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use super::{cq, pd, Device, Direction};
use crate::{bindings, prelude::*};
use core::mem::offset_of;
use kernel::{error::to_result, types::Opaque};

/// A `struct ib_qp`.
///
/// # Invariants
///
/// The QP came from `ib_create_qp()`, so it has a PD and its limits are constant.
#[repr(transparent)]
pub struct Qp(Opaque<bindings::ib_qp>);

// SAFETY: The methods read constant fields or call verbs, which do their own locking.
unsafe impl Sync for Qp {}

impl Qp {
    /// Borrows a QP.
    ///
    /// # Safety
    ///
    /// `raw` must come from `ib_create_qp()`, with a PD, and not be destroyed during `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *mut bindings::ib_qp) -> &'a Self {
        // SAFETY: `Self` is transparent, and `raw` is a live QP with a PD.
        unsafe { &*raw.cast() }
    }

    /// The C structure.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::ib_qp {
        self.0.get()
    }

    /// The device that the QP is on.
    #[inline]
    pub fn device(&self) -> &Device {
        // SAFETY: The field is constant, and a device outlives its QPs.
        unsafe { Device::from_raw((*self.as_raw()).device) }
    }

    #[inline]
    pub(crate) fn pd(&self) -> *mut bindings::ib_pd {
        // SAFETY: Constant, by the type invariant.
        unsafe { (*self.as_raw()).pd }
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: The field is constant.
        unsafe { (*self.as_raw()).qp_num }
    }

    /// The name of the module that allocated its PD.
    pub(crate) fn owner(&self) -> &CStr {
        // SAFETY: A kernel QP's PD is a kernel PD, which outlives it.
        unsafe { pd::owner(self.pd()) }
    }

    /// How many MRs are out of its pools at this moment.
    pub(crate) fn mrs_used(&self) -> c_int {
        // SAFETY: The QP is valid. The count changes under its lock, so this is `READ_ONCE()`.
        unsafe { (&raw const (*self.as_raw()).mrs_used).read_volatile() }
    }

    pub(crate) fn send_cq(&self) -> *mut bindings::ib_cq {
        // SAFETY: The field is constant.
        unsafe { (*self.as_raw()).send_cq }
    }

    /// Whether no other QP completes to its send CQ.
    pub(crate) fn is_alone_on_send_cq(&self) -> bool {
        // SAFETY: The field is constant.
        let (send, receive) = (self.send_cq(), unsafe { (*self.as_raw()).recv_cq });
        // SAFETY: A CQ outlives its QPs.
        !send.is_null() && unsafe { cq::queues_on(send) } <= 1 + c_int::from(send == receive)
    }

    /// Moves it to the error state, where it runs no request and flushes all. Sleeps.
    pub(crate) fn stop(&self) -> Result {
        let attributes = Opaque::<bindings::ib_qp_attr>::zeroed();
        // SAFETY: The structure is ours.
        unsafe { (*attributes.get()).qp_state = bindings::IB_QPS_ERR };
        let mask = bindings::IB_QP_STATE as c_int;
        // SAFETY: The QP is valid, the mask names only the state, and drivers lock their QPs.
        to_result(unsafe { bindings::ib_modify_qp(self.as_raw(), attributes.get(), mask) })
    }

    /// The key under which the device reaches any mapped local memory.
    #[inline]
    pub(crate) fn local_dma_lkey(&self) -> u32 {
        // SAFETY: The field is constant, and a PD outlives its QPs.
        unsafe { (*self.pd()).local_dma_lkey }
    }

    /// The most SGEs in one READ or WRITE, which can be fewer than the device allows.
    #[inline]
    pub(crate) fn max_sge(&self, direction: Direction) -> u32 {
        const WRITE: usize = offset_of!(bindings::ib_qp, max_write_sge);
        const READ: usize = offset_of!(bindings::ib_qp, max_read_sge);
        const STEP: usize = READ - WRITE;
        static_assert!(Direction::Write as usize == 1 && Direction::Read as usize == 2);
        // A `match` would take three instructions more, each time that a context asks.
        let offset = (WRITE - STEP).wrapping_add(STEP.wrapping_mul(direction as usize));
        // SAFETY: This is one of the two fields, which are constant by the type invariant.
        unsafe { self.as_raw().wrapping_byte_add(offset).cast::<u32>().read() }
    }

    #[inline]
    pub(crate) fn has_integrity(&self) -> bool {
        // SAFETY: Constant, by the type invariant.
        unsafe { (*self.as_raw()).integrity_en }
    }
}
