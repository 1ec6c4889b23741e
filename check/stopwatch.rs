// SPDX-License-Identifier: GPL-2.0

//! Measures a stretch of the current task's work.

use kernel::{
    prelude::*,
    time::{Instant, Monotonic},
};

pub(crate) struct Stopwatch {
    switches: usize,
    start: Instant<Monotonic>,
}

fn context_switches() -> usize {
    let task = current!().as_ptr();
    // SAFETY: The current task is valid, and the scheduler writes the count only while it stops.
    let voluntary = unsafe { (&raw const (*task).nvcsw).read_volatile() };
    // SAFETY: The same holds for this count.
    voluntary.wrapping_add(unsafe { (&raw const (*task).nivcsw).read_volatile() })
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self {
            switches: context_switches(),
            start: Instant::now(),
        }
    }

    pub(crate) fn elapsed_ns(&self) -> i64 {
        self.start.elapsed().as_nanos()
    }

    /// The same, unless another task has had the CPU meanwhile. The scheduler's own sum of a
    /// task's time is too coarse, since it moves only at ticks and switches.
    pub(crate) fn cpu_ns(&self) -> Option<i64> {
        Some(self.elapsed_ns()).filter(|_| context_switches() == self.switches)
    }
}
