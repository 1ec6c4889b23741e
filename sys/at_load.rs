// SPDX-License-Identifier: GPL-2.0

//! Facts about the running kernel that are learnt once, when the module loads.

use core::cell::UnsafeCell;

/// A static that costs one load to read. The kernel crate's atomics cost a call into C.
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

    #[inline(always)]
    pub(crate) fn get(&self) -> T {
        // SAFETY: No write runs at the same time, as `set` requires.
        unsafe { self.0.get().read() }
    }
}
