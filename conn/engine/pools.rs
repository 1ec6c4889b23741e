// SPDX-License-Identifier: GPL-2.0

//! The sizes of a connection's two pools. Operations ask for more MRs, and the connection's worker
//! allocates them, and frees those that have been idle.

use crate::prelude::*;

#[derive(Default)]
pub(crate) struct PoolSize {
    pub(crate) size: u32,
    /// The size once the worker has caught up.
    wanted: u32,
    min: u32,
    max: u32,
    pub(crate) in_use: u32,
    /// The most that were in use or asked for since the last [`Self::shrink`].
    peak: u32,
    /// Why the pool last failed to grow, until an operation has been told.
    failure: Option<Error>,
}

impl PoolSize {
    pub(crate) fn new(size: u32, max: u32) -> Self {
        Self {
            size,
            wanted: size,
            min: size,
            max,
            ..Self::default()
        }
    }

    /// Asks for as many of `count` MRs as are missing and allowed. Fails with `E2BIG` if the pool
    /// can never have that many.
    pub(crate) fn request(&mut self, count: u32) -> Result {
        if count > self.max {
            return Err(E2BIG);
        }
        let needed = self.in_use.saturating_add(count);
        self.peak = self.peak.max(needed);
        if count > self.free() {
            self.failure.take().map_or(Ok(()), Err)?;
            self.wanted = needed.clamp(self.wanted, self.max);
        }
        Ok(())
    }

    pub(crate) fn free(&self) -> u32 {
        self.size.saturating_sub(self.in_use)
    }

    /// There must be `count` free MRs.
    #[inline]
    pub(crate) fn take(&mut self, count: u32) {
        self.in_use += count;
        self.peak = self.peak.max(self.in_use);
    }

    /// Takes note that `count` MRs will be destroyed instead of coming back, and are to be replaced.
    pub(crate) fn retire(&mut self, count: u32) {
        self.in_use -= count;
        self.size -= count;
    }

    pub(crate) fn shortfall(&self) -> u32 {
        self.wanted - self.size
    }

    /// Records an attempt to make up a shortfall of `count`.
    pub(crate) fn record(&mut self, count: u32, result: Result) {
        self.failure = result.err();
        match result {
            Ok(()) => self.size += count,
            Err(_) => self.wanted = self.size,
        }
    }

    pub(crate) fn has_grown(&self) -> bool {
        self.size > self.min
    }

    /// Offers `remove` the number of MRs that nothing has needed since the last call. It returns
    /// how many it took out of the pool.
    pub(crate) fn shrink(&mut self, remove: impl FnOnce(u32) -> u32) {
        let needed = core::mem::replace(&mut self.peak, self.in_use).max(self.min);
        let removed = remove(self.size.saturating_sub(needed));
        self.size -= removed;
        self.wanted -= removed;
    }
}
