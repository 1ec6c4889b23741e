// SPDX-License-Identifier: GPL-2.0

//! Arrays of `struct bio_vec`.

use super::{entry_count, locate, locate_plain, pair, rarely, take_plain};
use crate::{
    bindings::{bio_vec, bvec_iter},
    compat::bvec_offset,
    prelude::*,
    rw::segment::{Segment, Source},
    verbs::page::AddressSpace,
};
use core::slice;
use kernel::page::PAGE_SIZE;

/// The part of a bvec array that an iterator covers.
///
/// # Invariants
///
/// The pages of those `entries` that are not empty are valid for `'a`, and `offset` is within
/// the first.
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
        // SAFETY: The caller vouches for the array.
        let array = unsafe { slice::from_raw_parts(array, entries) };
        match array.get(iter.bi_idx as usize..) {
            // INVARIANT: The caller vouches for the pages.
            Some(rest @ [first, ..]) if bvec_offset(&iter) <= first.bv_len => Ok(Self {
                entries: rest,
                offset: bvec_offset(&iter),
                bytes: iter.bi_size,
            }),
            _ => Err(EINVAL),
        }
    }

    #[inline(always)]
    pub(in crate::rw) fn bytes(&self) -> u32 {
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
        let range = unsafe {
            locate_plain::<false>(space, first.bv_page, (first.bv_offset, self.bytes), false)
        };
        range.and_then(|(address, len)| Segment::new(address, len))
    }

    #[inline(always)]
    pub(in crate::rw) fn in_space(self, space: AddressSpace) -> BvecPages<'a> {
        BvecPages { bvecs: self, space }
    }
}

#[derive(Clone)]
pub(in crate::rw) struct BvecPages<'a> {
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
        let (entries, bytes) = take_plain::<PAGES>(
            max_entries.min(array.len()),
            max_bytes.min(wanted),
            #[inline(always)]
            |index| {
                let entry: &bio_vec = array.get(index)?;
                let (offset, len) = (entry.bv_offset, entry.bv_len);
                let is_page = pair(len, offset) == pair(PAGE_SIZE as u32, 0);
                // SAFETY: By the invariant of `Bvecs`.
                unsafe { locate_plain::<PAGES>(space, entry.bv_page, (offset, len), is_page) }
            },
            accept,
        );
        bvecs.entries = array.get(entries..).unwrap_or_default();
        bvecs.bytes = wanted.wrapping_sub(bytes);
        bytes
    }
}
