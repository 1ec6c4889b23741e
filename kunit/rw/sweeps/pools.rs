// SPDX-License-Identifier: GPL-2.0

//! Fails each allocation of QP set-up and of growth in turn, and races QPs with the timer that
//! shrinks their pools. The script has that timer run at every tick.

use crate::{
    bed::*,
    context::*,
    growth::*,
    pool::{List, PLAIN},
    signature::Disk,
};
use kernel::{
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use rdma_fixture::{ensure, ensure_eq, eventually, Api, Injection, Memory, Pair, Provider};
use rdma_strict::{Device, Dma, Fault, Profile};

fn await_mrs(bed: &Bed, count: u64) -> Result {
    let device = bed.device()?;
    eventually(|| device.counts().mrs == count)
}

/// Returns how many set-ups failed.
fn sweep_set_up(
    device: &Device,
    injection: Injection<'_>,
    set_up: impl Fn() -> Result<Pair>,
) -> Result<u32> {
    let mut failures = 0;
    Injection::sweep(|passes| {
        let (pair, struck) = injection.during(passes, &set_up);
        ensure!(struck || pair.is_ok());
        failures += u32::from(pair.is_err());
        drop(pair);
        let counts = device.counts();
        ensure_eq!((counts.qps, counts.mrs, counts.pds), (0, 0, 0));
        Ok(struck)
    })?;
    Ok(failures)
}

#[kunit_tests(faults_pools)]
mod tests {
    use super::*;

    #[test]
    fn each_allocation_of_qp_set_up() -> Result {
        for (profile, options) in [
            (Profile::CXGB4, growing(2)),
            (Profile::MLX5, with_integrity(2)),
        ] {
            let device = Arc::new(Device::new(&profile, Dma::Virtual)?, GFP_KERNEL)?;
            let set_up = || Pair::unconnected(&device, &options);
            let faults = Injection::Device(&device, Fault::Allocation);
            ensure!(sweep_set_up(&device, faults, set_up)? >= 9);
            ensure!(sweep_set_up(&device, Injection::Allocation, set_up)? >= 6);
        }
        Ok(())
    }

    #[test]
    fn each_allocation_of_set_up_through_rdma_cm() -> Result {
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Virtual, c"strict-net")?;
        let faults = Injection::Device(&device, Fault::Allocation);
        let set_up = || Pair::through_cm([192, 0, 2, 3], &growing(2));
        ensure!(sweep_set_up(&device, faults, set_up)? >= 9);
        Ok(())
    }

    #[test]
    fn each_allocation_of_growth() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<5>());
        on_strict(Profile::CXGB4, Dma::Direct, growing(2), |bed| {
            let transfer = bed.prepare(&memory, &pieces, (Form::Sg, READ), (0, None))?;
            let faults = Injection::Device(bed.device()?, Fault::Allocation);
            for injection in [faults, Injection::Allocation] {
                let mut short_of_mrs = 0;
                Injection::sweep(|passes| {
                    await_mrs(bed, 2)?;
                    let (result, struck) = injection.during(passes, || transfer.init());
                    if let Err(error) = result.map(drop) {
                        ensure!(struck && matches!(error, EAGAIN | ENOMEM));
                        short_of_mrs += u32::from(error == EAGAIN);
                    }
                    ensure_eq!((bed.mrs_used(), transfer.run()?.mrs), (0, 5));
                    Ok(struck)
                })?;
                ensure!(short_of_mrs >= 3);
            }
            Ok(())
        })
    }

    #[test]
    fn each_allocation_of_integrity_growth() -> Result {
        on_strict(Profile::MLX5, Dma::Direct, with_integrity(2), |bed| {
            let mut first = Disk::new(bed, true, READ)?;
            first.init(READ)?;
            let faults = Injection::Device(bed.device()?, Fault::Allocation);
            for injection in [faults, Injection::Allocation] {
                let mut short_of_mrs = 0;
                Injection::sweep(|passes| {
                    await_mrs(bed, 1)?;
                    let mut disk = Disk::new(bed, true, READ)?;
                    let (result, struck) = injection.during(passes, || disk.init(READ));
                    if let Err(error) = result {
                        short_of_mrs += u32::from(error == EAGAIN);
                        disk.init(READ)?;
                    }
                    ensure!(disk.run()?.is_none());
                    disk.is_whole().map(|()| struck)
                })?;
                ensure!(short_of_mrs >= 1);
            }
            Ok(())
        })
    }

    #[test]
    fn only_idle_mrs_beyond_the_reserve_are_freed() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<30>());
        on_strict(Profile::CXGB4, Dma::Direct, growing(16), |bed| {
            let transfer = bed.prepare(&memory, &pieces[..20], (Form::Sg, READ), (0, None))?;
            let (busy, _) = transfer.init()?;
            drop(hold(bed, &memory, &pieces)?);
            await_mrs(bed, 20)?;
            transfer.verify(|| bed.complete(busy.post(bed.done.cqe())))?;
            drop(busy);
            await_mrs(bed, RESERVE)
        })
    }

    #[test]
    fn a_promise_is_backed_while_other_users_fill_the_device() -> Result {
        on_strict(SMALL, Dma::Virtual, growing(16), |bed| {
            let others = List::new(bed)?;
            others.init(Api::C, 32, PLAIN)?;
            await_mrs(bed, 32 + 16)?;
            drop(others);
            await_mrs(bed, RESERVE)
        })
    }

    #[test]
    fn transfers_and_destruction_race_with_the_timer() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<24>());
        let strict = Provider::Strict(Profile::CXGB4, Dma::Virtual);
        for (provider, rounds) in [(strict, 40), (Provider::Siw, 4)] {
            for round in 0..rounds {
                on_each([provider], growing(2), |bed| {
                    for count in [24, 12] {
                        bed.moves(&memory, &pieces[..count], (Form::Bvec, READ), 0)?;
                        // Spread over the two ticks in which MRs are parked and then freed.
                        fsleep(Delta::from_micros(round * 12_000 / rounds));
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}
