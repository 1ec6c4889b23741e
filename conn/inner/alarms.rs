// SPDX-License-Identifier: GPL-2.0

//! The times that a connection waits for. They share one timer, which is set for the earliest.

use kernel::time::{Delta, Instant, Monotonic};

#[derive(Clone, Copy)]
pub(crate) enum Alarm {
    /// The protocol's own timer.
    Protocol,
    /// The time-out of a close that waits for delivery.
    Close,
    /// The next look for idle MRs.
    Shrink,
}

pub(super) struct Alarms {
    epoch: Instant<Monotonic>,
    /// Nanoseconds since `epoch`, since adding to an `Instant` can overflow.
    times: [Option<i64>; 3],
}

impl Alarms {
    pub(super) fn new() -> Self {
        Self {
            epoch: Instant::now(),
            times: [None; 3],
        }
    }

    fn now(&self) -> i64 {
        self.epoch.elapsed().as_nanos()
    }

    pub(super) fn set(&mut self, alarm: Alarm, after: Option<Delta>) {
        self.times[alarm as usize] = after.map(|after| self.now().saturating_add(after.as_nanos()));
    }

    pub(super) fn is_set(&self, alarm: Alarm) -> bool {
        self.times[alarm as usize].is_some()
    }

    /// Clears the alarm if its time has come, and says so.
    pub(super) fn take_if_due(&mut self, alarm: Alarm) -> bool {
        let now = self.now();
        self.times[alarm as usize]
            .take_if(|time| *time <= now)
            .is_some()
    }

    pub(super) fn until_next(&self) -> Option<Delta> {
        let next = self.times.iter().flatten().min()?;
        Some(Delta::from_nanos(next.saturating_sub(self.now()).max(0)))
    }
}
