// SPDX-License-Identifier: GPL-2.0

//! Posting. Everything that a WR points to, but for its MR, is copied before the post returns.

use kernel::{
    prelude::*,
    time::{delay::fsleep, Delta},
};

use super::{adapter, mr};
use crate::{
    adapter::{
        cq::Cq,
        request::{Operation, Registration, Remote, Request, Sge, SgeList, MAX_SGES},
        signature, Adapter, State,
    },
    bindings::{self, ib_qp, ib_recv_wr, ib_send_wr},
    Rule, Timing,
};

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.post_send = Some(post_send);
    ops.post_recv = Some(post_recv);
}

/// # Safety
///
/// `list` must have `count` entries.
unsafe fn copy_sges(list: *const bindings::ib_sge, count: c_int) -> Result<SgeList, Rule> {
    let count = usize::try_from(count)
        .ok()
        .filter(|&count| count <= MAX_SGES);
    // SAFETY: By this function's contract.
    let sges = (0..count.ok_or(Rule::SgeCount)?).map(|index| unsafe { &*list.add(index) });
    let sges = sges.map(|sge| Sge {
        address: sge.addr,
        length: sge.length,
        key: sge.lkey,
    });
    Ok(sges.collect())
}

/// # Safety
///
/// `wr` must be valid, and so must its MR, which is of a strict device.
unsafe fn registration(wr: *const bindings::ib_reg_wr) -> Result<Registration, Rule> {
    // SAFETY: By this function's contract.
    let (wr, mr) = unsafe { (&*wr, (*wr).mr) };
    let domain = |domain: &bindings::ib_sig_domain| {
        // SAFETY: The union has one member.
        let dif = || unsafe { domain.sig.dif.as_ref() }.into();
        (domain.sig_type != bindings::IB_SIG_TYPE_NONE).then(dif)
    };
    // SAFETY: The MR is valid, and `sig_attrs` is null or its own.
    let (handle, iova, length, attrs) = unsafe {
        (
            mr::handle(mr),
            (*mr).iova,
            (*mr).length,
            (*mr).sig_attrs.as_ref(),
        )
    };
    if attrs.is_some() != (wr.wr.opcode == bindings::IB_WR_REG_MR_INTEGRITY) {
        return Err(Rule::MrType);
    }
    Ok(Registration {
        mr: handle,
        key: wr.key,
        access: wr.access as u32,
        iova,
        length,
        signature: attrs.map(|attrs| signature::Settings {
            memory: domain(&attrs.mem),
            wire: domain(&attrs.wire),
            check_mask: attrs.check_mask,
        }),
    })
}

/// # Safety
///
/// `wr` must start a valid WR of the type that its opcode calls for.
unsafe fn decode(wr: *const ib_send_wr) -> Result<(Request, SgeList), Rule> {
    // SAFETY: By this function's contract.
    let head = unsafe { &*wr };
    let key = head.ex.bindgen_union_field;
    let remote = || {
        // SAFETY: This is called only for RDMA opcodes.
        let wr = unsafe { &*wr.cast::<bindings::ib_rdma_wr>() };
        Remote {
            address: wr.remote_addr,
            key: wr.rkey,
        }
    };
    let invalidate_if = |opcode| (head.opcode == opcode).then_some(key);
    let operation = match head.opcode {
        _ if head.send_flags & bindings::IB_SEND_INLINE != 0 => return Err(Rule::Opcode),
        bindings::IB_WR_SEND | bindings::IB_WR_SEND_WITH_INV => Operation::Send {
            invalidate: invalidate_if(bindings::IB_WR_SEND_WITH_INV),
        },
        bindings::IB_WR_RDMA_WRITE => Operation::Write(remote()),
        bindings::IB_WR_RDMA_READ | bindings::IB_WR_RDMA_READ_WITH_INV => Operation::Read {
            from: remote(),
            invalidate: invalidate_if(bindings::IB_WR_RDMA_READ_WITH_INV),
        },
        bindings::IB_WR_REG_MR | bindings::IB_WR_REG_MR_INTEGRITY => {
            // SAFETY: The opcode says that it is an `ib_reg_wr`.
            Operation::Register(unsafe { registration(wr.cast()) }?)
        }
        bindings::IB_WR_LOCAL_INV => Operation::Invalidate(key),
        _ => return Err(Rule::Opcode),
    };
    let request = Request {
        operation,
        signalled: head.send_flags & bindings::IB_SEND_SIGNALED != 0,
        fenced: head.send_flags & bindings::IB_SEND_FENCE != 0,
    };
    // SAFETY: A valid WR has that many SGEs.
    Ok((request, unsafe { copy_sges(head.sg_list, head.num_sge) }?))
}

/// Posts a chain up to the first WR that `post` refuses. `post` gives the next WR.
///
/// # Safety
///
/// `bad` must be valid for a write.
unsafe fn post_chain<W>(
    mut wr: *const W,
    bad: *mut *const W,
    mut post: impl FnMut(*const W) -> Result<*const W>,
) -> c_int {
    while !wr.is_null() {
        match post(wr) {
            Ok(next) => wr = next,
            Err(error) => {
                // SAFETY: By this function's contract.
                unsafe { bad.write(wr) };
                return error.to_errno();
            }
        }
    }
    0
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn post_send(
    ib: *mut ib_qp,
    first: *const ib_send_wr,
    bad: *mut *const ib_send_wr,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, qp) = unsafe { (adapter((*ib).device), (*ib).qp_num) };
    let (status, interrupted) = adapter.update(|state| {
        let post = |wr: *const ib_send_wr| {
            // SAFETY: By the callbacks' contract, every WR of the chain is valid.
            let (head, decoded) = unsafe { (&*wr, decode(wr)) };
            let (request, sges) = decoded.map_err(|rule| state.refuse(rule))?;
            let id = head.__bindgen_anon_1.bindgen_union_field;
            state.post_send(qp, id, request, &sges)?;
            Ok(head.next.cast_const())
        };
        // SAFETY: By the callbacks' contract.
        let status = unsafe { post_chain(first, bad, post) };
        if status == ENOMEM.to_errno() && adapter.profile.blames_chain_head {
            // SAFETY: By the callbacks' contract.
            unsafe { bad.write(first) };
        }
        let waits = state.timing == Timing::BeforePostReturns;
        let before = waits.then(|| armings(state, qp)).flatten();
        state.ring_doorbell(&adapter.bus, qp);
        (status, before.filter(|_| armings(state, qp).is_none()))
    });
    if let Some(before) = interrupted {
        await_handlers(&adapter, qp, before);
    }
    status
}

fn armings(state: &mut State, qp: u32) -> Option<u64> {
    let cq = state.qps.get(qp)?.send.cq;
    Cq::armings(state.cqs.get(cq)?)
}

/// Gives up after a second, since a handler may be waiting for a lock that the poster holds.
fn await_handlers(adapter: &Adapter, qp: u32, before: u64) {
    // SAFETY: It reads only the current task's state.
    if !unsafe { bindings::strict_may_sleep() } {
        return;
    }
    for _ in 0..1000 {
        let mut state = adapter.lock();
        if armings(&mut state, qp) > Some(before) {
            state.counts.early_completions += 1;
            return;
        }
        drop(state);
        fsleep(Delta::from_millis(1));
    }
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn post_recv(
    ib: *mut ib_qp,
    first: *const ib_recv_wr,
    bad: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, qp) = unsafe { (adapter((*ib).device), (*ib).qp_num) };
    let mut state = adapter.lock();
    let post = |wr: *const ib_recv_wr| {
        // SAFETY: By the callbacks' contract, every WR of the chain is valid.
        let (wr, sges) = unsafe { (&*wr, copy_sges((*wr).sg_list, (*wr).num_sge)) };
        let sges = sges.map_err(|rule| state.refuse(rule))?;
        state.post_receive(qp, wr.__bindgen_anon_1.bindgen_union_field, &sges)?;
        Ok(wr.next.cast_const())
    };
    // SAFETY: By the callbacks' contract.
    unsafe { post_chain(first, bad, post) }
}
