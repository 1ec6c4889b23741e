// SPDX-License-Identifier: GPL-2.0

//! What the drivers of real adapters do, and rxe and siw do not.

use crate::{bed::*, context::*};
use core::ptr;
use kernel::{interrupt::local_interrupt_disable, prelude::*, sizes::SZ_16M};
use rdma_fixture::{ensure, ensure_eq, piece, zeroed, Memory, Options, Piece, Provider};
use rdma_rw_rs::sys::bindings::{self, bio_vec, ib_send_wr};
use rdma_strict::{Dma, Fault, Profile, Timing};

const NULL: *mut ib_send_wr = ptr::null_mut();

/// Two MRs' worth.
const GAPPED: [Piece; 2] = [piece(0, 0, 512), piece(1, 8, 512)];

/// The chain moves `bytes` to consecutive remote addresses, at most `max_message` at a time.
fn is_split(bed: &Bed, bvecs: &[bio_vec], bytes: u64, max_message: u32) -> Result {
    for (form, direction) in [(Form::Sg, READ), (Form::Bvec, WRITE)] {
        let (context, promised) = bed.live(bvecs, Call::whole(bvecs, form, direction))?;
        let (chain, mut done) = (context.wrs(bed.done.cqe(), NULL), 0);
        for wr in chain.iter().filter(|wr| wr.sges > 0) {
            ensure!(
                wr.bytes <= max_message.into() && wr.remote_addr == done,
                "{wr:?}"
            );
            done += wr.bytes;
        }
        ensure!(done == bytes && chain.len() <= promised);
    }
    Ok(())
}

#[kunit_tests(rdma_rw_adapters)]
mod tests {
    use super::*;

    #[test]
    fn mapping_an_mr_may_sleep() -> Result {
        let memory = Memory::scattered(2)?;
        let profile = Profile {
            map_sleeps: true,
            ..Profile::CXGB4
        };
        on_each(
            DMAS.map(|dma| Provider::Strict(profile, dma)),
            Options::default(),
            |bed| {
                FORMS
                    .into_iter()
                    .try_for_each(|form| bed.moves(&memory, &GAPPED, (form, READ), 0).map(drop))
            },
        )
    }

    #[test]
    fn a_page_list_that_a_post_consumes_is_loaded_again() -> Result {
        let (memory, mut pieces) = (Memory::scattered(42)?, whole_pages(42)?);
        // Forty pages, and after a gap a second MR.
        pieces[40].offset = 8;
        pieces[40].len -= 8;
        on_each(
            DMAS.map(|dma| Provider::Strict(Profile::CXGB4_DSGL, dma)),
            Options::default(),
            |bed| {
                let transfer = bed.prepare(&memory, &pieces, (Form::Sg, READ), (100, None))?;
                let (context, _) = transfer.init()?;
                transfer.verify(|| bed.run(context.wrs(bed.done.cqe(), NULL)))?;
                transfer.verify(|| {
                    let interrupts_off = local_interrupt_disable();
                    let posted = context.post(bed.done.cqe());
                    drop(interrupts_off);
                    bed.complete(posted)
                })
            },
        )
    }

    #[test]
    fn such_a_list_is_left_alone_after_a_post_that_was_cut_short() -> Result {
        let memory = Memory::scattered(2)?;
        on_strict(Profile::CXGB4_DSGL, Dma::Direct, with_mrs(2), |bed| {
            let transfer = bed.prepare(&memory, &GAPPED, (Form::Sg, READ), (0, None))?;
            let (context, _) = transfer.init()?;
            // Of a post that is refused outright, nothing is left in the device.
            bed.device()?.fail_after(Fault::Post, 0);
            ensure_eq!(context.post(bed.done.cqe()), Err::<(), _>(ENOMEM));
            transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?;

            bed.device()?.set_timing(Timing::Paused);
            bed.device()?.fail_after(Fault::Post, 1);
            ensure_eq!(context.post(bed.done.cqe()), Err::<(), _>(ENOMEM));
            ensure_eq!(context.post(bed.done.cqe()), Err::<(), _>(EINVAL));
            bed.device()?.set_timing(Timing::Immediate);
            drop(context);
            let (context, _) = transfer.init()?;
            transfer.verify(|| bed.complete(context.post(bed.done.cqe())))
        })
    }

    #[test]
    fn an_mr_is_usable_wherever_a_post_stopped() -> Result {
        let memory = Memory::scattered(2)?;
        let providers = [Profile::ERDMA, Profile::CXGB4].map(|p| Provider::Strict(p, Dma::Direct));
        on_each(providers, with_mrs(2), |bed| {
            let device = bed.device()?;
            device.set_timing(Timing::Immediate);
            let transfer = bed.prepare(&memory, &GAPPED, (Form::Sg, READ), (0, None))?;
            // A request of the consumer's own, which the device never gets to.
            let mut own = zeroed::<ib_send_wr>();
            own.opcode = bindings::IB_WR_SEND;
            for (next, positions) in [(NULL, 4), (&raw mut own, 5)] {
                for accepted in 0..positions {
                    let (context, _) = transfer.init()?;
                    device.fail_after(Fault::Post, accepted);
                    ensure_eq!(
                        context.post_linked(bed.done.cqe(), next),
                        Err::<(), _>(ENOMEM)
                    );
                    drop(context);
                    let (context, _) = transfer.init()?;
                    transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?;
                    ensure_eq!(device.counts().exposed_mrs, 0);
                }
            }
            Ok(())
        })
    }

    #[test]
    fn an_unknown_driver_is_not_trusted_to_say_where() -> Result {
        let memory = Memory::scattered(2)?;
        let profile = Profile {
            driver_id: bindings::RDMA_DRIVER_UNKNOWN,
            ..Profile::ERDMA
        };
        let bed = Bed::new(Provider::Strict(profile, Dma::Direct), with_mrs(2))?;
        let transfer = bed.prepare(&memory, &GAPPED, (Form::Sg, READ), (0, None))?;
        let (context, _) = transfer.init()?;
        bed.device()?.set_timing(Timing::Immediate);
        bed.device()?.fail_after(Fault::Post, 3);
        ensure_eq!(context.post(bed.done.cqe()), Err::<(), _>(ENOMEM));
        drop(context);
        let (context, _) = transfer.init()?;
        let chain = context.wrs(bed.done.cqe(), NULL);
        ensure_eq!(
            chain
                .iter()
                .filter(|wr| wr.opcode == bindings::IB_WR_LOCAL_INV)
                .count(),
            2
        );
        Ok(())
    }

    #[test]
    fn the_count_covers_a_post_after_one_that_was_refused() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, pages::<1>());
        on_strict(Profile::CXGB4, Dma::Direct, with_mrs(1), |bed| {
            let device = bed.device()?;
            device.set_timing(Timing::Immediate);
            let transfer = bed.prepare(&memory, &pieces, (Form::Sg, READ), (0, None))?;
            let (context, promised) = transfer.init()?;
            device.fail_after(Fault::Post, 1);
            ensure_eq!(context.post(bed.done.cqe()), Err::<(), _>(ENOMEM));
            let before = device.counts().work_requests();
            transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?;
            ensure!(device.counts().work_requests() - before <= promised.into());
            Ok(())
        })
    }

    #[test]
    fn an_mr_is_never_offered_more_than_it_holds() -> Result {
        let (memory, pieces) = (Memory::new(6, 3)?, whole_pages(18)?);
        let profile = Profile {
            mr_depth: 4,
            ..Profile::QEDR_IWARP
        };
        on_each(
            DMAS.map(|dma| Provider::Strict(profile, dma)),
            with_mrs(5),
            |bed| {
                for (form, offset) in [(Form::Sg, 0), (Form::Bvec, 100)] {
                    ensure_eq!(bed.moves(&memory, &pieces, (form, READ), offset)?.mrs, 5);
                }
                ensure_eq!(bed.device()?.counts().mr_overflows, 0);
                Ok(())
            },
        )
    }

    #[test]
    fn no_message_is_longer_than_the_port_allows() -> Result {
        let memory = Memory::contiguous(64)?;
        let run = memory.bvec(piece(0, 0, 64 * PAGE))?;
        let profile = |max_message| Profile {
            max_message,
            ..Profile::QEDR_ROCE
        };
        // An IOMMU makes one range of these.
        let bvecs = KVec::from_elem(run, SZ_16M / (64 * PAGE) + 1, GFP_KERNEL)?;
        on_strict(profile(SZ_16M as u32), Dma::Iommu, with_mrs(17), |bed| {
            is_split(bed, &bvecs, (SZ_16M + 64 * PAGE) as u64, SZ_16M as u32)
        })?;
        // The length is a lie, which is safe because nothing is mapped or moved.
        let huge = [bio_vec {
            bv_len: 3 << 29,
            ..run
        }];
        on_strict(profile(1 << 30), Dma::Virtual, Options::default(), |bed| {
            if forced() {
                return bed.refuses(&huge, Call::whole(&huge, Form::Sg, READ), E2BIG);
            }
            is_split(bed, &huge, 3 << 29, 1 << 30)?;
            // What fits is not split.
            let most = [bio_vec {
                bv_len: 1 << 30,
                ..run
            }];
            ensure_eq!(bed.live(&most, Call::whole(&most, Form::Sg, READ))?.1, 1);
            Ok(())
        })
    }
}
