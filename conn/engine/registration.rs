// SPDX-License-Identifier: GPL-2.0

//! The engine's steps for a registration, from its MRs to the proof that access has ended.

use super::{operation::Holder, qp::PoolKind, transfer::MrCount, Engine};
use crate::{
    conn::{
        batch::{Access, Region},
        buffer::{Buffer, Frozen},
    },
    prelude::*,
    sys::alloc::NoIo,
    verbs::Direction,
};
use core::mem;

/// What a registration shows to the peer. Shared bytes can only be read.
pub(crate) enum Exposure<'a> {
    Owned(&'a mut Buffer, Access),
    Shared(&'a Frozen),
}

impl Engine {
    /// Takes an owned buffer only if it returns the index of an operation.
    pub(crate) fn register(
        &mut self,
        memory: Exposure<'_>,
        in_turn: bool,
    ) -> Result<Option<(usize, KVec<Region>)>> {
        if let Some(qp) = &self.qp {
            match &memory {
                Exposure::Owned(buffer, _) => buffer.contents().use_on(&qp.domain.kept.0),
                Exposure::Shared(frozen) => frozen.contents().use_on(&qp.domain.kept.0),
            };
        }
        let (index, regions) = match memory {
            Exposure::Owned(buffer, access) => {
                // SAFETY: The buffer goes into the operation below.
                let loaded = unsafe { self.load(|| buffer.chunks(), None, access, in_turn)? };
                let Some(regions) = loaded else {
                    return Ok(None);
                };
                (self.operations.start(buffer, 0, Holder::Handle)?, regions)
            }
            Exposure::Shared(frozen) => {
                let (chunks, source) = (|| frozen.chunks(), Some(frozen));
                // SAFETY: The chunks are those of the source, and the peer only reads them.
                let loaded = unsafe { self.load(chunks, source, Access::Read, in_turn)? };
                let Some(regions) = loaded else {
                    return Ok(None);
                };
                (
                    self.operations
                        .start(&mut Buffer::default(), 0, Holder::Handle)?,
                    regions,
                )
            }
        };
        self.registrations.live.push_within_capacity(index)?;
        self.registrations.unposted += 1;
        Ok(Some((index, regions)))
    }

    /// Maps the chunks and loads them into MRs, in the vacant place of the table of operations.
    ///
    /// # Safety
    ///
    /// If this returns regions, the operation must be started at once, with the buffer of the
    /// chunks. Or else they must be those of `source`, and `access` be [`Access::Read`].
    #[inline(always)]
    unsafe fn load<'a, I: Iterator<Item = &'a [u8]>>(
        &mut self,
        chunks: impl Fn() -> I,
        source: Option<&Frozen>,
        access: Access,
        in_turn: bool,
    ) -> Result<Option<KVec<Region>>> {
        const POOL: PoolKind = PoolKind::Registrations;
        let is_open = self.is_open();
        let qp = self.qp.as_deref().filter(|_| is_open).ok_or(ENOTCONN)?;
        let _no_io = NoIo::enter();
        qp.limits.require_fast_registration()?;
        let (mut mrs, mut count) = (MrCount::default(), 0);
        for chunk in chunks() {
            mrs.add(chunk, qp.registration_depth);
            count += 1;
        }
        if mrs.total == 0 {
            return Err(EINVAL);
        }
        let free_mrs = self.pools[POOL as usize].free();
        if mrs.total > free_mrs || !in_turn || !self.operations.has_room(0) {
            return self.await_room(POOL, mrs.total);
        }

        self.registrations.live.reserve(1, GFP_KERNEL)?;
        let resources = self.operations.vacancy()?;
        source.map_or(Ok(()), |source| resources.hold(source))?;
        let direction = match access {
            Access::Read => Direction::Write,
            Access::Write => Direction::Read,
        };
        let pages = &mut resources.pages;
        // SAFETY: The device outlives every operation. This one keeps the chunks, or is undone.
        let mapped = unsafe { pages.map(qp.domain.pd.device(), count, chunks(), direction) };
        // SAFETY: The keys are idle, and are released before the pages or the QP go.
        let loaded = mapped.and_then(|()| unsafe { resources.keys.load(qp, pages, access) });
        let Ok(Some(regions)) = loaded else {
            // SAFETY: Nothing was posted.
            unsafe { resources.undo(qp) };
            // Bounce buffers can cut the pages up for more MRs than were counted.
            return loaded.and_then(|_| self.await_room(POOL, free_mrs.saturating_add(1)));
        };
        self.pools[POOL as usize].take(resources.keys.len());
        Ok(Some(regions))
    }

    /// Ends a registration, in the send queue entries that are set aside for its MRs. Does nothing
    /// to any other operation.
    pub(crate) fn invalidate(&mut self, index: usize) {
        let (Some(_), Some(resources)) = (&self.qp, self.operations.resources(index)) else {
            return;
        };
        let (keys, all) = (&mut resources.keys, &mut self.registrations);
        if keys.len() == 0 || mem::replace(&mut keys.ending, true) {
            return;
        }
        all.unposted -= usize::from(all.live[all.live.len() - all.unposted..].contains(&index));
        self.chain.clear();
        let posted = match keys.invalidate(&mut self.chain) {
            // SAFETY: Each key was never posted, or the peer's invalidation of it was proof.
            Ok(0) => return unsafe { self.finish(index) },
            // Teardown will end it.
            Ok(_) if self.fault.is_some() => return,
            Ok(count) => {
                self.usage.invalidated_locally += u64::from(count);
                // SAFETY: There is no transfer, and the chain names only this operation's MRs.
                unsafe { self.post(index) }
            }
            Err(error) => Err(error),
        };
        posted.unwrap_or_else(|error| self.abandon(index, error));
    }

    /// Returns whether the key was the peer's to invalidate.
    pub(super) fn invalidated_by_peer(&mut self, key: u32) -> bool {
        let sent = self.registrations.sends_completed;
        let known = self.registrations.live.iter().any(|&index| {
            let resources = self.operations.resources(index);
            resources.is_some_and(|resources| resources.keys.invalidated_by_peer(key, sent))
        });
        self.usage.invalidated_by_peer += u64::from(known);
        known
    }

    /// How many registrations wait for the worker, and whether a new one needs a grace period.
    pub(crate) fn quiescing(&mut self) -> (usize, bool) {
        let all = &mut self.registrations;
        (all.quiescing.len(), mem::take(&mut all.needs_grace_period))
    }

    /// # Safety
    ///
    /// `count` must be from [`Self::quiescing`]. Since that call the retired MRs must have been
    /// destroyed, and a grace period have passed if it asked for one.
    pub(crate) unsafe fn finish_quiescing(&mut self, count: usize) {
        for _ in 0..count {
            if let Ok(index) = self.registrations.quiescing.remove(0) {
                // SAFETY: Its LOCAL_INVs had succeeded when it was counted, and the caller has
                // done the rest of what the driver needs.
                unsafe { self.finish(index) };
            }
        }
    }
}
