// SPDX-License-Identifier: GPL-2.0

//! Retries on RoCE, when the peer has no receive or is not ready.

use kernel::{
    prelude::*,
    time::{Instant, Monotonic},
};
use rdma_fixture::{ensure, ensure_eq, zeroed};
use rdma_rw_rs::sys::bindings::{self, ib_qp_attr, IB_WC_RNR_RETRY_EXC_ERR as EXHAUSTED};
use rdma_strict::{Rule, Timing};

use crate::{
    bed::*,
    extra_qp::{Extras, Qp},
    wr::Wr,
};

fn set_rnr(t: &Bed<'_>, rnr_retry: u8, min_rnr_timer: u8) -> Result {
    let mut attr = ib_qp_attr {
        rnr_retry,
        min_rnr_timer,
        ..zeroed()
    };
    t.pair.local.modify(&mut attr, bindings::IB_QP_RNR_RETRY)?;
    t.pair.peer.modify(&mut attr, bindings::IB_QP_MIN_RNR_TIMER)
}

#[kunit_tests(rdma_strict_retries)]
mod tests {
    use super::*;

    #[test]
    fn a_send_waits_for_a_receive_and_holds_up_its_queue() -> Result {
        with(ROCE, |t| {
            set_rnr(t, 7, 1)?;
            t.device.set_timing(Timing::Immediate);
            let posted = t.post(&[Wr::send(t.near(0, 8)), t.write().signalled()])?;
            let counts = t.device.counts();
            ensure_eq!((counts.rnr_naks, counts.work_requests()), (1, 0));
            t.receive(t.far(0, 8))?.succeeds()?;
            ensure_eq!(posted.wait()?, bindings::IB_WC_SUCCESS);
            ensure_eq!(t.device.last_violation(), None);
            Ok(())
        })
    }

    #[test]
    fn rnr_retries_run_out() -> Result {
        with(ROCE, |t| {
            // Three times 163.84 ms.
            set_rnr(t, 3, 28)?;
            let start = Instant::<Monotonic>::now();
            t.breaks(&[Wr::send(t.near(0, 8))], EXHAUSTED, Rule::NoReceive)?;
            ensure!(start.elapsed().as_millis() >= 491);
            Ok(())
        })
    }

    #[test]
    fn iwarp_has_no_rnr_retries() -> Result {
        with(IWARP, |t| {
            set_rnr(t, 7, 1)?;
            t.breaks(&[Wr::send(t.near(0, 8))], EXHAUSTED, Rule::NoReceive)
        })
    }

    #[test]
    fn a_request_waits_for_a_peer_that_is_not_ready() -> Result {
        // A timeout of 0 has no end.
        for timeout in [0, 10] {
            with(ROCE, |t| {
                let (local, peer) = Qp::unconnected(t, Extras::default())?;
                local.receive_from(&peer)?;
                local.move_to(bindings::IB_QPS_RTS)?;
                local.set_timeout(timeout)?;
                t.device.set_timing(Timing::Immediate);
                let written = local.post(t.write())?;
                if timeout == 0 {
                    peer.receive_from(&local)?;
                    written.succeeds()?;
                    ensure!(peer.saw(&[bindings::IB_EVENT_COMM_EST])?);
                } else {
                    ensure_eq!(written.wait()?.status, bindings::IB_WC_RETRY_EXC_ERR);
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
