// SPDX-License-Identifier: GPL-2.0

//! Shortages and faults during init.

use crate::{bed::*, context::*};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, piece, Api, Memory, Options, Provider};
use rdma_strict::{Dma, Fault, Profile};

/// Runs `action` with this task's `nth` slab allocation failing. Also says whether it came to that.
pub(crate) fn failing_allocation<T>(nth: u32, action: impl FnOnce() -> T) -> (T, bool) {
    // SAFETY: Only the current task uses its own countdown.
    let swap = |value| unsafe { (&raw mut (*current!().as_ptr()).fail_nth).replace(value) };
    swap(nth);
    let result = action();
    (result, swap(0) == 0)
}

/// Fails each step of an init in turn, until one finds nothing left to fail. Returns how many
/// failed. After each, nothing is held and the same storage still serves.
fn sweep(
    bed: &Bed,
    attempt: impl Fn(u32, &mut Context<'_>, Call) -> Result<(Result<u32>, bool)>,
) -> Result<u32> {
    let memory = Memory::scattered(6)?;
    let gapped = [
        piece(0, 64, 128),
        piece(1, 0, 0),
        piece(2, 64, 128),
        piece(3, 64, 128),
    ];
    let mut failures = 0;
    for pieces in [&pages::<6>()[..], &gapped] {
        for how in [Form::Sg, Form::Bvec]
            .into_iter()
            .flat_map(|form| [(form, READ), (form, WRITE)])
        {
            let transfer = bed.prepare(&memory, pieces, how, (0, None))?;
            let mappings = || bed.pair.strict().map(|device| device.counts().mappings);
            let idle = mappings();
            let mut context = Context::new(Api::RUST, &bed.pair.local, how.0, &transfer.bvecs)?;
            for passes in 0.. {
                let (result, struck) = attempt(passes, &mut context, transfer.call)?;
                if result.is_ok() {
                    transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?;
                    context.destroy_as(transfer.call);
                } else {
                    ensure_eq!((result, struck), (Err(ENOMEM), true), "{how:?}");
                    failures += 1;
                }
                ensure_eq!(
                    (context.nr_ops(), bed.mrs_used(), mappings()),
                    (0, 0, idle),
                    "{how:?}"
                );
                if !struck {
                    break;
                }
            }
        }
    }
    Ok(failures)
}

fn sweep_device(bed: &Bed, fault: Fault) -> Result<u32> {
    sweep(bed, |passes, context, call| {
        let device = bed.device()?;
        let before = device.counts().faults;
        device.fail_after(fault, passes);
        let result = context.init(call);
        device.cancel(fault);
        Ok((result, device.counts().faults > before))
    })
}

#[kunit_tests(rdma_rw_failures)]
mod tests {
    use super::*;

    #[test]
    fn each_allocation_fails_in_turn() -> Result {
        on_each(representative(), Options::default(), |bed| {
            let attempt = |passes, context: &mut Context<'_>, call| {
                Ok(failing_allocation(passes + 1, || context.init(call)))
            };
            ensure!(sweep(bed, attempt)? >= 4);
            Ok(())
        })
    }

    #[test]
    fn each_dma_mapping_fails_in_turn() -> Result {
        let providers =
            [Profile::MLX5, Profile::CXGB4].map(|profile| Provider::Strict(profile, Dma::Iommu));
        on_each(providers, Options::default(), |bed| {
            ensure!(sweep_device(bed, Fault::DmaMapping)? >= 8);
            Ok(())
        })
    }

    /// The first refusal looks like an MR that counts pages, so the library tries once more.
    #[test]
    fn each_mr_mapping_fails_in_turn() -> Result {
        let shallow = Profile {
            mr_depth: 2,
            ..Profile::CXGB4
        };
        on_each(
            DMAS.map(|dma| Provider::Strict(shallow, dma)),
            Options::default(),
            |bed| {
                let failures = sweep_device(bed, Fault::MrMapping)?;
                ensure!(bed.device()?.counts().faults >= 12);
                ensure!(failures > 0 || !matches!(bed.provider, Provider::Strict(_, Dma::Iommu)));
                Ok(())
            },
        )
    }

    #[test]
    fn a_busy_pool_means_later() -> Result {
        let memory = Memory::scattered(4)?;
        let [a, b, c, d] = pages::<4>().map(|piece| memory.bvec(piece));
        let (a, b, gapped) = (
            [a?],
            [b?],
            [c?, d?].map(|bvec| rdma_rw_rs::bindings::bio_vec {
                bv_len: 512,
                ..bvec
            }),
        );
        let providers = representative().filter(|provider| provider.is_iwarp() || forced());
        on_each(providers, with_mrs(2), |bed| {
            for form in FORMS {
                let first = bed.live(&a, Call::whole(&a, form, READ))?;
                // It gets one of the two that it needs, and must give that back.
                bed.refuses(&gapped, Call::whole(&gapped, form, READ), EAGAIN)?;
                let second = bed.live(&b, Call::whole(&b, form, READ))?;
                bed.refuses(&gapped[..1], Call::whole(&gapped[..1], form, READ), EAGAIN)?;
                drop((first, second));
                bed.live(&gapped, Call::whole(&gapped, form, READ))?;
            }
            Ok(())
        })
    }

    #[test]
    fn a_pool_that_is_too_small_means_never() -> Result {
        let memory = Memory::scattered(4)?;
        let bvecs = memory.bvecs(&[0, 1, 2, 3].map(|page| piece(page, 0, 512)))?;
        let (one, three) = bvecs.split_at(1);
        for size in [0, 2] {
            let providers = representative().filter(|provider| provider.is_iwarp() || forced());
            on_each(providers, with_mrs(size), |bed| {
                bed.refuses(three, Call::whole(three, Form::Sg, READ), E2BIG)?;
                let _busy = bed.live(one, Call::whole(one, Form::Sg, READ));
                bed.refuses(three, Call::whole(three, Form::Bvec, READ), E2BIG)
            })?;
        }
        Ok(())
    }

    #[test]
    fn an_optional_mr_gives_way_to_sges() -> Result {
        let memory = Memory::scattered(8)?;
        let (bvecs, pieces) = (memory.bvecs(&pages::<8>())?, pages::<8>());
        let gapped = [4, 5, 6, 7].map(|page| piece(page, 0, 512));
        let options = Options {
            max_send_sge: Some(3),
            ..with_mrs(1)
        };
        on_strict(Profile::MLX5, Dma::Direct, options, |bed| {
            let held = bed.live(&bvecs[..4], Call::whole(&bvecs[..4], Form::Sg, READ))?;
            ensure_eq!(bed.mrs_used(), 1);
            let second = bed.prepare(&memory, &pieces[4..], (Form::Sg, READ), (0, None))?;
            if forced() {
                return bed.refuses(&second.bvecs, second.call, EAGAIN);
            }
            ensure_eq!(second.init()?.1, 2);
            ensure_eq!(
                second.run()?,
                Cost {
                    transfers: 2,
                    sges: 4,
                    mrs: 0
                }
            );
            drop(held);
            ensure_eq!(bed.moves(&memory, &gapped, (Form::Sg, READ), 0)?.mrs, 0);
            Ok(())
        })
    }
}
