// SPDX-License-Identifier: GPL-2.0

//! Real DMA: the IOMMU, the IOVA path and peer-to-peer memory.

use crate::{bed::*, context::*};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, piece, Memory, Options};
use rdma_strict::{Dma, PeerMemory, Profile};

#[kunit_tests(rdma_rw_mapping)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_list_is_unmapped_from_its_head() -> Result {
        let memory = Memory::scattered(6)?;
        let bvecs = memory.bvecs(&pages::<6>())?;
        let profile = Profile {
            max_segment_size: 2 * PAGE as u32,
            ..Profile::CXGB4
        };
        let call = Call {
            offset: 2 * PAGE as u32,
            ..Call::whole(&bvecs, Form::Sg, READ)
        };
        on_strict(profile, Dma::Iommu, with_mrs(0), |bed| {
            // The four pages after the offset merge into two entries. DMA debugging checks the
            // count of the unmap, and the device what it covered.
            bed.refuses(&bvecs, call, E2BIG)?;
            ensure_eq!(bed.device()?.counts().maps, 4);
            Ok(())
        })
    }

    #[test]
    fn only_bvecs_that_line_up_share_one_iova() -> Result {
        let memory = Memory::scattered(3)?;
        let lined_up = [piece(0, 100, PAGE - 100), piece(1, 0, PAGE), piece(2, 0, 5)];
        let late_start = [piece(0, 0, PAGE), piece(1, 512, 1024)];
        let early_end = [piece(0, 0, 512), piece(1, 0, PAGE)];
        on_strict(Profile::QEDR_ROCE, Dma::Iommu, Options::default(), |bed| {
            for (pieces, sges) in [(&lined_up[..], 1), (&late_start, 2), (&early_end, 2)] {
                for direction in [READ, WRITE] {
                    let cost = bed.moves(&memory, pieces, (Form::Bvec, direction), 0)?;
                    ensure_eq!(cost.sges, sges);
                }
            }
            Ok(())
        })
    }

    #[test]
    fn peer_memory_that_the_device_reaches_is_mapped_as_such() -> Result {
        on_strict(
            Profile::QEDR_ROCE,
            Dma::IommuWithMemory,
            Options::default(),
            |bed| {
                let memory = bed.device()?.peer_memory().ok_or(ENODEV)?;
                let remote = bed.pair.remote(PAGE)?;
                let bvecs = [memory.bvec(4100, 64)?];
                for (seed, form) in [(3, Form::Sg), (4, Form::Bvec)] {
                    remote.fill(seed);
                    let call = Call {
                        remote_addr: remote.address(),
                        rkey: remote.rkey(),
                        ..Call::whole(&bvecs, form, READ)
                    };
                    let (context, _) = bed.live(&bvecs, call)?;
                    bed.complete(context.post(bed.done.cqe()))?;
                    let mut bytes = [0; 64];
                    memory.read(4100, &mut bytes)?;
                    ensure!(bytes[..] == remote.to_vec()?[..64]);
                }
                Ok(())
            },
        )
    }

    #[test]
    fn other_peer_memory_is_refused_wherever_it_is_in_a_list() -> Result {
        let (peer, memory) = (PeerMemory::new()?, Memory::scattered(8)?);
        on_each(representative(), Options::default(), |bed| {
            for (count, position) in [(1, 0), (8, 0), (8, 4), (8, 7)] {
                let mut bvecs = memory.bvecs(&pages::<8>()[..count])?;
                bvecs[position] = peer.bvec(0, PAGE)?;
                for (form, direction) in [
                    (Form::Sg, READ),
                    (Form::Sg, WRITE),
                    (Form::Bvec, READ),
                    (Form::Bvec, WRITE),
                ] {
                    bed.refuses(&bvecs, Call::whole(&bvecs, form, direction), EREMOTEIO)?;
                }
            }
            Ok(())
        })
    }
}
