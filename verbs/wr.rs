// SPDX-License-Identifier: GPL-2.0

//! The one place that builds a work request or touches its unions.

use super::{Direction, Mr};
use crate::{
    bindings::{self, ib_cqe, ib_rdma_wr, ib_reg_wr, ib_send_wr, ib_sge, ib_wc, ib_wr_opcode},
    prelude::*,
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
    let opcode = match direction {
        Direction::Read => bindings::IB_WR_RDMA_READ,
        Direction::Write => bindings::IB_WR_RDMA_WRITE,
    };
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
    (last.next, last.send_flags) = (next, 0);
    match next.is_null() {
        true => signal(last, cqe),
        false => set_cqe(last, ptr::null_mut()),
    }
}
