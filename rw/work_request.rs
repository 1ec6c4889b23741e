// SPDX-License-Identifier: GPL-2.0

//! Work requests with every field set, since a context's memory is never zeroed.

use super::Request;
use crate::{
    bindings::{self, ib_cqe, ib_rdma_wr, ib_send_wr, ib_sge},
    prelude::*,
    verbs::Direction,
};
use core::ptr;

/// An unsignalled request with no `ib_cqe`, which ib_core passes over if it is flushed.
#[inline(always)]
pub(super) fn quiet(opcode: bindings::ib_wr_opcode) -> ib_send_wr {
    // SAFETY: The structure holds only integers and raw pointers.
    let zeroed = unsafe { core::mem::zeroed() };
    ib_send_wr { opcode, ..zeroed }
}

/// The key that a request invalidates.
#[inline(always)]
pub(super) fn invalidated_key(wr: &mut ib_send_wr) -> &mut u32 {
    // SAFETY: Every member of the union is a 32-bit integer.
    unsafe { wr.ex.invalidate_rkey.as_mut() }
}

/// The READ or WRITE for the part of a transfer that starts `offset` bytes in.
#[inline(always)]
pub(super) fn transfer(
    request: Request,
    offset: u32,
    sges: *mut ib_sge,
    count: usize,
) -> ib_rdma_wr {
    let opcode = match request.direction {
        Direction::Read => bindings::IB_WR_RDMA_READ,
        Direction::Write => bindings::IB_WR_RDMA_WRITE,
    };
    ib_rdma_wr {
        wr: ib_send_wr {
            sg_list: sges,
            num_sge: count as c_int,
            ..quiet(opcode)
        },
        // `plan::max_bytes_at` keeps this from wrapping.
        remote_addr: request.remote_addr.wrapping_add(offset.into()),
        rkey: request.rkey,
    }
}

#[inline(always)]
pub(super) fn direction(wr: &ib_send_wr) -> Direction {
    match wr.opcode {
        bindings::IB_WR_RDMA_WRITE => Direction::Write,
        _ => Direction::Read,
    }
}

/// Ends a chain with `next` or, if that is null, with a completion for `cqe`. Nothing remains of
/// an earlier ending.
#[inline(always)]
pub(super) fn end_chain(last: &mut ib_send_wr, cqe: *mut ib_cqe, next: *mut ib_send_wr) {
    last.next = next;
    // SAFETY: The members of the union are a pointer and an integer of the same size.
    let wr_cqe = unsafe { last.__bindgen_anon_1.wr_cqe.as_mut() };
    (*wr_cqe, last.send_flags) = if next.is_null() {
        (cqe, bindings::IB_SEND_SIGNALED as c_int)
    } else {
        (ptr::null_mut(), 0)
    };
}
