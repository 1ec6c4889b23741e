// SPDX-License-Identifier: GPL-2.0

//! What the kernel crate does not yet provide.

pub(crate) mod alloc;
pub mod bindings;
pub(crate) mod capability;
pub(crate) mod compat;
pub(crate) mod dma;
pub(crate) mod list;
pub(crate) mod module;
pub(crate) mod net;
pub(crate) mod page;
pub(crate) mod parameters;
pub(crate) mod procfs;
pub(crate) mod random;
pub(crate) mod sg;
pub(crate) mod sleeper;
pub(crate) mod spinlock;
pub(crate) mod workqueue;

pub(crate) use alloc::block::{Block, BlockCache};
#[cfg(linux_7_2)]
pub use compat::FilePin;
use core::cell::UnsafeCell;
use kernel::sync::atomic::Atomic;

/// Keeps the path that calls it out of the straight line.
#[cold]
#[inline]
pub(crate) fn cold() {}

/// `READ_ONCE()`, for which `Atomic::load` would call C.
#[inline(always)]
pub(crate) fn read_once(word: &Atomic<usize>) -> usize {
    // SAFETY: The word is valid and aligned, and only changed atomically.
    unsafe { word.as_ptr().read_volatile() }
}

/// A fact about the running kernel that is learnt once, when the module loads.
pub(crate) struct AtLoad<T>(UnsafeCell<T>);

// SAFETY: `set` requires that no other access runs at the same time, and `get` gives only copies.
unsafe impl<T: Copy + Send> Sync for AtLoad<T> {}

impl<T: Copy> AtLoad<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    ///
    /// No other access to this value may run at the same time. That holds while the module loads,
    /// unless it has already registered a callback that reads the value.
    pub(crate) unsafe fn set(&self, value: T) {
        // SAFETY: Nothing else accesses the value meanwhile, as the caller promises.
        unsafe { self.0.get().write(value) }
    }

    #[inline]
    pub(crate) fn get(&self) -> T {
        // SAFETY: No write runs at the same time, as `set` requires.
        unsafe { self.0.get().read() }
    }
}
