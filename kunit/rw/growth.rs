// SPDX-License-Identifier: GPL-2.0

//! QPs that the library provisions. The script keeps its timer from running meanwhile.

use crate::{bed::*, context::*, signature::Disk};
use kernel::{prelude::*, sync::Arc};
use rdma_fixture::{ensure, ensure_eq, piece, Memory, Options, Pair, Piece, QpCalls};
use rdma_strict::{Device, Dma, Fault, Profile};

pub(crate) const RESERVE: u64 = 8;

/// A quarter of its keys, and so the ceiling of a QP with few contexts, is 16.
pub(crate) const SMALL: Profile = Profile {
    max_mr: 64,
    ..Profile::QEDR_IWARP
};

pub(crate) fn growing(contexts: u32) -> Options {
    Options {
        qp_calls: QpCalls::Library,
        cq_size: Some(4096),
        ..with_mrs(contexts)
    }
}

pub(crate) fn with_integrity(contexts: u32) -> Options {
    Options {
        integrity: true,
        ..growing(contexts)
    }
}

/// The first `N` take `N` MRs, as there is a gap after each.
pub(crate) fn gapped<const N: usize>() -> [Piece; N] {
    core::array::from_fn(|index| piece(0, index * 64, 32))
}

/// A live READ that holds an MR for each piece.
pub(crate) fn hold<'a>(bed: &'a Bed, memory: &Memory, pieces: &[Piece]) -> Result<Context<'a>> {
    let bvecs = memory.bvecs(pieces)?;
    Ok(bed.live(&bvecs, Call::whole(&bvecs, Form::Sg, READ))?.0)
}

pub(crate) fn mrs(bed: &Bed) -> Result<u64> {
    Ok(bed.device()?.counts().mrs)
}

pub(crate) fn device(profile: Profile) -> Result<Arc<Device>> {
    Ok(Arc::new(Device::new(&profile, Dma::Virtual)?, GFP_KERNEL)?)
}

/// Waits for the MRs that pools have ordered.
fn await_workers() {
    // SAFETY: The kernel sets this pointer at boot.
    let queue = unsafe { kernel::bindings::system_long_wq };
    // SAFETY: That queue is never destroyed, and a test does not run on it.
    unsafe { kernel::bindings::__flush_workqueue(queue) }
}

fn send_queue(profile: Profile, options: Options) -> Result<u32> {
    let pair = Pair::unconnected(&device(profile)?, &options)?;
    ensure_eq!(pair.local.granted().max_rdma_ctxs, options.max_rdma_ctxs);
    Ok(pair.local.granted().max_send_wr)
}

#[kunit_tests(rdma_rw_growth)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_starts_with_its_reserve() -> Result {
        let optional = if forced() { RESERVE } else { 0 };
        for (profile, contexts, reserve) in [
            (Profile::CXGB4, 384, RESERVE),
            (Profile::CXGB4, 3, 3),
            (Profile::CXGB4, 0, 0),
            (Profile::MLX5, 384, optional),
            (Profile::QEDR_ROCE, 384, optional),
        ] {
            let device = device(profile)?;
            let pair = Pair::on(&device, &growing(contexts))?;
            ensure_eq!(device.counts().mrs, reserve, "{}", profile.name);
            drop(pair);
            ensure_eq!(device.counts().mrs, 0);
        }
        Ok(())
    }

    #[test]
    fn a_transfer_beyond_the_consumers_estimate_moves() -> Result {
        let memory = Memory::scattered(1)?;
        let providers = representative().filter(|provider| provider.is_iwarp() || forced());
        on_each(providers, growing(2), |bed| {
            // Its 120 requests would not fit the 70 entries that ib_core gives this QP.
            for form in [Form::Sg, Form::Bvec] {
                ensure_eq!(
                    bed.moves(&memory, &gapped::<40>(), (form, READ), 0)?.mrs,
                    40
                );
            }
            ensure!(bed.pair.strict().is_none_or(|it| it.counts().mrs == 40));
            Ok(())
        })
    }

    #[test]
    fn the_ceiling_holds() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<17>());
        let bvecs = memory.bvecs(&pieces)?;
        on_strict(SMALL, Dma::Direct, growing(4), |bed| {
            let call = |count: usize| Call::whole(&bvecs[..count], Form::Sg, READ);
            bed.refuses(&bvecs, call(17), E2BIG)?;
            ensure_eq!(mrs(bed)?, 4);
            let held = hold(bed, &memory, &pieces[..10])?;
            bed.refuses(&bvecs[..7], call(7), EAGAIN)?;
            ensure_eq!(mrs(bed)?, 10);
            drop(held);
            ensure_eq!(
                bed.moves(&memory, &pieces[..16], (Form::Sg, READ), 0)?.mrs,
                16
            );
            ensure_eq!(mrs(bed)?, 16);
            Ok(())
        })
    }

    #[test]
    fn the_send_queue_has_room_for_the_ceiling() -> Result {
        let (iwarp, own) = (Profile::QEDR_IWARP, Options::default().max_send_wr);
        let receives = Options::default().max_recv_wr;
        ensure_eq!(send_queue(iwarp, growing(8))?, own + 3 * 512);
        ensure_eq!(send_queue(iwarp, growing(128))?, own + 3 * 1024);
        ensure_eq!(send_queue(iwarp, growing(1024))?, 4096 - receives);
        ensure_eq!(send_queue(iwarp, growing(2048))?, own + 3 * 2048);
        for owner in [c"nvmet_rdma", c"rpcrdma"] {
            let options = Options {
                owner,
                ..growing(128)
            };
            ensure_eq!(send_queue(iwarp, options)?, own + 3 * 128);
        }
        if !forced() {
            ensure_eq!(send_queue(Profile::MLX5, growing(128))?, own + 3 * 128);
            ensure_eq!(send_queue(Profile::QEDR_ROCE, growing(128))?, own + 128);
        }
        Ok(())
    }

    #[test]
    fn a_short_cq_lowers_the_ceiling() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<13>());
        let options = Options {
            cq_size: Some(Options::default().max_send_wr + Options::default().max_recv_wr + 3 * 12),
            ..growing(4)
        };
        on_strict(Profile::CXGB4, Dma::Virtual, options, |bed| {
            ensure_eq!(hold(bed, &memory, &pieces).err(), Some(E2BIG));
            bed.moves(&memory, &pieces[..12], (Form::Sg, READ), 0)
                .map(drop)
        })
    }

    #[test]
    fn extreme_counts_give_a_queue_that_the_device_has() -> Result {
        let longest = 1024;
        let profile = Profile {
            max_qp_wr: longest,
            ..Profile::QEDR_IWARP
        };
        for (max_send_wr, contexts, size) in [
            // As from svcrdma, when its contexts outnumber the device's longest queue.
            (longest.wrapping_sub(1100), 1100, longest),
            (u32::MAX, 4, 11),
            (1 << 31, 4, longest),
        ] {
            let options = Options {
                max_send_wr,
                owner: c"rpcrdma",
                ..growing(contexts)
            };
            ensure_eq!(send_queue(profile, options)?, size);
        }
        // Here no MR is promised, so the count is not refused for that.
        if !forced() {
            let profile = Profile {
                max_qp_wr: longest,
                sizes_wqes: false,
                ..Profile::MLX5
            };
            ensure_eq!(send_queue(profile, growing(0x5555_5556))?, longest);
        }
        Ok(())
    }

    #[test]
    fn an_integrity_pool_grows_to_one_mr_for_each_context() -> Result {
        let options = with_integrity(3);
        on_strict(Profile::MLX5, Dma::Direct, options, |bed| {
            let (before, mut disks) = (mrs(bed)?, KVec::new());
            for _ in 0..3 {
                let mut disk = Disk::new(bed, true, READ)?;
                disk.init(READ)?;
                disks.push(disk, GFP_KERNEL)?;
            }
            ensure_eq!(mrs(bed)?, before + 2);
            ensure_eq!(Disk::new(bed, true, READ)?.init(READ).err(), Some(EAGAIN));
            disks.iter().try_for_each(|disk| {
                ensure!(disk.run()?.is_none());
                disk.is_whole()
            })
        })
    }

    #[test]
    fn an_optional_mr_is_allocated_for_later_reads() -> Result {
        let memory = Memory::scattered(8)?;
        let (pieces, reserve) = (pages::<8>(), if forced() { 4 } else { 0 });
        on_strict(Profile::MLX5, Dma::Direct, growing(4), |bed| {
            bed.moves(&memory, &pieces, (Form::Bvec, READ), 0)?;
            ensure_eq!(mrs(bed)?, reserve);
            let read = || Ok::<_, Error>(bed.moves(&memory, &pieces, (Form::Sg, READ), 0)?.mrs);
            ensure_eq!(read()? == 1, forced());
            if forced() {
                return Ok(());
            }
            await_workers();
            ensure_eq!((mrs(bed)?, read()?), (1, 1));

            // After one failure the device is left alone, and SGEs serve.
            let _held = hold(bed, &memory, &pieces)?;
            bed.device()?.fail_after(Fault::Allocation, 0);
            for _ in 0..2 {
                ensure_eq!(read()?, 0);
                await_workers();
            }
            ensure_eq!((mrs(bed)?, bed.device()?.counts().faults), (1, 1));
            Ok(())
        })
    }

    /// KASAN and the device's count are the judges.
    #[test]
    fn a_qp_is_destroyed_while_its_optional_mrs_are_coming() -> Result {
        let (memory, device) = (Memory::scattered(8)?, device(Profile::MLX5)?);
        for _ in 0..20 {
            let bed = Bed::on(&device, Profile::MLX5, growing(4))?;
            hold(&bed, &memory, &pages::<8>()).map(drop)?;
        }
        await_workers();
        ensure_eq!(device.counts().mrs, 0);
        Ok(())
    }

    #[test]
    fn a_full_device_takes_free_mrs_from_other_qps() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<16>());
        let device = device(SMALL)?;
        let bed = || Bed::on(&device, SMALL, growing(RESERVE as u32));
        let (first, second) = (bed()?, bed()?);
        let held = hold(&first, &memory, &pieces)?;
        let _rest = Bed::on(&device, SMALL, with_mrs(34))?;
        // MRs that are in use stay, and the reserve still serves.
        ensure_eq!(hold(&second, &memory, &pieces).err(), Some(EAGAIN));
        second.moves(&memory, &pieces[..RESERVE as usize], (Form::Sg, READ), 0)?;
        drop(held);
        second.moves(&memory, &pieces, (Form::Sg, READ), 0)?;
        ensure_eq!(mrs(&first)?, 34 + 16 + RESERVE);
        Ok(())
    }

    #[test]
    fn a_qp_that_ib_core_destroyed_is_not_touched() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<16>());
        let device = device(SMALL)?;
        let survivor = Bed::on(&device, SMALL, growing(10))?;
        let half_bound = Options {
            qp_calls: QpCalls::LibraryThenIbCore,
            ..growing(10)
        };
        hold(&Bed::on(&device, SMALL, half_bound)?, &memory, &pieces).map(drop)?;
        // Growth that fails looks at every other QP of the device. KASAN is the judge.
        device.fail_after(Fault::Allocation, 0);
        ensure_eq!(hold(&survivor, &memory, &pieces).err(), Some(EAGAIN));
        ensure_eq!(mrs(&survivor)?, RESERVE);
        Ok(())
    }
}
