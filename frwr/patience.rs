// SPDX-License-Identifier: GPL-2.0

//! How long to wait for a reply. The time-out is for a server that is silent, not for a slow one.

use crate::link::Answer;
use kernel::time::{Delta, Instant, Monotonic};
use rdma_rw_rs::prelude::*;

/// A quiet server is probed this many times in a time-out.
const PROBES: i64 = 4;
/// A server that answers nothing but probes for this many time-outs has lost the call.
const LOST_AFTER: i64 = 4;
/// A server that closes this many connections without a reply is not merely away.
const MANY_DROPS: u32 = 3;

pub(crate) struct Patience {
    timeout: Delta,
    /// When the server last answered anything, and when that was last a call.
    heard: Instant<Monotonic>,
    served: Instant<Monotonic>,
    drops: u32,
}

impl Patience {
    pub(crate) fn new(timeout: Delta) -> Self {
        let now = Instant::now();
        Self {
            timeout,
            heard: now,
            served: now,
            drops: 0,
        }
    }

    pub(crate) fn note_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Call => *self = Self::new(self.timeout),
            Answer::Probe => self.heard = Instant::now(),
        }
    }

    pub(crate) fn note_drop(&mut self) {
        self.drops = self.drops.saturating_add(1);
    }

    /// Not above zero if a probe is due.
    pub(crate) fn until_probe(&self) -> Delta {
        Delta::from_micros(self.timeout.as_micros_ceil() / PROBES) - self.heard.elapsed()
    }

    /// The time that is left, if any. A COMMIT may take as long as the server shows life.
    pub(crate) fn left(&self, for_commit: bool) -> Result<Delta> {
        let keeps_dropping = self.drops >= MANY_DROPS;
        let mut left = self.timeout - self.heard.elapsed();
        if !for_commit || keeps_dropping {
            left = left.min(self.timeout * LOST_AFTER - self.served.elapsed());
        }
        match (left > Delta::ZERO, keeps_dropping) {
            (true, _) => Ok(left),
            (false, true) => Err(ECONNRESET),
            (false, false) => Err(ETIMEDOUT),
        }
    }
}
