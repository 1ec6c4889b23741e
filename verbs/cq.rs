// SPDX-License-Identifier: GPL-2.0

//! Completion queues whose requests are told apart by a tag and an index.
//!
//! Every `ib_cqe` belongs to the queue itself. So a completion carries no ownership, and a late
//! or unexpected one can never reach freed memory.

use super::Device;
use crate::{
    bindings::{self, ib_cq, ib_cqe, ib_wc},
    prelude::*,
    sys::alloc::Table,
};
use core::ptr;
use kernel::{
    error::from_err_ptr,
    sync::{Arc, ArcBorrow},
};

/// Which kind of request a completion is for.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// One that is not the last of its chain. It completes only if it fails.
    Unsignalled,
    Last,
    Receive,
    /// The READ that confirms the delivery of all before it.
    Confirmation,
}

/// Each index has an `ib_cqe` for each of these, in this order.
const TAGS: [Tag; 4] = [Tag::Unsignalled, Tag::Last, Tag::Receive, Tag::Confirmation];

#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub(crate) tag: Tag,
    pub(crate) index: usize,
    /// A flushed request fails with [`FLUSHED`].
    pub(crate) status: Result,
    /// Means something only for a successful receive.
    pub(crate) arrival: Arrival,
}

/// What came with a message.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arrival {
    /// The bytes that the device wrote to the receive's memory.
    pub(crate) len: u32,
    /// The key that the peer invalidated.
    pub(crate) invalidated: Option<u32>,
    pub(crate) immediate: Option<u32>,
}

pub(crate) const FLUSHED: Error = ECONNRESET;

#[inline]
fn to_status(status: bindings::ib_wc_status) -> Result {
    if status == bindings::IB_WC_SUCCESS {
        return Ok(());
    }
    crate::sys::cold();
    Err(match status {
        bindings::IB_WC_WR_FLUSH_ERR => FLUSHED,
        bindings::IB_WC_REM_ACCESS_ERR => EACCES,
        bindings::IB_WC_REM_INV_REQ_ERR | bindings::IB_WC_REM_OP_ERR => EREMOTEIO,
        bindings::IB_WC_RETRY_EXC_ERR => EHOSTUNREACH,
        bindings::IB_WC_RNR_RETRY_EXC_ERR => ENOBUFS,
        bindings::IB_WC_LOC_LEN_ERR => EMSGSIZE,
        _ => EIO,
    })
}

/// How many send and receive queues complete to `cq`.
///
/// # Safety
///
/// `cq` must be valid.
pub(crate) unsafe fn queues_on(cq: *mut ib_cq) -> c_int {
    // SAFETY: The queue is valid, and the count is read as by `atomic_read()`.
    unsafe { (&raw const (*cq).usecnt.counter).read_volatile() }
}

pub(crate) trait CqHandler: Send + Sync {
    /// Runs on ib_core's workqueue, for one completion at a time and in order. May sleep.
    fn on_completion(self: ArcBorrow<'_, Self>, completion: Completion);
}

struct CqContext {
    handler: Arc<dyn CqHandler>,
    cqes: Table<ib_cqe>,
}

/// A `struct ib_cq`. Dropping it sleeps.
///
/// # Invariants
///
/// `raw` is ours to free, and its `cq_context` is `context`.
pub(crate) struct Cq {
    raw: *mut ib_cq,
    context: KBox<CqContext>,
}

impl Cq {
    /// A queue of `size` entries, for the indices below `indices`, on `vector` or any. Sleeps.
    ///
    /// # Safety
    ///
    /// The device must outlive the queue, and the queue its QPs.
    pub(crate) unsafe fn new(
        device: &Device,
        size: u32,
        indices: usize,
        vector: Option<u32>,
        handler: Arc<dyn CqHandler>,
    ) -> Result<Self> {
        let mut cqes = Table::with_capacity(indices * TAGS.len(), GFP_KERNEL)?;
        for _ in 0..indices * TAGS.len() {
            cqes.push_within_capacity(ib_cqe {
                done: Some(Self::done),
            })?;
        }
        let context = KBox::new(CqContext { handler, cqes }, GFP_KERNEL)?;
        let (device, private) = (device.as_raw(), ptr::from_ref(&*context).cast_mut().cast());
        let (size, polling) = (size.try_into()?, bindings::IB_POLL_WORKQUEUE);
        let owner = c"rdma_rw_rs".as_char_ptr();
        let vector = vector.map(c_int::try_from).transpose()?;
        // SAFETY: The device is valid, and the context outlives the queue.
        let raw = from_err_ptr(unsafe {
            match vector {
                Some(vector) => {
                    bindings::__ib_alloc_cq(device, private, size, vector, polling, owner)
                }
                None => bindings::__ib_alloc_cq_any(device, private, size, polling, owner),
            }
        })?;
        // INVARIANT: Just created so.
        Ok(Self { raw, context })
    }

    pub(crate) fn as_raw(&self) -> *mut ib_cq {
        self.raw
    }

    /// The `wr_cqe` that makes a request on this queue complete with `tag` and `index`.
    #[inline]
    pub(crate) fn cqe(&self, tag: Tag, index: usize) -> *mut ib_cqe {
        let cqe = self.context.cqes.get(index * TAGS.len() + tag as usize);
        cqe.map_or(ptr::null(), ptr::from_ref).cast_mut()
    }

    /// Whether a QP still completes to this queue.
    pub(crate) fn is_in_use(&self) -> bool {
        // SAFETY: The queue is valid.
        unsafe { queues_on(self.raw) != 0 }
    }

    /// # Safety
    ///
    /// Only ib_core may call this, for a request that had [`Self::cqe`] of the queue `cq`.
    unsafe extern "C" fn done(cq: *mut ib_cq, wc: *mut ib_wc) {
        // SAFETY: The context lives until the queue is freed.
        let context = unsafe { &*(*cq).cq_context.cast::<CqContext>() };
        // SAFETY: The entry is ours during this call.
        let wc = unsafe { &*wc };
        // SAFETY: The members of the union are a pointer and an integer that is at least as large.
        let cqe = *unsafe { wc.__bindgen_anon_1.wr_cqe.as_ref() };
        // SAFETY: Every member of the union is a 32-bit integer.
        let word = *unsafe { wc.ex.invalidate_rkey.as_ref() };
        let number = cqe.addr().wrapping_sub(context.cqes.as_ptr().addr()) / size_of::<ib_cqe>();
        let has = |flag| wc.wc_flags & flag as c_int != 0;
        let completion = Completion {
            tag: TAGS[number % TAGS.len()],
            index: number / TAGS.len(),
            status: to_status(wc.status),
            arrival: Arrival {
                // A WRITE with immediate data takes a receive, but its bytes go elsewhere.
                len: if wc.opcode == bindings::IB_WC_RECV {
                    wc.byte_len
                } else {
                    0
                },
                invalidated: has(bindings::IB_WC_WITH_INVALIDATE).then_some(word),
                immediate: has(bindings::IB_WC_WITH_IMM).then_some(u32::from_be(word)),
            },
        };
        context.handler.as_arc_borrow().on_completion(completion);
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. This waits for a handler that is running.
        unsafe { bindings::ib_free_cq(self.raw) };
    }
}
