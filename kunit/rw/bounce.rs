// SPDX-License-Identifier: GPL-2.0

//! READs through bounce buffers, for which the script boots the kernel with `swiotlb=force`.

use crate::{bed::*, context::*, signature::Disk};
use core::ptr;
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, piece, Api, Injection, Memory, Options, Provider};
use rdma_rw_rs::sys::bindings::{self, ib_cqe, ib_send_wr};
use rdma_strict::{Dma, Profile, Timing};

/// Without an MR, with optional ones, and with required ones.
fn on_bounced(test: impl Fn(&Bed) -> Result) -> Result {
    let profiles = [Profile::QEDR_ROCE, Profile::MLX5, Profile::CXGB4];
    let providers = profiles.map(|profile| Provider::Strict(profile, Dma::Direct));
    on_each(providers, with_sges(4), test)
}

/// A live READ into memory of its own, from bytes that are not there yet.
struct Read<'a> {
    context: Context<'a>,
    memory: Memory,
    remote: rdma_fixture::Mapped<'a>,
}

impl<'a> Read<'a> {
    fn new(bed: &'a Bed, pages: usize, seed: u64) -> Result<Self> {
        let (memory, remote) = (Memory::scattered(pages)?, bed.pair.remote(pages * PAGE)?);
        remote.fill(seed);
        remote.sync_for_device();
        let bvecs = memory.bvecs(&whole_pages(pages)?)?;
        let call = Call {
            remote_addr: remote.address(),
            rkey: remote.rkey(),
            ..Call::whole(&bvecs, Form::Sg, READ)
        };
        Ok(Self {
            context: bed.live(&bvecs, call)?.0,
            memory,
            remote,
        })
    }

    fn has_arrived(&self) -> Result<bool> {
        Ok(self.memory.to_vec()? == self.remote.to_vec()?)
    }

    /// Changes the memory, as a consumer may once it is told of the READ, and destroys the context.
    fn keeps_changes(self) -> Result {
        self.memory.fill(99);
        let changed = self.memory.to_vec()?;
        drop(self.context);
        ensure!(self.memory.to_vec()? == changed);
        Ok(())
    }
}

fn three_reads(bed: &Bed) -> Result<[Read<'_>; 3]> {
    Ok([
        Read::new(bed, 1, 1)?,
        Read::new(bed, 6, 2)?,
        Read::new(bed, 2, 3)?,
    ])
}

/// The last gets `cqe`, and the others `others`.
fn link(reads: &[Read<'_>], cqe: *mut ib_cqe, others: *mut ib_cqe, next: *mut ib_send_wr) -> Chain {
    let cqes = Iterator::chain([cqe].into_iter(), core::iter::repeat(others));
    let reads = reads.iter().rev().zip(cqes);
    reads.fold(Chain(next), |chain, (read, cqe)| {
        read.context.wrs(cqe, chain.0)
    })
}

fn signalled(chain: Chain) -> usize {
    chain.iter().filter(|wr| wr.signalled).count()
}

#[kunit_tests(bounce_syncs)]
mod tests {
    use super::*;

    #[test]
    fn dma_is_bounced() -> Result {
        on_bounced(|bed| {
            let read = Read::new(bed, 1, 1)?;
            bed.device()?.set_timing(Timing::Immediate);
            bed.device()?.hold_completions(true);
            read.context.post(bed.done.cqe())?;
            ensure!(bed.device()?.counts().reads == 1 && !read.has_arrived()?);
            bed.device()?.hold_completions(false);
            bed.done.succeeds()?;
            ensure!(read.has_arrived()?);
            Ok(())
        })
    }

    #[test]
    fn every_layout_is_visible_before_its_context_is_destroyed() -> Result {
        let memory = Memory::scattered(6)?;
        let gapped = [piece(0, 100, 900), piece(1, 0, 77), piece(2, 512, 3000)];
        on_bounced(|bed| {
            for pieces in [&gapped[..1], &gapped, &pages::<6>()] {
                for form in FORMS {
                    bed.moves(&memory, pieces, (form, READ), 10)?;
                }
            }
            Ok(())
        })
    }

    #[test]
    fn each_post_brings_new_bytes() -> Result {
        let (memory, pieces) = (Memory::scattered(6)?, pages::<6>());
        on_bounced(|bed| {
            every_way().try_for_each(|how| {
                let transfer = bed.prepare(&memory, &pieces, how, (0, None))?;
                let (context, _) = transfer.init()?;
                (0..2).try_for_each(|_| {
                    transfer.verify(|| bed.complete(context.post(bed.done.cqe())))
                })
            })
        })
    }

    #[test]
    fn one_completion_serves_a_chain_of_reads() -> Result {
        on_bounced(|bed| {
            let ignored = bed.pair.local.done()?;
            let (mut write, none) = (empty_write(bed.done.cqe()), ptr::null_mut());
            for (last, others, next) in [
                // As srpt and svcrdma link them, as smbdirect does, and with a request behind them.
                (bed.done.cqe(), ptr::null_mut(), none),
                (bed.done.cqe(), ignored.cqe(), none),
                (ignored.cqe(), ignored.cqe(), &raw mut write.wr),
            ] {
                let (reads, before) = (three_reads(bed)?, bed.done.count());
                if next.is_null() {
                    link(&reads, ignored.cqe(), others, next);
                }
                let chain = link(&reads, last, others, next);
                ensure!(!next.is_null() || signalled(chain) == 1);
                bed.run(chain)?;
                for read in reads {
                    ensure!(read.has_arrived()?);
                    read.keeps_changes()?;
                }
                ensure_eq!((bed.done.count(), ignored.count()), (before + 1, 0));
            }
            Ok(())
        })
    }

    #[test]
    fn a_later_post_of_one_read_leaves_the_others_alone() -> Result {
        on_bounced(|bed| {
            let reads = three_reads(bed)?;
            bed.run(link(
                &reads,
                bed.done.cqe(),
                ptr::null_mut(),
                ptr::null_mut(),
            ))?;
            reads[0].memory.fill(99);
            bed.complete(reads[2].context.post(bed.done.cqe()))?;
            ensure!(!reads[0].has_arrived()? && reads[2].has_arrived()?);
            Ok(())
        })
    }

    #[test]
    fn a_flush_calls_the_consumer_once() -> Result {
        for ends_in_a_read in [true, false] {
            on_bounced(|bed| {
                let (reads, mut write) = (three_reads(bed)?, empty_write(bed.done.cqe()));
                let next = if ends_in_a_read {
                    ptr::null_mut()
                } else {
                    &raw mut write.wr
                };
                bed.device()?.flush();
                let chain = link(&reads, bed.done.cqe(), bed.done.cqe(), next);
                // SAFETY: The chain outlives the wait.
                unsafe { bed.pair.local.post_send(chain.0) }.map_err(|(error, _)| error)?;
                ensure_eq!(bed.done.wait()?.status, bindings::IB_WC_WR_FLUSH_ERR);
                ensure_eq!(bed.done.count(), 1);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// As isert does when a command is aborted. KASAN and DMA debugging judge too.
    #[test]
    fn a_completion_outlives_its_context() -> Result {
        on_bounced(|bed| {
            let (device, later) = (bed.device()?, bed.pair.local.done()?);
            device.set_timing(Timing::Immediate);
            device.hold_completions(true);
            let Read {
                context,
                memory,
                remote: _remote,
            } = Read::new(bed, 2, 1)?;
            context.post(bed.done.cqe())?;
            drop(context);
            memory.fill(99);
            let (changed, next) = (memory.to_vec()?, Read::new(bed, 2, 2)?);
            next.context.post(later.cqe())?;
            device.hold_completions(false);
            bed.done.succeeds()?;
            later.succeeds()?;
            ensure!(memory.to_vec()? == changed && next.has_arrived()?);
            ensure_eq!((bed.done.count(), later.count()), (1, 1));
            Ok(())
        })
    }

    #[test]
    fn a_chain_that_is_never_posted_harms_no_later_one() -> Result {
        on_bounced(|bed| {
            let ignored = bed.pair.local.done()?;
            for _ in 0..3 {
                link(
                    &three_reads(bed)?,
                    ignored.cqe(),
                    ptr::null_mut(),
                    ptr::null_mut(),
                );
                let read = Read::new(bed, 1, 4)?;
                bed.complete(read.context.post(bed.done.cqe()))?;
                ensure!(read.has_arrived()?);
            }
            ensure_eq!(ignored.count(), 0);
            Ok(())
        })
    }

    #[test]
    fn protection_information_is_visible_too() -> Result {
        let options = with_integrity_mrs(1);
        on_strict(Profile::MLX5, Dma::Direct, options, |bed| {
            let mut disk = Disk::new(bed, true, READ)?;
            disk.init(READ)?;
            ensure!(disk.run()?.is_none());
            disk.is_whole()
        })
    }

    #[test]
    fn each_allocation_of_init() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, pages::<1>());
        on_strict(Profile::QEDR_ROCE, Dma::Direct, Options::default(), |bed| {
            let transfer = bed.prepare(&memory, &pieces, (Form::Sg, READ), (0, None))?;
            let mut context = Context::new(Api::RUST, &bed.pair.local, Form::Sg, &transfer.bvecs)?;
            let idle = bed.mappings();
            let failures = Injection::sweep(|passes| {
                let (result, struck) =
                    Injection::Allocation.during(passes, || context.init(transfer.call));
                if result.is_ok() {
                    transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?;
                    context.destroy_as(transfer.call);
                }
                ensure_eq!(result.err(), struck.then_some(ENOMEM));
                ensure_eq!((context.nr_ops(), bed.mappings()), (0, idle));
                Ok(struck)
            })?;
            ensure!(failures >= 1);
            Ok(())
        })
    }
}
