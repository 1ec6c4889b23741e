// SPDX-License-Identifier: GPL-2.0

//! MRs linked through `qp_entry` while they are out of their pool.

use crate::bindings::{ib_mr, list_head};
use core::{
    mem::offset_of,
    ptr::{self, NonNull},
};

/// Where `qp_entry` is in an MR.
pub(super) const LINK: usize = offset_of!(ib_mr, __bindgen_anon_1.qp_entry);

#[inline]
pub(super) fn link(mr: NonNull<ib_mr>) -> *mut list_head {
    mr.as_ptr().wrapping_byte_add(LINK).cast()
}

/// A queue of MRs that are on no list, which borrows their links and so needs no memory.
///
/// # Invariants
///
/// It owns `len` MRs. Each but the last has the address of the next in its link's `next`.
pub(super) struct MrQueue {
    first: *mut ib_mr,
    last: *mut ib_mr,
    len: usize,
}

impl MrQueue {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            first: ptr::null_mut(),
            last: ptr::null_mut(),
            len: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    ///
    /// The caller must own `mr`, which is on no list, and give it up.
    #[inline]
    pub(super) unsafe fn push(&mut self, mr: NonNull<ib_mr>) {
        if self.len == 0 {
            self.first = mr.as_ptr();
        } else {
            // SAFETY: The queue is not empty, so it owns `last`.
            unsafe { (*link(NonNull::new_unchecked(self.last))).next = mr.as_ptr().cast() };
        }
        self.last = mr.as_ptr();
        self.len = self.len.wrapping_add(1);
    }
}

impl Iterator for MrQueue {
    type Item = NonNull<ib_mr>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: The queue was not empty, so it owns `first`.
        let mr = unsafe { NonNull::new_unchecked(self.first) };
        // SAFETY: The same. The last MR's link is stale, but is never followed.
        self.first = unsafe { (*link(mr)).next }.cast();
        Some(mr)
    }
}
