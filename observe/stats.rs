// SPDX-License-Identifier: GPL-2.0

//! Per-CPU counters, shown in `/sys/kernel/debug/rdma_rw_rs/stats`.

use crate::{bindings, prelude::*, sys::BlockCache};
use kernel::{
    debugfs, fmt,
    sync::atomic::{Atomic, Relaxed},
};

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
    ConnectionsFailed => "connections_failed",
    MrsInUse => "mrs_in_use",
    MrsHeld => "mrs_held",
    MrsGrown => "mrs_grown",
    MrsReturned => "mrs_returned",
    MrsRefused => "mrs_refused",
}

static_assert!(ALL.len() <= bindings::RS_COUNTER_SLOTS as usize);

/// Adds one, or an amount, to a [`Counter`]. Safe in any context.
macro_rules! count {
    ($counter:ident) => {
        $crate::observe::stats::count!($counter, 1)
    };
    ($counter:ident, $amount:expr) => {
        $crate::observe::stats::add::<{ $crate::observe::stats::Counter::$counter as usize }>(
            $amount,
        )
    };
}
pub(crate) use count;

/// How a context moves its bytes.
#[derive(Clone, Copy)]
pub(crate) enum Strategy {
    Single,
    Multi,
    Mr,
    Signature,
}

impl Strategy {
    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Self::Single => c"single",
            Self::Multi => c"multi",
            Self::Mr => c"mr",
            Self::Signature => c"signature",
        }
    }

    #[inline(always)]
    pub(crate) fn count(self, bytes: u32) {
        macro_rules! both {
            ($contexts:ident, $bytes:ident) => {{
                count!($contexts);
                count!($bytes, bytes.into());
            }};
        }
        match self {
            Self::Single => both!(SingleContexts, SingleBytes),
            Self::Multi => both!(MultiContexts, MultiBytes),
            Self::Mr => both!(MrContexts, MrBytes),
            Self::Signature => both!(SignatureContexts, SignatureBytes),
        }
    }
}

/// `this_cpu_add()`, for [`count`]. The assembly saves a context 14 to 35 instructions.
#[inline(always)]
pub(crate) fn add<const SLOT: usize>(amount: u64) {
    const { assert!(SLOT < bindings::RS_COUNTER_SLOTS as usize) };
    // SAFETY: The assertion keeps the slot inside `rs_counters`, to which Rust holds no reference.
    // `gs` selects this CPU's copy, and no interrupt can split one instruction.
    #[cfg(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_UML)))]
    unsafe {
        core::arch::asm!(
            "add qword ptr gs:[rip + {counters} + 8 * {slot}], {amount}",
            counters = sym bindings::rs_counters,
            slot = const SLOT,
            amount = in(reg) amount,
            options(nostack),
        );
    }
    // SAFETY: The slot exists.
    #[cfg(not(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_UML))))]
    unsafe {
        bindings::rs_counter_add(SLOT, amount);
    }
}

/// Counts a failed initialisation by its cause.
#[cold]
pub(crate) fn failure(error: Error) {
    match error {
        EINVAL | EOPNOTSUPP => count!(InvalidErrors),
        EMSGSIZE | E2BIG => count!(TooBigErrors),
        EAGAIN => count!(NoMrErrors),
        ENOMEM => count!(NoMemoryErrors),
        _ => count!(OtherErrors),
    }
}

/// The most MRs that any one QP has had out. A peak of the total would take a word that every CPU
/// writes on every I/O; this one is written only when it rises.
static QP_MRS_PEAK: Atomic<c_int> = Atomic::new(0);

/// Counts an MR that left its pool, after which its QP has `used` out.
#[inline(always)]
pub(crate) fn mr_taken(used: c_int) {
    count!(MrsInUse);
    // SAFETY: This is `READ_ONCE()` of a static, which `load` would call C for.
    if used > unsafe { QP_MRS_PEAK.as_ptr().read_volatile() } {
        raise_peak(used);
    }
}

#[cold]
#[inline(never)]
fn raise_peak(used: c_int) {
    let mut peak = QP_MRS_PEAK.load(Relaxed);
    while peak < used {
        peak = QP_MRS_PEAK
            .cmpxchg(peak, used, Relaxed)
            .map_or_else(|now| now, |_| used);
    }
}

#[inline(always)]
pub(crate) fn mr_put_back() {
    // This is -1: only the sum over all CPUs means anything.
    count!(MrsInUse, u64::MAX);
}

/// The contents of the file.
pub(crate) struct Stats;

impl debugfs::Writer for Stats {
    fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ALL.iter().try_for_each(|&(counter, name)| {
            // SAFETY: The slot exists.
            let sum = unsafe { bindings::rs_counter_sum(counter as usize) };
            // A gauge dips below zero if a sum sees an MR's return and misses its taking.
            writeln!(f, "{name} {}", (sum as i64).max(0))
        })?;
        writeln!(f, "qp_mrs_peak {}", QP_MRS_PEAK.load(Relaxed))?;
        writeln!(f, "cache_size {}", BlockCache::bytes())
    }
}
