// SPDX-License-Identifier: GPL-2.0

//! Sleeping with a time-out, for one thread at a time and many times over.

use crate::{bindings, prelude::*};
use kernel::{time::Jiffies, types::Opaque};

/// A place under a lock for the one thread that waits for something. Dropping it may sleep.
///
/// Its timer is left running after a wait, and moved only if the next must end sooner. So most
/// waits neither start nor cancel one, which saves a READ 310 instructions, and a few are woken early.
#[pin_data(PinnedDrop)]
pub(crate) struct Sleeper {
    #[pin]
    raw: Opaque<bindings::rs_sleeper>,
}

// SAFETY: Neither the `rcuwait` nor the timer is tied to a thread.
unsafe impl Send for Sleeper {}

impl Sleeper {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The memory is valid for writes, and stays in place.
            raw <- Opaque::ffi_init(|raw| unsafe { bindings::rs_shim_sleeper_init(raw) }),
        })
    }

    /// Puts this thread there, until `timeout` from now at the latest. [`sleep`] must follow, with
    /// nothing between that could block.
    ///
    /// # Safety
    ///
    /// Before the thread exits, it must call [`Self::leave`] or the sleeper be dropped.
    pub(crate) unsafe fn prepare(&self, timeout: Jiffies) {
        // SAFETY: It is initialised, and the task stays for as long as it is named there.
        unsafe { bindings::rs_shim_sleeper_prepare(self.raw.get(), timeout) }
    }

    pub(crate) fn wake(&self) {
        // SAFETY: It is initialised.
        unsafe { bindings::rs_shim_sleeper_wake(self.raw.get()) }
    }

    pub(crate) fn leave(&self) {
        // SAFETY: It is initialised.
        unsafe { bindings::rs_shim_sleeper_leave(self.raw.get()) }
    }
}

#[pinned_drop]
impl PinnedDrop for Sleeper {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The timer is initialised. This waits for its function, if that is running.
        unsafe { bindings::timer_shutdown_sync(&raw mut (*self.raw.get()).timer) };
    }
}

/// Returns at once if the thread was woken since [`Sleeper::prepare`]. Fails with `EINTR` on a signal.
pub(crate) fn sleep() -> Result {
    // SAFETY: No requirements.
    unsafe { bindings::schedule() };
    (!current!().signal_pending()).then_some(()).ok_or(EINTR)
}
