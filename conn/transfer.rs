// SPDX-License-Identifier: GPL-2.0

//! A READ or WRITE: a context of [`crate::rw`], with what a C caller merely promises to keep.

use super::{
    chain::set_cqe,
    mapping::PageList,
    queues::{Domain, Queues},
    tag::Tag,
    Buffer,
};
use crate::{
    prelude::*,
    rw::{Posting, RawCtx, Request},
};
use core::ptr;
use kernel::sync::Arc;

/// # Invariants
///
/// `context` is live on `_list`. It is of the QP of `queues`, which is `None` only once the
/// context's MRs are back in their pool.
pub(super) struct Transfer {
    context: Pin<KBox<RawCtx>>,
    _list: PageList,
    queues: Option<Arc<Queues>>,
    domain: Arc<Domain>,
}

// SAFETY: A context may be used by any one thread at a time.
unsafe impl Send for Transfer {}

impl Transfer {
    /// Also returns the send queue entries that the transfer takes.
    ///
    /// # Safety
    ///
    /// The buffer must be neither used nor dropped before the result is.
    pub(super) unsafe fn new(
        queues: &Arc<Queues>,
        buffer: &mut Buffer,
        request: Request,
    ) -> Result<(Self, u32)> {
        let mut list = PageList::new(buffer)?;
        let context = KBox::pin(RawCtx::new(), GFP_KERNEL)?;
        let domain = queues.domain.clone();
        // SAFETY: The context is new and pinned. The list's entries stay in place with it, and
        // the caller leaves their pages to the device.
        let wrs =
            unsafe { context.init_sg(queues.qp(), domain.port, list.as_sg_list()?, 0, request)? };
        // INVARIANT: Just initialised.
        let transfer = Self {
            context,
            _list: list,
            queues: Some(queues.clone()),
            domain,
        };
        Ok((transfer, wrs))
    }

    /// # Safety
    ///
    /// Call at most once. Even if it fails, the transfer must then be kept until its last
    /// request has succeeded or the QP is destroyed.
    pub(super) unsafe fn post(&mut self, slot: usize) -> Result {
        let queues = self.queues.as_ref().ok_or(ENOTCONN)?;
        let [inner, last] = [Tag::Inner(slot), Tag::Last(slot)].map(|tag| queues.cqe(tag.into()));
        // SAFETY: The context was never posted, so the chain is ours to change. After a failed
        // post the connection ends, and its MRs are not used again.
        unsafe {
            let first = self.context.arm(Posting::Certain, last, ptr::null_mut());
            let first = first.ok_or(EINVAL)?.as_ptr();
            // Otherwise all that is heard of an error early in the chain is the flush after it.
            let mut wr = first;
            while !(*wr).next.is_null() {
                set_cqe(&mut *wr, inner);
                wr = (*wr).next;
            }
            let posted = queues
                .qp()
                .post_send(first)
                .map_err(|refusal| refusal.error);
            posted.inspect_err(|&error| RawCtx::post_failed(&*self.context, error))
        }
    }

    /// # Safety
    ///
    /// The transfer must be unposted or over, or the QP drained for good.
    pub(super) unsafe fn release_mrs(&mut self) {
        if let Some(queues) = self.queues.take() {
            // SAFETY: The QP is the context's, and the caller vouches for the rest.
            unsafe { self.context.release_mrs(queues.qp()) };
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // SAFETY: Whoever posts the transfer keeps it until the device is done with it.
        unsafe {
            self.release_mrs();
            self.context.unmap(self.domain.device());
        }
    }
}
