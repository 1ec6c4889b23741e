// SPDX-License-Identifier: GPL-2.0

//! The MRs through which the peer may reach a buffer, and what is known of their keys.

use super::{
    chain::Chain,
    queues::{Pool, Queues},
    quiescence::Quiescence,
    region::{Access, Region},
};
use crate::{
    bindings,
    mr_pool::{MappedList, MrLease, MrPool},
    observe::trace::{self, Invalidation},
    prelude::*,
    sys::alloc::Table,
};

struct Key {
    /// Borrows from the connection's [`Queues`], not for ever.
    mr: MrLease<'static>,
    rkey: u32,
    /// Whether the peer may be using it, for all that has been proved.
    needs_invalidation: bool,
}

/// Empty while its operation is no registration.
#[derive(Default)]
pub(super) struct Keys {
    keys: Table<Key>,
    access: Option<Access>,
    /// The number of the Send that the REG_MRs went ahead of.
    posted_with: Option<u64>,
    /// Whether the owner has given the registration up.
    pub(super) ending: bool,
}

impl Keys {
    /// Loads `list` into MRs, each with a new key. `None` if the pool has too few.
    ///
    /// # Safety
    ///
    /// The set must be empty. Even after a failure, [`Self::release`] must be called before
    /// `queues` is dropped or the list unmapped.
    pub(super) unsafe fn load(
        &mut self,
        queues: &Queues,
        mut list: MappedList<'_>,
        access: Access,
    ) -> Result<Option<KVec<Region>>> {
        // SAFETY: The leases end in `release`, which the caller calls while `queues` lives.
        let pool: MrPool<'static> =
            unsafe { core::mem::transmute(queues.pool(Pool::Registrations)) };
        let count = list.count_mrs(queues.registration_depth)?;
        let mut regions = KVec::with_capacity(count, GFP_KERNEL | __GFP_NOWARN)?;
        self.keys.reserve(count, GFP_KERNEL)?;
        for _ in 0..count {
            let Some(mr) = pool.get() else {
                return Ok(None);
            };
            self.keys.push_within_capacity(Key {
                mr,
                rkey: 0,
                needs_invalidation: false,
            })?;
        }
        // Only now, or a caller that has to wait would run through the 256 keys of an MR.
        for key in &mut self.keys {
            // SAFETY: An MR comes back to this pool only once no access through it can be under way.
            let loaded = unsafe { list.load(&key.mr, queues.registration_depth)? };
            key.rkey = loaded.rkey;
            regions.push_within_capacity(Region {
                addr: loaded.address,
                key: loaded.rkey,
                len: loaded.len,
            })?;
        }
        (self.access, self.posted_with, self.ending) = (Some(access), None, false);
        Ok(Some(regions))
    }

    pub(super) fn len(&self) -> u32 {
        self.keys.len() as u32
    }

    /// `None` if the set is empty.
    pub(super) fn quiescence(&self, queues: &Queues) -> Option<Quiescence> {
        Some(Quiescence::of(queues.limits.driver, self.access?))
    }

    /// Adds the REG_MRs to `chain`, ahead of the Send with the number `send`.
    pub(super) fn register(&mut self, chain: &mut Chain, send: u64) -> Result {
        let access = match self.access.ok_or(EINVAL)? {
            Access::Read => bindings::IB_ACCESS_REMOTE_READ,
            Access::Write => bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_LOCAL_WRITE,
        };
        self.posted_with = Some(send);
        self.keys.iter_mut().try_for_each(|key| {
            key.needs_invalidation = true;
            trace::register(&key.mr, access);
            chain.register(&key.mr, key.rkey, access)
        })
    }

    /// Adds a LOCAL_INV for each key that needs one to `chain`, and returns their number.
    pub(super) fn invalidate(&self, chain: &mut Chain) -> Result<u32> {
        let mut valid = self.keys.iter().filter(|key| key.needs_invalidation);
        valid.try_fold(0, |count, key| {
            trace::invalidate(&key.mr, Invalidation::Local);
            chain.invalidate(key.rkey).map(|()| count + 1)
        })
    }

    /// Takes note that the peer invalidated `rkey`, when the Sends up to the number `sent` had
    /// completed. Returns whether the key is one of these.
    pub(super) fn invalidated_by_peer(&mut self, queues: &Queues, rkey: u32, sent: u64) -> bool {
        // Any earlier, a peer that guessed the key could have come before the REG_MR.
        let is_proof = self.posted_with.is_some_and(|send| send <= sent)
            && self
                .quiescence(queues)
                .is_some_and(|needs| !needs.local_invalidation);
        let mut valid = self.keys.iter_mut().filter(|key| key.needs_invalidation);
        let Some(key) = valid.find(|key| key.rkey == rkey) else {
            return false;
        };
        trace::invalidate(&key.mr, Invalidation::ByPeer);
        key.needs_invalidation = !is_proof;
        true
    }

    /// Gives the MRs that only a LOCAL_INV has ended to [`Queues::retired`]. Returns their number.
    pub(super) fn retire(&mut self, queues: &Queues) -> u32 {
        let (before, mut index) = (self.len(), self.keys.len());
        while let Some(previous) = index.checked_sub(1) {
            index = previous;
            if let Some(Ok(key)) = self.keys[index]
                .needs_invalidation
                .then(|| self.keys.remove(index))
            {
                // SAFETY: The lease was ours, and both pools are of one QP.
                drop(unsafe { MrLease::from_raw(queues.retired(), key.mr.into_raw()) });
            }
        }
        before - self.len()
    }

    /// Returns the MRs to their pool, and leaves the set empty.
    ///
    /// # Safety
    ///
    /// No access through them may be possible or under way, or the QP must be drained for good.
    #[inline]
    pub(super) unsafe fn release(&mut self) {
        if !self.keys.is_empty() {
            self.keys.clear();
        }
        self.access = None;
    }
}
