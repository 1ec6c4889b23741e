// SPDX-License-Identifier: GPL-2.0

//! `spin_lock_irqsave()` and its inverse, for a `spinlock_t` that C owns.
//!
//! On most kernels each macro is a call of one exported function, with the lock's own address.
//! Calling that and not a shim saves a context with an MR eight instructions.

macro_rules! choose {
    ($($needs_shim:meta),*) => {
        #[cfg(any($($needs_shim),*))]
        pub(crate) use crate::bindings::{
            rs_shim_spin_lock_irqsave as lock_irqsave,
            rs_shim_spin_unlock_irqrestore as unlock_irqrestore,
        };
        #[cfg(not(any($($needs_shim),*)))]
        pub(crate) use kernel::bindings::{
            _raw_spin_lock_irqsave as lock_irqsave,
            _raw_spin_unlock_irqrestore as unlock_irqrestore,
        };
    };
}

choose!(
    not(CONFIG_SMP),
    CONFIG_PREEMPT_RT,
    CONFIG_INLINE_SPIN_LOCK_IRQSAVE,
    CONFIG_INLINE_SPIN_UNLOCK_IRQRESTORE
);
