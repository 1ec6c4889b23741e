// SPDX-License-Identifier: GPL-2.0

//! What all connections share: a workqueue, and the registry of callbacks.

use super::registry::Registry;
use crate::{
    prelude::*,
    sys::{module::UnloadWatch, workqueue::Workqueue},
};
use kernel::{
    sync::atomic::{Atomic, Relaxed},
    workqueue::Queue,
};

#[pin_data(PinnedDrop)]
struct Globals {
    /// Dropped first, since its work uses the registry.
    queue: Workqueue,
    #[pin]
    registry: Registry,
}

#[pinned_drop]
impl PinnedDrop for Globals {
    fn drop(self: Pin<&mut Self>) {
        // No handle pins the module and no callback is left, so everything has queued its teardown.
        // Only a listener can queue more, for a late request, and this sees the last listener out.
        self.queue.flush();
    }
}

static GLOBALS: Atomic<*mut Globals> = Atomic::new(core::ptr::null_mut());

/// Owns what [`workqueue`] and [`registry`] return.
pub(crate) struct Runtime {
    _watch: Pin<KBox<UnloadWatch>>,
    _globals: Pin<KBox<Globals>>,
}

impl Runtime {
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new() -> Result<Self> {
        let init = try_pin_init!(Globals {
            queue: Workqueue::new()?,
            registry <- Registry::new(),
        });
        let globals = KBox::pin_init(init, GFP_KERNEL)?;
        GLOBALS.store(core::ptr::from_ref(&*globals).cast_mut(), Relaxed);
        Ok(Self {
            _watch: KBox::pin_init(UnloadWatch::new(|code| registry().evict(code)), GFP_KERNEL)?,
            _globals: globals,
        })
    }
}

/// Where pools grow and connections are torn down. It makes progress when memory is short.
pub(super) fn workqueue() -> &'static Queue {
    // SAFETY: The module holds a `Runtime` for as long as it can be called.
    unsafe { &(*GLOBALS.load(Relaxed)).queue }
}

pub(super) fn registry() -> &'static Registry {
    // SAFETY: The module holds a `Runtime` for as long as it can be called.
    unsafe { &(*GLOBALS.load(Relaxed)).registry }
}
