// SPDX-License-Identifier: GPL-2.0

//! Facts about the running kernel that are learnt once, when the module loads.

use core::cell::UnsafeCell;

/// A static that costs one load to read. The kernel crate's atomics cost a call into C.
pub(crate) struct AtLoad<T>(UnsafeCell<T>);

// SAFETY: The only write happens before any read, as `set` requires.
unsafe impl<T: Copy + Send> Sync for AtLoad<T> {}

impl<T: Copy> AtLoad<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    ///
    /// The module must still be loading, so that nothing can call it yet.
    pub(crate) unsafe fn set(&self, value: T) {
        // SAFETY: Nothing else runs this module's code.
        unsafe { self.0.get().write(value) }
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> T {
        // SAFETY: The value no longer changes.
        unsafe { self.0.get().read() }
    }
}
