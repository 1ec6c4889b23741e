// SPDX-License-Identifier: GPL-2.0

//! The caller's lists, scatterlists and bvec arrays alike, checked as they are read.

use super::policy::{self, MAX_ENTRIES};
use crate::{
    bindings::{bio_vec, bvec_iter, page, scatterlist},
    compat::bvec_offset,
    prelude::*,
    sys::{
        self,
        page::{is_device_memory, is_peer_to_peer, AddressSpace},
        sg::{self, SgEntries},
    },
};
use core::{marker::PhantomData, slice};
use kernel::page::PAGE_SIZE;

/// Physically contiguous bytes.
///
/// # Invariants
///
/// `len` is not zero, and `page` is valid for `'a`.
#[derive(Clone, Copy)]
pub(super) struct Segment<'a> {
    page: *mut page,
    offset: u32,
    len: u32,
    _list: PhantomData<&'a page>,
}

impl Segment<'_> {
    /// What an entry has after `skip` bytes. `None` if that is nothing, or if its offset wraps.
    ///
    /// # Safety
    ///
    /// Unless `len` is zero, `page` must be valid for the result's lifetime.
    #[inline]
    unsafe fn new((page, offset, len): (*mut page, u32, u32), skip: u32) -> Option<Self> {
        if skip >= len {
            return None;
        }
        let (offset, len) = (offset.checked_add(skip)?, len.wrapping_sub(skip));
        // INVARIANT: Some bytes are left, so the entry is not empty and its page is valid.
        Some(Self {
            page,
            offset,
            len,
            _list: PhantomData,
        })
    }

    pub(super) fn len(self) -> u32 {
        self.len
    }

    /// Where its last byte is, from the start of its first page.
    pub(super) fn last_byte(self) -> u64 {
        u64::from(self.offset)
            .wrapping_add(self.len.into())
            .wrapping_sub(1)
    }

    pub(super) fn address_in(self, space: AddressSpace) -> u64 {
        // SAFETY: The page is valid, by the type invariant.
        unsafe { space.address_of(self.page) }.wrapping_add(self.offset.into())
    }

    #[inline(always)]
    pub(super) fn entry(self) -> scatterlist {
        sg::entry(self.page, self.offset, self.len)
    }

    pub(super) fn is_device_memory(self) -> bool {
        // SAFETY: The page is valid, by the type invariant.
        unsafe { is_device_memory(self.page) }
    }

    pub(super) fn is_peer_to_peer(self) -> bool {
        // SAFETY: The page is valid, by the type invariant.
        unsafe { is_peer_to_peer(self.page) }
    }
}

/// A list that has at least one segment.
///
/// # Invariants
///
/// `rest` visits fewer than `entries` segments.
pub(super) struct Segments<'a, W> {
    pub(super) first: Segment<'a>,
    pub(super) rest: W,
    /// The most segments that it has.
    pub(super) entries: usize,
    /// Its length, if that is known before it is read.
    pub(super) bytes: Option<u32>,
}

/// The bytes of a transfer, in either kind of list.
pub(super) trait Source: Copy {
    type Rest: Walk;
    const IS_BVECS: bool;

    /// The most segments that it has.
    fn entries(&self) -> usize;

    /// Whether it is a scatterlist from its first byte on.
    fn is_whole(&self) -> bool {
        false
    }

    /// All of its bytes, if one look at its first entry finds them.
    fn only_segment(&self) -> Option<Segment<'_>>;

    /// Fails with `EINVAL` if there is none. Where the length is known, it first fails with `EMSGSIZE`
    /// for more bytes than fit at `remote_addr`.
    fn segments(&self, remote_addr: u64) -> Result<Segments<'_, Self::Rest>>;
}

/// A list's segments in order, without its empty entries.
pub(super) trait Walk {
    /// Stops with `None` where `visit` does, or where the list turns out to end too soon.
    fn try_for_each(self, visit: impl FnMut(Segment<'_>) -> Option<()>) -> Option<()>;
}

#[inline]
fn entry_count(entries: u32) -> Result<usize> {
    match entries {
        1..=MAX_ENTRIES => Ok(entries as usize),
        0 => Err(EINVAL),
        _ => Err(EMSGSIZE),
    }
}

/// The first entries of a scatterlist, which may be chained.
///
/// # Invariants
///
/// There are at most `MAX_ENTRIES`, and the pages of those that are not empty are valid for `'a`.
#[derive(Clone, Copy)]
pub struct SgList<'a>(SgEntries<'a>);

impl SgList<'_> {
    /// Fails with `EINVAL` for no entries, and with `EMSGSIZE` for more than
    /// [`MAX_ENTRIES`](crate::rw::MAX_ENTRIES).
    ///
    /// # Safety
    ///
    /// `head` must be null or start a list that has `entries` entries or an end mark before
    /// that. The entries and their pages must stay valid and unchanged while the result lives.
    #[inline]
    pub unsafe fn from_raw(head: *mut scatterlist, entries: u32) -> Result<Self> {
        if head.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The list has that many entries, or an end mark.
        // INVARIANT: The count is checked, and the pages are valid by this function's contract.
        Ok(Self(unsafe { SgEntries::new(head, entry_count(entries)?) }))
    }
}

/// A scatterlist from an offset on.
impl<'a> Source for (SgList<'a>, u32) {
    type Rest = SgList<'a>;
    const IS_BVECS: bool = false;

    fn entries(&self) -> usize {
        self.0 .0.len()
    }

    fn is_whole(&self) -> bool {
        self.1 == 0
    }

    #[inline]
    fn only_segment(&self) -> Option<Segment<'_>> {
        let (SgList(list), offset) = self;
        // SAFETY: The page is valid, by the type invariant.
        unsafe { Segment::new(list.only()?, *offset) }
    }

    #[inline(always)]
    fn segments(&self, _remote_addr: u64) -> Result<Segments<'_, SgList<'a>>> {
        let (SgList(mut list), mut offset) = *self;
        let mut entry = list.pop_bytes().ok_or(EINVAL)?;
        while let Some(rest) = offset.checked_sub(entry.2) {
            sys::cold();
            (entry, offset) = (list.pop_bytes().ok_or(EINVAL)?, rest);
        }
        // SAFETY: The page is valid, by the type invariant.
        let first = unsafe { Segment::new(entry, offset) }.ok_or(EINVAL)?;
        Ok(Segments {
            first,
            entries: list.len().wrapping_add(1),
            rest: SgList(list),
            bytes: None,
        })
    }
}

impl Walk for SgList<'_> {
    #[inline(always)]
    fn try_for_each(mut self, mut visit: impl FnMut(Segment<'_>) -> Option<()>) -> Option<()> {
        while self.0.len() != 0 {
            // SAFETY: The page is valid, by the type invariant.
            match unsafe { Segment::new(self.0.pop_bytes()?, 0) } {
                None => sys::cold(),
                Some(segment) => visit(segment)?,
            }
        }
        Some(())
    }
}

/// The part of a bvec array that an iterator covers.
///
/// # Invariants
///
/// There are at most `MAX_ENTRIES` entries, and the pages of those that are not empty are valid
/// for `'a`. `offset` is at most the first one's length.
#[derive(Clone, Copy)]
pub struct Bvecs<'a> {
    /// Where the bytes start in the first entry.
    offset: u32,
    bytes: u32,
    entries: &'a [bio_vec],
}

impl<'a> Bvecs<'a> {
    /// Fails with `EINVAL` if `iter` starts outside the array, and with `EMSGSIZE` for more than
    /// [`MAX_ENTRIES`](crate::rw::MAX_ENTRIES).
    ///
    /// # Safety
    ///
    /// `array` must be null or have `entries` entries that, with their pages, stay valid and
    /// unchanged for `'a`.
    #[inline]
    pub unsafe fn from_raw(array: *const bio_vec, entries: u32, iter: bvec_iter) -> Result<Self> {
        let entries = entry_count(entries)?;
        if array.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The array has that many entries.
        let array = unsafe { slice::from_raw_parts(array, entries) };
        let rest = array.get(iter.bi_idx as usize..).ok_or(EINVAL)?;
        // SAFETY: The pages are valid, by this function's contract.
        unsafe { Self::from_slice(rest, bvec_offset(&iter), iter.bi_size) }
    }

    /// `bytes` bytes, from `offset` in the first entry on. Fails as [`Self::from_raw`] does.
    ///
    /// # Safety
    ///
    /// The entries' pages must stay valid for `'a`.
    #[inline]
    pub(crate) unsafe fn from_slice(
        entries: &'a [bio_vec],
        offset: u32,
        bytes: u32,
    ) -> Result<Self> {
        match entries {
            _ if entries.len() > MAX_ENTRIES as usize => Err(EMSGSIZE),
            // INVARIANT: Both limits are checked, and the pages valid by this function's contract.
            [first, ..] if offset <= first.bv_len => Ok(Self {
                entries,
                offset,
                bytes,
            }),
            _ => Err(EINVAL),
        }
    }
}

impl<'a> Source for Bvecs<'a> {
    type Rest = BvecWalk<'a>;
    const IS_BVECS: bool = true;

    fn entries(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    fn only_segment(&self) -> Option<Segment<'_>> {
        let entry = self.entries.first()?;
        // This cannot wrap, by the type invariant.
        if self.bytes > entry.bv_len.wrapping_sub(self.offset) {
            return None;
        }
        let offset = entry.bv_offset.checked_add(self.offset)?;
        // SAFETY: These bytes are the entry's, so by the type invariant.
        unsafe { Segment::new((entry.bv_page, offset, self.bytes), 0) }
    }

    #[inline(always)]
    fn segments(&self, remote_addr: u64) -> Result<Segments<'_, BvecWalk<'a>>> {
        if !policy::fits(remote_addr, self.bytes) {
            return Err(EMSGSIZE);
        }
        let (entries, bytes) = (self.entries.iter(), self.bytes);
        let mut rest = BvecWalk { entries, bytes };
        // SAFETY: By the type invariant, the first entry has that many bytes.
        let mut first = unsafe { rest.pop(self.offset) }.ok_or(EINVAL)?;
        loop {
            match first {
                Some(first) => {
                    return Ok(Segments {
                        first,
                        entries: rest.entries().wrapping_add(1),
                        rest,
                        bytes: Some(bytes),
                    })
                }
                None if bytes == 0 => return Err(EINVAL),
                // SAFETY: Nothing is skipped.
                None => first = unsafe { rest.pop(0) }.ok_or(EINVAL)?,
            }
            sys::cold();
        }
    }
}

/// # Invariants
///
/// The entries are the end of a [`Bvecs`].
pub(super) struct BvecWalk<'a> {
    entries: slice::Iter<'a, bio_vec>,
    bytes: u32,
}

impl<'a> BvecWalk<'a> {
    /// How many entries are left to read, empty ones included.
    #[inline(always)]
    fn entries(&self) -> usize {
        if self.entries.len() <= self.bytes as usize / PAGE_SIZE + 1 {
            return self.entries.len();
        }
        // The array may go on far past the iterator.
        sys::cold();
        let mut left = self.bytes;
        let wanted = |entry: &&bio_vec| {
            let before = left;
            left = left.saturating_sub(entry.bv_len);
            before != 0
        };
        self.entries.clone().take_while(wanted).count()
    }

    /// What is wanted of the next entry after `skip` bytes, which may be nothing. `None` if there is
    /// no entry, or its offset wraps.
    ///
    /// # Safety
    ///
    /// The entry must have that many bytes.
    #[inline]
    unsafe fn pop(&mut self, skip: u32) -> Option<Option<Segment<'a>>> {
        let entry = self.entries.next()?;
        let mut len = entry.bv_len.wrapping_sub(skip);
        if len > self.bytes {
            sys::cold();
            len = self.bytes;
        }
        self.bytes = self.bytes.wrapping_sub(len);
        let wanted = (entry.bv_page, entry.bv_offset.checked_add(skip)?, len);
        // SAFETY: `len` is at most the entry's own, so by the invariant of `Bvecs`.
        Some(unsafe { Segment::new(wanted, 0) })
    }
}

impl Walk for BvecWalk<'_> {
    #[inline(always)]
    fn try_for_each(mut self, mut visit: impl FnMut(Segment<'_>) -> Option<()>) -> Option<()> {
        if self.bytes == 0 {
            return Some(());
        }
        loop {
            let &bio_vec {
                bv_page,
                bv_len,
                bv_offset,
            } = self.entries.next()?;
            if bv_len >= self.bytes {
                // SAFETY: This is at most the entry's length, so by the invariant of `Bvecs`.
                return visit(unsafe { Segment::new((bv_page, bv_offset, self.bytes), 0) }?);
            }
            self.bytes -= bv_len;
            // SAFETY: By the invariant of `Bvecs`.
            match unsafe { Segment::new((bv_page, bv_offset, bv_len), 0) } {
                None => sys::cold(),
                Some(segment) => visit(segment)?,
            }
        }
    }
}
