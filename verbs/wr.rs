// SPDX-License-Identifier: GPL-2.0

//! The one place that builds a work request, touches its unions, or posts it.

use super::{driver, Direction, Mr, Qp};
use crate::{
    bindings::{self, ib_cqe, ib_rdma_wr, ib_reg_wr, ib_send_wr, ib_sge, ib_wc, ib_wr_opcode},
    prelude::*,
    sys::alloc::Table,
};
use core::ptr;

/// A work request with every field set. It has no `ib_cqe`, so ib_core passes over it if it is
/// flushed.
#[inline]
pub(crate) fn unsignalled(opcode: ib_wr_opcode) -> ib_send_wr {
    // SAFETY: The structure holds only integers and raw pointers.
    let zeroed = unsafe { core::mem::zeroed() };
    ib_send_wr { opcode, ..zeroed }
}

/// A READ or a WRITE of `count` SGEs.
#[inline]
pub(crate) fn rdma(
    direction: Direction,
    (remote_addr, rkey): (u64, u32),
    sges: *mut ib_sge,
    count: u32,
) -> ib_rdma_wr {
    static_assert!(bindings::IB_WR_RDMA_WRITE == 0);
    // A `match` would take three instructions more.
    let is_read = (direction as ib_wr_opcode).wrapping_sub(Direction::Write as ib_wr_opcode);
    let opcode = is_read.wrapping_mul(bindings::IB_WR_RDMA_READ);
    ib_rdma_wr {
        wr: ib_send_wr {
            sg_list: sges,
            num_sge: count as c_int,
            ..unsignalled(opcode)
        },
        remote_addr,
        rkey,
    }
}

/// A REG_MR or a REG_MR_INTEGRITY, as `opcode` says.
#[inline]
pub(crate) fn register(opcode: ib_wr_opcode, mr: &Mr, key: u32, access: u32) -> ib_reg_wr {
    ib_reg_wr {
        wr: unsignalled(opcode),
        mr: mr.as_raw(),
        key,
        access: access as c_int,
    }
}

/// The key that a work request invalidates.
#[inline]
pub(crate) fn invalidated_key(wr: &mut ib_send_wr) -> &mut u32 {
    // SAFETY: Every member of the union is a 32-bit integer.
    unsafe { wr.ex.invalidate_rkey.as_mut() }
}

/// Names who is told if the work request completes, or is flushed.
#[inline]
pub(crate) fn set_cqe(wr: &mut ib_send_wr, cqe: *mut ib_cqe) {
    // SAFETY: The members of the union are a pointer and an integer that is at least as large.
    *unsafe { wr.__bindgen_anon_1.wr_cqe.as_mut() } = cqe;
}

/// The `ib_cqe` of the work request that a completion is for.
#[inline]
pub(crate) fn completed_cqe(wc: &mut ib_wc) -> &mut *mut ib_cqe {
    // SAFETY: The members of the union are a pointer and an integer that is at least as large.
    unsafe { wc.__bindgen_anon_1.wr_cqe.as_mut() }
}

/// Has a work request complete to `cqe`, whether or not others follow it.
#[inline]
pub(crate) fn signal(wr: &mut ib_send_wr, cqe: *mut ib_cqe) {
    set_cqe(wr, cqe);
    wr.send_flags |= bindings::IB_SEND_SIGNALED as c_int;
}

/// Ends a chain with `next` or, if that is null, with a completion for `cqe`. Nothing remains of
/// an earlier ending.
#[inline]
pub(crate) fn end_chain(last: &mut ib_send_wr, cqe: *mut ib_cqe, next: *mut ib_send_wr) {
    last.next = next;
    if next.is_null() {
        last.send_flags = bindings::IB_SEND_SIGNALED as c_int;
        return set_cqe(last, cqe);
    }
    last.send_flags = 0;
    set_cqe(last, ptr::null_mut());
}

#[inline]
fn post_result(status: c_int) -> Result {
    match status {
        0 => Ok(()),
        // Some drivers return a positive errno.
        _ => Err(Error::from_errno(status.wrapping_abs().wrapping_neg())),
    }
}

/// A post that the device refused.
pub(crate) struct Refusal {
    pub(crate) error: Error,
    /// The device accepted the requests before this one. Null if it does not say.
    pub(crate) first_rejected: *const bindings::ib_send_wr,
}

impl Qp {
    /// Posts a chain of send requests. Does not sleep.
    ///
    /// # Safety
    ///
    /// The chain must be valid for the call, and what it names until the device is done with it.
    #[inline]
    pub(crate) unsafe fn post_send(
        &self,
        first: *const bindings::ib_send_wr,
    ) -> Result<(), Refusal> {
        let mut first_rejected = ptr::null();
        // SAFETY: A registered device's operations are constant.
        let status = match unsafe { (*self.device().as_raw()).ops.post_send } {
            // SAFETY: The QP and the chain are valid.
            Some(post_send) => unsafe { post_send(self.as_raw(), first, &mut first_rejected) },
            None => EOPNOTSUPP.to_errno(),
        };
        post_result(status).map_err(|error| Refusal {
            error,
            first_rejected,
        })
    }
}

/// A request that takes one of the peer's receives, with its key or its immediate data.
#[derive(Clone, Copy)]
pub(crate) enum SendKind {
    Plain,
    Invalidate(u32),
    Immediate(u32),
    /// An empty WRITE, to this address and key.
    WriteImmediate(u32, (u64, u32)),
}

/// REG_MRs or LOCAL_INVs, and then perhaps a message. Nothing allocates after [`Self::new`].
///
/// Drivers copy requests while they are posted, so one chain serves all posts.
#[derive(Default)]
pub(crate) struct WrChain {
    keys: Table<ib_reg_wr>,
    message: Option<ib_rdma_wr>,
    sges: KVec<ib_sge>,
}

// SAFETY: The pointers in the requests are only followed during a post.
unsafe impl Send for WrChain {}

impl WrChain {
    pub(crate) fn new(mrs: usize, sges: usize) -> Result<Self> {
        Ok(Self {
            keys: Table::with_capacity(mrs, GFP_KERNEL)?,
            message: None,
            sges: KVec::with_capacity(sges, GFP_KERNEL)?,
        })
    }

    pub(crate) fn clear(&mut self) {
        self.keys.clear();
        self.sges.clear();
        self.message = None;
    }

    pub(crate) fn register(&mut self, mr: &Mr, key: u32, access: u32) -> Result {
        let request = register(bindings::IB_WR_REG_MR, mr, key, access);
        Ok(self.keys.push_within_capacity(request)?)
    }

    pub(crate) fn invalidate(&mut self, mr: &Mr, key: u32) -> Result {
        // A LOCAL_INV is only the first part of the structure.
        let mut request = register(bindings::IB_WR_LOCAL_INV, mr, 0, 0);
        *invalidated_key(&mut request.wr) = key;
        Ok(self.keys.push_within_capacity(request)?)
    }

    /// Adds memory to the message.
    pub(crate) fn gather(&mut self, sge: ib_sge) -> Result {
        // Some devices take an SGE of length zero for one of 2 GiB.
        if sge.length > 0 {
            self.sges.push_within_capacity(sge)?;
        }
        Ok(())
    }

    /// Ends the chain with what was gathered. With `fence`, the message waits for the READs before
    /// it, as it otherwise would not.
    pub(crate) fn end_with(&mut self, kind: SendKind, fence: bool) {
        let (opcode, word, to) = match kind {
            SendKind::Plain => (bindings::IB_WR_SEND, 0, (0, 0)),
            SendKind::Invalidate(key) => (bindings::IB_WR_SEND_WITH_INV, key, (0, 0)),
            SendKind::Immediate(data) => (bindings::IB_WR_SEND_WITH_IMM, data.to_be(), (0, 0)),
            SendKind::WriteImmediate(data, to) => {
                (bindings::IB_WR_RDMA_WRITE_WITH_IMM, data.to_be(), to)
            }
        };
        let (sges, count) = (self.sges.as_mut_ptr(), self.sges.len() as u32);
        let message = self.message.insert(rdma(Direction::Write, to, sges, count));
        (message.wr.opcode, message.wr.ex.bindgen_union_field) = (opcode, word);
        message.wr.send_flags = bindings::IB_SEND_FENCE as c_int * c_int::from(fence);
    }

    /// Links the requests, and has the last complete to `cqe`. Returns the first, or null.
    #[inline]
    pub(crate) fn link(&mut self, cqe: *mut ib_cqe) -> *mut ib_send_wr {
        let mut first = self.message.as_mut().map_or(ptr::null_mut(), |message| {
            signal(&mut message.wr, cqe);
            ptr::from_mut(message).cast()
        });
        for request in self.keys.iter_mut().rev() {
            end_chain(&mut request.wr, cqe, first);
            first = ptr::from_mut(request).cast();
        }
        first
    }
}

/// Posts a chain, whose requests before the last complete to `on_error` if they fail. Otherwise
/// all that is heard of such an error is the flush after it.
///
/// # Safety
///
/// The chain must be the caller's to change, and what it names stay until the device is done.
#[inline]
pub(crate) unsafe fn post_chain(qp: &Qp, first: *mut ib_send_wr, on_error: *mut ib_cqe) -> Result {
    let mut next = first;
    // SAFETY: Every request is the caller's, and the device has none yet.
    while let Some(request) = unsafe { next.as_mut() }.filter(|request| !request.next.is_null()) {
        set_cqe(request, on_error);
        next = request.next;
    }
    // SAFETY: The chain is valid, and the caller vouches for what it names.
    unsafe { qp.post_send(first) }.map_err(|refusal| {
        // SAFETY: It is null, or one of the chain's requests.
        let rejected = unsafe { refusal.first_rejected.as_ref() };
        driver::explain_refusal(rejected.map(|request| request.opcode), refusal.error)
    })
}

/// Posts a Send of one SGE, by itself.
///
/// # Safety
///
/// The memory of `sge` must stay mapped and untouched until the device is done with it.
#[inline]
pub(crate) unsafe fn post_message(qp: &Qp, mut sge: ib_sge, cqe: *mut ib_cqe) -> Result {
    let mut request = unsignalled(bindings::IB_WR_SEND);
    (request.sg_list, request.num_sge) = (&raw mut sge, 1);
    signal(&mut request, cqe);
    // SAFETY: The request is valid, and the caller vouches for what it names.
    unsafe { qp.post_send(&request) }.map_err(|refusal| refusal.error)
}

/// Posts a READ of no bytes, on iWARP. The peer checks no key for it, and answers only once it has
/// delivered all earlier messages (RFC 5040).
pub(crate) fn post_empty_read(qp: &Qp, cqe: *mut ib_cqe) -> Result {
    // siw and erdma insist on one SGE. Key 0 is special to some adapters.
    let mut sge = ib_sge {
        addr: 0,
        length: 0,
        lkey: 1,
    };
    let mut request = rdma(Direction::Read, (0, 1), &mut sge, 1);
    signal(&mut request.wr, cqe);
    // SAFETY: The request is valid, and names no memory.
    unsafe { qp.post_send((&raw const request).cast()) }.map_err(|refusal| refusal.error)
}

/// # Safety
///
/// The memory of `sges` must stay mapped and untouched until the device is done with it.
#[inline]
pub(crate) unsafe fn post_receive(qp: &Qp, sges: &mut [ib_sge], cqe: *mut ib_cqe) -> Result {
    // SAFETY: The structure holds only integers and raw pointers.
    let mut request: bindings::ib_recv_wr = unsafe { core::mem::zeroed() };
    (request.sg_list, request.num_sge) = (sges.as_mut_ptr(), sges.len() as c_int);
    // SAFETY: The members of the union are a pointer and an integer that is at least as large.
    *unsafe { request.__bindgen_anon_1.wr_cqe.as_mut() } = cqe;
    // SAFETY: A registered device's operations are constant.
    let post = unsafe { (*qp.device().as_raw()).ops.post_recv }.ok_or(EOPNOTSUPP)?;
    let mut rejected = ptr::null();
    // SAFETY: The request is valid, and the caller vouches for what it names.
    post_result(unsafe { post(qp.as_raw(), &request, &mut rejected) })
}
