// SPDX-License-Identifier: GPL-2.0

//! The caller's lists, scatterlists and bvec arrays alike, as sources of ranges.

use super::{
    plan::MAX_ENTRIES,
    segment::{Segment, Source},
};
use crate::{
    bindings::{self, bio_vec, bvec_iter, ib_sge, scatterlist},
    verbs::page::AddressSpace,
};
use core::{marker::PhantomData, slice};
use kernel::{page::PAGE_SIZE, prelude::*};

const SG_FLAGS: usize = (bindings::SG_CHAIN | bindings::SG_END) as usize;

/// Keeps the path that calls it out of a loop's straight line.
#[cold]
#[inline]
fn rarely() {}

#[inline(always)]
fn entry_count(entries: u32) -> Result<usize> {
    match entries {
        0 => Err(EINVAL),
        1..=MAX_ENTRIES => Ok(entries as usize),
        _ => Err(EMSGSIZE),
    }
}

/// # Safety
///
/// `page` must be a valid page.
#[inline(always)]
unsafe fn locate(
    space: AddressSpace,
    page: *mut bindings::page,
    offset: u64,
    len: u32,
) -> Result<Option<Segment>> {
    // SAFETY: The caller vouches for the page.
    let base = unsafe { space.address_of(page) }.ok_or(EREMOTEIO)?;
    Ok(Segment::new(base.wrapping_add(offset), len))
}

/// The address and length of an entry, if it is plain.
///
/// # Safety
///
/// Unless `len` is zero, `page` must be a valid page.
#[inline(always)]
unsafe fn locate_plain<const PAGES: bool>(
    space: AddressSpace,
    page: *mut bindings::page,
    offset: u32,
    len: u32,
) -> Option<(u64, u32)> {
    // One comparison, where the two fields are neighbours.
    let is_page = (u64::from(offset) | (u64::from(len) << 32)) == (PAGE_SIZE as u64) << 32;
    let (offset, len) = match (PAGES, is_page) {
        (true, true) => (0, PAGE_SIZE as u32),
        (false, _) if len != 0 => (offset, len),
        _ => return None,
    };
    // SAFETY: The caller vouches for the page.
    let base = unsafe { space.address_of_ordinary(page) }?;
    Some((base.wrapping_add(offset.into()), len))
}

/// A range that is already mapped, if it is plain.
#[inline(always)]
fn mapped_plain<const PAGES: bool>(address: u64, len: u32) -> Option<(u64, u32)> {
    let is_page = address % PAGE_SIZE as u64 == 0 && len as usize == PAGE_SIZE;
    (if PAGES { is_page } else { len != 0 }).then_some((address, len))
}

/// The loop of [`Source::take_plain`]. It asks for each entry's range in turn, never past one
/// that has none, and returns how many entries and bytes were taken.
#[inline(always)]
fn take_plain<const PAGES: bool>(
    mut max_entries: usize,
    max_bytes: u32,
    range_at: impl Fn(usize) -> Option<(u64, u32)>,
    mut accept: impl FnMut(u64, u32) -> bool,
) -> (usize, u32) {
    if PAGES {
        max_entries = max_entries.min(max_bytes as usize / PAGE_SIZE);
    }
    let (mut entries, mut left) = (0, max_bytes);
    while entries < max_entries {
        match range_at(entries) {
            Some((address, len)) if (PAGES || len <= left) && accept(address, len) => {
                left = left.wrapping_sub(len);
            }
            _ => break,
        }
        entries += 1;
    }
    (
        entries,
        if PAGES {
            entries.wrapping_mul(PAGE_SIZE) as u32
        } else {
            max_bytes.wrapping_sub(left)
        },
    )
}

/// The first entries of a scatterlist, which may be chained.
///
/// # Invariants
///
/// `entries` is at most `MAX_ENTRIES`. Unless it is zero, `head` starts a scatterlist whose
/// entries and pages are valid for `'a`, up to its end mark or for `entries` entries, whichever
/// comes first.
#[derive(Clone, Copy)]
pub struct SgList<'a> {
    head: *mut scatterlist,
    entries: usize,
    _list: PhantomData<&'a mut scatterlist>,
}

impl<'a> SgList<'a> {
    /// Fails with `EINVAL` for no entries, and with `EMSGSIZE` for more than
    /// [`MAX_ENTRIES`](super::MAX_ENTRIES).
    ///
    /// # Safety
    ///
    /// `head` must be null or start a list that has `entries` entries or an end mark before
    /// that. The entries and their pages must stay valid for `'a`, and nothing else may change
    /// or map the entries meanwhile.
    #[inline(always)]
    pub unsafe fn from_raw(head: *mut scatterlist, entries: u32) -> Result<Self> {
        if head.is_null() {
            return Err(EINVAL);
        }
        // INVARIANT: The caller vouches for the list.
        Ok(Self {
            head,
            entries: entry_count(entries)?,
            _list: PhantomData,
        })
    }

    #[inline(always)]
    pub(super) fn head(self) -> *mut scatterlist {
        self.head
    }

    #[inline(always)]
    pub(super) fn entries(self) -> u16 {
        self.entries as u16
    }

    /// The first `entries`, or all of them if there are fewer.
    #[inline(always)]
    pub(super) fn first(self, entries: u32) -> Self {
        Self {
            entries: self.entries.min(entries as usize),
            ..self
        }
    }

    /// Takes the first entry off. `EINVAL` if the list ends before its count says.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Result<Option<&'a scatterlist>> {
        let Some(left) = self.entries.checked_sub(1) else {
            return Ok(None);
        };
        // SAFETY: By the type invariant, this entry is valid, and so is the one that a link in
        // its place points to. A link is only read when an entry is due, since the slot after
        // the last one need not exist.
        let entry = unsafe {
            let link = (*self.head).page_link;
            if link & SG_FLAGS != 0 {
                rarely();
                if link & bindings::SG_CHAIN as usize != 0 {
                    self.head = (link & !SG_FLAGS) as *mut scatterlist;
                }
                if (*self.head).page_link & bindings::SG_END as usize != 0 && left != 0 {
                    return Err(EINVAL);
                }
            }
            &*self.head
        };
        // INVARIANT: If entries are left, this one has no end mark.
        (self.head, self.entries) = (self.head.wrapping_add(1), left);
        Ok(Some(entry))
    }

    /// [`Source::take_plain`], for entries whose range `range_of` finds from them and their page.
    #[inline(always)]
    fn take_plain<const PAGES: bool>(
        &mut self,
        max_entries: usize,
        max_bytes: u32,
        range_of: impl Fn(&scatterlist, *mut bindings::page) -> Option<(u64, u32)>,
        accept: impl FnMut(u64, u32) -> bool,
    ) -> u32 {
        let (head, count) = (self.head, self.entries);
        let range_at = |index: usize| {
            // SAFETY: The index is below the count, and no entry before it is a link or has an
            // end mark, or the loop would have ended.
            let entry = unsafe { &*head.add(index) };
            let mut link = entry.page_link;
            if link & SG_FLAGS != 0 {
                rarely();
                if link & SG_FLAGS != bindings::SG_END as usize || index.wrapping_add(1) != count {
                    return None;
                }
                link &= !SG_FLAGS;
            }
            range_of(entry, link as *mut bindings::page)
        };
        let (entries, bytes) =
            take_plain::<PAGES>(max_entries.min(count), max_bytes, range_at, accept);
        // INVARIANT: If entries are left, none that was taken has an end mark.
        (self.head, self.entries) = (head.wrapping_add(entries), count.wrapping_sub(entries));
        bytes
    }

    /// The one range, for a software device, of a list of one plain entry.
    #[inline(always)]
    pub(crate) fn only_range(self) -> Option<Segment> {
        let entry = (self.entries == 1).then(|| self.first(1).pop())?.ok()??;
        let space = AddressSpace::kernel_virtual();
        // SAFETY: By the type invariant.
        let (address, len) =
            unsafe { locate_plain::<false>(space, page_of(entry), entry.offset, entry.length) }?;
        Segment::new(address, len)
    }

    /// Walks the list, which the DMA API would follow past its end.
    pub(super) fn survey(mut self) -> Result<Survey> {
        let mut survey = Survey::default();
        while let Some(entry) = self.pop()? {
            // Neither wraps, with at most `MAX_ENTRIES` entries.
            survey.bytes = survey.bytes.wrapping_add(entry.length.into());
            survey.filled = survey.filled.wrapping_add((entry.length != 0).into());
        }
        Ok(survey)
    }

    /// The ranges of a list that is not mapped.
    #[inline(always)]
    pub(super) fn in_space(self, space: AddressSpace) -> SgPages<'a> {
        SgPages { list: self, space }
    }
}

#[derive(Default)]
pub(super) struct Survey {
    pub(super) bytes: u64,
    /// The entries that are not empty.
    pub(super) filled: u16,
}

#[inline(always)]
pub(super) fn page_of(entry: &scatterlist) -> *mut bindings::page {
    (entry.page_link & !SG_FLAGS) as *mut bindings::page
}

#[derive(Clone)]
pub(super) struct SgPages<'a> {
    list: SgList<'a>,
    space: AddressSpace,
}

impl Source for SgPages<'_> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<Segment>> {
        while let Some(entry) = self.list.pop()? {
            if entry.length != 0 {
                let (page, offset) = (page_of(entry), entry.offset.into());
                // SAFETY: By the invariant of `SgList`.
                return unsafe { locate(self.space, page, offset, entry.length) };
            }
            rarely();
        }
        Ok(None)
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        self.list.entries
    }

    #[inline(always)]
    fn take_plain<const PAGES: bool>(
        &mut self,
        max_entries: usize,
        max_bytes: u32,
        accept: impl FnMut(u64, u32) -> bool,
    ) -> u32 {
        let space = self.space;
        let range_of = |entry: &scatterlist, page| {
            // SAFETY: By the invariant of `SgList`.
            unsafe { locate_plain::<PAGES>(space, page, entry.offset, entry.length) }
        };
        self.list
            .take_plain::<PAGES>(max_entries, max_bytes, range_of, accept)
    }
}

/// The entries that mapping a scatterlist produced.
#[derive(Clone)]
pub(super) struct SgDma<'a>(pub(super) SgList<'a>);

impl Source for SgDma<'_> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<Segment>> {
        while let Some(entry) = self.0.pop()? {
            if let Some(range) = Segment::new(entry.dma_address, dma_len(entry)) {
                return Ok(Some(range));
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        self.0.entries
    }

    #[inline(always)]
    fn take_plain<const PAGES: bool>(
        &mut self,
        max_entries: usize,
        max_bytes: u32,
        accept: impl FnMut(u64, u32) -> bool,
    ) -> u32 {
        let range_of =
            |entry: &scatterlist, _| mapped_plain::<PAGES>(entry.dma_address, dma_len(entry));
        self.0
            .take_plain::<PAGES>(max_entries, max_bytes, range_of, accept)
    }
}

#[inline(always)]
fn dma_len(entry: &scatterlist) -> u32 {
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    let len = entry.dma_length;
    #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
    let len = entry.length;
    len
}

/// The part of a bvec array that an iterator covers.
///
/// # Invariants
///
/// The pages of those `entries` that are not empty are valid for `'a`, and `offset` is within
/// the first.
#[derive(Clone)]
pub struct Bvecs<'a> {
    entries: &'a [bio_vec],
    /// Where the bytes start in the first entry.
    offset: u32,
    bytes: u32,
}

impl<'a> Bvecs<'a> {
    /// Fails with `EINVAL` if `iter` starts outside the array, and with `EMSGSIZE` for more than
    /// [`MAX_ENTRIES`](super::MAX_ENTRIES).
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
        // SAFETY: The caller vouches for the array.
        let array = unsafe { slice::from_raw_parts(array, entries) };
        match array.get(iter.bi_idx as usize..) {
            // INVARIANT: The caller vouches for the pages.
            Some(rest @ [first, ..]) if iter.bi_offset <= first.bv_len => Ok(Self {
                entries: rest,
                offset: iter.bi_offset,
                bytes: iter.bi_size,
            }),
            _ => Err(EINVAL),
        }
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> u32 {
        self.bytes
    }

    /// The one range, for a software device, if the bytes are the start of the first entry.
    #[inline(always)]
    pub(crate) fn only_range(&self) -> Option<Segment> {
        let first = self
            .entries
            .first()
            .filter(|first| self.offset == 0 && self.bytes <= first.bv_len)?;
        let space = AddressSpace::kernel_virtual();
        // SAFETY: By the type invariant.
        let (address, len) =
            unsafe { locate_plain::<false>(space, first.bv_page, first.bv_offset, self.bytes) }?;
        Segment::new(address, len)
    }

    #[inline(always)]
    pub(super) fn in_space(self, space: AddressSpace) -> BvecPages<'a> {
        BvecPages { bvecs: self, space }
    }
}

#[derive(Clone)]
pub(super) struct BvecPages<'a> {
    bvecs: Bvecs<'a>,
    space: AddressSpace,
}

impl Source for BvecPages<'_> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<Segment>> {
        let bvecs = &mut self.bvecs;
        while bvecs.bytes != 0 {
            let (entry, rest) = bvecs.entries.split_first().ok_or(EINVAL)?;
            bvecs.entries = rest;
            // `from_raw` checked the offset against this entry; for later ones it is zero.
            let skipped = core::mem::take(&mut bvecs.offset);
            let len = entry.bv_len.wrapping_sub(skipped).min(bvecs.bytes);
            if len != 0 {
                bvecs.bytes = bvecs.bytes.wrapping_sub(len);
                let offset = u64::from(entry.bv_offset) + u64::from(skipped);
                // SAFETY: By the invariant of `Bvecs`.
                return unsafe { locate(self.space, entry.bv_page, offset, len) };
            }
            rarely();
        }
        Ok(None)
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        // Once the array is used up, `next` still has to find out whether it was too short.
        if self.bvecs.bytes == 0 {
            0
        } else {
            self.bvecs.entries.len().max(1)
        }
    }

    #[inline(always)]
    fn take_plain<const PAGES: bool>(
        &mut self,
        max_entries: usize,
        max_bytes: u32,
        accept: impl FnMut(u64, u32) -> bool,
    ) -> u32 {
        let (bvecs, space) = (&mut self.bvecs, self.space);
        if bvecs.offset != 0 {
            return 0;
        }
        let (array, wanted) = (bvecs.entries, bvecs.bytes);
        let range_at = |index| {
            let entry: &bio_vec = array.get(index)?;
            // SAFETY: By the invariant of `Bvecs`.
            unsafe { locate_plain::<PAGES>(space, entry.bv_page, entry.bv_offset, entry.bv_len) }
        };
        let (entries, bytes) = take_plain::<PAGES>(
            max_entries.min(array.len()),
            max_bytes.min(wanted),
            range_at,
            accept,
        );
        bvecs.entries = array.get(entries..).unwrap_or_default();
        bvecs.bytes = wanted.wrapping_sub(bytes);
        bytes
    }
}

/// Ranges that were mapped one by one.
impl Source for slice::Iter<'_, ib_sge> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<Segment>> {
        Ok(self.find_map(|sge| Segment::new(sge.addr, sge.length)))
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn take_plain<const PAGES: bool>(
        &mut self,
        max_entries: usize,
        max_bytes: u32,
        accept: impl FnMut(u64, u32) -> bool,
    ) -> u32 {
        let array = self.as_slice();
        let range_at = |index| {
            array
                .get(index)
                .and_then(|sge: &ib_sge| mapped_plain::<PAGES>(sge.addr, sge.length))
        };
        let (entries, bytes) =
            take_plain::<PAGES>(max_entries.min(array.len()), max_bytes, range_at, accept);
        *self = array.get(entries..).unwrap_or_default().iter();
        bytes
    }
}
