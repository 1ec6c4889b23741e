// SPDX-License-Identifier: GPL-2.0

//! Whatever a list holds, its SGEs and MRs name exactly its bytes, or it is refused.

use super::{
    merge::{self, Merged, RangeSlot},
    policy::{self, Policy},
    source::{Bvecs, Segment, SgList, Source},
};
use crate::{
    bindings::{bio_vec, bvec_iter, ib_sge, scatterlist, SG_CHAIN},
    mr_pool::loader::{Capacity, MappedList},
    page::PAGE_SIZE,
    prelude::*,
    sys::{
        page::{AddressSpace, DEVICE},
        sg,
    },
    verbs::Mr,
    Input,
};

const PAGE: u64 = PAGE_SIZE as u64;
/// Lengths grow with the page, so that as many of them cross one.
const SCALE: u32 = PAGE as u32 / 4096;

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
            56..=61 => end + u64::from(input.word() % (9000 * SCALE)),
            _ => DEVICE,
        };
        let len = if input.one_in(4) {
            input.word()
        } else {
            PAGE as u32
        };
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
        if taken != 0 {
            u32::try_from(u64::from(entry.offset) + skipped).ok()?;
            ranges.push((entry.page + u64::from(entry.offset) + skipped, taken));
        }
        (skip, left) = (skip - skipped, left - taken);
    }
    (!ranges.is_empty() && (len.is_none() || left == 0)).then(|| joined(ranges))
}

fn range_of(entry: &scatterlist) -> Range {
    let (address, len) = sg::dma_range(entry);
    assert_eq!(address, sg::page(entry) as u64 + u64::from(entry.offset));
    assert_ne!(len, 0);
    (address, len.into())
}

/// As a device with direct DMA would have it.
fn mapped(mut entry: scatterlist) -> scatterlist {
    entry.dma_address = sg::page(&entry) as u64 + u64::from(entry.offset);
    entry
}

/// Merges into as many slots as the source promises to need.
fn merged<T: RangeSlot>(
    source: &impl Source,
    joins: bool,
    make: impl FnMut(Segment<'_>, u64) -> Option<T>,
) -> Result<(Vec<T>, Merged)> {
    let segments = source.segments(0)?;
    let capacity = segments.entries;
    assert!(capacity <= source.entries());
    let mut slots = Vec::with_capacity(2 * capacity);
    // SAFETY: There is room for each entry, and to spare, so that too many are caught below.
    let merged = unsafe { merge::merge(segments, (AddressSpace, joins), slots.as_mut_ptr(), make) };
    let merged = merged.ok_or(EINVAL)?;
    assert!(merged.ranges <= capacity && merged.is_shorter == (merged.ranges < capacity));
    // SAFETY: That many were written.
    unsafe { slots.set_len(merged.ranges) };
    Ok((slots, merged))
}

/// What the MRs hold, when the list is loaded as it is or as a chained one.
fn as_mrs(list: Vec<scatterlist>, single_pages: bool, input: &mut Input<'_>) -> Result<Vec<Range>> {
    let (count, per_array) = (list.len() as u32, input.pick(&[usize::MAX, 1, 3]));
    let mr = Mr {
        depth: input.pick(&[256, 1, 2, 5]),
        // Cutting gigabytes into pages would take long, and show nothing more.
        counts_entries: input.one_in(4) || list.iter().any(|entry| entry.length > SCALE << 21),
        ..Mr::default()
    };
    let capacity = match mr.counts_entries {
        true => Capacity::entries(mr.depth),
        false => Capacity::pages(mr.depth),
    };
    let mut arrays = chained(&list, per_array);
    let (before, unread) = (arrays.clone(), single_pages && arrays.len() == 1);
    // SAFETY: The list has that many entries, and is not chained if it goes unread.
    let mut rest = unsafe { MappedList::from_array(arrays[0].as_mut_ptr(), count, unread) };
    let (promised, mut all, mut mrs) = (rest.count(capacity)?, Vec::new(), 0);
    while !rest.is_empty() {
        // SAFETY: No key is in use.
        let len = unsafe { rest.load_keeping_key(&mr, capacity)? };
        assert_eq!(mr.length(), len.into());
        all.extend(mr.ranges.take());
        mrs += 1;
    }
    assert_eq!((promised, &arrays), (mrs, &before));
    Ok(all)
}

/// Takes a list through the steps that `Builder` and `SgTable` take, with a limit of `max_bytes`.
fn build(source: &impl Source, max_bytes: u32, input: &mut Input<'_>) -> Result<Vec<Range>> {
    let entry = |segment: Segment<'_>, _| Some(mapped(segment.entry()));
    let whole = merged(source, false, entry);
    if let Some(only) = source.only_segment() {
        assert_eq!(
            whole.as_ref().ok().map(|it| &it.0[..]),
            Some(&[mapped(only.entry())][..])
        );
    }
    let (plain, facts) = whole?;
    if facts.bytes > max_bytes.into() {
        return Err(EMSGSIZE);
    }
    let all = joined(plain.iter().map(range_of));
    assert_eq!(facts.bytes, all.iter().map(|range| range.1).sum());

    let has_device_memory = plain.iter().any(|entry| sg::page(entry) as u64 >= DEVICE);
    let sges = merged(source, true, |segment, addr| {
        let length = segment.len();
        (!segment.is_device_memory()).then_some(ib_sge { addr, length })
    });
    assert_eq!(sges.is_err(), has_device_memory);
    if let Ok((sges, facts)) = sges {
        assert!(sges
            .iter()
            .map(|sge| (sge.addr, sge.length.into()))
            .eq(all.iter().copied()));
        let meet = |pair: &[Range]| (pair[0].0 + pair[0].1) % PAGE == 0 && pair[1].0 % PAGE == 0;
        assert_eq!(facts.lines_up, all.windows(2).all(meet));
    }

    let (mut list, facts) = merged(source, !input.one_in(4), entry)?;
    let device_memory = |list: &[scatterlist]| {
        let entries = list.iter().filter(|entry| sg::page(entry) as u64 >= DEVICE);
        entries.cloned().collect::<Vec<_>>()
    };
    assert_eq!(device_memory(&list), device_memory(&plain));
    assert!(
        !facts.single_pages
            || list
                .iter()
                .map(range_of)
                .all(|(at, len)| at % PAGE + len <= PAGE)
    );
    let max_len = input
        .pick(&[u32::MAX, 8192, 5000, 8192 * SCALE, 5000 * SCALE])
        .max((facts.bytes / 64) as u32);
    if input.one_in(2) {
        list = merge::cut(&list, max_len).map(mapped).collect();
        let longest = max_len.max(PAGE as u32);
        assert!(list.iter().all(|entry| entry.length <= longest));
    }
    if input.one_in(2) {
        return as_mrs(list, facts.single_pages, input).map(joined);
    }
    let sges: Vec<_> = merge::reshape(&list, max_len).collect();
    assert!(sges.len() as u64 <= list.len() as u64 + facts.bytes / u64::from(max_len));
    assert!(sges.iter().all(|sge| (1..=max_len).contains(&sge.1)));
    assert!(max_len != u32::MAX || sges.len() == all.len());
    Ok(joined(
        sges.into_iter().map(|(address, len)| (address, len.into())),
    ))
}

/// Arrays of `per_array` entries, each but the last with a link after them.
fn chained(entries: &[scatterlist], per_array: usize) -> Vec<Vec<scatterlist>> {
    let mut arrays: Vec<Vec<scatterlist>> = Vec::new();
    for chunk in entries.chunks(per_array).rev() {
        let mut array = chunk.to_vec();
        match arrays.last() {
            None => sg::mark_end(&mut array[chunk.len() - 1]),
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

fn scatterlist(entries: &[Entry], input: &mut Input<'_>) -> Outcome {
    let convert = |entry: &Entry| sg::entry(entry.page as *mut _, entry.offset, entry.len);
    let list: Vec<_> = entries.iter().map(convert).collect();
    let mut arrays = chained(&list, input.pick(&[usize::MAX, 1, 3]));
    let count = entries
        .len()
        .wrapping_add_signed(input.pick(&[0, 0, 0, 0, 0, 0, -1, 1]));
    let offset = if input.one_in(3) { input.word() } else { 0 };
    let limit = if input.one_in(8) {
        input.word()
    } else {
        u32::MAX
    }
    .min(policy::MAX_BYTES);
    // SAFETY: The list has an end mark, and outlives its use.
    let found = unsafe { SgList::from_raw(arrays[0].as_mut_ptr(), count as u32) }
        .and_then(|list| build(&(list, offset), limit, input));
    let model = entries
        .get(..count)
        .and_then(|all| expected(all, offset.into(), None));
    let fits = |all: &Vec<Range>| all.iter().map(|range| range.1).sum::<u64>() <= limit.into();
    (found, model.filter(fits))
}

fn bvecs(entries: &[Entry], input: &mut Input<'_>) -> Outcome {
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
        bi_size: size.min(policy::MAX_BYTES),
        bi_idx: index as u32,
        bi_offset: offset,
    };
    // SAFETY: The array has these entries, and outlives its use.
    let found = unsafe { Bvecs::from_raw(array.as_ptr(), array.len() as u32, iter) }
        .and_then(|bvecs| build(&bvecs, policy::MAX_BYTES, input));
    // The iterator's place must fit a `bv_offset`, even at the end of an entry.
    let starts_inside = rest
        .first()
        .is_some_and(|first| offset <= first.len && first.offset.checked_add(offset).is_some());
    let model = expected(rest, offset.into(), Some(iter.bi_size.into()));
    (found, model.filter(|_| starts_inside))
}

fn check_policy(input: &mut Input<'_>) {
    let address = u64::from(input.word()).wrapping_neg();
    let (count, mr_pages, read_sges) = (input.word(), input.word(), input.word());
    let end = u128::from(address) + u128::from(count);
    assert_eq!(
        policy::fits(address, count),
        count <= 1 << 31 && end < 1 << 64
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
    let (found, model) = match as_bvecs {
        true => bvecs(&entries, input),
        false => scatterlist(&entries, input),
    };
    assert_eq!(found.clone().ok(), model, "{found:?}");
    found.is_ok()
}
