// SPDX-License-Identifier: GPL-2.0

//! Scatterlists, before and after they are mapped.

use super::{entry_count, locate, locate_plain, mapped_plain, pair, rarely, take_plain};
use crate::{
    bindings::{self, scatterlist},
    prelude::*,
    rw::segment::{Segment, Source},
    verbs::page::AddressSpace,
};
use core::marker::PhantomData;
use kernel::page::PAGE_SIZE;

const SG_FLAGS: usize = (bindings::SG_CHAIN | bindings::SG_END) as usize;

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
    /// [`MAX_ENTRIES`](crate::rw::MAX_ENTRIES).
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
    pub(in crate::rw) fn head(self) -> *mut scatterlist {
        self.head
    }

    #[inline(always)]
    pub(in crate::rw) fn entries(self) -> u16 {
        self.entries as u16
    }

    /// The first `entries`, or all of them if there are fewer.
    #[inline(always)]
    pub(in crate::rw) fn first(self, entries: u32) -> Self {
        Self {
            entries: self.entries.min(entries as usize),
            ..self
        }
    }

    /// Takes the first entry off. `EINVAL` if the list ends before its count says.
    #[inline(always)]
    pub(in crate::rw) fn pop(&mut self) -> Result<Option<&'a scatterlist>> {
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
                if link & bindings::SG_CHAIN as usize != 0 || index.wrapping_add(1) != count {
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
        let range = unsafe {
            locate_plain::<false>(space, page_of(entry), (entry.offset, entry.length), false)
        };
        range.and_then(|(address, len)| Segment::new(address, len))
    }

    /// Walks the list, which the DMA API would follow past its end.
    pub(in crate::rw) fn survey(mut self) -> Result<Survey> {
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
    pub(in crate::rw) fn in_space(self, space: AddressSpace) -> SgPages<'a> {
        SgPages { list: self, space }
    }
}

#[derive(Default)]
pub(in crate::rw) struct Survey {
    pub(in crate::rw) bytes: u64,
    /// The entries that are not empty.
    pub(in crate::rw) filled: u16,
}

#[inline(always)]
pub(in crate::rw) fn page_of(entry: &scatterlist) -> *mut bindings::page {
    (entry.page_link & !SG_FLAGS) as *mut bindings::page
}

#[derive(Clone)]
pub(in crate::rw) struct SgPages<'a> {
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
            let (offset, len) = (entry.offset, entry.length);
            let is_page = pair(offset, len) == pair(0, PAGE_SIZE as u32);
            // SAFETY: By the invariant of `SgList`.
            unsafe { locate_plain::<PAGES>(space, page, (offset, len), is_page) }
        };
        self.list
            .take_plain::<PAGES>(max_entries, max_bytes, range_of, accept)
    }
}

/// The entries that mapping a scatterlist produced.
#[derive(Clone)]
pub(in crate::rw) struct SgDma<'a>(pub(in crate::rw) SgList<'a>);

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
