// SPDX-License-Identifier: GPL-2.0

//! The caller's lists, scatterlists and bvec arrays alike, checked as they are read.

use super::plan::MAX_ENTRIES;
use crate::{
    bindings::{bio_vec, bvec_iter, page, scatterlist},
    compat::bvec_offset,
    prelude::*,
    sys::{
        page::{is_device_memory, AddressSpace},
        sg::Entries,
    },
};
use core::slice;
use kernel::page::PAGE_SIZE;

/// Physically contiguous bytes.
///
/// # Invariants
///
/// `len` is not zero, and `page` is valid for as long as the list that it came from.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) page: *mut page,
    pub(super) offset: u32,
    pub(super) len: u32,
}

impl Segment {
    pub(super) fn address_in(self, space: AddressSpace) -> u64 {
        // SAFETY: The page is valid, by the type invariant.
        unsafe { space.address_of(self.page) }.wrapping_add(self.offset.into())
    }

    pub(super) fn is_device_memory(self) -> bool {
        // SAFETY: The page is valid, by the type invariant.
        unsafe { is_device_memory(self.page) }
    }
}

/// What is wanted of one entry of a list, which may be nothing.
///
/// # Invariants
///
/// Unless `len` is zero, `page` is valid for as long as the list that it came from.
#[derive(Clone, Copy)]
struct Entry {
    page: *mut page,
    offset: u32,
    len: u32,
}

impl Entry {
    /// `None` if it is empty.
    #[inline(always)]
    fn segment(self) -> Option<Segment> {
        let Self { page, offset, len } = self;
        match len {
            0 => None,
            // INVARIANT: It is not empty, so its page is valid.
            _ => Some(Segment { page, offset, len }),
        }
    }

    /// What is left after `skip` bytes. `None` if that is nothing, or if its offset wraps.
    #[inline(always)]
    fn after(self, skip: u32) -> Option<Segment> {
        if skip >= self.len {
            return None;
        }
        // INVARIANT: Some bytes are left, so the entry is not empty and its page is valid.
        Some(Segment {
            page: self.page,
            offset: self.offset.checked_add(skip)?,
            len: self.len.wrapping_sub(skip),
        })
    }
}

/// A list's segments in order, without its empty entries.
///
/// # Safety
///
/// `try_for_each` must visit at most `entries` segments.
pub(super) unsafe trait Source: Clone {
    const IS_BVECS: bool;

    /// Stops with `None` where `visit` does, or where the list turns out to end too soon.
    fn try_for_each(self, visit: impl FnMut(Segment) -> Option<()>) -> Option<()>;

    /// Whether it is known to have ended.
    fn is_empty(&self) -> bool;

    /// How many entries are left to read, empty ones included.
    fn entries(&self) -> usize;
}

#[inline(always)]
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
pub struct SgList<'a>(Entries<'a>);

impl SgList<'_> {
    /// Fails with `EINVAL` for no entries, and with `EMSGSIZE` for more than
    /// [`MAX_ENTRIES`](crate::rw::MAX_ENTRIES).
    ///
    /// # Safety
    ///
    /// `head` must be null or start a list that has `entries` entries or an end mark before
    /// that. The entries and their pages must stay valid and unchanged while the result lives.
    #[inline(always)]
    pub unsafe fn from_raw(head: *mut scatterlist, entries: u32) -> Result<Self> {
        if head.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The list has that many entries, or an end mark.
        // INVARIANT: The count is checked, and the pages are valid by this function's contract.
        Ok(Self(unsafe { Entries::new(head, entry_count(entries)?) }))
    }

    /// The segment that starts `offset` bytes in, if there is one, and the rest.
    #[inline(always)]
    pub(super) fn split_first(mut self, mut offset: u32) -> Option<(Segment, Self)> {
        loop {
            let entry = self.pop()?;
            match offset.checked_sub(entry.len) {
                None => return Some((entry.after(offset)?, self)),
                Some(rest) => offset = rest,
            }
            crate::sys::cold();
        }
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Entry> {
        let (entry, page) = self.0.pop_with_page()?;
        // SAFETY: The list's entries are valid, and nothing changes them.
        let entry = unsafe { entry.as_ref() };
        // INVARIANT: By that of the list.
        Some(Entry {
            page,
            offset: entry.offset,
            len: entry.length,
        })
    }
}

// SAFETY: Each segment is an entry that `pop` counts off.
unsafe impl Source for SgList<'_> {
    const IS_BVECS: bool = false;

    #[inline(always)]
    fn try_for_each(mut self, mut visit: impl FnMut(Segment) -> Option<()>) -> Option<()> {
        while !self.is_empty() {
            match self.pop()?.segment() {
                None => crate::sys::cold(),
                Some(segment) => visit(segment)?,
            }
        }
        Some(())
    }

    fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    fn entries(&self) -> usize {
        self.0.len()
    }
}

/// The part of a bvec array that an iterator covers.
///
/// # Invariants
///
/// There are at most `MAX_ENTRIES` entries, and the pages of those that are not empty are valid
/// for `'a`. `offset` is at most the first one's length.
// In this order, the error of a `Result<Bvecs>` lies over a field of its own size.
#[derive(Clone)]
#[repr(C)]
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
    #[inline(always)]
    pub unsafe fn from_raw(array: *const bio_vec, entries: u32, iter: bvec_iter) -> Result<Self> {
        let entries = entry_count(entries)?;
        if array.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The array has that many entries.
        let array = unsafe { slice::from_raw_parts(array, entries) };
        // For an array of one entry, this leaves no other check of the index and no arithmetic.
        if iter.bi_idx as usize >= entries {
            return Err(EINVAL);
        }
        let rest = array.get(iter.bi_idx as usize..).ok_or(EINVAL)?;
        // SAFETY: The pages are valid, by this function's contract.
        unsafe { Self::from_slice(rest, bvec_offset(&iter), iter.bi_size) }
    }

    /// `bytes` bytes, from `offset` in the first entry on. Fails as [`Self::from_raw`] does.
    ///
    /// # Safety
    ///
    /// The entries' pages must stay valid for `'a`.
    #[inline(always)]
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

    pub(super) fn bytes(&self) -> u32 {
        self.bytes
    }

    /// The first segment, if there is one, and the rest.
    #[inline(always)]
    pub(super) fn split_first(self) -> Option<(Segment, BvecWalk<'a>)> {
        let mut rest = BvecWalk {
            entries: self.entries.iter(),
            bytes: self.bytes,
        };
        // SAFETY: By the type invariant, the first entry has that many bytes.
        let mut first = unsafe { rest.pop_after(self.offset) }?;
        while first.len == 0 {
            crate::sys::cold();
            first = rest.pop().filter(|_| self.bytes != 0)?;
        }
        Some((first.segment()?, rest))
    }
}

/// # Invariants
///
/// The entries are the end of a [`Bvecs`].
#[derive(Clone)]
pub(super) struct BvecWalk<'a> {
    entries: slice::Iter<'a, bio_vec>,
    bytes: u32,
}

impl BvecWalk<'_> {
    /// What is wanted of the next entry after `skip` bytes.
    ///
    /// # Safety
    ///
    /// The entry must have that many bytes.
    #[inline(always)]
    unsafe fn pop_after(&mut self, skip: u32) -> Option<Entry> {
        let entry = self.entries.next()?;
        let mut len = entry.bv_len.wrapping_sub(skip);
        if len > self.bytes {
            crate::sys::cold();
            len = self.bytes;
        }
        self.bytes = self.bytes.wrapping_sub(len);
        // INVARIANT: `len` is at most the entry's own, so by the invariant of `Bvecs`.
        Some(Entry {
            page: entry.bv_page,
            offset: entry.bv_offset.checked_add(skip)?,
            len,
        })
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Entry> {
        // SAFETY: Nothing is skipped.
        unsafe { self.pop_after(0) }
    }
}

// SAFETY: Each segment is an entry, and the walk ends with its bytes. The array does not change.
unsafe impl Source for BvecWalk<'_> {
    const IS_BVECS: bool = true;

    #[inline(always)]
    fn try_for_each(mut self, mut visit: impl FnMut(Segment) -> Option<()>) -> Option<()> {
        while !self.is_empty() {
            match self.pop()?.segment() {
                None => crate::sys::cold(),
                Some(segment) => visit(segment)?,
            }
        }
        Some(())
    }

    fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    #[inline(always)]
    fn entries(&self) -> usize {
        if self.entries.len() <= self.bytes as usize / PAGE_SIZE + 1 {
            return self.entries.len();
        }
        // The array may go on far past the iterator.
        crate::sys::cold();
        let mut left = self.bytes;
        let wanted = |entry: &&bio_vec| {
            let before = left;
            left = left.saturating_sub(entry.bv_len);
            before != 0
        };
        self.entries.clone().take_while(wanted).count()
    }
}
