// SPDX-License-Identifier: GPL-2.0

//! Each strategy, and the layouts that ib_core refuses or gets wrong.

use crate::{bed::*, context::*};
use core::ptr;
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, piece, Memory, Options, Piece, Provider};
use rdma_strict::{Dma, Profile};

fn strategies(bed: &Bed) -> Result {
    let memory = Memory::scattered(7)?;
    let merges = matches!(bed.provider, Provider::Strict(_, Dma::Iommu));
    let heuristic = matches!(bed.provider, Provider::Strict(p, _) if p.max_sgl_rd != 0);
    for how @ (form, direction) in every_way() {
        for count in [1, 2, 7] {
            let pieces = &pages::<7>()[..count];
            if bed.requires_mr(direction) && !bed.provider.has_fast_registration() {
                let bvecs = memory.bvecs(pieces)?;
                bed.refuses(&bvecs, Call::whole(&bvecs, form, direction), EOPNOTSUPP)?;
                continue;
            }
            let optional =
                heuristic && !merges && direction == READ && form != Form::Bvec && count > 3;
            let (transfers, sges, mrs) = match count as u32 {
                _ if bed.requires_mr(direction) || optional => (1, 1, 1),
                _ if merges => (1, 1, 0),
                count => (count.div_ceil(4), count, 0),
            };
            ensure_eq!(
                bed.moves(&memory, pieces, how, 0)?,
                Cost {
                    transfers,
                    sges,
                    mrs
                },
                "{how:?}"
            );
        }
    }
    Ok(())
}

/// Runs one layout in every form and direction.
fn everywhere(memory: &Memory, pieces: &[Piece], offsets: &[usize], mrs: u32) -> Result {
    on_each(representative(), Options::default(), |bed| {
        for (how, &offset) in every_way().flat_map(|how| offsets.iter().map(move |o| (how, o))) {
            let cost = bed.moves(memory, pieces, how, offset)?;
            ensure!(
                !bed.requires_mr(how.1) || cost.mrs == mrs,
                "{how:?}: {cost:?}"
            );
        }
        Ok(())
    })
}

#[kunit_tests(rdma_rw_layouts)]
mod tests {
    use super::*;

    #[test]
    fn every_strategy_on_every_provider() -> Result {
        on_each(Provider::all(), with_sges(4), strategies)
    }

    #[test]
    fn an_offset_leaves_the_bytes_before_it_alone() -> Result {
        everywhere(
            &Memory::scattered(3)?,
            &pages::<3>(),
            &[512, PAGE, 3 * PAGE - 1],
            1,
        )?;
        everywhere(&Memory::scattered(1)?, &pages::<1>(), &[512], 1)
    }

    #[test]
    fn each_gap_starts_a_new_mr() -> Result {
        let pieces = [piece(0, 0, 512), piece(1, 0, PAGE), piece(2, 512, 1024)];
        everywhere(&Memory::scattered(3)?, &pieces, &[0], 3)
    }

    #[test]
    fn empty_entries_are_skipped() -> Result {
        let empty = |offset| piece(1, offset, 0);
        let pieces = [
            empty(0),
            piece(0, 0, PAGE),
            empty(100),
            empty(0),
            piece(2, 0, 70),
            empty(9),
        ];
        everywhere(&Memory::scattered(3)?, &pieces, &[0, 100], 1)
    }

    #[test]
    fn adjacent_entries_share_an_sge() -> Result {
        let memory = Memory::contiguous(7)?;
        on_each(representative(), Options::default(), |bed| {
            let mut pieces = pages::<7>();
            // An IOMMU would give the two parts of a page addresses that are not adjacent.
            if !matches!(bed.provider, Provider::Strict(_, Dma::Iommu)) {
                (pieces[0].len, pieces[1]) = (100, piece(0, 100, 2 * PAGE - 100));
            }
            every_way().try_for_each(|how| {
                let mrs = bed.requires_mr(how.1).into();
                ensure_eq!(
                    bed.moves(&memory, &pieces, how, 0)?,
                    Cost {
                        transfers: 1,
                        sges: 1,
                        mrs
                    }
                );
                Ok(())
            })
        })
    }

    #[test]
    fn merging_respects_the_longest_segment() -> Result {
        let memory = Memory::contiguous(8)?;
        let profile = Profile {
            max_segment_size: 2 * PAGE as u32,
            ..Profile::QEDR_ROCE
        };
        on_strict(profile, Dma::Direct, Options::default(), |bed| {
            FORMS.into_iter().try_for_each(|form| {
                let cost = bed.moves(&memory, &pages::<8>(), (form, WRITE), 0)?;
                ensure_eq!(cost.sges, if forced() { 1 } else { 4 });
                Ok(())
            })
        })
    }

    #[test]
    fn a_two_mib_entry_is_split_by_pages() -> Result {
        let memory = Memory::contiguous(512)?;
        let strict = Provider::Strict(Profile::QEDR_IWARP, Dma::Iommu);
        on_each(
            [Provider::Rxe, Provider::Siw, strict],
            Options::default(),
            |bed| {
                let cost = bed.moves(&memory, &[piece(0, 0, 512 * PAGE)], (Form::Sg, READ), 0)?;
                let mrs = match bed.provider {
                    // siw counts entries.
                    Provider::Siw => 1,
                    _ if bed.requires_mr(READ) => 2,
                    _ => 0,
                };
                ensure_eq!(cost.mrs, mrs);
                Ok(())
            },
        )
    }

    #[test]
    fn a_long_list_goes_on_in_the_next_mr() -> Result {
        // 31 pages and a tail that needs two more, on MRs of 32.
        let memory = Memory::new(32, 2)?;
        let mut pieces = whole_pages(32)?;
        pieces.iter_mut().for_each(|piece| piece.page *= 2);
        let providers = DMAS.map(|dma| Provider::Strict(Profile::CXGB4, dma));
        for (tail, mrs) in [(PAGE, 1), (4100, 2)] {
            pieces[31].len = tail;
            on_each(providers, Options::default(), |bed| {
                for form in FORMS {
                    ensure_eq!(bed.moves(&memory, &pieces, (form, READ), 0)?.mrs, mrs);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    #[test]
    fn more_entries_than_the_deepest_mr() -> Result {
        let (memory, pieces) = (Memory::scattered(257)?, whole_pages(257)?);
        let strict = Provider::Strict(Profile::QEDR_IWARP, Dma::Direct);
        on_each([Provider::Siw, strict], Options::default(), |bed| {
            for form in [Form::Sg, Form::Bvec] {
                ensure_eq!(bed.moves(&memory, &pieces, (form, READ), 0)?.mrs, 2);
            }
            Ok(())
        })
    }

    #[test]
    fn the_iterator_decides_which_bvecs_move() -> Result {
        let (memory, pieces) = (Memory::scattered(8)?, pages::<8>());
        on_each(representative(), Options::default(), |bed| {
            for (offset, len) in [
                (0, PAGE),
                (PAGE + 7, 9),
                (100, 2 * PAGE),
                (PAGE, 6 * PAGE - 1),
            ] {
                for direction in [READ, WRITE] {
                    bed.prepare(
                        &memory,
                        &pieces,
                        (Form::Bvec, direction),
                        (offset, Some(len)),
                    )?
                    .run()?;
                }
            }
            Ok(())
        })
    }

    #[test]
    fn the_count_decides_which_entries_move() -> Result {
        let (memory, pieces) = (Memory::scattered(8)?, pages::<8>());
        on_each(representative(), Options::default(), |bed| {
            for (form, count) in [(Form::Sg, 1), (Form::Sg, 7), (Form::ChainedSg, 2)] {
                let mut transfer =
                    bed.prepare(&memory, &pieces, (form, READ), (0, Some(count * PAGE)))?;
                transfer.call.count = count as u32;
                transfer.run()?;
            }
            Ok(())
        })
    }

    #[test]
    fn requests_are_cut_to_the_qps_sge_limit() -> Result {
        let (memory, pieces) = (Memory::scattered(5)?, pages::<5>());
        let strict = Provider::Strict(Profile::MLX5, Dma::Direct);
        for (max_sge, expected) in [
            (2, &[(2, 0), (2, 2), (1, 4)][..]),
            (1, &[0, 1, 2, 3, 4].map(|i| (1, i))),
        ] {
            let options = with_sges(max_sge);
            on_each([Provider::Rxe, Provider::Siw, strict], options, |bed| {
                for form in FORMS {
                    let transfer = bed.prepare(&memory, &pieces, (form, WRITE), (0, None))?;
                    let (context, count) = transfer.init()?;
                    let chain = context.wrs(bed.done.cqe(), ptr::null_mut());
                    let start = transfer.call.remote_addr;
                    let seen = chain.iter().filter(|wr| wr.sges > 0);
                    let seen = seen.map(|wr| (wr.sges, (wr.remote_addr - start) as usize / PAGE));
                    let expected = if forced() { &[(1, 0)] } else { expected };
                    ensure!(seen.eq(expected.iter().copied()));
                    ensure!(forced() || count as usize == expected.len());
                    transfer.verify(|| bed.run(chain))?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
