// SPDX-License-Identifier: GPL-2.0

//! Random layouts, compared with a plain copy for their bytes and with ib_core for their cost.

use crate::{bed::*, context::*, module_parameters};
use core::{cell::Cell, ptr};
use kernel::{dma::DataDirection, prelude::*};
use rdma_fixture::{ensure, piece, Api, Memory, Options, Piece, Provider};
use rdma_rw_rs::sys::bindings::bio_vec;
use rdma_strict::{Dma, Profile};

const RUNS: usize = 6;
const RUN_PAGES: usize = 3;
const MAX_PIECES: usize = 14;
/// Enough for an MR at every gap and at every page.
const MRS: u32 = (MAX_PIECES + RUNS * RUN_PAGES) as u32;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ (z >> 31)) as usize % limit
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }
}

#[derive(Debug)]
struct Layout {
    pieces: KVec<Piece>,
    how: (Form, DataDirection),
    offset: usize,
    len: usize,
}

impl Layout {
    /// Pieces that never overlap. Half the layouts have no gaps, as ib_core's MR path needs.
    fn new(random: &mut Random) -> Result<Self> {
        let (gaps, empties) = (random.one_in(2), random.one_in(3));
        let (wanted, mut pieces) = (1 + random.below(MAX_PIECES), KVec::<Piece>::new());
        let (run_bytes, first_run) = (RUN_PAGES * PAGE, random.below(RUNS));
        for run in (0..RUNS).map(|run| (first_run + run * 5) % RUNS) {
            let mut at = 0;
            while at < run_bytes && pieces.len() < wanted {
                if (gaps || pieces.is_empty()) && random.one_in(3) {
                    at += random.below(run_bytes - at);
                } else if at % PAGE == 0 && at + PAGE < run_bytes && random.one_in(3) {
                    at += PAGE;
                }
                let to_boundary = PAGE - at % PAGE;
                let len = match random.below(8) {
                    0 if empties && !pieces.is_empty() => 0,
                    1 | 2 => 1 + random.below(run_bytes - at),
                    3 => run_bytes - at,
                    _ => to_boundary,
                };
                // Sometimes by an offset of more than a page from the run's start.
                let page = if random.one_in(4) { 0 } else { at / PAGE };
                pieces.push(
                    piece(run * RUN_PAGES + page, at - page * PAGE, len),
                    GFP_KERNEL,
                )?;
                at += len;
            }
        }
        let total: usize = pieces.iter().map(|piece| piece.len).sum();
        let form = [Form::Sg, Form::ChainedSg, Form::Bvec, Form::Bvec][random.below(4)];
        let offset = if random.one_in(2) {
            random.below(total)
        } else {
            0
        };
        let short = form == Form::Bvec && random.one_in(2);
        Ok(Self {
            pieces,
            how: (form, if random.one_in(2) { READ } else { WRITE }),
            offset,
            len: if short {
                1 + random.below(total - offset)
            } else {
                total - offset
            },
        })
    }
}

/// The same request in a form that ib_core survives, if there is one.
fn for_ib_core(bed: &Bed, bvecs: &[bio_vec], call: Call) -> Result<Option<(KVec<bio_vec>, Call)>> {
    let mut list = KVec::new();
    let iommu = matches!(bed.provider, Provider::Strict(_, Dma::Iommu));
    if call.form != Form::Bvec {
        list.extend_from_slice(bvecs, GFP_KERNEL)?;
        // Behind an IOMMU it would leave part of a list with an empty entry mapped.
        let survives = !iommu || list.iter().all(|bvec| bvec.bv_len != 0);
        return Ok(survives.then_some((list, call)));
    }

    // It needs exactly the bvecs that the iterator covers.
    let (mut skip, mut left) = (call.offset, call.size);
    for bvec in &bvecs[call.index as usize..] {
        let bv_len = (bvec.bv_len - skip).min(left);
        if bv_len != 0 {
            list.push(
                bio_vec {
                    bv_len,
                    bv_offset: bvec.bv_offset + skip,
                    ..*bvec
                },
                GFP_KERNEL,
            )?;
        }
        (skip, left) = (0, left - bv_len);
    }
    // Its IOVA path warns unless they meet at page boundaries.
    let meet = |pair: &[bio_vec]| {
        ((pair[0].bv_offset + pair[0].bv_len) | pair[1].bv_offset) as usize % PAGE == 0
    };
    let survives = !iommu || bed.requires_mr(call.direction) || list.windows(2).all(meet);
    let call = Call {
        count: list.len() as u32,
        offset: 0,
        index: 0,
        ..call
    };
    Ok(survives.then_some((list, call)))
}

/// ib_core's WRs and MRs, if it accepts the request. It changes no MR until `_wrs`, and puts
/// them back where the library will take them from.
fn ib_core_cost(bed: &Bed, transfer: &Transfer<'_>) -> Result<Option<(u32, u32)>> {
    let Some((bvecs, call)) = for_ib_core(bed, &transfer.bvecs, transfer.call)? else {
        return Ok(None);
    };
    let mut context = Context::new(Api::C, &bed.pair.local, call.form, &bvecs)?;
    Ok(context.init(call).ok().map(|wrs| (wrs, bed.mrs_used())))
}

/// Returns whether ib_core accepted the layout too.
fn holds(bed: &Bed, memory: &Memory, layout: &Layout, random: &mut Random) -> Result<bool> {
    let transfer = bed.prepare(
        memory,
        &layout.pieces,
        layout.how,
        (layout.offset, Some(layout.len)),
    )?;
    if bed.requires_mr(layout.how.1) && !bed.provider.has_fast_registration() {
        return bed
            .refuses(&transfer.bvecs, transfer.call, EOPNOTSUPP)
            .map(|()| false);
    }
    let rival = ib_core_cost(bed, &transfer)?;

    let (context, promised) = transfer.init()?;
    let chain = context.wrs(bed.done.cqe(), ptr::null_mut());
    let cost = (chain.len(), bed.mrs_used());
    ensure!(cost.0 <= promised);
    ensure!(
        rival.is_none_or(|(wrs, mrs)| cost.0 <= wrs && cost.1 <= mrs),
        "{cost:?} > {rival:?}"
    );
    if random.one_in(3) {
        transfer.verify(|| bed.complete(context.post(bed.done.cqe())))?;
    } else {
        transfer.verify(|| bed.run(chain))?;
    }
    Ok(rival.is_some())
}

fn explore(providers: impl IntoIterator<Item = Provider>) -> Result {
    let memory = Memory::new(RUNS, RUN_PAGES)?;
    let (first, count) = (
        module_parameters::seed.value(),
        module_parameters::layouts.value(),
    );
    let (total, compared) = (Cell::new(0), Cell::new(0));
    for (index, provider) in providers.into_iter().enumerate() {
        let options = Options {
            max_send_sge: Some(4 - index as u32 % 4),
            ..with_mrs(MRS)
        };
        on_each([provider], options, |bed| {
            for seed in (0..count).map(|step| first.wrapping_add(step)) {
                let mut random = Random(seed ^ ((index as u64) << 48));
                let layout = Layout::new(&mut random)?;
                let both = holds(bed, &memory, &layout, &mut random).inspect_err(|_| {
                    pr_err!(
                        "seed={seed}: {:?} at {}, {} bytes\n",
                        layout.how,
                        layout.offset,
                        layout.len
                    );
                    layout
                        .pieces
                        .iter()
                        .for_each(|piece| pr_err!("  {piece:?}\n"));
                })?;
                total.set(total.get() + 1);
                compared.set(compared.get() + u64::from(both));
            }
            Ok(())
        })?;
    }
    pr_info!(
        "{} layouts, of which ib_core accepted {}\n",
        total.get(),
        compared.get()
    );
    // A generator that ib_core always refused would compare nothing.
    ensure!(count < 16 || compared.get() * 5 >= total.get());
    Ok(())
}

/// Every profile, and two with MRs so shallow that small layouts outgrow them.
fn profiles(dma: Dma) -> impl Iterator<Item = Provider> {
    let shallow = [Profile::CXGB4, Profile::MLX5].map(|profile| Profile {
        mr_depth: 3,
        ..profile
    });
    Iterator::chain(
        Iterator::chain(Profile::ALL.into_iter(), shallow),
        Profile::QUIRKY,
    )
    .map(move |profile| Provider::Strict(profile, dma))
}

#[kunit_tests(rdma_rw_property)]
mod tests {
    use super::*;

    #[test]
    fn on_rxe_and_siw() -> Result {
        explore([Provider::Rxe, Provider::Siw])
    }

    #[test]
    fn with_virtual_dma() -> Result {
        explore(profiles(Dma::Virtual))
    }

    #[test]
    fn with_direct_dma() -> Result {
        explore(profiles(Dma::Direct))
    }

    #[test]
    fn behind_the_iommu() -> Result {
        explore(profiles(Dma::Iommu))
    }
}
