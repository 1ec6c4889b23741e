// SPDX-License-Identifier: GPL-2.0

//! The one place that loads memory into MRs.

use super::keys;
use crate::{
    bindings::scatterlist,
    prelude::*,
    sys::sg::{self, SgEntries},
    verbs::Mr,
};
use core::ptr::NonNull;
use kernel::page::PAGE_SIZE;

const PAGE: u64 = PAGE_SIZE as u64;

/// What one MR holds.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    entries: u32,
    /// Counted from the start of the first page. A whole number of pages.
    bytes: u32,
}

impl Capacity {
    const MAX_BYTES: u32 = 1 << 31;

    #[inline]
    pub(crate) fn pages(depth: u32) -> Self {
        Self {
            entries: depth,
            bytes: (u64::from(depth) * PAGE).min(Self::MAX_BYTES.into()) as u32,
        }
    }

    /// For a driver that counts entries of any length.
    #[inline]
    pub(crate) fn entries(depth: u32) -> Self {
        Self {
            entries: depth,
            bytes: Self::MAX_BYTES,
        }
    }
}

/// What [`MappedList::load`] put into an MR, for its REG_MR and for the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded {
    /// The address of the first byte, as the keys name it.
    pub address: u64,
    /// How many bytes the MR holds.
    pub len: u32,
    /// The new local key.
    pub lkey: u32,
    /// The new remote key.
    pub rkey: u32,
}

/// A cursor over a DMA-mapped scatterlist, which loads it into one MR after another.
///
/// An MR ends at a gap, or where it is full, which may be inside an entry. The driver is never
/// offered more than fits, and nothing is allocated.
///
/// # Examples
///
/// ```
/// use rdma_rw_rs::{
///     mr_pool::{Loaded, MappedList, MrLease, MrPool},
///     prelude::*,
/// };
///
/// /// # Safety
/// ///
/// /// The pool's MRs must be invalid, and hold `depth` pages.
/// unsafe fn load_all<'a>(
///     pool: MrPool<'a>,
///     depth: u32,
///     mut list: MappedList<'_>,
/// ) -> Result<KVec<(MrLease<'a>, Loaded)>> {
///     let mut all = KVec::with_capacity(list.count_mrs(depth)?, GFP_KERNEL)?;
///     while !list.is_empty() {
///         let mr = pool.get().ok_or(EAGAIN)?;
///         // SAFETY: The MR is invalid.
///         let loaded = unsafe { list.load(&mr, depth)? };
///         all.push_within_capacity((mr, loaded))?;
///     }
///     Ok(all)
/// }
/// ```
///
/// # Invariants
///
/// The entries are DMA-mapped, and nothing else uses them during `'a`. Unless it is zero,
/// `skip` is less than the first one's DMA length. With `single_pages` the list is not chained,
/// and each DMA range lies within one page.
pub struct MappedList<'a> {
    entries: SgEntries<'a>,
    /// The bytes of the first entry that earlier MRs took.
    skip: u32,
    single_pages: bool,
}

/// The entries for one MR.
struct Span {
    first: NonNull<scatterlist>,
    /// The bytes to leave out at the start of the first.
    skip: u32,
    /// The last, if only this many of its bytes belong.
    cut: Option<(NonNull<scatterlist>, u32)>,
    entries: u32,
    bytes: u32,
}

impl MappedList<'_> {
    /// `entries` is the count that mapping the list returned.
    ///
    /// # Safety
    ///
    /// `head` must start that many DMA-mapped entries. Nothing else may read, change or unmap
    /// them while the cursor lives: loading changes two of them, and changes them back.
    #[inline]
    pub unsafe fn from_raw(head: *mut scatterlist, entries: u32) -> Self {
        // INVARIANT: By this function's contract.
        Self {
            // SAFETY: The list has that many entries.
            entries: unsafe { SgEntries::new(head, entries as usize) },
            skip: 0,
            single_pages: false,
        }
    }

    /// # Safety
    ///
    /// As for [`Self::from_raw`]. With `single_pages` the list must not be chained, and each DMA
    /// range lie within one page.
    #[inline]
    pub(crate) unsafe fn from_array(
        head: *mut scatterlist,
        entries: u32,
        single_pages: bool,
    ) -> Self {
        // SAFETY: The list is mapped and ours.
        let list = unsafe { Self::from_raw(head, entries) };
        // INVARIANT: By this function's contract.
        Self {
            single_pages,
            ..list
        }
    }

    /// Whether all of the list has been loaded.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.len() == 0
    }

    /// How many MRs of `depth` pages the rest of the list takes. Fails as [`Self::load`] would.
    pub fn count_mrs(&self, depth: u32) -> Result<usize> {
        self.count(Capacity::pages(depth))
    }

    /// Loads as much as fits `depth` pages into `mr`, gives that a new key, and moves on. Sleeps.
    ///
    /// Fails with `EINVAL` if nothing is left, an entry is empty or the MR is not that deep, or
    /// with the driver's error. The cursor and the key then stay as they were.
    ///
    /// # Safety
    ///
    /// The MR must be invalid, and named by no request that is still queued.
    pub unsafe fn load(&mut self, mr: &Mr, depth: u32) -> Result<Loaded> {
        // SAFETY: No key of an invalid MR is in use.
        let len = unsafe { self.load_keeping_key(mr, Capacity::pages(depth))? };
        keys::advance(mr);
        Ok(Loaded {
            address: mr.address(),
            len,
            lkey: mr.lkey(),
            rkey: mr.rkey(),
        })
    }

    pub(crate) fn count(&self, capacity: Capacity) -> Result<usize> {
        let (mut rest, mut count) = (Self { ..*self }, 0);
        while !rest.is_empty() {
            (rest, count) = (rest.split(capacity)?.1, count + 1);
        }
        Ok(count)
    }

    /// [`Self::load`], for callers that choose the key when they post. Returns the length.
    ///
    /// # Safety
    ///
    /// No key of the MR may be in use.
    #[inline]
    pub(crate) unsafe fn load_keeping_key(&mut self, mr: &Mr, capacity: Capacity) -> Result<u32> {
        let entries = self.entries.len().min(capacity.entries as usize) as c_int;
        let (first, entries) = match self.single_pages {
            // Such a list need not be read, which saves 29 instructions for each page: this many
            // entries fit, and the driver stops at a gap.
            true => (self.entries.head(), entries),
            false => match self.last_range(capacity) {
                Some(last) => (last.as_ptr(), 1),
                // SAFETY: The MR is idle.
                None => return unsafe { self.load_span(mr, capacity) },
            },
        };
        // SAFETY: The list has that many mapped entries, and the MR is idle.
        let fitted = unsafe { mr.map(first, entries)? };
        if fitted == 0 || fitted > entries {
            return Err(EINVAL);
        }
        // SAFETY: By the type invariant the list is not chained, or else this ends it.
        unsafe { self.entries.skip_unchained(fitted as usize) };
        Ok(mr.length() as u32)
    }

    /// The only entry that is left, if one MR holds all of it. An IOMMU makes most lists one, and
    /// this saves them 135 instructions.
    #[inline]
    fn last_range(&self, capacity: Capacity) -> Option<NonNull<scatterlist>> {
        let mut rest = Some(self.entries).filter(|rest| rest.len() == 1 && self.skip == 0)?;
        let entry = rest.pop()?;
        // SAFETY: The entry is valid, by the type invariant.
        let (address, len) = sg::dma_range(unsafe { entry.as_ref() });
        (len != 0 && address % PAGE + u64::from(len) <= capacity.bytes.into()).then_some(entry)
    }

    /// # Safety
    ///
    /// No key of the MR may be in use.
    #[inline(never)]
    unsafe fn load_span(&mut self, mr: &Mr, capacity: Capacity) -> Result<u32> {
        let (span, rest) = self.split(capacity)?;
        // SAFETY: The span's entries are mapped and ours to change, and the MR is idle.
        let fitted = unsafe { span.map(mr)? };
        if fitted as u32 != span.entries || mr.length() != u64::from(span.bytes) {
            return Err(EINVAL);
        }
        *self = rest;
        Ok(span.bytes)
    }

    /// What the next MR takes, and what follows it.
    #[inline]
    fn split(&self, capacity: Capacity) -> Result<(Span, Self)> {
        // SAFETY: Only entries of the list are passed, which are valid by the type invariant.
        let range = |entry: NonNull<scatterlist>| sg::dma_range(unsafe { entry.as_ref() });
        // `here` starts at `entry`, and `rest` after it.
        let (mut here, mut rest) = (self.entries, self.entries);
        let first = rest.pop().filter(|_| capacity.entries != 0).ok_or(EINVAL)?;
        let (mut entry, (mut address, mut len)) = (first, range(first));

        // The skipped bytes count as room, so that the loop sees whole entries.
        let in_page = address.wrapping_add(self.skip.into()) % PAGE;
        let all = u64::from(capacity.bytes) - in_page + u64::from(self.skip);
        let (mut room, mut cut) = (all, None);
        let last_left = rest.len().saturating_sub(capacity.entries as usize - 1);
        loop {
            if len == 0 {
                return Err(EINVAL);
            }
            let Some(left) = room.checked_sub(len.into()) else {
                cut = (room != 0).then_some((entry, room as u32));
                room = 0;
                break;
            };
            (room, here) = (left, rest);
            if rest.len() == last_left {
                break;
            }
            let end = address.wrapping_add(len.into());
            entry = rest.pop().ok_or(EINVAL)?;
            (address, len) = range(entry);
            if (end | address) % PAGE != 0 && end != address {
                break;
            }
        }
        let whole = self.entries.len().wrapping_sub(here.len()) as u32;
        let span = Span {
            first,
            skip: self.skip,
            cut,
            entries: whole.wrapping_add(cut.is_some().into()),
            bytes: (all.wrapping_sub(room) as u32).wrapping_sub(self.skip),
        };
        // INVARIANT: An entry is cut only where it is longer than the room.
        let skip = cut.map_or(0, |(_, bytes)| bytes);
        Ok((
            span,
            Self {
                entries: here,
                skip,
                ..*self
            },
        ))
    }
}

impl Span {
    /// Shows the driver the span's bytes alone, by changing the entries at its ends meanwhile.
    ///
    /// # Safety
    ///
    /// The entries must be mapped and the caller's to change, and no key of the MR in use.
    unsafe fn map(&self, mr: &Mr) -> Result<c_int> {
        // SAFETY: Parts of mapped entries are mapped, and the MR is idle.
        let map = || unsafe { mr.map(self.first.as_ptr(), self.entries as c_int) };
        if self.skip == 0 && self.cut.is_none() {
            return map();
        }
        let change = |mut entry: NonNull<scatterlist>, to: &dyn Fn((u64, u32)) -> (u64, u32)| {
            // SAFETY: Only the span's entries are passed, which are ours to change.
            let entry = unsafe { entry.as_mut() };
            let before = sg::dma_range(entry);
            sg::set_dma_range(entry, to(before));
            before
        };
        // The two may be one entry, so they are changed back in the opposite order.
        let last = self
            .cut
            .map(|(last, len)| (last, change(last, &|(at, _)| (at, len))));
        let skip = self.skip;
        let first = change(self.first, &|(at, len)| {
            (at.wrapping_add(skip.into()), len - skip)
        });
        let fitted = map();
        change(self.first, &|_| first);
        if let Some((last, before)) = last {
            change(last, &|_| before);
        }
        fitted
    }
}
