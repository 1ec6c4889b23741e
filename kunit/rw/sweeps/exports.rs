// SPDX-License-Identifier: GPL-2.0

//! Fails each step of each C export in turn. Afterwards nothing is held, and the next call works.

use crate::{
    bed::*,
    context::*,
    pool::{List, PLAIN},
    signature::{on_integrity_qps, Disk},
};
use kernel::{dma::DataDirection, prelude::*};
use rdma_fixture::{ensure, ensure_eq, piece, Api, Injection, Memory, Options, Piece, Provider};
use rdma_rw_rs::sys::bindings;
use rdma_strict::{Dma, Fault, Profile, Timing};

const SHALLOW: Profile = Profile {
    mr_depth: 2,
    ..Profile::CXGB4
};

fn each_kind(mut test: impl FnMut(&[Piece], (Form, DataDirection)) -> Result) -> Result {
    let gapped = [(0, 128), (1, 0), (2, 128), (3, 128)].map(|(page, len)| piece(page, 64, len));
    for pieces in [&pages::<6>()[..], &gapped] {
        for form in [Form::Sg, Form::Bvec] {
            for direction in [READ, WRITE] {
                test(pieces, (form, direction))
                    .inspect_err(|_| pr_err!("{form:?}, {direction:?}\n"))?;
            }
        }
    }
    Ok(())
}

/// Returns how many init calls failed.
fn sweep_init(bed: &Bed, injection: Injection<'_>) -> Result<u32> {
    let (memory, mut failures) = (Memory::scattered(6)?, 0);
    each_kind(|pieces, how| {
        let transfer = bed.prepare(&memory, pieces, how, (0, None))?;
        let idle = bed.mappings();
        let mut context = Context::new(Api::RUST, &bed.pair.local, how.0, &transfer.bvecs)?;
        Injection::sweep(|passes| {
            let (result, struck) = injection.during(passes, || context.init(transfer.call));
            if result.is_ok() {
                transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?;
                context.destroy_as(transfer.call);
            } else {
                ensure_eq!((result, struck), (Err(ENOMEM), true));
                failures += 1;
            }
            ensure_eq!(
                (context.nr_ops(), bed.mrs_used(), bed.mappings()),
                (0, 0, idle)
            );
            Ok(struck)
        })
        .map(drop)
    })?;
    Ok(failures)
}

#[kunit_tests(faults_exports)]
mod tests {
    use super::*;

    #[test]
    fn each_allocation_of_init() -> Result {
        on_each(representative(), Options::default(), |bed| {
            ensure!(sweep_init(bed, Injection::Allocation)? >= 2);
            Ok(())
        })
    }

    #[test]
    fn each_dma_mapping_of_init() -> Result {
        let providers = [Profile::MLX5, Profile::CXGB4].map(|p| Provider::Strict(p, Dma::Iommu));
        on_each(providers, Options::default(), |bed| {
            ensure!(sweep_init(bed, Injection::Device(bed.device()?, Fault::DmaMapping))? >= 8);
            Ok(())
        })
    }

    #[test]
    fn each_direct_mapping_of_init() -> Result {
        on_strict(Profile::QEDR_ROCE, Dma::Direct, Options::default(), |bed| {
            let device = bed.device()?;
            // Each of the 6 or 3 SGEs fails in turn, and the list is then mapped as a whole.
            let failures = sweep_init(bed, Injection::Device(device, Fault::DmaMapping))?;
            ensure_eq!((failures, device.counts().faults), (0, 4 * (6 + 3)));
            Ok(())
        })
    }

    #[test]
    fn each_mr_mapping_of_init() -> Result {
        let providers = DMAS.map(|dma| Provider::Strict(SHALLOW, dma));
        on_each(providers, Options::default(), |bed| {
            let failures = sweep_init(bed, Injection::Device(bed.device()?, Fault::MrMapping))?;
            ensure!(failures >= 12);
            Ok(())
        })
    }

    #[test]
    fn each_step_of_signature_init() -> Result {
        on_integrity_qps(1, |bed| {
            let device = bed.device()?;
            // dma-direct has its own error for a list that it cannot map.
            let unmappable = match bed.provider {
                Provider::Strict(_, Dma::Direct) => EIO,
                _ => ENOMEM,
            };
            let mut failures = 0;
            for (injection, expected) in [
                (Injection::Allocation, ENOMEM),
                (Injection::Device(device, Fault::DmaMapping), unmappable),
                (Injection::Device(device, Fault::MrMapping), ENOMEM),
            ] {
                Injection::sweep(|passes| {
                    let mut disk = Disk::new(bed, true, READ)?;
                    let idle = bed.mappings();
                    let (result, struck) = injection.during(passes, || disk.init(READ));
                    if let Err(error) = result {
                        ensure_eq!(error, expected);
                        ensure_eq!((bed.mrs_used(), bed.mappings()), (0, idle));
                        failures += 1;
                        disk.init(READ)?;
                    }
                    ensure!(disk.run()?.is_none());
                    disk.is_whole().map(|()| struck)
                })?;
            }
            ensure!(failures >= 1);
            Ok(())
        })
    }

    #[test]
    fn each_position_of_a_post() -> Result {
        let memory = Memory::scattered(6)?;
        let providers = [Profile::MLX5, SHALLOW].map(|p| Provider::Strict(p, Dma::Direct));
        on_each(providers, with_sges(2), |bed| {
            // So that the start of a chain is over before the test changes its bytes.
            bed.device()?.set_timing(Timing::Immediate);
            let injection = Injection::Device(bed.device()?, Fault::Post);
            each_kind(|pieces, how| {
                let transfer = bed.prepare(&memory, pieces, how, (0, None))?;
                let positions = Injection::sweep(|passes| {
                    let (context, _) = transfer.init()?;
                    let post = || context.post(bed.done.cqe());
                    let (posted, struck) = injection.during(passes, post);
                    if struck {
                        ensure_eq!(posted, Err::<(), _>(ENOMEM));
                    } else {
                        bed.complete(posted)?;
                    }
                    transfer.verify(|| bed.complete(post())).map(|()| struck)
                })?;
                ensure!(positions >= 2);
                Ok(())
            })
        })
    }

    #[test]
    fn each_request_of_a_chain() -> Result {
        let (memory, pieces) = (Memory::scattered(4)?, pages::<4>());
        for (form, direction) in [(Form::Sg, READ), (Form::Bvec, WRITE)] {
            let positions = Injection::sweep(|passes| {
                let bed = Bed::new(Provider::Strict(SHALLOW, Dma::Direct), with_sges(2))?;
                let transfer = bed.prepare(&memory, &pieces, (form, direction), (0, None))?;
                let idle = bed.mappings();
                let (context, _) = transfer.init()?;
                let injection = Injection::Device(bed.device()?, Fault::Execution);
                let (completion, struck) = injection.during(passes, || {
                    context.post(bed.done.cqe()).and_then(|()| bed.done.wait())
                });
                ensure_eq!(completion?.status != bindings::IB_WC_SUCCESS, struck);
                drop(context);
                ensure_eq!(
                    (bed.done.count(), bed.mrs_used(), bed.mappings()),
                    (1, 0, idle)
                );
                Ok(struck)
            })?;
            ensure!(positions >= 2);
        }
        Ok(())
    }

    #[test]
    fn each_allocation_of_a_pool() -> Result {
        // siw_alloc_mr() leaks its page list if a later allocation fails, whoever calls it.
        let providers = representative().filter(|provider| !matches!(provider, Provider::Siw));
        on_each(providers, Options::default(), |bed| {
            let (list, mut failures) = (List::new(bed)?, 0);
            Injection::sweep(|passes| {
                list.init(Api::RUST, 1, PLAIN)?;
                let grow = || list.init(Api::RUST, 2, PLAIN);
                let (grown, struck) = Injection::Allocation.during(passes, grow);
                if grown.is_err() {
                    failures += 1;
                    list.has::<1>(Api::RUST, Api::RUST)?;
                    grow()?;
                }
                list.has::<3>(Api::RUST, Api::RUST)?;
                list.destroy(Api::RUST);
                Ok(struck)
            })?;
            ensure!(failures >= 2);
            Ok(())
        })
    }
}
