// SPDX-License-Identifier: GPL-2.0

//! What connections need of the module: a workqueue, and that it stays loaded.

use crate::{
    bindings::{self, workqueue_struct},
    prelude::*,
};
use kernel::{
    sync::atomic::{Atomic, Relaxed},
    workqueue::Queue,
};

static QUEUE: Atomic<*mut workqueue_struct> = Atomic::new(core::ptr::null_mut());

/// Owns the workqueue on which pools grow and connections are torn down.
pub(crate) struct Runtime(());

impl Runtime {
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new() -> Result<Self> {
        // SAFETY: No requirements.
        let queue = unsafe { bindings::rs_shim_alloc_workqueue() };
        if queue.is_null() {
            return Err(ENOMEM);
        }
        QUEUE.store(queue, Relaxed);
        Ok(Self(()))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let queue = QUEUE.load(Relaxed);
        // SAFETY: No `ModulePin` is left, so everything has queued its teardown. Only a listener
        // can queue more, for a late caller, and the flush sees the last listener out.
        unsafe {
            bindings::__flush_workqueue(queue);
            bindings::destroy_workqueue(queue);
        }
    }
}

pub(super) fn workqueue() -> &'static Queue {
    // SAFETY: The module holds a `Runtime` for as long as it can be called.
    unsafe { Queue::from_raw(QUEUE.load(Relaxed)) }
}

/// Keeps the module loaded, so that ib_core can still call back for a forgotten handle.
pub(super) struct ModulePin(());

impl ModulePin {
    pub(super) fn new() -> Self {
        // SAFETY: The module is running.
        unsafe { bindings::rs_shim_module_get() };
        Self(())
    }
}

impl Drop for ModulePin {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: `new` took the reference. The caller is a module that depends on this one, or
        // something that `Runtime` waits for.
        unsafe { bindings::rs_shim_module_put() };
    }
}
