// SPDX-License-Identifier: GPL-2.0

//! Joining ranges that are adjacent, and cutting those that are too long. Nothing here touches
//! a device.

use super::source::{Segment, Segments, Walk};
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
pub(super) trait RangeSlot {
    /// Adds `len` bytes of RAM to it, if it is RAM too.
    ///
    /// # Safety
    ///
    /// It must have been made from a segment that is still valid.
    unsafe fn extend(&mut self, len: u32) -> bool;
}

/// An SGE is made only of RAM.
impl RangeSlot for ib_sge {
    unsafe fn extend(&mut self, len: u32) -> bool {
        self.length = self.length.wrapping_add(len);
        true
    }
}

impl RangeSlot for scatterlist {
    unsafe fn extend(&mut self, len: u32) -> bool {
        // SAFETY: The page is a valid segment's.
        let is_ram = !unsafe { page::is_device_memory(self.page_link as *mut _) };
        if is_ram {
            self.length = self.length.wrapping_add(len);
            sg::set_dma_range(self, (self.dma_address, self.length));
        }
        is_ram
    }
}

/// What [`merge`] wrote. The ranges' lengths are right only if `bytes` fits 32 bits.
#[derive(Clone, Copy)]
pub(super) struct Merged {
    /// At least one.
    pub(super) ranges: usize,
    /// Whether there are fewer than the list has entries.
    pub(super) is_shorter: bool,
    pub(super) bytes: u64,
    /// If set, each range lies within one page.
    pub(super) single_pages: bool,
    /// Whether the ranges meet at page boundaries only.
    pub(super) lines_up: bool,
}

/// Writes a list's ranges to `slots`, as `make` makes them from a segment and its address in `space`.
/// With `joins`, adjacent RAM is joined. Device memory never is, since the DMA API would judge a range
/// by its first page. `None` if the list is malformed, or `make` refuses a segment.
///
/// Most of the library's own cost is in this loop. It is inlined so that it makes no call, and works
/// out only what its caller reads.
///
/// # Safety
///
/// `slots` must be valid for a write for each of the list's entries. `make` must keep the segment's
/// page, without marks.
#[inline(always)]
pub(super) unsafe fn merge<T: RangeSlot>(
    Segments {
        first,
        rest,
        entries,
        bytes: known,
    }: Segments<'_, impl Walk>,
    (space, joins): (AddressSpace, bool),
    slots: *mut T,
    mut make: impl FnMut(Segment<'_>, u64) -> Option<T>,
) -> Option<Merged> {
    let (mut last, start) = (slots, first.address_in(space));
    // SAFETY: There is a slot.
    unsafe { last.write(make(first, start)?) };
    let mut end = start.wrapping_add(first.len().into());
    // The sum cannot wrap, with at most `MAX_ENTRIES` lengths of 32 bits.
    let (mut bytes, mut last_bytes, mut seams) = (u64::from(first.len()), first.last_byte(), 0);
    rest.try_for_each(
        #[inline(always)]
        |next| {
            let address = next.address_in(space);
            let follows =
                joins && page::HAS_ONE_MEMMAP && address == end && !next.is_device_memory();
            // SAFETY: That slot was written, from a segment of this list.
            if follows && unsafe { (*last).extend(next.len()) } {
                last_bytes = u64::MAX;
            } else {
                last = last.wrapping_add(1);
                // SAFETY: There is a slot for each entry, and a segment takes at least one entry.
                unsafe { last.write(make(next, address)?) };
                (last_bytes, seams) = (last_bytes | next.last_byte(), seams | end | address);
            }
            end = address.wrapping_add(next.len().into());
            bytes = bytes.wrapping_add(next.len().into());
            Some(())
        },
    )?;
    let added = last.addr().wrapping_sub(slots.addr()) / size_of::<T>();
    Some(Merged {
        ranges: added.wrapping_add(1),
        is_shorter: added.wrapping_add(1) != entries,
        bytes: known.map_or(bytes, u64::from),
        single_pages: last_bytes < PAGE_SIZE as u64,
        lines_up: seams % PAGE_SIZE as u64 == 0,
    })
}

/// The entries, with each that is longer than `max_len` cut at page boundaries. None has an end
/// mark or a DMA range. A limit of less than a page counts as a page.
pub(super) fn cut(
    entries: &[scatterlist],
    max_len: u32,
) -> impl Iterator<Item = scatterlist> + Clone + '_ {
    const PAGE: u32 = PAGE_SIZE as u32;
    let pages = (max_len / PAGE).max(1);
    entries.iter().flat_map(move |entry| {
        let mut page = sg::page(entry).wrapping_add((entry.offset / PAGE) as usize);
        let (mut offset, mut left) = (entry.offset % PAGE, entry.length);
        iter::from_fn(move || {
            let len = if left > max_len.max(PAGE) {
                pages * PAGE - offset
            } else {
                left
            };
            let piece = (len != 0).then(|| sg::entry(page, offset, len));
            (page, offset, left) = (page.wrapping_add(pages as usize), 0, left - len);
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
