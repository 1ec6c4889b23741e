// SPDX-License-Identifier: GPL-2.0

//! The size of a pool. Callers ask for more MRs, and the connection's worker allocates them.

use super::queues::{Pool, Queues};
use crate::prelude::*;
use core::ops::RangeInclusive;

pub(super) struct Growth {
    pub(super) size: u32,
    pub(super) max: u32,
    wanted: u32,
    /// Why the pool last failed to grow, until a caller has been told.
    failure: Option<Error>,
}

impl Growth {
    /// Allocates the first MRs. Sleeps.
    pub(super) fn start(queues: &Queues, pool: Pool, sizes: &RangeInclusive<u32>) -> Result<Self> {
        let (size, max) = (*sizes.start(), *sizes.end());
        queues.grow(pool, size)?;
        Ok(Self {
            size,
            max,
            wanted: size,
            failure: None,
        })
    }

    pub(super) fn is_full_grown(&self) -> bool {
        self.size == self.max
    }

    /// Asks for `count` more MRs, or as many as the maximum allows.
    pub(super) fn ask_for(&mut self, count: usize) -> Result {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        let room = self.max - self.size;
        let more = u32::try_from(count).unwrap_or(room).max(1).min(room);
        self.wanted = self.wanted.max(self.size + more);
        Ok(())
    }

    pub(super) fn shortfall(&self) -> u32 {
        self.wanted - self.size
    }

    /// Records an attempt to make up a shortfall of `count`.
    pub(super) fn record(&mut self, count: u32, result: Result) {
        self.failure = result.err();
        match result {
            Ok(()) => self.size += count,
            Err(_) => self.wanted = self.size,
        }
    }
}
