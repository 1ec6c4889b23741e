// SPDX-License-Identifier: GPL-2.0

//! The counters and the tracepoint of pools that grow.

use super::{connections, stats::count, trace};
use crate::{
    bindings,
    prelude::*,
    verbs::{Device, Qp},
};

/// What happened to some of a pool's MRs.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    /// They were allocated with the QP.
    Reserved,
    Grown,
    Returned,
    /// The ceiling or the device did not allow them.
    Refused(Error),
    /// They go with the QP.
    Destroyed,
}

/// `held` is the pool's size after the change.
pub(crate) fn report(
    qp: &Qp,
    integrity: bool,
    change: Change,
    mrs: u32,
    (held, ceiling): (u32, u32),
) {
    if mrs == 0 {
        return;
    }
    let device = qp.device();
    let (name, error) = match change {
        Change::Reserved => {
            count!(device, MrsHeld, mrs.into());
            (c"reserved", 0)
        }
        Change::Grown => {
            count!(device, MrsHeld, mrs.into());
            count!(device, MrsGrown, mrs.into());
            (c"grown", 0)
        }
        Change::Returned => {
            forget(device, mrs);
            count!(device, MrsReturned, mrs.into());
            connections::remove_mrs(qp, mrs);
            (c"returned", 0)
        }
        Change::Refused(error) => {
            count!(device, MrsRefused, mrs.into());
            (c"refused", error.to_errno())
        }
        Change::Destroyed => {
            forget(device, mrs);
            (c"destroyed", 0)
        }
    };
    if trace::enabled() {
        let (qp, name) = (qp.as_raw(), name.as_char_ptr());
        // SAFETY: The QP is valid, and the name is a C string.
        unsafe { bindings::rs_trace_pool(qp, integrity, name, mrs, held, ceiling, error) }
    }
}

/// Counts MRs that are no longer held.
pub(crate) fn forget(device: &Device, mrs: u32) {
    count!(device, MrsHeld, u64::from(mrs).wrapping_neg());
}
