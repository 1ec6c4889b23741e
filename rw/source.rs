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
use core::{marker::PhantomData, ptr, slice};
use kernel::prelude::*;

const SG_FLAGS: usize = (bindings::SG_CHAIN | bindings::SG_END) as usize;

#[inline(always)]
fn entry_count(entries: u32) -> Result<u16> {
    match entries {
        0 => Err(EINVAL),
        1..=MAX_ENTRIES => Ok(entries as u16),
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

/// The first entries of a scatterlist, which may be chained.
///
/// # Invariants
///
/// `head` is null or starts a scatterlist whose entries and pages are valid for `'a`, up to its
/// end mark or for `entries` entries, whichever comes first.
#[derive(Clone, Copy)]
pub struct SgList<'a> {
    head: *mut scatterlist,
    entries: u16,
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
        self.entries
    }

    /// The first `entries`, or all of them if there are fewer.
    #[inline(always)]
    pub(super) fn first(self, entries: u32) -> Self {
        Self {
            entries: entries.min(self.entries.into()) as u16,
            ..self
        }
    }

    /// Takes the first entry off. `EINVAL` if the list ends before its count says.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Result<Option<&'a scatterlist>> {
        let Some(left) = self.entries.checked_sub(1) else {
            return Ok(None);
        };
        self.entries = left;
        // SAFETY: By the type invariant, this entry is valid, and so is the one that a link in
        // its place points to. A link is only followed when an entry is due, since the slot
        // after the last one need not exist.
        let entry = unsafe {
            let mut entry = self.head.as_ref().ok_or(EINVAL)?;
            if entry.page_link & bindings::SG_CHAIN as usize != 0 {
                self.head = (entry.page_link & !SG_FLAGS) as *mut scatterlist;
                entry = self.head.as_ref().ok_or(EINVAL)?;
            }
            entry
        };
        let is_last = entry.page_link & bindings::SG_END as usize != 0;
        self.head = if is_last {
            ptr::null_mut()
        } else {
            self.head.wrapping_add(1)
        };
        Ok(Some(entry))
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
        }
        Ok(None)
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        self.list.entries.into()
    }
}

/// The entries that mapping a scatterlist produced.
#[derive(Clone)]
pub(super) struct SgDma<'a>(pub(super) SgList<'a>);

impl Source for SgDma<'_> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<Segment>> {
        while let Some(entry) = self.0.pop()? {
            #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
            let len = entry.dma_length;
            #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
            let len = entry.length;
            if len != 0 {
                return Ok(Segment::new(entry.dma_address, len));
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        self.0.entries.into()
    }
}

/// The part of a bvec array that an iterator covers.
///
/// # Invariants
///
/// The pages of `entries` are valid for `'a`.
#[derive(Clone)]
pub struct Bvecs<'a> {
    entries: slice::Iter<'a, bio_vec>,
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
        let entries = usize::from(entry_count(entries)?);
        if array.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The caller vouches for the array.
        let array = unsafe { slice::from_raw_parts(array, entries) };
        match array.get(iter.bi_idx as usize..) {
            // INVARIANT: The caller vouches for the pages.
            Some(rest @ [first, ..]) if iter.bi_offset <= first.bv_len => Ok(Self {
                entries: rest.iter(),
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
            let entry = bvecs.entries.next().ok_or(EINVAL)?;
            // `from_raw` checked the offset against this entry; for later ones it is zero.
            let skipped = core::mem::take(&mut bvecs.offset);
            let len = entry.bv_len.wrapping_sub(skipped).min(bvecs.bytes);
            if len != 0 {
                bvecs.bytes = bvecs.bytes.wrapping_sub(len);
                let offset = u64::from(entry.bv_offset) + u64::from(skipped);
                // SAFETY: By the invariant of `Bvecs`.
                return unsafe { locate(self.space, entry.bv_page, offset, len) };
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn remaining(&self) -> usize {
        self.bvecs.entries.len()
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
}
