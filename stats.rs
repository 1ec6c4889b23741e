// SPDX-License-Identifier: GPL-2.0

//! Per-CPU counters, shown in `/sys/kernel/debug/rdma_rw_rs/stats`.

use crate::bindings;
use kernel::{debugfs, fmt, prelude::*};

macro_rules! counters {
    ($($variant:ident => $name:literal,)*) => {
        /// docs/operating.md says what each one counts.
        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($variant,)*
        }

        const ALL: &[(Counter, &str)] = &[$((Counter::$variant, $name),)*];
    };
}

counters! {
    SingleContexts => "single_contexts",
    SingleBytes => "single_bytes",
    MultiContexts => "multi_contexts",
    MultiBytes => "multi_bytes",
    MrContexts => "mr_contexts",
    MrBytes => "mr_bytes",
    SignatureContexts => "signature_contexts",
    SignatureBytes => "signature_bytes",
    IovaMappings => "iova_mappings",
    IovaFallbacks => "iova_fallbacks",
    MrFallbacks => "mr_fallbacks",
    PoolGets => "pool_gets",
    PoolEmpty => "pool_empty",
    InvalidErrors => "errors_invalid",
    TooBigErrors => "errors_too_big",
    NoMrErrors => "errors_no_mr",
    NoMemoryErrors => "errors_no_memory",
    OtherErrors => "errors_other",
    PostErrors => "errors_post",
}

static_assert!(ALL.len() <= bindings::RS_COUNTER_SLOTS as usize);

/// The first of two counters in a row: for contexts, and for their bytes.
#[derive(Clone, Copy)]
pub(crate) enum Strategy {
    Single = Counter::SingleContexts as isize,
    Multi = Counter::MultiContexts as isize,
    Mr = Counter::MrContexts as isize,
    Signature = Counter::SignatureContexts as isize,
}

impl Strategy {
    #[inline(always)]
    pub(crate) fn count(self, bytes: u32) {
        // SAFETY: Both slots exist.
        unsafe {
            add::<0>(self as usize, 1);
            add::<1>(self as usize, bytes);
        }
    }
}

/// # Safety
///
/// `slot + AFTER` must be a counter.
#[inline(always)]
unsafe fn add<const AFTER: usize>(slot: usize, amount: u32) {
    // SAFETY: This is `this_cpu_add()` on a slot that exists: one instruction, which no
    // interrupt can split, on the copy that `gs` selects.
    #[cfg(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_UML)))]
    unsafe {
        core::arch::asm!(
            "add qword ptr gs:[{counters} + 8 * {after} + 8 * {slot}], {amount}",
            counters = sym bindings::rs_counters,
            after = const AFTER,
            slot = in(reg) slot,
            amount = in(reg) u64::from(amount),
            options(nostack, nomem),
        );
    }
    // SAFETY: The slot exists.
    #[cfg(not(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_UML))))]
    unsafe {
        bindings::rs_counter_add(slot + AFTER, amount.into());
    }
}

impl Counter {
    /// Safe in any context.
    #[inline(always)]
    pub(crate) fn add(self, amount: u32) {
        // SAFETY: The slot exists.
        unsafe { add::<0>(self as usize, amount) }
    }

    /// Counts a failed initialisation by its cause.
    #[cold]
    pub(crate) fn failure(error: Error) {
        match error {
            EINVAL | EOPNOTSUPP => Self::InvalidErrors,
            EMSGSIZE | E2BIG => Self::TooBigErrors,
            EAGAIN => Self::NoMrErrors,
            ENOMEM => Self::NoMemoryErrors,
            _ => Self::OtherErrors,
        }
        .add(1);
    }
}

/// The contents of the file.
pub(crate) struct Stats;

impl debugfs::Writer for Stats {
    fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ALL.iter().try_for_each(|&(counter, name)| {
            // SAFETY: The slot exists.
            let sum = unsafe { bindings::rs_counter_sum(counter as usize) };
            writeln!(f, "{name} {sum}")
        })
    }
}
