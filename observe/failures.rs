// SPDX-License-Identifier: GPL-2.0

//! Tells of a failure everywhere that an operator looks: in the counters, the tracepoint, the list
//! of connections and the kernel's log. Safe in any context.

use super::{
    connections::{self, During, Failure},
    stats::count,
    trace::ContextId,
};
use crate::{prelude::*, verbs::Qp};
use core::net::SocketAddr;
use kernel::fmt;

/// A QP, as a message names it.
struct Subject<'a>(&'a Qp, Option<SocketAddr>);

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_fmt(fmt!("{}'s QP {}", self.0.owner(), self.0.number()))?;
        self.1.map_or(Ok(()), |peer| write!(f, " (peer {peer})"))
    }
}

fn record(qp: &Qp, during: During, error: Error, is_fatal: bool) {
    let failure = Failure {
        during,
        error,
        is_fatal,
    };
    let (true, peer) = connections::fail(qp, failure) else {
        return;
    };
    let (device, qp) = (qp.device(), Subject(qp, peer));
    match (during, is_fatal) {
        (During::Create, _) => device.warn(fmt!(
            "refusing the connection of {qp}, since giving it its MRs failed with {error:?}"
        )),
        (_, true) => device.warn(fmt!(
            "ending the connection of {qp}, since a transfer failed with {error:?}"
        )),
        (_, false) => device.warn(fmt!(
            "a transfer of {qp} failed with {error:?} in its {}",
            during.name()
        )),
    }
}

/// The QP could not be given its MRs, and is about to be destroyed.
pub(crate) fn in_create(qp: &Qp, error: Error) {
    record(qp, During::Create, error, true);
}

/// `is_fatal` says that the library ends the connection in place of returning the error.
pub(crate) fn in_init(context: ContextId, qp: &Qp, error: Error, is_fatal: bool) {
    let device = qp.device();
    match error {
        EINVAL | EOPNOTSUPP => count!(device, InvalidErrors),
        EMSGSIZE | E2BIG => count!(device, TooBigErrors),
        EAGAIN => count!(device, NoMrErrors),
        ENOMEM => count!(device, NoMemoryErrors),
        _ => count!(device, OtherErrors),
    }
    if is_fatal {
        count!(device, ConnectionsFailed);
    }
    context.error(qp, During::Init.name(), error);
    record(qp, During::Init, error, is_fatal);
}

pub(crate) fn in_post(context: ContextId, qp: &Qp, error: Error) {
    count!(qp.device(), PostErrors);
    context.error(qp, During::Post.name(), error);
    record(qp, During::Post, error, false);
}

/// A work request fails, and so ends a connection of the safe API. No context is known.
#[cold]
pub(crate) fn in_request(qp: &Qp, during: During, error: Error) {
    ContextId::at(core::ptr::null::<()>()).error(qp, during.name(), error);
    record(qp, during, error, true);
}
