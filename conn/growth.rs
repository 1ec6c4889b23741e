// SPDX-License-Identifier: GPL-2.0

//! The size of a pool. Operations ask for more MRs, and the connection's worker allocates them.

use super::queues::{Pool, Queues};
use crate::prelude::*;
use core::ops::RangeInclusive;

#[derive(Default)]
pub(super) struct Growth {
    pub(super) size: u32,
    /// The size once the worker has caught up.
    wanted: u32,
    max: u32,
    in_use: u32,
    /// Why the pool last failed to grow, until an operation has been told.
    failure: Option<Error>,
}

impl Growth {
    /// Allocates the first MRs. Sleeps.
    pub(super) fn start(queues: &Queues, pool: Pool, sizes: &RangeInclusive<u32>) -> Result<Self> {
        let (size, max) = (*sizes.start(), *sizes.end());
        queues.grow(pool, size)?;
        Ok(Self {
            size,
            wanted: size,
            max,
            ..Self::default()
        })
    }

    /// Whether `count` MRs are free. If not, asks for as many as are missing and allowed. Fails
    /// with `E2BIG` if the pool can never have that many.
    pub(super) fn has(&mut self, count: u32) -> Result<bool> {
        if count <= self.free() {
            return Ok(true);
        }
        if count > self.max {
            return Err(E2BIG);
        }
        self.failure.take().map_or(Ok(()), Err)?;
        self.wanted = self
            .in_use
            .saturating_add(count)
            .clamp(self.wanted, self.max);
        Ok(false)
    }

    pub(super) fn free(&self) -> u32 {
        self.size.saturating_sub(self.in_use)
    }

    pub(super) fn take(&mut self, count: u32) {
        self.in_use += count;
    }

    pub(super) fn give_back(&mut self, count: u32) {
        self.in_use -= count;
    }

    /// Takes note that `count` MRs will be destroyed instead of coming back, and are to be replaced.
    pub(super) fn retire(&mut self, count: u32) {
        self.give_back(count);
        self.size -= count;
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
