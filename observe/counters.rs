// SPDX-License-Identifier: GPL-2.0

//! A set of per-CPU counters. Changing one is safe in any context.
//!
//! On x86-64 a change is one instruction of assembly, which saves a context 14 to 35 instructions
//! over a call of C.

use crate::{bindings, prelude::*};
use core::ptr;

macro_rules! counters {
    ($($variant:ident => $name:literal,)*) => {
        /// docs/operating.md says what each one counts.
        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($variant,)*
        }

        pub(super) const ALL: &[(Counter, &str)] = &[$((Counter::$variant, $name),)*];
    };
}

// Each strategy's bytes follow its contexts, for `Counters::add_pair`.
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

/// The slot of the most MRs that any one QP has had out. A peak of the total would take a word that
/// every CPU writes on every I/O.
const PEAK: usize = ALL.len();

static_assert!(PEAK < bindings::RS_COUNTER_SLOTS as usize);

/// Expands to `$assembly` where `gs` selects this CPU's data, and to `$call` elsewhere.
macro_rules! on_x86_or {
    ($assembly:block, $call:block) => {{
        #[cfg(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_UML)))]
        $assembly
        #[cfg(not(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_UML))))]
        $call
    }};
}

/// # Invariants
///
/// It is the per-CPU address of a set, which stays allocated while this value is in use.
#[derive(Clone, Copy)]
pub(crate) struct Counters(usize);

impl Counters {
    /// Those that belong to no device that exists.
    pub(super) fn of_no_device() -> Self {
        // SAFETY: It only returns an address.
        Self(unsafe { bindings::rs_counters_static() }.expose_provenance())
    }

    /// # Safety
    ///
    /// `address` must be from [`Self::address`], of a set that outlives every use of the result.
    #[inline(always)]
    pub(super) unsafe fn from_address(address: usize) -> Self {
        Self(address)
    }

    pub(super) fn address(self) -> usize {
        self.0
    }

    fn as_raw(self) -> *mut u64 {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// A gauge falls by a wrapped amount: only its sum over all CPUs means anything.
    #[inline(always)]
    pub(crate) fn add<const SLOT: usize>(self, amount: u64) {
        const { assert!(SLOT < PEAK) };
        on_x86_or!(
            {
                // SAFETY: The slot is inside the set, to which Rust holds no reference. No
                // interrupt can split one instruction.
                unsafe {
                    core::arch::asm!(
                        "add qword ptr gs:[{set} + 8 * {slot}], {amount}",
                        set = in(reg) self.0,
                        slot = const SLOT,
                        amount = in(reg) amount,
                        options(nostack),
                    );
                }
            },
            {
                // SAFETY: The slot is inside the set.
                unsafe { bindings::rs_counter_add(self.as_raw(), SLOT, amount) };
            }
        )
    }

    /// Like [`Self::add`] for a constant, which then needs no register.
    #[inline(always)]
    pub(crate) fn step<const SLOT: usize, const BY: i32>(self) {
        const { assert!(SLOT < PEAK) };
        on_x86_or!(
            {
                // SAFETY: The slot is inside the set, to which Rust holds no reference. No
                // interrupt can split one instruction.
                unsafe {
                    core::arch::asm!(
                        "add qword ptr gs:[{set} + 8 * {slot}], {by}",
                        set = in(reg) self.0,
                        slot = const SLOT,
                        by = const BY,
                        options(nostack),
                    );
                }
            },
            { self.add::<SLOT>(i64::from(BY) as u64) }
        )
    }

    /// Adds one to a strategy's `CONTEXTS`, and `bytes` to its `BYTES`.
    #[inline(always)]
    pub(super) fn add_pair<const CONTEXTS: usize, const BYTES: usize>(self, bytes: u64) {
        const { assert!(BYTES == CONTEXTS + 1 && BYTES < PEAK) };
        on_x86_or!(
            {
                self.step::<CONTEXTS, 1>();
                self.add::<BYTES>(bytes);
            },
            {
                // SAFETY: Both slots are inside the set.
                unsafe { bindings::rs_counter_add_pair(self.as_raw(), CONTEXTS, bytes) };
            }
        )
    }

    /// Notes that a QP has `used` MRs out.
    #[inline(always)]
    pub(super) fn raise_peak(self, used: u32) {
        #[cfg(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_UML)))]
        {
            let peak: u32;
            // SAFETY: This reads the lower half of a slot inside the set.
            unsafe {
                core::arch::asm!(
                    "mov {peak:e}, dword ptr gs:[{set} + 8 * {slot}]",
                    set = in(reg) self.0,
                    slot = const PEAK,
                    peak = lateout(reg) peak,
                    options(nostack, readonly, preserves_flags),
                );
            }
            if used <= peak {
                return;
            }
            crate::sys::cold();
        }
        // SAFETY: The slot is inside the set.
        unsafe { bindings::rs_counter_raise(self.as_raw(), PEAK, used.into()) };
    }

    /// The sum over all CPUs, which wraps.
    pub(super) fn sum(self, counter: Counter) -> u64 {
        // SAFETY: Every counter's slot is inside the set.
        unsafe { bindings::rs_counter_sum(self.as_raw(), counter as usize) }
    }

    pub(super) fn peak(self) -> u32 {
        // SAFETY: The slot is inside the set.
        unsafe { bindings::rs_counter_max(self.as_raw(), PEAK) as u32 }
    }

    /// Sets these to zero, and adds what they had to `others`.
    pub(super) fn move_to(self, others: Self) {
        for &(counter, _) in ALL {
            let sum = self.sum(counter);
            for (set, amount) in [(self, sum.wrapping_neg()), (others, sum)] {
                // SAFETY: Every counter's slot is inside each set.
                unsafe { bindings::rs_counter_add(set.as_raw(), counter as usize, amount) };
            }
        }
        others.raise_peak(self.peak());
        // SAFETY: The slot is inside the set.
        unsafe { bindings::rs_counter_clear(self.as_raw(), PEAK) };
    }
}

/// Owns a set.
pub(super) struct OwnedCounters(Counters);

impl OwnedCounters {
    /// Sleeps.
    pub(super) fn new() -> Result<Self> {
        // SAFETY: It only allocates.
        match unsafe { bindings::rs_counters_alloc() }.expose_provenance() {
            0 => Err(ENOMEM),
            address => Ok(Self(Counters(address))),
        }
    }

    /// # Safety
    ///
    /// The result must not be used once this is dropped.
    pub(super) unsafe fn get(&self) -> Counters {
        self.0
    }
}

impl Drop for OwnedCounters {
    fn drop(&mut self) {
        // SAFETY: The set is ours, and `get` requires that no copy is still in use.
        unsafe { bindings::rs_counters_free(self.0.as_raw()) };
    }
}
