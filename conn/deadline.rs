// SPDX-License-Identifier: GPL-2.0

//! One time-out across several waits.

use crate::{compat::SpinLockIrqGuard, prelude::*};
use kernel::{
    sync::{CondVar, CondVarTimeoutResult},
    time::{msecs_to_jiffies, Delta, Instant, Monotonic},
};

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant<Monotonic>,
    timeout: Delta,
}

impl Deadline {
    pub(super) fn after(timeout: Delta) -> Self {
        Self {
            start: Instant::now(),
            timeout: timeout.max(Delta::ZERO),
        }
    }

    pub(super) fn left(self) -> Delta {
        (self.timeout - self.start.elapsed()).max(Delta::ZERO)
    }

    /// Rounded up, and at most what the kernel takes for a finite time.
    pub(super) fn millis_left(self) -> u32 {
        let millis = self.left().as_nanos().unsigned_abs().div_ceil(1_000_000);
        millis.min(i32::MAX as u64) as u32
    }

    /// Sleeps once. Fails with `ETIMEDOUT` if no time is left, and with `EINTR` on a signal.
    pub(super) fn wait<T>(self, changed: &CondVar, guard: &mut SpinLockIrqGuard<'_, T>) -> Result {
        let jiffies = match self.millis_left() {
            0 => return Err(ETIMEDOUT),
            millis => msecs_to_jiffies(millis),
        };
        match changed.wait_interruptible_timeout(guard, jiffies) {
            CondVarTimeoutResult::Signal { .. } => Err(EINTR),
            _ => Ok(()),
        }
    }
}
