// SPDX-License-Identifier: GPL-2.0

//! One time-out across several waits.

use crate::{bindings, prelude::*};
use kernel::{
    sync::{
        lock::{Backend, Guard},
        CondVar, CondVarTimeoutResult,
    },
    time::{Delta, Jiffies, NSEC_PER_SEC},
};

const NANOS_PER_JIFFY: u64 = NSEC_PER_SEC as u64 / bindings::HZ as u64;

/// In jiffies, which are what the scheduler takes, and cost far less to read than a clock.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Jiffies,
    timeout: Jiffies,
}

fn now() -> Jiffies {
    // SAFETY: The variable is always there, and is written a word at a time.
    unsafe { (&raw const bindings::jiffies).read_volatile() }
}

impl Deadline {
    pub(super) fn after(timeout: Delta) -> Self {
        let timeout = match u64::try_from(timeout.as_nanos()) {
            // One more, since the present jiffy may be nearly over.
            Ok(nanos @ 1..) => (nanos.div_ceil(NANOS_PER_JIFFY) + 1).min(i32::MAX as u64),
            _ => 0,
        };
        Self {
            start: now(),
            timeout: timeout as Jiffies,
        }
    }

    pub(super) fn jiffies_left(self) -> Jiffies {
        self.timeout.saturating_sub(now().wrapping_sub(self.start))
    }

    pub(super) fn left(self) -> Delta {
        Delta::from_nanos((self.jiffies_left() as u64 * NANOS_PER_JIFFY) as i64)
    }

    /// At most what the kernel takes for a finite time.
    pub(super) fn millis_left(self) -> u32 {
        self.left().as_millis().min(i32::MAX.into()) as u32
    }

    /// Sleeps once. Fails with `ETIMEDOUT` if no time is left, and with `EINTR` on a signal.
    pub(super) fn wait<T, B: Backend>(self, on: &CondVar, guard: &mut Guard<'_, T, B>) -> Result {
        match self.jiffies_left() {
            0 => Err(ETIMEDOUT),
            jiffies => match on.wait_interruptible_timeout(guard, jiffies) {
                CondVarTimeoutResult::Signal { .. } => Err(EINTR),
                _ => Ok(()),
            },
        }
    }
}
