// SPDX-License-Identifier: GPL-2.0

//! Chains of the requests that are neither READ nor WRITE.

use super::{queues::Queues, tag::Tag};
use crate::{
    bindings::{self, ib_cqe, ib_reg_wr, ib_send_wr, ib_sge},
    prelude::*,
    verbs::Mr,
};

/// Room for a connection's longest chain, so that invalidating never has to allocate.
///
/// Drivers copy requests while they are posted, so one chain serves all posts.
#[derive(Default)]
pub(super) struct Chain(KVec<ib_reg_wr>);

// SAFETY: The pointers in the requests are only followed during a post.
unsafe impl Send for Chain {}

impl Chain {
    pub(super) fn with_capacity(requests: usize) -> Result<Self> {
        Ok(Self(KVec::with_capacity(requests, GFP_KERNEL)?))
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn register(&mut self, mr: &Mr, key: u32, access: u32) -> Result {
        let request = self.push(bindings::IB_WR_REG_MR, 0)?;
        (request.mr, request.key, request.access) = (mr.as_raw(), key, access as c_int);
        Ok(())
    }

    pub(super) fn invalidate(&mut self, key: u32) -> Result {
        self.push(bindings::IB_WR_LOCAL_INV, key).map(|_| ())
    }

    /// `sge` must stay in place until the chain is posted.
    pub(super) fn send(&mut self, sge: &mut ib_sge, invalidate: Option<u32>) -> Result {
        let request = match invalidate {
            Some(key) => self.push(bindings::IB_WR_SEND_WITH_INV, key)?,
            None => self.push(bindings::IB_WR_SEND, 0)?,
        };
        // Some devices take an SGE of length zero for one of 2 GiB.
        (request.wr.num_sge, request.wr.sg_list) = ((sge.length > 0).into(), sge);
        Ok(())
    }

    fn push(&mut self, opcode: bindings::ib_wr_opcode, invalidate: u32) -> Result<&mut ib_reg_wr> {
        // SAFETY: The structure holds only integers and raw pointers.
        let mut request: ib_reg_wr = unsafe { core::mem::zeroed() };
        request.wr.opcode = opcode;
        request.wr.ex.bindgen_union_field = invalidate;
        self.0.push_within_capacity(request)?;
        self.0.last_mut().ok_or(EINVAL)
    }

    /// Posts the requests for `slot`, with only the last one signalled.
    ///
    /// # Safety
    ///
    /// The MRs and the memory that they name must stay until the last request has succeeded or
    /// the QP is drained, even if this fails.
    pub(super) unsafe fn post(&mut self, queues: &Queues, slot: usize) -> Result {
        let (mut next, mut tag) = (core::ptr::null_mut(), Tag::Last(slot));
        let mut flags = bindings::IB_SEND_SIGNALED as c_int;
        for ib_reg_wr { wr, .. } in self.0.iter_mut().rev() {
            (wr.next, wr.send_flags) = (next, flags);
            set_cqe(wr, queues.cqe(tag.into()));
            (next, tag, flags) = (wr, Tag::Inner(slot), 0);
        }
        // SAFETY: The chain is valid, and the caller vouches for what it names.
        unsafe { queues.qp().post_send(next) }.map_err(|refusal| refusal.error)
    }
}

pub(super) fn set_cqe(wr: &mut ib_send_wr, cqe: *mut ib_cqe) {
    // SAFETY: The union holds only an integer and a pointer.
    unsafe { *wr.__bindgen_anon_1.wr_cqe.as_mut() = cqe };
}
