// SPDX-License-Identifier: GPL-2.0

//! A context's one allocation.

use crate::{bindings, prelude::*};
use core::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};

/// Uninitialised memory from `kmalloc()`, which unlike `vmalloc()` memory can be freed in any
/// context. `KBox` does not fit: a block holds arrays of two types, whose lengths are not kept.
pub(super) struct Block(NonNull<c_void>);

impl Block {
    /// Sleeps.
    #[inline(always)]
    pub(super) fn new(bytes: usize) -> Result<Self> {
        // SAFETY: Any size may be asked for.
        let memory = unsafe {
            if bytes <= bindings::RS_SMALL_ALLOCATION as usize {
                bindings::rs_shim_kmalloc_small()
            } else {
                bindings::rs_shim_kmalloc(bytes)
            }
        };
        NonNull::new(memory).map(Self).ok_or(ENOMEM)
    }

    /// Aligned for any of the verbs' structures.
    #[inline(always)]
    pub(super) fn as_ptr<T>(&self) -> *mut T {
        self.0.as_ptr().cast()
    }

    #[inline(always)]
    pub(super) fn into_raw(block: Option<Self>) -> *mut c_void {
        block.map_or(ptr::null_mut(), |block| ManuallyDrop::new(block).as_ptr())
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::into_raw`], and not be used again.
    #[inline(always)]
    pub(super) unsafe fn free(raw: *mut c_void) {
        drop(NonNull::new(raw).map(Self));
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: The memory came from `kmalloc()`, and this is its only owner.
        unsafe { bindings::kfree(self.0.as_ptr()) }
    }
}

/// The end of a block, set aside for the requests that are built from its start.
pub(super) struct Spare {
    pub(super) block: Option<Block>,
    pub(super) start: *mut c_void,
    pub(super) bytes: usize,
}

impl Spare {
    pub(super) const NONE: Self = Self {
        block: None,
        start: ptr::null_mut(),
        bytes: 0,
    };
}
