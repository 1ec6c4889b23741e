// SPDX-License-Identifier: GPL-2.0

//! Whatever a list holds, its SGEs and MR windows name exactly its bytes, or it is refused.

use super::{
    plan::{self, Policy},
    segment::{Merged, Source},
    source::{Bvecs, SgList},
};
use crate::{
    bindings::{bio_vec, bvec_iter, scatterlist, SG_CHAIN, SG_END},
    prelude::*,
    verbs::page::{AddressSpace, DEVICE, PEER_TO_PEER},
    Input,
};
use core::num::NonZeroU32;

const PAGE: u64 = 4096;

/// An address and a length.
type Range = (u64, u64);

struct Entry {
    page: u64,
    offset: u32,
    len: u32,
}

fn entries(input: &mut Input<'_>, count: usize) -> Vec<Entry> {
    let mut end = PAGE;
    let next = |_| {
        let start = match input.below(64) {
            0..=27 => end,
            28..=55 => end.next_multiple_of(PAGE) + PAGE,
            56..=61 => end + u64::from(input.word() % 9000),
            62 => DEVICE,
            _ => input.pick(&[DEVICE, DEVICE, PEER_TO_PEER]),
        };
        let len = if input.one_in(4) { input.word() } else { 4096 };
        end = (start + u64::from(len)) % DEVICE;
        Entry {
            page: start - start % PAGE,
            offset: (start % PAGE) as u32,
            len,
        }
    };
    (0..count).map(next).collect()
}

fn joined(ranges: impl IntoIterator<Item = Range>) -> Vec<Range> {
    let mut all: Vec<Range> = Vec::new();
    for (address, len) in ranges {
        match all.last_mut() {
            Some(last) if last.0 + last.1 == address => last.1 += len,
            _ => all.push((address, len)),
        }
    }
    all
}

/// The model: `len` bytes, or all, after the first `skip`. `None` if the list must be refused.
fn expected(entries: &[Entry], mut skip: u64, len: Option<u64>) -> Option<Vec<Range>> {
    let (mut ranges, mut left) = (Vec::new(), len.unwrap_or(u64::MAX));
    for entry in entries.iter().filter(|entry| entry.len != 0) {
        let skipped = skip.min(entry.len.into());
        let taken = left.min(u64::from(entry.len) - skipped);
        // A scatterlist is read from its start, and a bvec array only where it is wanted.
        if entry.page >= PEER_TO_PEER && (taken != 0 || len.is_none()) {
            return None;
        }
        if taken != 0 {
            ranges.push((entry.page + u64::from(entry.offset) + skipped, taken));
        }
        (skip, left) = (skip - skipped, left - taken);
    }
    (!ranges.is_empty() && (len.is_none() || left == 0)).then(|| joined(ranges))
}

fn store(slot: &mut Range, address: u64, len: u32) {
    assert_ne!(len, 0);
    *slot = (address, len.into());
}

/// As `SgeList::collect` does: a few inline, and then a block of the size that was promised.
fn as_sges<S: Source>(mut runs: Merged<S>, max_len: u32, longest: u32) -> Result<Vec<Range>> {
    let mut sges = vec![(0, 0); 2];
    let inline = runs.fill(&mut sges, max_len, store)?;
    sges.resize(inline + runs.remaining(), (0, 0));
    let more = runs.fill_many(&mut sges[inline..], max_len, store)?;
    sges.truncate(inline + more);
    assert_eq!(runs.peek(), None);
    assert!(sges.iter().all(|sge| sge.1 <= max_len.max(longest).into()));
    assert!(max_len != u32::MAX || joined(sges.clone()) == sges);
    Ok(sges)
}

fn as_windows<S: Source>(mut runs: Merged<S>, depth: u32, by_pages: bool) -> Result<Vec<Range>> {
    let promised = runs
        .clone()
        .count_windows(NonZeroU32::new(depth).ok_or(EINVAL)?, by_pages);
    let (mut slots, mut all, mut count) = (vec![(0, 0); depth as usize], Vec::new(), 0);
    while runs.peek().is_some() {
        let window = if by_pages {
            runs.window_by_pages(&mut slots, store)?
        } else {
            runs.window_by_entries(&mut slots, store)?
        };
        let ranges = &slots[..window.entries];
        assert_ne!(window.entries, 0);
        assert_eq!(
            ranges.iter().map(|range| range.1).sum::<u64>(),
            window.bytes.into()
        );
        let whole = joined(ranges.iter().copied());
        for pair in whole.windows(2) {
            assert_eq!(((pair[0].0 + pair[0].1) % PAGE, pair[1].0 % PAGE), (0, 0));
        }
        let pages = whole
            .iter()
            .map(|(address, len)| (address % PAGE + len).div_ceil(PAGE));
        assert!(!by_pages || pages.sum::<u64>() <= depth.into());
        all = joined(all.into_iter().chain(whole));
        count += 1;
    }
    assert_eq!(promised, Ok(count));
    Ok(all)
}

fn cut<S: Source>(runs: Merged<S>, longest: u32, input: &mut Input<'_>) -> Result<Vec<Range>> {
    let (max_len, depth) = (
        input.pick(&[u32::MAX, 8192, 100]),
        input.pick(&[256, 1, 2, 5]),
    );
    match input.below(3) {
        0 => as_sges(runs, max_len, longest).map(joined),
        // Cutting gigabytes into pages would take long, and show nothing more.
        way => as_windows(runs, depth, way == 1 && longest <= 1 << 21),
    }
}

/// Arrays of `per_array` entries, each but the last with a link after them.
fn chained(entries: &[Entry], per_array: usize) -> Vec<Vec<scatterlist>> {
    let mut arrays: Vec<Vec<scatterlist>> = Vec::new();
    for chunk in entries.chunks(per_array).rev() {
        let convert = |entry: &Entry| scatterlist {
            page_link: entry.page as usize,
            offset: entry.offset,
            length: entry.len,
            dma_address: 0,
        };
        let mut array: Vec<_> = chunk.iter().map(convert).collect();
        match arrays.last() {
            None => array[chunk.len() - 1].page_link |= SG_END as usize,
            Some(next) => array.push(scatterlist {
                page_link: next.as_ptr() as usize | SG_CHAIN as usize,
                ..scatterlist::default()
            }),
        }
        arrays.push(array);
    }
    arrays.reverse();
    arrays
}

type Outcome = (Result<Vec<Range>>, Option<Vec<Range>>);

fn scatterlist(entries: &[Entry], longest: u32, input: &mut Input<'_>) -> Outcome {
    let mut arrays = chained(entries, input.pick(&[usize::MAX, 1, 3]));
    let count = entries
        .len()
        .wrapping_add_signed(input.pick(&[0, 0, 0, 0, 0, 0, -1, 1]));
    let offset = if input.one_in(3) { input.word() } else { 0 };
    let limit = if input.one_in(8) {
        input.word()
    } else {
        u32::MAX
    }
    .min(plan::MAX_BYTES);
    // SAFETY: The list has an end mark, and outlives its use.
    let found = unsafe { SgList::from_raw(arrays[0].as_mut_ptr(), count as u32) }
        .and_then(|list| Merged::new(list.in_space(AddressSpace), offset, limit))
        .and_then(|runs| cut(runs, longest, input));
    let model = entries
        .get(..count)
        .and_then(|all| expected(all, offset.into(), None));
    let fits = |all: &Vec<Range>| all.iter().map(|range| range.1).sum::<u64>() <= limit.into();
    (found, model.filter(fits))
}

fn bvecs(entries: &[Entry], longest: u32, input: &mut Input<'_>) -> Outcome {
    let convert = |entry: &Entry| bio_vec {
        bv_page: entry.page as *mut _,
        bv_len: entry.len,
        bv_offset: entry.offset,
    };
    let array: Vec<_> = entries.iter().map(convert).collect();
    let index = if input.one_in(4) { input.below(14) } else { 0 };
    let offset = if input.one_in(4) { input.word() } else { 0 };
    let rest = entries.get(index..).unwrap_or_default();
    let all = rest
        .iter()
        .fold(0u32, |sum, entry| sum.saturating_add(entry.len));
    let size = if input.one_in(3) {
        input.word()
    } else {
        all.wrapping_sub(offset)
    };
    let iter = bvec_iter {
        // The library refuses more before it reads the array.
        bi_size: size.min(plan::MAX_BYTES),
        bi_idx: index as u32,
        bi_offset: offset,
    };
    // SAFETY: The array has these entries, and outlives its use.
    let found = unsafe { Bvecs::from_raw(array.as_ptr(), array.len() as u32, iter) }
        .and_then(|bvecs| Merged::new(bvecs.in_space(AddressSpace), 0, u32::MAX))
        .and_then(|runs| cut(runs, longest, input));
    let starts_inside = rest.first().is_some_and(|first| offset <= first.len);
    let model = expected(rest, offset.into(), Some(iter.bi_size.into()));
    (found, model.filter(|_| starts_inside))
}

fn check_policy(input: &mut Input<'_>) {
    let address = u64::from(input.word()).wrapping_neg();
    let (count, mr_pages, read_sges) = (input.word(), input.word(), input.word());
    assert_eq!(
        plan::fits(address, count),
        count <= plan::max_bytes_at(address)
    );
    let policy = Policy {
        iwarp: input.one_in(2),
        max_sgl_rd: input.pick(&[0, 3]),
        force_mr: input.one_in(2),
    };
    assert!(policy.uses_mrs() || !policy.requires_mr(true));
    let (each, per_context) = match policy.uses_mrs() {
        true => (3, mr_pages.min(256)),
        false => (1, read_sges),
    };
    let wrs = u64::from(policy.send_wrs(count, false));
    assert_eq!(wrs, (u64::from(count) * each).min(u32::MAX.into()));
    let room = u64::from(policy.mr_factor(count, mr_pages, read_sges)) * u64::from(per_context);
    assert!(
        per_context == 0
            || (count.into()..u64::from(count) + u64::from(per_context)).contains(&room)
    );
}

pub(crate) fn fuzz(input: &mut Input<'_>) -> bool {
    check_policy(input);
    let (as_bvecs, count) = (input.one_in(2), 1 + input.below(12));
    let entries = entries(input, count);
    let longest = entries.iter().map(|entry| entry.len).max().unwrap_or(0);
    let (found, model) = match as_bvecs {
        true => bvecs(&entries, longest, input),
        false => scatterlist(&entries, longest, input),
    };
    assert_eq!(found.clone().ok(), model, "{found:?}");
    found.is_ok()
}
