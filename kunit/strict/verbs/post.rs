// SPDX-License-Identifier: GPL-2.0

//! Posting. Everything that a WR points to, but for its MR, is copied before the post returns.

use kernel::{
    prelude::*,
    time::{delay::fsleep, Delta},
};

use super::{adapter, mr, port, qp, srq};
use crate::{
    adapter::{
        cq::{Cq, Extra},
        port::Datagram,
        request::{total_length, Operation, Registration, Remote, Request, Sge, SgeList, MAX_SGES},
        signature, Adapter, State,
    },
    bindings::{self, ib_qp, ib_recv_wr, ib_send_wr},
    Rule, Timing,
};

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.post_send = Some(post_send);
    ops.post_recv = Some(post_recv);
    ops.post_srq_recv = Some(post_srq_recv);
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
/// `wr` must be valid, and so must its address handle, which is of a strict device.
unsafe fn datagram(wr: *const bindings::ib_ud_wr) -> Datagram {
    // SAFETY: By this function's contract.
    let (wr, path) = unsafe { (&*wr, port::path((*wr).ah)) };
    Datagram {
        path,
        qp_number: wr.remote_qpn,
        qkey: wr.remote_qkey,
    }
}

/// The addresses of inline data are the CPU's, and its keys are ignored.
fn copy_inline(
    state: &mut State,
    qp: u32,
    request: &mut Request,
    sges: &[Sge],
) -> Result<(), Rule> {
    let mut room = state.room_for_inline(qp, &request.operation, total_length(sges))?;
    request.inline = room.len() as u32;
    for sge in sges.iter().filter(|sge| sge.length > 0) {
        let bytes;
        (bytes, room) = room.split_at_mut(sge.length as usize);
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: `to` has that length, and the copy survives any source address.
        if unsafe { bindings::strict_copy_from_kernel(to, sge.address, bytes.len()) } != 0 {
            return Err(Rule::InlineAddress);
        }
    }
    Ok(())
}

/// # Safety
///
/// `wr` must start a valid WR of the type that its opcode and its QP call for.
unsafe fn decode(wr: *const ib_send_wr, is_gsi: bool) -> Result<(Request, SgeList), Rule> {
    // SAFETY: By this function's contract.
    let head = unsafe { &*wr };
    let word = head.ex.bindgen_union_field;
    let remote = || {
        // SAFETY: This is called only for RDMA opcodes.
        let wr = unsafe { &*wr.cast::<bindings::ib_rdma_wr>() };
        Remote {
            address: wr.remote_addr,
            key: wr.rkey,
        }
    };
    let word_if = |opcode| (head.opcode == opcode).then_some(word);
    let operation = match head.opcode {
        // SAFETY: The GSI QP takes an `ib_ud_wr`.
        bindings::IB_WR_SEND if is_gsi => Operation::Datagram(unsafe { datagram(wr.cast()) }),
        bindings::IB_WR_SEND => Operation::Send(Extra::None),
        bindings::IB_WR_SEND_WITH_INV => Operation::Send(Extra::Invalidated(word)),
        bindings::IB_WR_SEND_WITH_IMM => Operation::Send(Extra::Immediate(word)),
        bindings::IB_WR_RDMA_WRITE | bindings::IB_WR_RDMA_WRITE_WITH_IMM => Operation::Write {
            to: remote(),
            immediate: word_if(bindings::IB_WR_RDMA_WRITE_WITH_IMM),
        },
        bindings::IB_WR_RDMA_READ | bindings::IB_WR_RDMA_READ_WITH_INV => Operation::Read {
            from: remote(),
            invalidate: word_if(bindings::IB_WR_RDMA_READ_WITH_INV),
        },
        bindings::IB_WR_REG_MR | bindings::IB_WR_REG_MR_INTEGRITY => {
            // SAFETY: The opcode says that it is an `ib_reg_wr`.
            Operation::Register(unsafe { registration(wr.cast()) }?)
        }
        bindings::IB_WR_LOCAL_INV => Operation::Invalidate(word),
        _ => return Err(Rule::Opcode),
    };
    let request = Request {
        operation,
        signalled: head.send_flags & bindings::IB_SEND_SIGNALED != 0,
        fenced: head.send_flags & bindings::IB_SEND_FENCE != 0,
        inline: 0,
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
    let (adapter, qp) = unsafe { (adapter((*ib).device), qp::handle(ib)) };
    let (status, interrupted) = adapter.update(|state| {
        let is_gsi = state.port.gsi == Some(qp);
        let post = |wr: *const ib_send_wr| {
            // SAFETY: By the callbacks' contract, every WR of the chain is valid.
            let (head, decoded) = unsafe { (&*wr, decode(wr, is_gsi)) };
            let (mut request, sges) = decoded.map_err(|rule| state.refuse(rule))?;
            if head.send_flags & bindings::IB_SEND_INLINE != 0 {
                copy_inline(state, qp, &mut request, &sges).map_err(|rule| state.refuse(rule))?;
            }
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
    let cq = state.qps.get(qp)?.attributes.send_cq;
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
/// Every WR of the chain must be valid, and `bad` valid for a write.
unsafe fn post_receives(
    state: &mut State,
    first: *const ib_recv_wr,
    bad: *mut *const ib_recv_wr,
    post: impl Fn(&mut State, u64, &[Sge]) -> Result,
) -> c_int {
    let post = |wr: *const ib_recv_wr| {
        // SAFETY: By this function's contract.
        let (wr, sges) = unsafe { (&*wr, copy_sges((*wr).sg_list, (*wr).num_sge)) };
        let sges = sges.map_err(|rule| state.refuse(rule))?;
        post(state, wr.__bindgen_anon_1.bindgen_union_field, &sges)?;
        Ok(wr.next.cast_const())
    };
    // SAFETY: By this function's contract.
    unsafe { post_chain(first, bad, post) }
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
    let (adapter, qp) = unsafe { (adapter((*ib).device), qp::handle(ib)) };
    let post = |state: &mut State, id, sges: &[Sge]| state.post_receive(qp, id, sges);
    let mut state = adapter.lock();
    // SAFETY: By the callbacks' contract.
    unsafe { post_receives(&mut state, first, bad, post) }
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn post_srq_recv(
    ib: *mut bindings::ib_srq,
    first: *const ib_recv_wr,
    bad: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, srq) = unsafe { (adapter((*ib).device), srq::handle(ib)) };
    let post = |state: &mut State, id, sges: &[Sge]| state.post_shared_receive(srq, id, sges);
    let mut state = adapter.lock();
    // SAFETY: By the callbacks' contract.
    unsafe { post_receives(&mut state, first, bad, post) }
}
