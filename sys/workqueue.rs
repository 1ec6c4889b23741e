// SPDX-License-Identifier: GPL-2.0

//! A workqueue of the library's own, which the kernel crate cannot yet create.

use crate::{bindings, prelude::*};
use core::{ops::Deref, ptr::NonNull};
use kernel::workqueue::Queue;

/// A `WQ_MEM_RECLAIM` workqueue. Dropping it waits for its work, and for what that queues.
///
/// # Invariants
///
/// The queue is ours to destroy.
pub(crate) struct Workqueue(NonNull<bindings::workqueue_struct>);

// SAFETY: Workqueues are not tied to a thread.
unsafe impl Send for Workqueue {}
// SAFETY: Workqueues do their own locking.
unsafe impl Sync for Workqueue {}

impl Workqueue {
    /// Its work runs on any CPU.
    pub(crate) fn new(name: &CStr) -> Result<Self> {
        Self::allocate(name, false)
    }

    /// Its work runs with high priority, on the CPU that queued it.
    pub(crate) fn prompt(name: &CStr) -> Result<Self> {
        Self::allocate(name, true)
    }

    fn allocate(name: &CStr, is_prompt: bool) -> Result<Self> {
        // SAFETY: The name is a C string, which the queue copies.
        let raw = unsafe { bindings::rs_shim_alloc_workqueue(name.as_char_ptr(), is_prompt) };
        NonNull::new(raw).map(Self).ok_or(ENOMEM)
    }

    /// Waits for the work that was queued before.
    pub(crate) fn flush(&self) {
        // SAFETY: By the type invariant, the queue exists.
        unsafe { bindings::__flush_workqueue(self.0.as_ptr()) }
    }
}

impl Deref for Workqueue {
    type Target = Queue;

    fn deref(&self) -> &Queue {
        // SAFETY: The queue exists until `self` is dropped.
        unsafe { Queue::from_raw(self.0.as_ptr()) }
    }
}

impl Drop for Workqueue {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::destroy_workqueue(self.0.as_ptr()) }
    }
}
