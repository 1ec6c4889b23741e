// SPDX-License-Identifier: GPL-2.0

//! What is counted, for each device.

pub(crate) use super::counters::Counter;
use super::{counters::Counters, devices};
use crate::{prelude::*, verbs::Device};

/// Adds one, or an amount, to a device's [`Counter`]. Safe in any context.
macro_rules! count {
    ($device:expr, $counter:ident) => {
        $crate::observe::devices::counters($device)
            .step::<{ $crate::observe::stats::Counter::$counter as usize }, 1>()
    };
    ($device:expr, $counter:ident, $amount:expr) => {
        $crate::observe::devices::counters($device)
            .add::<{ $crate::observe::stats::Counter::$counter as usize }>($amount)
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
    pub(crate) fn count(self, device: &Device, bytes: u32) {
        let (counters, bytes) = (devices::counters(device), bytes.into());
        macro_rules! both {
            ($contexts:ident, $bytes:ident) => {
                counters.add_pair::<{ Counter::$contexts as usize }, { Counter::$bytes as usize }>(
                    bytes,
                )
            };
        }
        match self {
            Self::Single => both!(SingleContexts, SingleBytes),
            Self::Multi => both!(MultiContexts, MultiBytes),
            Self::Mr => both!(MrContexts, MrBytes),
            Self::Signature => both!(SignatureContexts, SignatureBytes),
        }
    }
}

/// The counters of a device's pools, looked up once for all that one call counts.
#[derive(Clone, Copy)]
pub(crate) struct PoolCounters(Counters);

impl PoolCounters {
    #[inline(always)]
    pub(crate) fn of(device: &Device) -> Self {
        Self(devices::counters(device))
    }

    /// Counts an MR that left its pool, after which its QP has `used` out.
    #[inline(always)]
    pub(crate) fn taken(self, used: c_int, by_context: bool) {
        self.0.step::<{ Counter::MrsInUse as usize }, 1>();
        if !by_context {
            self.0.step::<{ Counter::PoolGets as usize }, 1>();
        }
        self.0.raise_peak(used as u32);
    }

    #[inline(always)]
    pub(crate) fn put_back(self) {
        self.0.step::<{ Counter::MrsInUse as usize }, -1>();
    }
}
