// SPDX-License-Identifier: GPL-2.0

//! What becomes of a transfer that cannot be made: an error code, or else a broken connection.
//!
//! Some consumers crash or hang on an error, or fail a command that a moment later would work. But
//! all survive a QP that stops, and their hosts then reconnect and try again.

use super::{
    direct::Single,
    mapping::Mapping,
    qp::consumer::Consumer,
    state::{Held, State},
};
use crate::{
    bindings::ib_sge,
    mr_pool::registry,
    observe::{failures, trace::ContextId},
    prelude::*,
    verbs::{wr, Direction, Qp},
};
use core::{mem::MaybeUninit, ptr};

/// Reports the error, and returns what the init call does. Unless that is the error, the context is
/// live, with a request that cannot succeed nor let one behind it succeed. `whole_read` is as for
/// [`Consumer::can_take`]. Sleeps.
#[cold]
#[inline(never)]
pub(super) fn refuse(
    slot: &mut MaybeUninit<State>,
    qp: &Qp,
    error: Error,
    whole_read: bool,
) -> Result<u32> {
    let is_fatal = !Consumer::named(qp.owner()).can_take(error, whole_read);
    failures::in_init(ContextId::at(slot), qp, error, is_fatal);
    if !is_fatal {
        slot.write(State::Idle);
        return Err(error);
    }

    let stopped = qp.stop().inspect(|()| registry::withdraw_promise(qp));
    // A WRITE of nothing, for the QP to flush. If that would not stop, it claims more SGEs than any
    // QP has. The driver then refuses it, and so takes nothing that follows it.
    let sges = if stopped.is_ok() {
        0
    } else {
        c_int::MAX as u32
    };
    let wr = wr::rdma(Direction::Write, (0, 0), ptr::null_mut(), sges);
    let sge = ib_sge {
        addr: 0,
        length: 0,
        lkey: 0,
    };
    slot.write(State::Single(
        Single { wr, sge },
        Held::Plain(Mapping::default()),
    ));
    Ok(1)
}
