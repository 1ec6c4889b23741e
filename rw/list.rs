// SPDX-License-Identifier: GPL-2.0

//! The library's own copy of a caller's list: merged, within the device's limits, and mapped.
//!
//! A copy has no empty entry, which an IOMMU's unmap would take for the end of the list, and if
//! nothing has to be unmapped it can simply be dropped, peer-to-peer marks and all.

use super::{
    mapping::{Held, Mapping},
    merge::{self, Merged},
    plan,
    source::{Segment, Source},
};
use crate::{
    bindings::scatterlist,
    mr_pool::MappedList,
    prelude::*,
    sys::{
        dma::{DmaDevice, Unmap},
        page::{self, AddressSpace},
        sg, Block,
    },
    verbs::{Device, Direction},
};
use core::{
    mem::{ManuallyDrop, MaybeUninit},
    slice,
};

/// Unmapped when it is dropped, unless a context takes it over.
///
/// # Invariants
///
/// `block` has `entries` entries, of which the first `ranges`, at least one, have DMA ranges
/// that add up to `bytes`. It is the description of `mapping`, which is of `device`.
/// With `single_pages`, each range lies within one page.
pub(super) struct List<'a> {
    block: Block,
    device: &'a Device,
    mapping: Mapping,
    entries: u32,
    ranges: u32,
    bytes: u32,
    single_pages: bool,
}

impl<'a> List<'a> {
    /// Fails with `EMSGSIZE`, before it maps anything, for more bytes than fit at `remote_addr`. Sleeps.
    ///
    /// # Safety
    ///
    /// The device may use the segments in `direction` until they are unmapped.
    #[inline(always)]
    pub(super) unsafe fn map<S: Source>(
        device: &'a Device,
        segments: (Segment, S),
        remote_addr: u64,
        direction: Direction,
    ) -> Result<Self> {
        let dma = device.dma();
        let space = AddressSpace::of(dma);
        let capacity = segments.1.entries().wrapping_add(1);
        let mut block = Block::new(capacity.wrapping_mul(size_of::<scatterlist>()))?;
        let slots = block.as_ptr::<scatterlist>();
        // SAFETY: The block is ours, and has room for each entry.
        let Merged {
            mut ranges,
            bytes,
            single_pages,
        } = unsafe {
            match merge::merge::<S, _, true>(segments.clone(), (space, 0), slots) {
                Some(merged) => merged,
                None => copy(segments.clone(), dma, slots)?,
            }
        };
        let bytes = u32::try_from(bytes)
            .ok()
            .filter(|&bytes| plan::fits(remote_addr, bytes))
            .ok_or(EMSGSIZE)?;

        // A page is within any device's limits.
        if let Some(dma) = dma.filter(|_| !single_pages) {
            let mut max_len = dma.max_segment();
            // A long bounce buffer needs a long run of free slots, and the longest needs a whole
            // segment of swiotlb. So nothing is joined, and what is long anyway is cut.
            if let Some(max_bounce) = dma.max_bounce() {
                // SAFETY: The block still has that room.
                ranges = unsafe { copy(segments, Some(dma), slots)? }.ranges;
                max_len = max_len.min(max_bounce / 2);
            }
            if bytes > max_len {
                // SAFETY: That many were just written.
                let whole = unsafe { slice::from_raw_parts(block.as_ptr(), ranges) };
                if let Some(pieces) = cut(whole, max_len)? {
                    (block, ranges) = pieces;
                }
            }
        }

        // SAFETY: That many were just written, to a block that is ours.
        let written = unsafe { slice::from_raw_parts_mut(block.as_ptr(), ranges) };
        sg::mark_end(written.last_mut().ok_or(EINVAL)?);
        let entries = written.len() as u32;
        let (mapping, ranges) = match dma {
            None => (Mapping::NONE, entries),
            // SAFETY: The list has its mark and no empty entry, and the device may use its memory.
            Some(dma) => unsafe { Mapping::of_scatterlist(dma, written, direction)? },
        };
        // INVARIANT: Where mapping is arithmetic, a range keeps its place in its page.
        Ok(Self {
            block,
            device,
            mapping,
            entries,
            ranges,
            bytes,
            single_pages: single_pages && mapping.is_none(),
        })
    }

    pub(super) fn is_behind_iommu(&self) -> bool {
        !self.mapping.is_none() && self.device.dma().is_some_and(|dma| dma.route().has_iommu())
    }

    pub(super) fn head(&self) -> *mut scatterlist {
        self.block.as_ptr()
    }

    /// The entries that have DMA ranges.
    pub(super) fn ranges(&self) -> &[scatterlist] {
        // SAFETY: By the type invariant.
        unsafe { slice::from_raw_parts(self.head(), self.ranges as usize) }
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

    /// Memory for the work requests: beside a short list, or else a block of their own. Call it
    /// once. Sleeps.
    #[inline(always)]
    pub(super) fn storage(&self, bytes: usize) -> Result<Storage> {
        let used = (self.entries as usize).wrapping_mul(size_of::<scatterlist>());
        if used.wrapping_add(bytes) <= Block::MIN_BYTES {
            let start = self.block.as_ptr::<u8>().wrapping_add(used);
            return Ok(Storage { start, block: None });
        }
        let block = Block::new(bytes)?;
        Ok(Storage {
            start: block.as_ptr(),
            block: Some(block),
        })
    }

    /// What a context has to keep. With `keep_block`, the list's block lives as long as that.
    #[inline(always)]
    pub(super) fn into_held(self, keep_block: bool) -> Held {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so the block has one owner.
        let block = unsafe { (&raw const this.block).read() };
        Held::new(this.mapping, block, keep_block)
    }
}

impl Drop for List<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: The device is borrowed, no work request names the list, and the block describes
        // the mapping by the type invariant.
        unsafe { self.mapping.undo(self.block.as_ptr(), Unmap::AndSync) };
    }
}

/// From [`List::storage`].
#[repr(C)]
pub(super) struct Storage {
    /// First, where C finds `reg`.
    start: *mut u8,
    block: Option<Block>,
}

impl Storage {
    /// Valid while this is and, if [`Self::is_in_list`], while the list's block is.
    pub(super) fn as_ptr<T>(&self) -> *mut T {
        self.start.cast()
    }

    pub(super) fn is_in_list(&self) -> bool {
        self.block.is_none()
    }

    pub(super) fn into_block(self) -> Option<Block> {
        self.block
    }
}

/// Copies a list without joining anything. A software device cannot reach peer-to-peer memory.
///
/// # Safety
///
/// As for [`merge::merge`].
#[cold]
#[inline(never)]
unsafe fn copy<S: Source>(
    segments: (Segment, S),
    dma: Option<&DmaDevice>,
    slots: *mut scatterlist,
) -> Result<Merged> {
    let how = (AddressSpace::of(dma), 0);
    // SAFETY: There is a slot for each entry.
    let merged = unsafe { merge::merge::<S, _, false>(segments, how, slots) }.ok_or(EINVAL)?;
    // SAFETY: `merge` wrote that many, from segments, whose pages are valid.
    let is_peer = |index| unsafe { page::is_peer_to_peer(sg::page(&*slots.add(index))) };
    if dma.is_none() && (0..merged.ranges).any(is_peer) {
        return Err(EREMOTEIO);
    }
    Ok(merged)
}

/// A new list of the same bytes in entries of at most `max_len`, if any is longer.
#[cold]
#[inline(never)]
fn cut(entries: &[scatterlist], max_len: u32) -> Result<Option<(Block, usize)>> {
    if entries.iter().all(|entry| entry.length <= max_len) {
        return Ok(None);
    }
    let pieces = merge::cut(entries, max_len);
    let count = pieces.clone().count();
    let block = Block::new(count * size_of::<scatterlist>())?;
    // SAFETY: The block is ours, and has room for that many.
    let slots: &mut [MaybeUninit<_>] = unsafe { slice::from_raw_parts_mut(block.as_ptr(), count) };
    for (slot, piece) in slots.iter_mut().zip(pieces) {
        slot.write(piece);
    }
    Ok(Some((block, count)))
}
