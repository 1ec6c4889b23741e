// SPDX-License-Identifier: GPL-2.0

//! Asynchronous events of QPs. `strict-roce-faults` has those of the port.

use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::sys::bindings::{self, IB_EVENT_QP_FATAL as FATAL};

use crate::{
    bed::*,
    extra_qp::{Extras, Qp, Srq},
    wr::Wr,
};

#[kunit_tests(rdma_strict_events)]
mod tests {
    use super::*;

    #[test]
    fn a_responder_hears_of_a_bad_request() -> Result {
        with(ROCE, |t| {
            let (near, far) = (t.near(0, 8), t.far(0, 0));
            for (wr, event) in [
                (
                    Wr::write(near, far.keyed(0)),
                    bindings::IB_EVENT_QP_ACCESS_ERR,
                ),
                (Wr::read(near, far), bindings::IB_EVENT_QP_REQ_ERR),
            ] {
                let (local, peer) = Qp::connected(t, Extras::default())?;
                local.post(wr)?.wait()?;
                ensure!(peer.saw(&[event])? && local.saw(&[])?);
            }
            Ok(())
        })
    }

    #[test]
    fn a_fatal_error_is_reported_and_flushes() -> Result {
        with(ROCE, |t| {
            let srq = Srq::new(t, 1, 1)?;
            let extras = Extras {
                srq: Some(&srq),
                ..Extras::default()
            };
            let (local, peer) = Qp::connected(t, extras)?;
            let received = local.receive(t.near(0, 8))?;
            t.device.fail_connections();
            ensure_eq!(received.wait()?.status, bindings::IB_WC_WR_FLUSH_ERR);
            ensure!(local.saw(&[FATAL])?);
            ensure!(peer.saw(&[FATAL, bindings::IB_EVENT_QP_LAST_WQE_REACHED])?);
            ensure_eq!(t.device.last_violation(), None);
            Ok(())
        })
    }

    /// KASAN would see a handler that ran after its context was freed.
    #[test]
    fn no_event_outlives_its_qp() -> Result {
        with(ROCE, |t| {
            for _ in 0..50 {
                let _qps = Qp::connected(t, Extras::default())?;
                t.device.fail_connections();
            }
            ensure_eq!(t.device.counts().qps, 2);
            Ok(())
        })
    }
}
