// SPDX-License-Identifier: GPL-2.0

//! The caller's lists, scatterlists and bvec arrays alike, as sources of ranges.

mod bvecs;
mod sg_list;

pub use bvecs::Bvecs;
pub use sg_list::SgList;
pub(super) use sg_list::{page_of, SgDma, Survey};

use super::{
    plan::MAX_ENTRIES,
    segment::{Segment, Source},
};
use crate::{
    bindings::{self, ib_sge},
    prelude::*,
    verbs::page::AddressSpace,
};
use core::slice;
use kernel::page::PAGE_SIZE;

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

/// Two neighbouring fields as one word, so that comparing both is one instruction.
#[inline(always)]
const fn pair(first: u32, second: u32) -> u64 {
    first as u64 | ((second as u64) << 32)
}

/// The address and length of an entry, if it is plain. `is_page` says whether it is one whole
/// page.
///
/// # Safety
///
/// Unless `len` is zero, `page` must be a valid page.
#[inline(always)]
unsafe fn locate_plain<const PAGES: bool>(
    space: AddressSpace,
    page: *mut bindings::page,
    (offset, len): (u32, u32),
    is_page: bool,
) -> Option<(u64, u32)> {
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
    // Once no bytes are wanted, the next entry is not even looked at.
    while entries < max_entries && (PAGES || left != 0) {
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
