// SPDX-License-Identifier: GPL-2.0

//! The inline functions of `<linux/scatterlist.h>`, without a call into C for each entry.

use crate::bindings::{self, page, scatterlist};
use core::{marker::PhantomData, ptr::NonNull};

const CHAIN: usize = bindings::SG_CHAIN as usize;
const END: usize = bindings::SG_END as usize;

/// A walk over the first entries of a list, which may be chained.
///
/// # Invariants
///
/// Unless `left` is zero, `next` is an entry or a link of a list that is valid for `'a`, up to
/// its end mark or for `left` entries, whichever comes first.
#[derive(Clone, Copy)]
pub(crate) struct SgEntries<'a> {
    next: *mut scatterlist,
    left: usize,
    _list: PhantomData<&'a mut scatterlist>,
}

impl SgEntries<'_> {
    /// # Safety
    ///
    /// The arguments must meet the type invariant.
    #[inline]
    pub(crate) unsafe fn new(head: *mut scatterlist, count: usize) -> Self {
        Self {
            next: head,
            left: count,
            _list: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.left
    }

    /// Takes `count` entries off, or all.
    ///
    /// # Safety
    ///
    /// The list must not be chained, unless this takes all of it.
    #[inline]
    pub(crate) unsafe fn skip_unchained(&mut self, count: usize) {
        (self.next, self.left) = (
            self.next.wrapping_add(count),
            self.left.saturating_sub(count),
        );
    }

    /// The first entry, or a link to it.
    #[inline]
    pub(crate) fn head(&self) -> *mut scatterlist {
        self.next
    }

    /// The page, offset and length of a list that is one entry.
    #[inline]
    pub(crate) fn only(&self) -> Option<(*mut page, u32, u32)> {
        // SAFETY: An entry is due, so this slot exists.
        let entry = (self.left == 1).then(|| unsafe { &*self.next })?;
        (entry.page_link & CHAIN == 0).then(|| (page(entry), entry.offset, entry.length))
    }

    /// Takes the first entry off. `None` if none is left, or the list ends before its count says.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<NonNull<scatterlist>> {
        self.pop_with_page().map(|(entry, _)| entry)
    }

    /// Like [`Self::pop`], and returns the entry's page, offset and length.
    #[inline]
    pub(crate) fn pop_bytes(&mut self) -> Option<(*mut page, u32, u32)> {
        let (entry, page) = self.pop_with_page()?;
        // SAFETY: The entry is valid, by the type invariant.
        let entry = unsafe { entry.as_ref() };
        Some((page, entry.offset, entry.length))
    }

    #[inline]
    fn pop_with_page(&mut self) -> Option<(NonNull<scatterlist>, *mut page)> {
        let left = self.left.checked_sub(1)?;
        // SAFETY: An entry is due, so this slot exists.
        let mut link = unsafe { (*self.next).page_link };
        if link & (CHAIN | END) != 0 {
            super::cold();
            if link & CHAIN != 0 {
                self.next = (link & !(CHAIN | END)) as *mut scatterlist;
                // SAFETY: A link leads to an entry.
                link = unsafe { (*self.next).page_link };
            }
            if link & END != 0 && left != 0 {
                return None;
            }
            link &= !(CHAIN | END);
        }
        // SAFETY: An entry is not null.
        let entry = unsafe { NonNull::new_unchecked(self.next) };
        // INVARIANT: If entries are left, this one has no end mark.
        (self.next, self.left) = (self.next.wrapping_add(1), left);
        Some((entry, link as *mut page))
    }
}

/// An entry that is not the last, and is not mapped.
#[inline(always)]
pub(crate) fn entry(page: *mut page, offset: u32, length: u32) -> scatterlist {
    scatterlist {
        page_link: page as usize,
        offset,
        length,
        dma_address: 0,
        #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
        dma_length: 0,
        #[cfg(CONFIG_NEED_SG_DMA_FLAGS)]
        dma_flags: 0,
    }
}

#[inline]
pub(crate) fn mark_end(entry: &mut scatterlist) {
    entry.page_link |= END;
}

#[inline]
pub(crate) fn page(entry: &scatterlist) -> *mut page {
    (entry.page_link & !(CHAIN | END)) as *mut page
}

/// `sg_dma_address()` and `sg_dma_len()`.
#[inline]
pub(crate) fn dma_range(entry: &scatterlist) -> (u64, u32) {
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    return (entry.dma_address, entry.dma_length);
    #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
    (entry.dma_address, entry.length)
}

#[inline]
pub(crate) fn set_dma_range(entry: &mut scatterlist, (address, len): (u64, u32)) {
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    let field = &mut entry.dma_length;
    #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
    let field = &mut entry.length;
    (*field, entry.dma_address) = (len, address);
}
