// SPDX-License-Identifier: GPL-2.0

//! SRQs.

use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::sys::bindings;
use rdma_strict::{Profile, Rule, Timing};

use crate::{
    bed::*,
    extra_qp::{Extras, Qp, Srq},
    wr::Wr,
};

fn connected<'a>(t: &Bed<'a>, srq: &'a Srq<'a>) -> Result<(Qp<'a>, Qp<'a>)> {
    let extras = Extras {
        srq: Some(srq),
        ..Extras::default()
    };
    Qp::connected(t, extras)
}

#[kunit_tests(rdma_strict_shared_receives)]
mod tests {
    use super::*;

    #[test]
    fn an_srq_cannot_exceed_the_profile() -> Result {
        with(ROCE, |t| {
            for (wrs, sges) in [(0, 1), (32768, 1), (1, 5)] {
                ensure_eq!(Srq::new(t, wrs, sges).err(), Some(EINVAL));
            }
            let srq = Srq::new(t, 32767, 4)?;
            ensure_eq!(t.device.counts().srqs, 1);
            drop(srq);
            ensure_eq!(t.device.counts().srqs, 0);
            Ok(())
        })?;
        with(Profile::CXGB4, |t| {
            ensure_eq!(Srq::new(t, 1, 1).err(), Some(EOPNOTSUPP));
            Ok(())
        })
    }

    #[test]
    fn qps_take_its_receives_in_order_and_leave_the_rest() -> Result {
        with(ROCE, |t| {
            let srq = Srq::new(t, 2, 1)?;
            let (first, second) = (connected(t, &srq)?, connected(t, &srq)?);
            let received = [srq.receive(&[t.far(0, 8)])?, srq.receive(&[t.far(8, 8)])?];
            second.0.post(Wr::send(t.near(100, 8)))?.succeeds()?;
            received[0].succeeds()?;
            second.1.drain();
            ensure!(second.1.saw(&[bindings::IB_EVENT_QP_LAST_WQE_REACHED])?);
            first.0.post(Wr::send(t.near(200, 8)))?.succeeds()?;
            received[1].succeeds()?;
            ensure!(t.agree(100, 0, 8)? && t.agree(200, 8, 8)?);

            let status = first.0.post(Wr::send(t.near(0, 8)))?.wait()?.status;
            ensure_eq!(status, bindings::IB_WC_RNR_RETRY_EXC_ERR);
            Ok(())
        })
    }

    #[test]
    fn a_slot_is_free_once_its_completion_is_polled() -> Result {
        with(ROCE, |t| {
            let srq = Srq::new(t, 1, 1)?;
            let (local, _peer) = connected(t, &srq)?;
            let received = srq.receive(&[t.far(0, 8)])?;
            t.device.set_timing(Timing::Immediate);
            t.device.hold_completions(true);
            local.post(Wr::send(t.near(0, 8)))?;
            ensure_eq!(srq.receive(&[t.far(0, 8)]).err(), Some(ENOMEM));
            ensure_eq!(t.device.last_violation(), Some(Rule::ReceiveQueueFull));
            t.device.hold_completions(false);
            received.succeeds()?;
            srq.receive(&[t.far(0, 8)]).map(drop)
        })
    }

    #[test]
    fn a_receive_must_fit_and_go_to_the_srq() -> Result {
        with(ROCE, |t| {
            let srq = Srq::new(t, 1, 1)?;
            let (_local, peer) = connected(t, &srq)?;
            ensure_eq!(srq.receive(&[t.far(0, 8); 2]).err(), Some(EINVAL));
            ensure_eq!(t.device.last_violation(), Some(Rule::SgeCount));
            ensure_eq!(peer.receive(t.far(0, 8)).err(), Some(EINVAL));
            ensure_eq!(t.device.last_violation(), Some(Rule::ReceiveBesideSrq));
            Ok(())
        })
    }

    #[test]
    fn a_qp_is_drained_before_it_is_destroyed() -> Result {
        for (drains, rule) in [(true, None), (false, Some(Rule::SrqReceiveLost))] {
            with(ROCE, |t| {
                let srq = Srq::new(t, 1, 1)?;
                let (local, peer) = connected(t, &srq)?;
                srq.receive(&[t.far(0, 8)])?;
                t.device.set_timing(Timing::Immediate);
                t.device.hold_completions(!drains);
                local.post(Wr::send(t.near(0, 8)))?;
                if drains {
                    peer.drain();
                }
                drop(peer);
                ensure_eq!(t.device.last_violation(), rule);
                srq.receive(&[t.far(0, 8)]).map(drop)
            })?;
        }
        Ok(())
    }
}
