// SPDX-License-Identifier: GPL-2.0

//! Joining ranges that are adjacent, and cutting those that are too long. Nothing here touches
//! a device.

use super::source::{Segment, Source};
use crate::{
    bindings::{ib_sge, scatterlist},
    sys::{
        page::{self, AddressSpace},
        sg,
    },
};
use core::iter;
use kernel::page::PAGE_SIZE;

/// Where a range is written down: an SGE, or an entry of a scatterlist.
pub(super) trait Slot {
    /// `address` is the segment's. An SGE takes `lkey` too.
    fn new(segment: Segment, address: u64, lkey: u32) -> Self;
    fn extend(&mut self, len: u32);
}

impl Slot for ib_sge {
    #[inline(always)]
    fn new(segment: Segment, addr: u64, lkey: u32) -> Self {
        Self {
            addr,
            length: segment.len,
            lkey,
        }
    }

    fn extend(&mut self, len: u32) {
        self.length = self.length.wrapping_add(len);
    }
}

impl Slot for scatterlist {
    fn new(segment: Segment, address: u64, _lkey: u32) -> Self {
        sg::entry(segment.page, segment.offset, segment.len, address)
    }

    #[inline(always)]
    fn extend(&mut self, len: u32) {
        self.length = self.length.wrapping_add(len);
        sg::set_dma_range(self, (self.dma_address, self.length));
    }
}

/// What [`merge`] wrote. The ranges' lengths are right only if `bytes` fits 32 bits.
#[derive(Clone, Copy)]
pub(super) struct Merged {
    /// At least one.
    pub(super) ranges: usize,
    pub(super) bytes: u64,
    /// If set, each range lies within one page.
    pub(super) single_pages: bool,
}

/// Writes a list's ranges in `space` to `slots`. With `JOIN`, adjacent ones are joined.
///
/// `None` if the list is malformed, or with `JOIN` if it has device
/// memory: the DMA API would judge a range by its first page.
///
/// Most of the library's own cost is here, so the loop is kept free of calls.
///
/// # Safety
///
/// `slots` must be valid for one more write than `rest` has entries.
#[inline(always)]
pub(super) unsafe fn merge<S: Source, T: Slot, const JOIN: bool>(
    (first, rest): (Segment, S),
    (space, lkey): (AddressSpace, u32),
    slots: *mut T,
) -> Option<Merged> {
    let address_of = |segment: Segment| {
        (!JOIN || !segment.is_device_memory()).then(|| segment.address_in(space))
    };
    let last_byte = |segment: Segment| {
        u64::from(segment.offset)
            .wrapping_add(segment.len.into())
            .wrapping_sub(1)
    };

    let (head, start) = (slots, address_of(first)?);
    let mut last = head;
    // SAFETY: There is a slot.
    unsafe { last.write(T::new(first, start, lkey)) };
    let mut end = start.wrapping_add(first.len.into());
    // The sum cannot wrap, with at most `MAX_ENTRIES` lengths of 32 bits.
    let (mut bytes, mut last_bytes) = (u64::from(first.len), last_byte(first));
    rest.try_for_each(
        #[inline(always)]
        |next| {
            let address = address_of(next)?;
            if JOIN && page::HAS_ONE_MEMMAP && address == end {
                // SAFETY: That slot was written.
                unsafe { (*last).extend(next.len) };
                last_bytes = u64::MAX;
            } else {
                last = last.wrapping_add(1);
                // SAFETY: There is a slot for each entry, and a segment takes at least one entry.
                unsafe { last.write(T::new(next, address, lkey)) };
                last_bytes |= last_byte(next);
            }
            end = address.wrapping_add(next.len.into());
            bytes = bytes.wrapping_add(next.len.into());
            Some(())
        },
    )?;
    Some(Merged {
        ranges: (last.addr().wrapping_sub(head.addr()) / size_of::<T>()).wrapping_add(1),
        bytes,
        single_pages: last_bytes < PAGE_SIZE as u64,
    })
}

/// Whether the ranges meet at page boundaries only.
#[inline(always)]
pub(super) fn line_up(ranges: &[ib_sge]) -> bool {
    let end_of = |range: &ib_sge| range.addr.wrapping_add(range.length.into());
    let mut end = ranges.first().map_or(0, end_of);
    for range in ranges.get(1..).unwrap_or_default() {
        if (end | range.addr) % PAGE_SIZE as u64 != 0 {
            return false;
        }
        end = end_of(range);
    }
    true
}

/// The entries, with each that is longer than `max_len` cut at page boundaries. None has an end
/// mark. A limit of less than a page counts as a page.
pub(super) fn cut(
    entries: &[scatterlist],
    max_len: u32,
) -> impl Iterator<Item = scatterlist> + Clone + '_ {
    const PAGE: u32 = PAGE_SIZE as u32;
    let pages = (max_len / PAGE).max(1);
    entries.iter().flat_map(move |entry| {
        let mut page = sg::page(entry).wrapping_add((entry.offset / PAGE) as usize);
        let (mut offset, mut address, mut left) =
            (entry.offset % PAGE, entry.dma_address, entry.length);
        iter::from_fn(move || {
            let len = if left > max_len.max(PAGE) {
                pages * PAGE - offset
            } else {
                left
            };
            let piece = (len != 0).then(|| sg::entry(page, offset, len, address));
            (page, offset) = (page.wrapping_add(pages as usize), 0);
            (address, left) = (address.wrapping_add(len.into()), left - len);
            piece
        })
    })
}

/// The DMA ranges of mapped entries, joined where adjacent and cut, so that none is longer than
/// `max_len`. That must not be zero, nor may the entries' lengths add up to more than 32 bits.
pub(super) fn reshape(
    entries: &[scatterlist],
    max_len: u32,
) -> impl Iterator<Item = (u64, u32)> + Clone + '_ {
    let (mut ranges, mut rest) = (entries.iter().map(sg::dma_range).peekable(), None);
    iter::from_fn(move || {
        let (address, mut len) = rest.take().or_else(|| ranges.next())?;
        let end = |len: u32| address.wrapping_add(len.into());
        while let Some((_, more)) = ranges.next_if(|next| len < max_len && next.0 == end(len)) {
            len += more;
        }
        rest = (len > max_len).then(|| (end(max_len), len - max_len));
        Some((address, len.min(max_len)))
    })
}
