// SPDX-License-Identifier: GPL-2.0

//! Completion queues whose requests are told apart by a number.
//!
//! Every `ib_cqe` belongs to the queue itself. So a completion carries no ownership, and a late
//! or unexpected one can never reach freed memory.

use super::Device;
use crate::{
    bindings::{self, ib_cq, ib_cqe, ib_wc},
    prelude::*,
};
use core::ptr;
use kernel::{error::from_err_ptr, sync::Arc};

#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub(crate) tag: usize,
    /// A flushed request fails with [`FLUSHED`].
    pub(crate) status: Result,
    /// For a successful receive: its length, and the key that the peer had invalidated.
    pub(crate) len: u32,
    pub(crate) invalidated: Option<u32>,
}

pub(crate) const FLUSHED: Error = ECONNRESET;

fn to_status(status: bindings::ib_wc_status) -> Result {
    Err(match status {
        bindings::IB_WC_SUCCESS => return Ok(()),
        bindings::IB_WC_WR_FLUSH_ERR => FLUSHED,
        bindings::IB_WC_REM_ACCESS_ERR => EACCES,
        bindings::IB_WC_REM_INV_REQ_ERR | bindings::IB_WC_REM_OP_ERR => EREMOTEIO,
        bindings::IB_WC_RETRY_EXC_ERR => EHOSTUNREACH,
        bindings::IB_WC_RNR_RETRY_EXC_ERR => ENOBUFS,
        bindings::IB_WC_LOC_LEN_ERR => EMSGSIZE,
        _ => EIO,
    })
}

pub(crate) trait CqHandler: Send + Sync + Sized {
    /// Must not sleep.
    fn on_completion(this: &Arc<Self>, completion: Completion);
}

struct Context<H> {
    handler: Arc<H>,
    cqes: KVec<ib_cqe>,
}

/// A `struct ib_cq`. Dropping it sleeps.
///
/// # Invariants
///
/// `raw` is ours to free, and its `cq_context` is `context`.
pub(crate) struct Cq<H: CqHandler> {
    raw: *mut ib_cq,
    context: KBox<Context<H>>,
}

impl<H: CqHandler> Cq<H> {
    /// A queue of `size` entries, for the tags below `tags`. Sleeps.
    ///
    /// # Safety
    ///
    /// The device must outlive the queue, and the queue its QPs.
    pub(crate) unsafe fn new(
        device: &Device,
        size: u32,
        tags: usize,
        handler: Arc<H>,
    ) -> Result<Self> {
        let mut cqes = KVec::with_capacity(tags, GFP_KERNEL)?;
        for _ in 0..tags {
            cqes.push_within_capacity(ib_cqe {
                done: Some(Self::done),
            })?;
        }
        let context = KBox::new(Context { handler, cqes }, GFP_KERNEL)?;
        // SAFETY: The device is valid, and the context outlives the queue.
        let raw = from_err_ptr(unsafe {
            bindings::__ib_alloc_cq_any(
                device.as_raw(),
                ptr::from_ref(&*context).cast_mut().cast(),
                size.try_into()?,
                bindings::IB_POLL_WORKQUEUE,
                c"rdma_rw_rs".as_char_ptr(),
            )
        })?;
        // INVARIANT: Just created so.
        Ok(Self { raw, context })
    }

    pub(crate) fn as_raw(&self) -> *mut ib_cq {
        self.raw
    }

    /// The `wr_cqe` that makes a request on this queue complete with `tag`.
    pub(crate) fn cqe(&self, tag: usize) -> *mut ib_cqe {
        let cqe = self.context.cqes.get(tag);
        cqe.map_or(ptr::null(), ptr::from_ref).cast_mut()
    }

    /// Whether a QP still completes to this queue.
    pub(crate) fn is_in_use(&self) -> bool {
        // SAFETY: The queue is valid, and the count changes only when a QP comes or goes.
        unsafe { (&raw const (*self.raw).usecnt.counter).read_volatile() != 0 }
    }

    /// # Safety
    ///
    /// Only ib_core may call this, for a request that had [`Self::cqe`] of the queue `cq`.
    unsafe extern "C" fn done(cq: *mut ib_cq, wc: *mut ib_wc) {
        // SAFETY: The context lives until the queue is freed, and the entry is ours to read. Its
        // unions hold only integers and pointers.
        let (context, wc, cqe, key) = unsafe {
            let (context, wc) = (&*(*cq).cq_context.cast::<Context<H>>(), &*wc);
            let cqe = *wc.__bindgen_anon_1.wr_cqe.as_ref();
            (context, wc, cqe, *wc.ex.invalidate_rkey.as_ref())
        };
        let status = to_status(wc.status);
        let invalidated = wc.wc_flags & bindings::IB_WC_WITH_INVALIDATE as c_int != 0;
        let completion = Completion {
            tag: cqe.addr().wrapping_sub(context.cqes.as_ptr().addr()) / size_of::<ib_cqe>(),
            status,
            len: wc.byte_len,
            invalidated: (status.is_ok() && invalidated).then_some(key),
        };
        H::on_completion(&context.handler, completion);
    }
}

impl<H: CqHandler> Drop for Cq<H> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. This waits for a handler that is running.
        unsafe { bindings::ib_free_cq(self.raw) };
    }
}
