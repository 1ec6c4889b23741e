// SPDX-License-Identifier: GPL-2.0

//! What Linux 7.2 lacks, or names otherwise.

use crate::bindings::{self, bvec_iter, dma_data_direction, lock_class_key, spinlock_t};
use kernel::{
    prelude::*,
    sync::lock::{spinlock::SpinLockBackend, Backend, Lock},
};

#[inline(always)]
pub(crate) fn direction_number(direction: dma_data_direction) -> u32 {
    direction as u32
}

#[inline(always)]
pub(crate) fn direction_of(number: u8) -> dma_data_direction {
    number.into()
}

#[inline(always)]
pub(crate) fn bvec_offset(iter: &bvec_iter) -> u32 {
    iter.bi_bvec_done
}

/// The error codes that the library and its client use, beyond those of the kernel crate.
pub(crate) mod codes {
    use kernel::{bindings, error::Error};

    macro_rules! codes {
        ($($name:ident)*) => {$(
            #[doc = concat!("C's `-", stringify!($name), "`.")]
            // SAFETY: In 7.2 an `Error` is a negative errno and nothing else. Patterns need a
            // constant, which no public function makes.
            pub const $name: Error = unsafe { core::mem::transmute(-(bindings::$name as i32)) };
        )*};
    }

    codes! {
        EADDRINUSE EADDRNOTAVAIL EALREADY EBADMSG EBADR ECONNABORTED ECONNREFUSED ECONNRESET EDQUOT
        EHOSTUNREACH EISCONN EKEYEXPIRED ELOOP ENAMETOOLONG ENETRESET ENOBUFS ENOTCONN ENOTEMPTY
        ENOMEDIUM EOPNOTSUPP EOWNERDEAD EPROTO EPROTONOSUPPORT EREMOTEIO ESHUTDOWN ESTALE
    }
}

pub(crate) type SpinLockIrq<T> = Lock<T, IrqSave>;

macro_rules! new_spinlock_irq {
    ($inner:expr) => {
        $crate::compat::SpinLockIrq::new(
            $inner,
            kernel::optional_name!(),
            kernel::static_lock_class!(),
        )
    };
}
pub(crate) use new_spinlock_irq;

/// A spinlock that is held with interrupts off. Its guards must be dropped innermost first.
pub(crate) struct IrqSave;

// SAFETY: The spinlock gives mutual exclusion, and the default `relock` takes it in the same way.
unsafe impl Backend for IrqSave {
    type State = spinlock_t;
    type GuardState = c_ulong;

    unsafe fn init(lock: *mut spinlock_t, name: *const c_char, key: *mut lock_class_key) {
        // SAFETY: The lock is valid for writes, and the name and key are static.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    unsafe fn lock(lock: *mut spinlock_t) -> c_ulong {
        // SAFETY: The lock is initialised.
        unsafe { bindings::rs_shim_spin_lock_irqsave(lock) }
    }

    /// Giving up is always allowed, and nothing here tries.
    unsafe fn try_lock(_lock: *mut spinlock_t) -> Option<c_ulong> {
        None
    }

    unsafe fn unlock(lock: *mut spinlock_t, flags: &c_ulong) {
        // SAFETY: The caller holds the lock, and `flags` came with it.
        unsafe { bindings::rs_shim_spin_unlock_irqrestore(lock, *flags) }
    }

    unsafe fn assert_is_held(lock: *mut spinlock_t) {
        // SAFETY: The lock is initialised.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}

/// Keeps a module loaded, as an open file of its misc device should and in 7.2 does not.
pub struct FilePin(&'static ThisModule);

impl FilePin {
    /// Fails with `ENODEV` if the module is being unloaded.
    pub fn new(module: &'static ThisModule) -> Result<Self> {
        // SAFETY: The module is valid.
        let is_pinned = unsafe { bindings::try_module_get(module.as_ptr()) };
        is_pinned.then(|| Self(module)).ok_or(ENODEV)
    }
}

impl Drop for FilePin {
    fn drop(&mut self) {
        // SAFETY: `new` took the reference.
        unsafe { bindings::module_put(self.0.as_ptr()) };
    }
}

impl kernel::fmt::Debug for FilePin {
    fn fmt(&self, out: &mut kernel::fmt::Formatter<'_>) -> kernel::fmt::Result {
        out.write_str("FilePin")
    }
}
