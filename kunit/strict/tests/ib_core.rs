// SPDX-License-Identifier: GPL-2.0

//! ib_core's own `rw.c` on the device, which shows that the device is not tuned to the library.

use kernel::{dma::DataDirection, page::PAGE_SIZE, prelude::*};
use rdma_fixture::{
    context::{Call, Context, Form, READ, WRITE},
    ensure, ensure_eq, piece, Api, Memory, Options, Pair, Piece, Provider,
};
use rdma_rw_rs::sys::bindings;
use rdma_strict::{Dma, Fault, PeerMemory, Profile, Rule};

/// Sets a context up, posts it, waits and destroys it. Gives the completion's status.
fn transfer(
    pair: &Pair,
    form: Form,
    bvecs: &[bindings::bio_vec],
    (remote_addr, rkey): (u64, u32),
    direction: DataDirection,
) -> Result<bindings::ib_wc_status> {
    let done = pair.local.done()?;
    let mut context = Context::new(Api::C, &pair.local, form, bvecs)?;
    context.init(Call {
        remote_addr,
        rkey,
        ..Call::whole(bvecs, form, direction)
    })?;
    let completion = context.post(done.cqe()).and_then(|()| done.wait());
    if completion.is_err() {
        pair.local.move_to(bindings::IB_QPS_ERR)?;
    }
    Ok(completion?.status)
}

/// Moves `pieces` one way, and compares both sides with a plain copy.
fn verify(
    pair: &Pair,
    memory: &Memory,
    pieces: &[Piece],
    form: Form,
    way: DataDirection,
) -> Result {
    let remote = pair.remote(pieces.iter().map(|piece| piece.len).sum())?;
    memory.fill(1);
    remote.fill(2);
    let (mut local_model, mut remote_model) = (memory.to_vec()?, remote.to_vec()?);
    let mut at = 0;
    for piece in pieces {
        let local = &mut local_model[piece.start()..][..piece.len];
        let remote = &mut remote_model[at..][..piece.len];
        match way {
            READ => local.copy_from_slice(remote),
            _ => remote.copy_from_slice(local),
        }
        at += piece.len;
    }
    let target = (remote.address(), remote.rkey());
    let status = transfer(pair, form, &memory.bvecs(pieces)?, target, way)?;
    ensure_eq!(status, bindings::IB_WC_SUCCESS);
    if way != READ {
        pair.await_placement()?;
    }
    ensure!(memory.to_vec()? == local_model);
    ensure!(remote.to_vec()? == remote_model);
    Ok(())
}

/// Pages with no gap between them, of which the first starts late and the last ends early.
fn ragged(pages: usize) -> Result<KVec<Piece>> {
    let mut pieces = KVec::new();
    for page in 0..pages {
        let start = if page == 0 { 512 } else { 0 };
        let end = if page + 1 == pages { 1000 } else { PAGE_SIZE };
        pieces.push(piece(page, start, end - start), GFP_KERNEL)?;
    }
    Ok(pieces)
}

pub(crate) fn moves_right_bytes_on(pair: &Pair, pages: usize) -> Result {
    let (memory, pieces) = (Memory::scattered(pages)?, ragged(pages)?);
    for form in [Form::Sg, Form::Bvec] {
        for way in [READ, WRITE] {
            verify(pair, &memory, &pieces, form, way)
                .inspect_err(|_| pr_err!("{pages} pages, {form:?}, {way:?}\n"))?;
        }
    }
    Ok(())
}

fn moves_right_bytes(provider: &Provider) -> Result {
    let pair = Pair::new(provider, &Options::default())?;
    let most = match provider {
        // An IOMMU merges the list into one entry, which rw.c cannot split over several MRs.
        Provider::Strict(profile, Dma::Iommu) => profile.mr_depth.min(35),
        _ => 35,
    };
    for pages in [1, 5, most as usize] {
        moves_right_bytes_on(&pair, pages).inspect_err(|_| pr_err!("{provider}\n"))?;
    }
    if let Some(device) = pair.strict() {
        let counts = device.counts();
        ensure_eq!(device.last_violation(), None, "{provider}");
        ensure_eq!((counts.mappings, counts.stray_unmaps), (0, 0), "{provider}");
        ensure!(counts.reads >= 6 && counts.writes >= 6, "{provider}");
    }
    Ok(())
}

fn every_profile_moves_right_bytes(dma: Dma) -> Result {
    let mut profiles = Profile::ALL
        .iter()
        .filter(|profile| profile.has_fast_registration());
    profiles.try_for_each(|profile| moves_right_bytes(&Provider::Strict(*profile, dma)))
}

fn strict_pair(profile: Profile, dma: Dma) -> Result<Pair> {
    Pair::new(&Provider::Strict(profile, dma), &Options::default())
}

#[kunit_tests(rdma_strict_ib_core)]
mod tests {
    use super::*;

    #[test]
    fn right_bytes_with_virtual_dma() -> Result {
        every_profile_moves_right_bytes(Dma::Virtual)
    }

    #[test]
    fn right_bytes_with_direct_dma() -> Result {
        every_profile_moves_right_bytes(Dma::Direct)
    }

    #[test]
    fn right_bytes_behind_the_iommu() -> Result {
        every_profile_moves_right_bytes(Dma::Iommu)
    }

    #[test]
    fn right_bytes_on_rxe_and_siw() -> Result {
        moves_right_bytes(&Provider::Rxe)?;
        moves_right_bytes(&Provider::Siw)
    }

    #[test]
    fn the_iommu_merges_entries_and_gives_iovas() -> Result {
        let memory = Memory::scattered(4)?;
        let pieces = [0, 1, 2, 3].map(|page| piece(page, 0, PAGE_SIZE));
        let cases = [
            (Dma::Direct, 1 << 31, Form::Sg, 4),
            (Dma::Direct, 1 << 31, Form::Bvec, 4),
            (Dma::Iommu, 1 << 31, Form::Sg, 1),
            (Dma::Iommu, 8192, Form::Sg, 2),
            (Dma::Iommu, 1 << 31, Form::Bvec, 1),
        ];
        for (dma, max_segment_size, form, sges) in cases {
            let profile = Profile {
                max_segment_size,
                ..Profile::QEDR_ROCE
            };
            let pair = strict_pair(profile, dma)?;
            verify(&pair, &memory, &pieces, form, WRITE)?;
            let counts = pair.strict().ok_or(ENODEV)?.counts();
            ensure_eq!(counts.sges, sges, "{dma:?}, {form:?}");
        }
        Ok(())
    }

    #[test]
    fn a_failed_mapping_is_undone() -> Result {
        let memory = Memory::scattered(3)?;
        let bvecs = memory.bvecs(&ragged(3)?)?;
        let pair = strict_pair(Profile::QEDR_ROCE, Dma::Iommu)?;
        let device = pair.strict().ok_or(ENODEV)?;
        for form in [Form::Sg, Form::Bvec] {
            device.fail_after(Fault::DmaMapping, 2);
            ensure_eq!(transfer(&pair, form, &bvecs, (0, 0), WRITE), Err(ENOMEM));
            ensure_eq!(device.counts().mappings, 0);
        }
        ensure_eq!((device.counts().maps, device.counts().faults), (4, 2));
        verify(&pair, &memory, &ragged(3)?, Form::Bvec, WRITE)
    }

    #[test]
    fn read_with_inv_carries_the_previous_key() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, ragged(1)?);
        let pair = strict_pair(Profile::CXGB4, Dma::Virtual)?;
        verify(&pair, &memory, &pieces, Form::Sg, READ)?;
        ensure_eq!(
            pair.strict().ok_or(ENODEV)?.counts().stale_invalidate_rkeys,
            1
        );

        let checking = Profile {
            checks_invalidate_rkey: true,
            ..Profile::CXGB4
        };
        let pair = strict_pair(checking, Dma::Virtual)?;
        let remote = pair.remote(PAGE_SIZE)?;
        let target = (remote.address(), remote.rkey());
        let status = transfer(&pair, Form::Sg, &memory.bvecs(&pieces)?, target, READ)?;
        ensure_eq!(status, bindings::IB_WC_LOC_PROT_ERR);
        let broken = pair.strict().ok_or(ENODEV)?.last_violation();
        ensure_eq!(broken, Some(Rule::ReadInvalidateKey));
        Ok(())
    }

    #[test]
    fn a_merged_entry_is_too_deep_for_one_mr() -> Result {
        let memory = Memory::scattered(33)?;
        let bvecs = memory.bvecs(&ragged(33)?)?;
        let pair = strict_pair(Profile::CXGB4, Dma::Iommu)?;
        ensure_eq!(transfer(&pair, Form::Sg, &bvecs, (0, 0), READ), Err(EINVAL));
        ensure_eq!(pair.strict().ok_or(ENODEV)?.last_violation(), None);
        Ok(())
    }

    #[test]
    fn own_peer_memory_is_reached_by_bus_address() -> Result {
        let pair = strict_pair(Profile::QEDR_ROCE, Dma::IommuWithMemory)?;
        let device = pair.strict().ok_or(ENODEV)?;
        let memory = device.peer_memory().ok_or(ENODEV)?;
        let remote = pair.remote(PAGE_SIZE)?;
        remote.fill(3);
        let (target, maps) = ((remote.address(), remote.rkey()), device.counts().maps);
        let status = transfer(&pair, Form::Sg, &[memory.bvec(4100, 64)?], target, READ)?;
        ensure_eq!(status, bindings::IB_WC_SUCCESS);
        let mut bytes = [0; 64];
        memory.read(4100, &mut bytes)?;
        ensure_eq!(bytes[..], remote.to_vec()?[..64]);
        ensure_eq!(device.counts().maps, maps);
        Ok(())
    }

    #[test]
    fn other_peer_memory_cannot_be_mapped() -> Result {
        let memory = PeerMemory::new()?;
        let bvecs = [memory.bvec(0, PAGE_SIZE)?];
        for dma in [Dma::Direct, Dma::Iommu] {
            let pair = strict_pair(Profile::QEDR_ROCE, dma)?;
            ensure_eq!(
                transfer(&pair, Form::Sg, &bvecs, (0, 0), READ),
                Err(EREMOTEIO)
            );
        }
        Ok(())
    }
}
