// SPDX-License-Identifier: GPL-2.0

//! A buffer that the peer may reach, through one MR for each stretch without a hole.

use super::{
    chain::Chain,
    mapping::MappedPages,
    queues::{Pool, Queues},
    Access, Buffer, Region,
};
use crate::{
    bindings,
    mr_pool::{MrLease, MrPool},
    observe::trace::{self, Invalidation},
    prelude::*,
    verbs::Direction,
};
use kernel::sync::Arc;

struct Window {
    /// Borrows from [`Exposure::queues`], not for ever.
    mr: MrLease<'static>,
    key: u32,
    /// Unless there is proof that it is not, or that it never will be.
    may_be_valid: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The REG_MRs wait for the next Send.
    Unposted,
    /// They were posted, and their Send has not completed.
    Registering,
    Registered,
}

/// # Invariants
///
/// `windows` is empty unless `queues` holds the pool of its leases, and is dropped first.
pub(super) struct Exposure {
    windows: KVec<Window>,
    queues: Option<Arc<Queues>>,
    _pages: MappedPages,
    access: Access,
    pub(super) phase: Phase,
    /// Whether the owner has given the registration up.
    pub(super) ending: bool,
}

pub(super) enum Outcome {
    Ready(Exposure, KVec<Region>),
    /// The buffer takes `needed` MRs, of which the pool lacks `missing`.
    Short {
        needed: usize,
        missing: usize,
    },
}

impl Exposure {
    /// Maps the buffer and loads it into MRs, each with a new key.
    ///
    /// # Safety
    ///
    /// The buffer must be neither used nor dropped before the result is.
    pub(super) unsafe fn prepare(
        queues: &Arc<Queues>,
        buffer: &mut Buffer,
        access: Access,
    ) -> Result<Outcome> {
        let direction = match access {
            Access::Read => Direction::Write,
            Access::Write => Direction::Read,
        };
        // SAFETY: The caller leaves the buffer to us.
        let mut pages = unsafe { MappedPages::new(&queues.domain, buffer, direction)? };
        let mut ranges = pages.ranges();
        let depth = queues.registration_depth.max(1);
        let needed = ranges.count_mrs(depth)?;

        // SAFETY: The leases are dropped in this function, or end up beside `queues`.
        let pool: MrPool<'static> =
            unsafe { core::mem::transmute(queues.pool(Pool::Registrations)) };
        let mut windows = KVec::with_capacity(needed, GFP_KERNEL)?;
        let mut regions = KVec::with_capacity(needed, GFP_KERNEL)?;
        for missing in (1..=needed).rev() {
            let Some(mr) = pool.get() else {
                return Ok(Outcome::Short { needed, missing });
            };
            windows.push_within_capacity(Window {
                mr,
                key: 0,
                may_be_valid: false,
            })?;
        }
        // Only now, or a caller that has to wait would run through the 256 keys of an MR.
        for window in windows.iter_mut() {
            // SAFETY: An MR comes back to this pool only invalid.
            let loaded = unsafe { ranges.load(&window.mr, depth)? };
            let region = Region {
                addr: loaded.address,
                key: loaded.rkey,
                len: loaded.len,
            };
            window.key = region.key;
            regions.push_within_capacity(region)?;
        }
        // INVARIANT: The leases are from `queues`.
        let exposure = Self {
            windows,
            queues: Some(queues.clone()),
            _pages: pages,
            access,
            phase: Phase::Unposted,
            ending: false,
        };
        Ok(Outcome::Ready(exposure, regions))
    }

    /// Adds the REG_MRs to `chain`, and returns their number.
    pub(super) fn register(&mut self, chain: &mut Chain) -> Result<usize> {
        let access = match self.access {
            Access::Read => bindings::IB_ACCESS_REMOTE_READ,
            Access::Write => bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_LOCAL_WRITE,
        };
        self.phase = Phase::Registering;
        for window in self.windows.iter_mut() {
            window.may_be_valid = true;
            trace::register(&window.mr, access);
            chain.register(&window.mr, window.key, access)?;
        }
        Ok(self.windows.len())
    }

    /// Adds a LOCAL_INV for each key that needs one to `chain`, and returns their number.
    pub(super) fn invalidate(&self, chain: &mut Chain) -> Result<usize> {
        let mut valid = self.windows.iter().filter(|window| window.may_be_valid);
        valid.try_fold(0, |count, window| {
            trace::invalidate(&window.mr, Invalidation::Local);
            chain.invalidate(window.key).map(|()| count + 1)
        })
    }

    /// Takes note that the peer invalidated `key`. Returns whether the key is one of these.
    pub(super) fn invalidated_by_peer(&mut self, key: u32) -> bool {
        let mut valid = self.windows.iter_mut().filter(|window| window.may_be_valid);
        let Some(window) = valid.find(|window| window.key == key) else {
            return false;
        };
        trace::invalidate(&window.mr, Invalidation::ByPeer);
        // Any earlier, a peer that guessed the key could have come before the REG_MR.
        window.may_be_valid = self.phase != Phase::Registered;
        true
    }

    /// Returns the MRs to their pool, whatever their state.
    ///
    /// # Safety
    ///
    /// The QP must be drained for good.
    pub(super) unsafe fn release_mrs(&mut self) {
        self.windows.clear();
        self.queues = None;
    }
}
