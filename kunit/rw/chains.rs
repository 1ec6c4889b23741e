// SPDX-License-Identifier: GPL-2.0

//! What consumers do with a chain: drop it, post it again, link it on, and destroy it wrongly.

use crate::{bed::*, context::*};
use core::ptr;
use kernel::{interrupt::local_interrupt_disable, prelude::*};
use rdma_fixture::{ensure, ensure_eq, piece, Api, Memory, Options, Provider};
use rdma_rw_rs::sys::bindings;
use rdma_strict::{Dma, Fault, Profile};

const NULL: *mut bindings::ib_send_wr = ptr::null_mut();

const MLX5: Provider = Provider::Strict(Profile::MLX5, Dma::Virtual);
const CXGB4: Provider = Provider::Strict(Profile::CXGB4, Dma::Virtual);

#[derive(Clone, Copy, Debug)]
enum Use {
    Unasked,
    Abandoned,
    PostedByConsumer,
    PostedByLibrary,
}

const USES: [Use; 4] = [
    Use::Unasked,
    Use::Abandoned,
    Use::PostedByConsumer,
    Use::PostedByLibrary,
];

fn apply(
    bed: &Bed,
    transfer: &Transfer<'_>,
    (context, promised): &(Context<'_>, u32),
    how: Use,
) -> Result {
    let executed = || {
        bed.pair
            .strict()
            .map_or(0, |device| device.counts().work_requests())
    };
    let before = executed();
    match how {
        Use::Unasked => (),
        Use::Abandoned => ensure!(context.wrs(bed.done.cqe(), NULL).len() <= *promised),
        Use::PostedByConsumer => transfer.verify(|| bed.run(context.wrs(bed.done.cqe(), NULL)))?,
        Use::PostedByLibrary => transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?,
    }
    ensure!(executed() - before <= u64::from(*promised), "{how:?}");
    Ok(())
}

#[kunit_tests(rdma_rw_chains)]
mod tests {
    use super::*;

    /// One MR serves every pair of uses, so that each finds what the one before left.
    #[test]
    fn an_mr_survives_any_fate_of_its_last_chain() -> Result {
        let (memory, pieces) = (Memory::scattered(4)?, pages::<4>());
        on_each(
            [Provider::Rxe, Provider::Siw, MLX5, CXGB4],
            with_mrs(1),
            |bed| {
                let prepare =
                    |direction| bed.prepare(&memory, &pieces, (Form::Sg, direction), (3900, None));
                let transfers = [prepare(READ)?, prepare(WRITE)?];
                let steps = || {
                    transfers
                        .iter()
                        .flat_map(|transfer| USES.map(|how| (transfer, how)))
                };
                for pair in steps().flat_map(|first| steps().map(move |second| [first, second])) {
                    for (transfer, how) in pair {
                        apply(bed, transfer, &transfer.init()?, how)?;
                    }
                }
                Ok(())
            },
        )
    }

    #[test]
    fn a_context_can_be_posted_again_and_again() -> Result {
        let memory = Memory::scattered(4)?;
        let lists = [&pages::<4>()[..], &[piece(0, 0, 512), piece(1, 8, 512)]];
        on_each(representative(), Options::default(), |bed| {
            for (pieces, direction) in lists
                .into_iter()
                .flat_map(|list| [(list, READ), (list, WRITE)])
            {
                let transfer = bed.prepare(&memory, pieces, (Form::Sg, direction), (0, None))?;
                let context = transfer.init()?;
                for how in Iterator::chain(USES.into_iter().rev(), USES) {
                    apply(bed, &transfer, &context, how)?;
                }
            }
            Ok(())
        })
    }

    #[test]
    fn a_post_that_the_device_cut_short_can_be_repeated() -> Result {
        let memory = Memory::scattered(2)?;
        let pieces = [piece(0, 0, 512), piece(1, 8, 512)];
        on_strict(Profile::CXGB4, Dma::Virtual, with_mrs(2), |bed| {
            let prepare =
                |direction| bed.prepare(&memory, &pieces, (Form::Sg, direction), (0, None));
            let (read, write) = (prepare(READ)?, prepare(WRITE)?);
            for accepted in 0..if forced() { 6 } else { 4 } {
                // Under `force_mr` this leaves the MRs valid, so that the READ has LOCAL_INVs.
                write.run()?;
                let (context, _) = read.init()?;
                bed.device()?.fail_after(Fault::Post, accepted);
                ensure_eq!(context.post(bed.done.cqe()), Err::<(), _>(ENOMEM));
                read.verify(|| bed.complete(context.post(bed.done.cqe())))?;
            }
            Ok(())
        })
    }

    #[test]
    fn a_link_does_not_outlast_its_call() -> Result {
        let (memory, pieces) = (Memory::scattered(7)?, pages::<7>());
        on_each([Provider::Rxe, Provider::Siw], with_sges(2), |bed| {
            for count in [1, 7] {
                let transfer =
                    bed.prepare(&memory, &pieces[..count], (Form::Sg, READ), (0, None))?;
                let (context, promised) = transfer.init()?;
                // srpt passes a request that it has not filled in yet, so it must not be read.
                context.wrs(bed.done.cqe(), ptr::dangling_mut());
                let chain = context.wrs(bed.done.cqe(), NULL);
                ensure!(chain.len() <= promised);
                transfer.verify(|| bed.run(chain))?;

                // svcrdma passes a cqe along with the link.
                let mut next = rdma_fixture::zeroed::<bindings::ib_send_wr>();
                next.opcode = bindings::IB_WR_SEND;
                let chain = context.wrs(bed.done.cqe(), &mut next);
                ensure_eq!(
                    chain.iter().last().map(|wr| wr.opcode),
                    Some(bindings::IB_WR_SEND)
                );
                ensure!(chain.iter().all(|wr| !wr.signalled && wr.cqe == 0));
            }
            Ok(())
        })
    }

    #[test]
    fn only_an_iwarp_read_opens_memory_to_the_peer() -> Result {
        let memory = Memory::scattered(4)?;
        let bvecs = memory.bvecs(&pages::<4>())?;
        on_each([Provider::Siw, MLX5, CXGB4], Options::default(), |bed| {
            for direction in [READ, WRITE] {
                let (context, _) = bed.live(&bvecs, Call::whole(&bvecs, Form::Sg, direction))?;
                let register = context
                    .wrs(bed.done.cqe(), NULL)
                    .find(bindings::IB_WR_REG_MR);
                let access = match (direction, bed.provider.is_iwarp()) {
                    (READ, true) => {
                        Some(bindings::IB_ACCESS_LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_WRITE)
                    }
                    (READ, false) => Some(bindings::IB_ACCESS_LOCAL_WRITE),
                    _ => forced().then_some(0),
                };
                ensure_eq!(register.ok().map(|wr| wr.access), access);
            }
            Ok(())
        })
    }

    #[test]
    fn an_iwarp_read_invalidates_the_new_key_that_it_registered() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, pages::<1>());
        on_each([Provider::Siw, CXGB4], with_mrs(1), |bed| {
            let transfer = bed.prepare(&memory, &pieces, (Form::Sg, READ), (0, None))?;
            let mut previous = 0;
            for _ in 0..3 {
                let (context, _) = transfer.init()?;
                bed.complete(context.post(bed.done.cqe()))?;
                let chain = context.wrs(bed.done.cqe(), NULL);
                let key = chain.find(bindings::IB_WR_REG_MR)?.key;
                let read = chain.find(bindings::IB_WR_RDMA_READ_WITH_INV)?;
                ensure_eq!((read.key, read.invalidated_key), (key, key));
                // One step for the post, and unless WRITEs share the MR, one for `_wrs`.
                let step = (key as u8).wrapping_sub(previous as u8);
                ensure!(previous == 0 || step == if forced() { 1 } else { 2 });
                previous = key;
            }
            Ok(())
        })
    }

    #[test]
    fn a_context_knows_how_to_destroy_itself() -> Result {
        let memory = Memory::scattered(6)?;
        let gapped = [0, 1, 2].map(|page| piece(page, 64, 128));
        on_each(representative(), Options::default(), |bed| {
            for pieces in [&pages::<6>()[..1], &pages::<6>(), &gapped] {
                let bvecs = memory.bvecs(pieces)?;
                for (form, wrong) in [
                    (Form::Sg, Form::Bvec),
                    (Form::Bvec, Form::Sg),
                    (Form::Bvec, Form::Bvec),
                ] {
                    let call = Call::whole(&bvecs, form, READ);
                    let (mut context, _) = bed.live(&bvecs, call)?;
                    for _twice in 0..2 {
                        context.destroy_as(Call {
                            form: wrong,
                            count: 99,
                            direction: WRITE,
                            ..call
                        });
                        ensure_eq!(context.nr_ops(), 0);
                        bed.is_clean()?;
                    }
                    ensure!(context.wrs(bed.done.cqe(), NULL).0.is_null());
                    ensure_eq!(context.post(bed.done.cqe()), Err::<(), _>(EINVAL));
                }
            }
            Ok(())
        })
    }

    #[test]
    fn a_post_that_could_never_complete_is_refused() -> Result {
        let memory = Memory::scattered(1)?;
        let bvecs = memory.bvecs(&pages::<1>())?;
        on_strict(Profile::CXGB4, Dma::Virtual, Options::default(), |bed| {
            let (context, _) = bed.live(&bvecs, Call::whole(&bvecs, Form::Sg, READ))?;
            ensure_eq!(context.post(ptr::null_mut()), Err::<(), _>(EINVAL));
            Ok(())
        })
    }

    /// The debug kernel reports a call that could sleep here.
    #[test]
    fn everything_after_init_works_with_interrupts_off() -> Result {
        let (memory, pieces) = (Memory::scattered(6)?, pages::<6>());
        on_each(representative(), Options::default(), |bed| {
            for how in every_way() {
                let transfer = bed.prepare(&memory, &pieces, how, (0, None))?;
                let mut context = Context::new(Api::RUST, &bed.pair.local, how.0, &transfer.bvecs)?;
                context.init(transfer.call)?;
                transfer.verify(|| {
                    let interrupts_off = local_interrupt_disable();
                    context.wrs(bed.done.cqe(), NULL);
                    // A post on rxe or siw would test the driver, not the library.
                    let posted = bed.pair.strict().map(|_| context.post(bed.done.cqe()));
                    drop(interrupts_off);
                    bed.complete(posted.unwrap_or_else(|| context.post(bed.done.cqe())))
                })?;
                let _interrupts_off = local_interrupt_disable();
                context.destroy_as(transfer.call);
            }
            Ok(())
        })
    }
}
