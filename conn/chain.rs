// SPDX-License-Identifier: GPL-2.0

//! The work requests of one post: a transfer's, then REG_MRs or LOCAL_INVs, then a message.

use super::{limits::MAX_SGES, queues::Queues, tag::Tag, transfer::Transfer};
use crate::{
    bindings::{self, ib_cqe, ib_rdma_wr, ib_reg_wr, ib_send_wr, ib_sge, ib_wr_opcode},
    prelude::*,
    sys::alloc::Table,
    verbs::Mr,
};
use core::{mem, ptr};

/// Room for a connection's longest chain, so that invalidating never has to allocate.
///
/// Drivers copy requests while they are posted, so one chain serves all posts.
#[derive(Default)]
pub(super) struct Chain {
    keys: Table<ib_reg_wr>,
    message: Option<ib_rdma_wr>,
    sges: KVec<ib_sge>,
}

// SAFETY: The pointers in the requests are only followed during a post.
unsafe impl Send for Chain {}

impl Chain {
    pub(super) fn new(mrs: usize) -> Result<Self> {
        Ok(Self {
            keys: Table::with_capacity(mrs, GFP_KERNEL)?,
            message: None,
            sges: KVec::with_capacity(MAX_SGES, GFP_KERNEL)?,
        })
    }

    pub(super) fn clear(&mut self) {
        self.keys.clear();
        self.sges.clear();
        self.message = None;
    }

    pub(super) fn register(&mut self, mr: &Mr, key: u32, access: u32) -> Result {
        Ok(self.keys.push_within_capacity(ib_reg_wr {
            wr: request(bindings::IB_WR_REG_MR, 0),
            mr: mr.as_raw(),
            key,
            access: access as c_int,
        })?)
    }

    pub(super) fn invalidate(&mut self, key: u32) -> Result {
        Ok(self.keys.push_within_capacity(ib_reg_wr {
            wr: request(bindings::IB_WR_LOCAL_INV, key),
            mr: ptr::null_mut(),
            key: 0,
            access: 0,
        })?)
    }

    /// Adds memory to the message.
    pub(super) fn gather(&mut self, sge: ib_sge) -> Result {
        // Some devices take an SGE of length zero for one of 2 GiB.
        if sge.length > 0 {
            self.sges.push_within_capacity(sge)?;
        }
        Ok(())
    }

    /// Ends the chain with what was gathered. `word` is a key or immediate data, as `opcode` has it.
    /// With `fence`, the message waits for the READs before it, as it otherwise would not.
    pub(super) fn message(
        &mut self,
        opcode: ib_wr_opcode,
        word: u32,
        fence: bool,
    ) -> &mut ib_rdma_wr {
        let mut wr = request(opcode, word);
        (wr.sg_list, wr.num_sge) = (self.sges.as_mut_ptr(), self.sges.len() as c_int);
        wr.send_flags = if fence {
            bindings::IB_SEND_FENCE as c_int
        } else {
            0
        };
        self.message.insert(ib_rdma_wr {
            wr,
            remote_addr: 0,
            rkey: 0,
        })
    }

    /// Posts `transfer` and the requests for the operation `index`, with only the last signalled.
    ///
    /// # Safety
    ///
    /// `transfer` must not have been posted. It, the MRs and the memory must stay until the last
    /// request has succeeded. If this fails, they must stay until the QP is drained.
    pub(super) unsafe fn post(
        &mut self,
        queues: &Queues,
        index: usize,
        transfer: &mut Transfer,
    ) -> Result {
        let (inner, last) = (queues.cqe(Tag::Inner(index)), queues.cqe(Tag::Last(index)));
        let keys = self
            .keys
            .iter_mut()
            .map(|request| ptr::from_mut(request).cast::<ib_send_wr>());
        let message = self
            .message
            .as_mut()
            .map(|request| ptr::from_mut(request).cast());
        let mut first = ptr::null_mut::<ib_send_wr>();
        for wr in Iterator::chain(keys, message).rev() {
            // SAFETY: It points to the start of one of this chain's requests.
            let request = unsafe { &mut *wr };
            if first.is_null() {
                request.send_flags |= bindings::IB_SEND_SIGNALED as c_int;
                set_cqe(request, last);
            }
            (request.next, first) = (first, wr);
        }
        // SAFETY: It is posted below, and the caller keeps its MRs from any later use if that fails.
        first = unsafe { transfer.arm(last, first) };

        // Otherwise all that is heard of an error early in the chain is the flush after it.
        let mut wr = first;
        // SAFETY: Every request is this chain's or the transfer's, and the device has none yet.
        while let Some(request) = unsafe { wr.as_mut() }.filter(|request| !request.next.is_null()) {
            set_cqe(request, inner);
            wr = request.next;
        }

        // SAFETY: The chain is valid, and the caller vouches for what it names.
        let Err(refusal) = (unsafe { queues.qp().post_send(first) }) else {
            return Ok(());
        };
        transfer.post_failed(refusal.error);
        // SAFETY: It is null, or one of the requests above.
        let rejected = unsafe { refusal.first_rejected.as_ref() };
        Err(rejected.map_or(refusal.error, |wr| explain(wr.opcode, refusal.error)))
    }
}

/// Names a request that the device claims to have, and then does not. hns does so for both.
fn explain(opcode: ib_wr_opcode, error: Error) -> Error {
    let name = match (opcode, error) {
        (bindings::IB_WR_LOCAL_INV, EINVAL | EOPNOTSUPP) => "LOCAL_INV",
        (bindings::IB_WR_REG_MR, EOPNOTSUPP) => "REG_MR",
        _ => return error,
    };
    pr_err!("ending a connection: the device refuses {name} work requests\n");
    EOPNOTSUPP
}

fn request(opcode: ib_wr_opcode, word: u32) -> ib_send_wr {
    // SAFETY: The structure holds only integers and raw pointers.
    let mut wr: ib_send_wr = unsafe { mem::zeroed() };
    (wr.opcode, wr.ex.bindgen_union_field) = (opcode, word);
    wr
}

fn set_cqe(wr: &mut ib_send_wr, cqe: *mut ib_cqe) {
    // SAFETY: The union holds only an integer and a pointer.
    unsafe { *wr.__bindgen_anon_1.wr_cqe.as_mut() = cqe };
}
