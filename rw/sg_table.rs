// SPDX-License-Identifier: GPL-2.0

//! The library's own scatterlist for a caller's list: merged, within the device's limits, and mapped.
//!
//! A copy has no empty entry, which an IOMMU's unmap would take for the end of the list, and if
//! nothing has to be unmapped it can simply be dropped, peer-to-peer marks and all.

use super::{
    mapping::{Mapping, Method},
    merge,
    plan::Remote,
    policy,
    source::{Segment, Segments, Source, Walk},
};
use crate::{
    bindings::scatterlist,
    mr_pool::MappedList,
    prelude::*,
    sys::{
        self,
        dma::{Direction, DmaDevice},
        page::AddressSpace,
        sg, Block,
    },
    verbs::IbClient,
};
use core::{mem::MaybeUninit, ptr::NonNull, slice};

/// Unmapped when it is dropped, unless a context takes its mapping over.
///
/// # Invariants
///
/// `head` starts the block of `mapping`. That has `entries` entries, of which the first `ranges`, at
/// least one, have DMA ranges that add up to `bytes`. With `single_pages`, each range lies within
/// one page.
pub(super) struct SgTable {
    mapping: Mapping,
    head: NonNull<scatterlist>,
    entries: u32,
    ranges: u32,
    bytes: u32,
    single_pages: bool,
}

impl SgTable {
    /// Fails with `EMSGSIZE`, before it maps anything, for more bytes than fit at `remote_addr`. Sleeps.
    ///
    /// # Safety
    ///
    /// As for any constructor of a [`Mapping`].
    #[inline(always)]
    pub(super) unsafe fn map(
        (dma, direction): (Option<&DmaDevice>, Direction),
        list: &impl Source,
        remote_addr: u64,
    ) -> Result<Self> {
        let segments = list.segments(remote_addr)?;
        let mut block = Block::new(segments.entries.wrapping_mul(size_of::<scatterlist>()))?;
        let slots = block.as_ptr::<scatterlist>();
        let mut has_device_memory = false;
        let merged = match dma {
            // SAFETY: The block is ours, and has room for each entry.
            Some(_) => unsafe { copy(segments, true, slots) },
            None => {
                let entry = core::convert::identity(
                    #[inline(always)]
                    |segment: Segment<'_>, address| {
                        if segment.is_device_memory() {
                            sys::cold();
                            has_device_memory = true;
                        }
                        let mut entry = segment.entry();
                        sg::set_dma_range(&mut entry, (address, segment.len()));
                        Some(entry)
                    },
                );
                // SAFETY: The block is ours, and has room for each entry.
                unsafe { merge::merge(segments, (AddressSpace::of(None), true), slots, entry) }
            }
        };
        let merged = merged.ok_or(EINVAL)?;
        // A software device cannot reach peer-to-peer memory.
        if has_device_memory && has_peer_memory(list) {
            return Err(EREMOTEIO);
        }
        if !policy::fits(remote_addr, merged.bytes) {
            return Err(EMSGSIZE);
        }
        let (bytes, mut entries) = (merged.bytes as u32, merged.ranges);
        if let Some(dma) = Method::limiting(dma, merged) {
            // SAFETY: The block has room for each of the list's entries, and starts with that many.
            let limited = unsafe { limit(dma, list, block, entries)? };
            (block, entries) = limited;
        }

        let head = block.start::<scatterlist>();
        // SAFETY: That many, and at least one, were just written to a block that is ours.
        sg::mark_end(unsafe { &mut *head.as_ptr().wrapping_add(entries).wrapping_sub(1) });
        let entries = entries as u32;
        // SAFETY: The list has its mark and no empty entry. The rest is this function's contract.
        let (mapping, ranges) = unsafe { Mapping::of_table(dma, block, entries, direction)? };
        // INVARIANT: Where mapping is arithmetic, a range keeps its place in its page.
        let single_pages = merged.single_pages && mapping.is_arithmetic();
        Ok(Self {
            mapping,
            head,
            entries,
            ranges,
            bytes,
            single_pages,
        })
    }

    /// A table of DMA ranges that their owner has mapped, and will unmap. Its entries name no pages,
    /// which drivers do not read. Fails as [`Self::map`] does. Sleeps.
    pub(super) fn of_mapped(ranges: &[(u64, u32)], remote: Remote) -> Result<Self> {
        let entries = u32::try_from(ranges.len()).unwrap_or(u32::MAX);
        if entries == 0 || ranges.iter().any(|range| range.1 == 0) {
            return Err(EINVAL);
        }
        let bytes: u64 = ranges.iter().map(|range| u64::from(range.1)).sum();
        if entries > policy::MAX_ENTRIES || !policy::fits(remote.address, bytes) {
            return Err(EMSGSIZE);
        }
        let block = Block::new(ranges.len() * size_of::<scatterlist>())?;
        let head = block.start::<scatterlist>();
        for (index, &range) in ranges.iter().enumerate() {
            let mut entry = sg::entry(core::ptr::null_mut(), 0, range.1);
            sg::set_dma_range(&mut entry, range);
            if index + 1 == ranges.len() {
                sg::mark_end(&mut entry);
            }
            // SAFETY: The block is ours, and has room for each entry.
            unsafe { head.as_ptr().wrapping_add(index).write(entry) };
        }
        // SAFETY: The entries have their addresses, and without a device nothing is mapped.
        let (mapping, _) = unsafe { Mapping::of_table(None, block, entries, remote.direction)? };
        // INVARIANT: Just written.
        Ok(Self {
            mapping,
            head,
            entries,
            ranges: entries,
            bytes: bytes as u32,
            single_pages: false,
        })
    }

    pub(super) fn head(&self) -> *mut scatterlist {
        self.head.as_ptr()
    }

    /// The entries that have DMA ranges.
    pub(super) fn ranges(&self) -> &[scatterlist] {
        // SAFETY: By the type invariant.
        unsafe { slice::from_raw_parts(self.head(), self.ranges as usize) }
    }

    /// Its one DMA range, if it has no other and any port takes a message that long.
    pub(super) fn only_range(&self) -> Option<(u64, u32)> {
        match (self.ranges(), self.bytes) {
            ([only], ..=IbClient::EVERY_PORT_ALLOWS) => Some((only.dma_address, self.bytes)),
            _ => None,
        }
    }

    pub(super) fn cursor(&mut self) -> MappedList<'_> {
        // SAFETY: By the type invariant, and the borrow keeps everything else from the entries.
        unsafe { MappedList::from_array(self.head(), self.ranges, self.single_pages) }
    }

    /// How many entries were passed to the DMA API.
    pub(super) fn entries(&self) -> u32 {
        self.entries
    }

    pub(super) fn bytes(&self) -> u32 {
        self.bytes
    }

    /// Memory for work requests: after a short table, where its mapping keeps it, or else in a block
    /// of their own. Sleeps.
    #[inline]
    pub(super) fn storage(&self, bytes: usize) -> Result<(NonNull<u8>, Option<Block>)> {
        let used = (self.entries as usize).wrapping_mul(size_of::<scatterlist>());
        if used.wrapping_add(bytes) <= Block::MIN_BYTES {
            // SAFETY: Any block has that many bytes.
            return Ok((unsafe { self.head.cast().add(used) }, None));
        }
        let block = Block::new(bytes)?;
        Ok((block.start(), Some(block)))
    }

    /// The same table, of which the loader may assume nothing.
    pub(super) fn unmeasured(self) -> Self {
        Self {
            single_pages: false,
            ..self
        }
    }

    pub(super) fn into_mapping(self) -> Mapping {
        self.mapping
    }
}

/// Writes the entries for the DMA API, which judges their pages and needs no address.
///
/// # Safety
///
/// As for [`merge::merge`].
#[inline(always)]
unsafe fn copy<W: Walk>(
    segments: Segments<'_, W>,
    joins: bool,
    slots: *mut scatterlist,
) -> Option<merge::Merged> {
    // SAFETY: There is a slot for each entry.
    unsafe {
        merge::merge(
            segments,
            (AddressSpace::RELATIVE, joins),
            slots,
            #[inline(always)]
            |segment, _| Some(segment.entry()),
        )
    }
}

#[cold]
#[inline(never)]
fn has_peer_memory(list: &impl Source) -> bool {
    let is_ram = |segment: Segment<'_>| (!segment.is_peer_to_peer()).then_some(());
    let all = list
        .segments(0)
        .map(|it| is_ram(it.first).and(it.rest.try_for_each(is_ram)));
    all == Ok(None)
}

/// Returns a table of the list's bytes that is within the device's limits, and its entries.
///
/// # Safety
///
/// `block` must have room for each of the list's entries, and start with `entries` that [`copy`] wrote.
#[cold]
#[inline(never)]
unsafe fn limit(
    dma: &DmaDevice,
    list: &impl Source,
    block: Block,
    mut entries: usize,
) -> Result<(Block, usize)> {
    let mut max_len = dma.max_segment();
    // A long bounce buffer needs a long run of free slots, and the longest needs a whole segment of
    // swiotlb. So nothing is joined, and what is long anyway is cut.
    if let Some(max_bounce) = dma.max_bounce() {
        // SAFETY: The block has that room.
        entries = unsafe { copy(list.segments(0)?, false, block.as_ptr()) }
            .ok_or(EINVAL)?
            .ranges;
        max_len = max_len.min(max_bounce / 2);
    }
    // SAFETY: That many are written, and the block outlives the slice.
    let whole: &[scatterlist] = unsafe { slice::from_raw_parts(block.as_ptr(), entries) };
    if whole.iter().all(|entry| entry.length <= max_len) {
        return Ok((block, entries));
    }
    let pieces = merge::cut(whole, max_len);
    let count = pieces.clone().count();
    let block = Block::new(count * size_of::<scatterlist>())?;
    // SAFETY: The block is ours, and has room for that many.
    let slots: &mut [MaybeUninit<_>] = unsafe { slice::from_raw_parts_mut(block.as_ptr(), count) };
    for (slot, piece) in slots.iter_mut().zip(pieces) {
        slot.write(piece);
    }
    Ok((block, count))
}
