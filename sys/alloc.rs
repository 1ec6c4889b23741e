// SPDX-License-Identifier: GPL-2.0

//! What the kernel crate's allocators lack.

pub(super) mod block;

use crate::{bindings, prelude::*};
use core::{alloc::Layout, ptr::NonNull};
use kernel::{
    alloc::{allocator::KVmalloc, AllocError, Allocator, Flags, NumaNode},
    types::NotThreadSafe,
};

/// A vector of any size, like `KVVec`, that can be dropped where sleeping is not allowed.
pub(crate) type Table<T> = Vec<T, KVmallocAtomicFree>;

pub(crate) struct KVmallocAtomicFree;

// SAFETY: All memory comes from `KVmalloc`, and `kvfree_atomic()` frees the same as `kvfree()`.
unsafe impl Allocator for KVmallocAtomicFree {
    const MIN_ALIGN: usize = KVmalloc::MIN_ALIGN;

    unsafe fn realloc(
        ptr: Option<NonNull<u8>>,
        layout: Layout,
        old_layout: Layout,
        flags: Flags,
        nid: NumaNode,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: `ptr`, if any, came from this call to `KVmalloc`.
        unsafe { KVmalloc::realloc(ptr, layout, old_layout, flags | __GFP_NOWARN, nid) }
    }

    unsafe fn free(ptr: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            // SAFETY: An allocation that is not empty came from `kvrealloc()`.
            unsafe { bindings::kvfree_atomic(ptr.as_ptr().cast()) }
        }
    }
}

/// While this lives, the task's allocations start no I/O, which might need the same connection.
pub(crate) struct NoIo {
    before: c_uint,
    _same_task: NotThreadSafe,
}

impl NoIo {
    pub(crate) fn enter() -> Self {
        Self {
            // SAFETY: It changes only the current task's flags.
            before: unsafe { bindings::rs_shim_memalloc_noio_save() },
            _same_task: NotThreadSafe,
        }
    }
}

impl Drop for NoIo {
    fn drop(&mut self) {
        // SAFETY: It changes only the current task's flags.
        unsafe { bindings::rs_shim_memalloc_noio_restore(self.before) }
    }
}
