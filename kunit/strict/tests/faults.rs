// SPDX-License-Identifier: GPL-2.0

//! The fault controls.

use kernel::{dma::DataDirection, prelude::*, sync::Arc};
use rdma_fixture::{ensure, ensure_eq, Mapped, Options, Pair};
use rdma_rw_rs::sys::bindings::{self, IB_WC_SUCCESS as SUCCESS};
use rdma_strict::{Device, Dma, Fault, Timing};

use crate::{bed::*, mr::Mr, wr::Wr};

#[kunit_tests(rdma_strict_faults)]
mod tests {
    use super::*;

    #[test]
    fn each_allocation_can_fail() -> Result {
        let device = Arc::new(Device::new(&ROCE, Dma::Virtual)?, GFP_KERNEL)?;
        // A PD, its key, a CQ and a QP for each side.
        for passes in 0..8 {
            device.fail_after(Fault::Allocation, passes);
            ensure_eq!(Pair::on(&device, &Options::default()).err(), Some(ENOMEM));
            let counts = device.counts();
            ensure_eq!((counts.pds, counts.cqs, counts.qps), (0, 0, 0));
        }
        device.fail_after(Fault::Allocation, 9);
        let pair = Pair::on(&device, &Options::default())?;
        let _first = Mr::new(&pair.local, 1)?;
        ensure_eq!(Mr::new(&pair.local, 1).err(), Some(ENOMEM));
        let _second = Mr::new(&pair.local, 1)?;
        let counts = device.counts();
        ensure_eq!(
            (counts.pds, counts.cqs, counts.qps, counts.mrs),
            (2, 2, 2, 2)
        );
        ensure_eq!(counts.faults, 9);
        Ok(())
    }

    #[test]
    fn mappings_can_fail() -> Result {
        with_options(ROCE, Dma::Iommu, Options::default(), &|t| {
            let mr = Mr::new(&t.pair.local, 1)?;
            t.device.fail_after(Fault::MrMapping, 1);
            t.device.fail_after(Fault::DmaMapping, 1);
            for expected in [None, Some(ENOMEM), None] {
                ensure_eq!(mr.map(&[t.near(0, 8)], 0).err(), expected);
                ensure_eq!(
                    Mapped::new(&t.pair.local, 8, DataDirection::ToDevice).err(),
                    expected
                );
            }
            Ok(())
        })
    }

    #[test]
    fn a_post_can_take_a_prefix() -> Result {
        with(ROCE, |t| {
            t.device.fail_after(Fault::Post, 2);
            let posted = t.post(&[t.write().signalled(); 4])?;
            ensure_eq!(posted.refused, Some((ENOMEM, 2)));
            posted.dones[1].succeeds()?;
            t.device.fail_after(Fault::Post, 0);
            t.device.cancel(Fault::Post);
            t.passes(&[t.write()])?;
            ensure_eq!(t.device.counts().writes, 3);
            Ok(())
        })
    }

    #[test]
    fn a_wr_can_fail_without_effect() -> Result {
        with(ROCE, |t| {
            let mr = Mr::over(&t.pair.local, t.near(0, 8))?;
            t.device.fail_after(Fault::Execution, 1);
            let status = t.run(&[Wr::register(&mr, WRITABLE), Wr::invalidate(mr.key())])?;
            ensure_eq!(
                (status, t.device.counts().exposed_mrs),
                (bindings::IB_WC_GENERAL_ERR, 1)
            );
            Ok(())
        })
    }

    #[test]
    fn a_handler_can_run_before_the_post_returns() -> Result {
        with(ROCE, |t| {
            t.device.set_timing(Timing::BeforePostReturns);
            for round in 1..=3 {
                let posted = t.post(&[t.write().signalled()])?;
                ensure_eq!(posted.dones[0].count(), 1);
                ensure_eq!(t.device.counts().early_completions, round);
            }
            Ok(())
        })
    }

    #[test]
    fn execution_and_completions_can_be_held() -> Result {
        with(ROCE, |t| {
            t.device.set_timing(Timing::Paused);
            t.device.hold_completions(true);
            let posted = t.post(&[t.write().signalled()])?;
            ensure!(!t.agree(0, 0, 64)?);
            t.device.set_timing(Timing::BeforePostReturns);
            ensure!(t.agree(0, 0, 64)?);
            // This post would wait for both handlers, if they could run.
            t.post(&[t.write().signalled()])?;
            ensure_eq!(posted.dones[0].count(), 0);
            t.device.hold_completions(false);
            ensure_eq!(posted.wait()?, SUCCESS);
            Ok(())
        })
    }

    #[test]
    fn everything_can_be_flushed() -> Result {
        with(ROCE, |t| {
            t.device.set_timing(Timing::Paused);
            let (posted, received) = (t.post(&[t.write()])?, t.receive(t.far(0, 8))?);
            t.device.flush();
            ensure_eq!(
                [posted.wait()?, received.wait()?.status],
                [bindings::IB_WC_WR_FLUSH_ERR; 2]
            );
            ensure_eq!(
                (t.device.counts().flushed, t.device.counts().writes),
                (2, 0)
            );
            Ok(())
        })
    }
}
