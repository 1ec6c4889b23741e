// SPDX-License-Identifier: GPL-2.0

//! The MRs through which the peer may reach a buffer, and what is known of their keys.

use super::qp::{OwnedQp, PoolKind};
use crate::{
    bindings,
    conn::batch::{Access, Region},
    mr_pool::{MappedList, MrLease, MrPool},
    observe::trace::{self, Invalidation},
    prelude::*,
    sys::alloc::Table,
    verbs::{driver::Quiescence, mapped::MappedPages, wr::WrChain},
};

struct LoadedMr {
    /// Borrows from the connection's [`OwnedQp`], not for ever.
    mr: MrLease<'static>,
    rkey: u32,
    /// Whether the peer may be using it, for all that has been proved.
    needs_invalidation: bool,
}

/// Empty while its operation is no registration.
#[derive(Default)]
pub(crate) struct Keys {
    keys: Table<LoadedMr>,
    /// The `IB_ACCESS_*` flags.
    access: u32,
    /// `Some` for a registration, even once its MRs are retired.
    pub(crate) quiescence: Option<Quiescence>,
    /// The number of the Send that the REG_MRs went ahead of.
    posted_with: Option<u64>,
    /// Whether the owner has given the registration up.
    pub(crate) ending: bool,
}

impl Keys {
    /// Loads `pages` into MRs, each with a new key. `None` if the pool has too few.
    ///
    /// # Safety
    ///
    /// The set must be empty. Even after a failure, [`Self::release`] must be called before `qp` is
    /// dropped or `pages` unmapped.
    pub(crate) unsafe fn load(
        &mut self,
        qp: &OwnedQp,
        pages: &mut MappedPages,
        access: Access,
    ) -> Result<Option<KVec<Region>>> {
        let (first, entries) = pages.as_raw();
        // SAFETY: That many entries are mapped, and the borrow keeps others away.
        let mut list = unsafe { MappedList::from_raw(first, entries) };
        // SAFETY: The leases end in `release`, which the caller calls while `qp` lives.
        let pool: MrPool<'static> =
            unsafe { core::mem::transmute(qp.pool(PoolKind::Registrations)) };
        let count = list.count_mrs(qp.registration_depth)?;
        let mut regions = KVec::with_capacity(count, GFP_KERNEL | __GFP_NOWARN)?;
        self.keys.reserve(count, GFP_KERNEL)?;
        for _ in 0..count {
            let Some(mr) = pool.get() else {
                return Ok(None);
            };
            self.keys.push_within_capacity(LoadedMr {
                mr,
                rkey: 0,
                needs_invalidation: false,
            })?;
        }
        // Only now, or a caller that has to wait would run through the 256 keys of an MR.
        for key in &mut self.keys {
            // SAFETY: An MR comes back to this pool only once no access through it can be under way.
            let loaded = unsafe { list.load(&key.mr, qp.registration_depth)? };
            key.rkey = loaded.rkey;
            regions.push_within_capacity(Region {
                addr: loaded.address,
                key: loaded.rkey,
                len: loaded.len,
            })?;
        }
        self.access = match access {
            Access::Read => bindings::IB_ACCESS_REMOTE_READ,
            Access::Write => bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_LOCAL_WRITE,
        };
        self.quiescence = Some(qp.limits.driver.quiescence(access == Access::Write));
        (self.posted_with, self.ending) = (None, false);
        Ok(Some(regions))
    }

    pub(crate) fn len(&self) -> u32 {
        self.keys.len() as u32
    }

    /// Adds the REG_MRs to `chain`, ahead of the Send with the number `send`.
    pub(crate) fn register(&mut self, chain: &mut WrChain, send: u64) -> Result {
        self.posted_with = Some(send);
        self.keys.iter_mut().try_for_each(|key| {
            key.needs_invalidation = true;
            trace::register(&key.mr, self.access);
            chain.register(&key.mr, key.rkey, self.access)
        })
    }

    /// Adds a LOCAL_INV for each key that needs one to `chain`, and returns their number.
    pub(crate) fn invalidate(&self, chain: &mut WrChain) -> Result<u32> {
        let mut valid = self.keys.iter().filter(|key| key.needs_invalidation);
        valid.try_fold(0, |count, key| {
            trace::invalidate(&key.mr, Invalidation::Local);
            chain.invalidate(&key.mr, key.rkey).map(|()| count + 1)
        })
    }

    /// Takes note that the peer invalidated `rkey`, when the Sends up to the number `sent` had
    /// completed. Returns whether the key is one of these.
    pub(crate) fn invalidated_by_peer(&mut self, rkey: u32, sent: u64) -> bool {
        // Any earlier, a peer that guessed the key could have come before the REG_MR.
        let is_proof = self.posted_with.is_some_and(|send| send <= sent)
            && self.quiescence.is_some_and(|needs| !needs.local_inv);
        let mut valid = self.keys.iter_mut().filter(|key| key.needs_invalidation);
        let Some(key) = valid.find(|key| key.rkey == rkey) else {
            return false;
        };
        trace::invalidate(&key.mr, Invalidation::ByPeer);
        key.needs_invalidation = !is_proof;
        true
    }

    /// Gives the MRs that only a LOCAL_INV has ended to [`OwnedQp::retired`]. Returns their number.
    pub(crate) fn retire(&mut self, qp: &OwnedQp) -> u32 {
        let before = self.len();
        for index in (0..self.keys.len()).rev() {
            let is_retired = self.keys[index].needs_invalidation;
            if let Some(Ok(key)) = is_retired.then(|| self.keys.remove(index)) {
                // SAFETY: The keys were loaded from this QP's pool.
                unsafe { qp.retire(key.mr) };
            }
        }
        before - self.len()
    }

    /// Returns the MRs to their pool, and leaves the set empty.
    ///
    /// # Safety
    ///
    /// No access through them may be possible or under way, or the QP must be drained for good.
    #[inline(always)]
    pub(crate) unsafe fn release(&mut self) {
        self.keys.clear();
        self.quiescence = None;
    }
}
