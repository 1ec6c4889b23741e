// SPDX-License-Identifier: GPL-2.0

//! The half of the engine that posts.
//!
//! A method that returns `Ok(None)` started nothing, and is worth calling again once there is more
//! room. It looks for room before it builds anything, so an operation is built and counted once.
//! `in_turn` is false for a thread that others are waiting ahead of.

use super::{
    buffer::Buffer,
    engine::Engine,
    limits::Cost,
    message::Message,
    operations::Holder,
    queues::{Pool, Queues},
    region::{Access, Region},
    submission::Submission,
    transfer::MrCount,
    work::Work,
};
use crate::{
    bindings::{self, ib_wr_opcode},
    prelude::*,
    rw::WRS_PER_MR,
    sys::alloc::NoIo,
    verbs::Direction,
};

impl Engine {
    /// Runs a step that may allocate. Reclaim may need this connection to write, so it starts no I/O.
    #[inline(always)]
    fn while_open<T>(&mut self, step: impl FnOnce(&mut Self, &Queues) -> Result<T>) -> Result<T> {
        if self.fault.is_some() || self.peer_answers_reads.is_none() {
            return Err(ENOTCONN);
        }
        let _no_io = NoIo::enter();
        self.with_queues(step).unwrap_or(Err(ENOTCONN))
    }

    fn has_mrs(&mut self, pool: Pool, count: u32) -> Result<bool> {
        let pool = &mut self.pools[pool as usize];
        let enough = pool.has(count)?;
        self.needs_worker |= !enough && pool.shortfall() > 0;
        Ok(enough)
    }

    fn wait_for_more_mrs<T>(&mut self, pool: Pool) -> Result<Option<T>> {
        let count = self.pools[pool as usize].free().saturating_add(1);
        self.has_mrs(pool, count).map(|_| None)
    }

    /// Starts a transfer, a message or both, and returns the operation's index.
    ///
    /// A post that the device refuses counts as started, since a part of the chain may be running.
    #[inline(always)]
    pub(super) fn submit(
        &mut self,
        submission: &mut Submission<'_>,
        holder: Holder,
        in_turn: bool,
    ) -> Result<Option<usize>> {
        self.while_open(
            #[inline(always)]
            |engine, queues| engine.submit_to(queues, submission, holder, in_turn),
        )
    }

    #[inline(always)]
    fn submit_to(
        &mut self,
        queues: &Queues,
        submission: &mut Submission<'_>,
        holder: Holder,
        in_turn: bool,
    ) -> Result<Option<usize>> {
        let last = submission.check(queues)?;
        let (mut cost, mut parts) = (Cost::default(), 0);
        if let Some((direction, _)) = submission.transfer {
            if direction == Direction::Read && self.peer_answers_reads != Some(true) {
                return Err(EOPNOTSUPP);
            }
            cost = submission.cut(queues, &mut self.layout)?;
            parts = self.layout.parts();
        }
        let (size, own) = (self.operations.queue_size, u32::from(last.is_some()));
        if parts.max((WRS_PER_MR * cost.mrs) as usize) + own as usize > size as usize {
            return Err(E2BIG);
        }
        // Adjacent pages can make it fit even if the estimate does not.
        let estimate = cost.wrs.saturating_add(own).min(size);
        if !(self.has_mrs(Pool::Transfers, cost.mrs)?
            && in_turn
            && self.operations.has_room(estimate))
        {
            return Ok(None);
        }

        self.chain.clear();
        let work = self.operations.vacancy(queues)?;
        let built = match submission.transfer {
            // SAFETY: The work is idle. The memory goes into the operation, or the work is undone.
            Some((direction, _)) => unsafe { work.transfer.init(queues, &self.layout, direction) },
            None => Ok(0),
        };
        let built = built.and_then(|wrs| {
            // SAFETY: The work is idle but for its transfer.
            unsafe { work.gather(submission, &mut self.chain)? };
            Ok(wrs.saturating_add(own))
        });
        work.transfer_mrs = cost.mrs;
        let wrs = match built {
            Ok(wrs) if self.operations.has_room(wrs) => wrs,
            refused => {
                // SAFETY: Nothing was posted.
                unsafe { undo(self.operations.vacancy(queues)?, queues) };
                return match refused {
                    Ok(wrs) if wrs > size => Err(E2BIG),
                    Ok(_) => Ok(None),
                    // Bounce buffers can cut the pages up for more MRs than were set aside.
                    Err(EAGAIN | E2BIG) => self.wait_for_more_mrs(Pool::Transfers),
                    Err(error) => Err(error),
                };
            }
        };
        self.pools[Pool::Transfers as usize].take(cost.mrs);
        let index = self.operations.start(&mut submission.buffer, wrs, holder)?;
        let ended = last.map_or(Ok(()), |last| self.end_chain(index, last, submission));
        // SAFETY: The operation holds all that the chain names, the REG_MRs aside, whose own
        // operations end only after this Send or a later request.
        let posted = ended.and_then(|()| unsafe { self.post(queues, index) });
        self.check_post(index, posted);
        match holder {
            // There is no other way to tell.
            Holder::Nobody => posted.map(|()| Some(index)),
            _ => Ok(Some(index)),
        }
    }

    /// Adds the message to the chain, behind the REG_MRs that wait for one.
    fn end_chain(
        &mut self,
        index: usize,
        (opcode, word): (ib_wr_opcode, u32),
        submission: &Submission<'_>,
    ) -> Result {
        let (direction, regions) = submission.transfer.unzip();
        let request = self
            .chain
            .message(opcode, word, direction == Some(Direction::Read));
        if opcode == bindings::IB_WR_RDMA_WRITE_WITH_IMM {
            // It has no bytes, but some devices check the key all the same.
            let region = regions.and_then(|all| all.iter().find(|region| region.len > 0));
            (request.remote_addr, request.rkey) =
                region.map(|to| (to.addr, to.key)).ok_or(EINVAL)?;
            return Ok(());
        }
        self.sends_posted += 1;
        self.operations.work(index).ok_or(EINVAL)?.send = Some(self.sends_posted);
        let first = self.registrations.len() - core::mem::take(&mut self.unposted);
        for &registration in &self.registrations[first..] {
            let keys = &mut self.operations.work(registration).ok_or(EINVAL)?.keys;
            keys.register(&mut self.chain, self.sends_posted)?;
            self.usage.registered += u64::from(keys.len());
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The MRs and the memory that the chain names must be of operations that do not end before it.
    #[inline(always)]
    unsafe fn post(&mut self, queues: &Queues, index: usize) -> Result {
        let work = self.operations.work(index).ok_or(EINVAL)?;
        // SAFETY: The operation ends only with its last request, or after `check_post` has
        // quarantined it, with the QP. The caller vouches for the others.
        unsafe { self.chain.post(queues, index, &mut work.transfer) }
    }

    /// A failed post may have left a part of the chain running, which only teardown can stop.
    #[inline]
    fn check_post(&mut self, index: usize, result: Result) {
        if let Err(error) = result {
            self.operations.fail(index, error);
            self.fault.get_or_insert(error);
        }
    }

    /// Takes the buffer only if it returns the index of an operation.
    pub(super) fn register(
        &mut self,
        buffer: &mut Buffer,
        access: Access,
        in_turn: bool,
    ) -> Result<Option<(usize, KVec<Region>)>> {
        self.while_open(|engine, queues| engine.register_with(queues, buffer, access, in_turn))
    }

    fn register_with(
        &mut self,
        queues: &Queues,
        buffer: &mut Buffer,
        access: Access,
        in_turn: bool,
    ) -> Result<Option<(usize, KVec<Region>)>> {
        queues.limits.require_fast_registration()?;
        let mut mrs = MrCount::new(queues.registration_depth);
        buffer.chunks().for_each(|chunk| mrs.add(chunk));
        if mrs.total == 0 {
            return Err(EINVAL);
        }
        if !(self.has_mrs(Pool::Registrations, mrs.total)?
            && in_turn
            && self.operations.has_room(0))
        {
            return Ok(None);
        }

        self.registrations.reserve(1, GFP_KERNEL)?;
        let work = self.operations.vacancy(queues)?;
        let direction = match access {
            Access::Read => Direction::Write,
            Access::Write => Direction::Read,
        };
        let (device, chunks) = (queues.domain.device(), buffer.chunks());
        // SAFETY: The work is idle. The buffer goes into the operation, or the work is undone.
        let loaded = unsafe {
            let mapped = work.pages.map(device, chunks.len(), chunks, direction);
            mapped.and_then(|()| work.keys.load(queues, work.pages.for_loading(), access))
        };
        let Ok(Some(regions)) = loaded else {
            // SAFETY: Nothing was posted.
            unsafe { undo(work, queues) };
            // Bounce buffers can cut the pages up for more MRs than were counted.
            return loaded.and_then(|_| self.wait_for_more_mrs(Pool::Registrations));
        };
        self.pools[Pool::Registrations as usize].take(work.keys.len());
        let index = self.operations.start(buffer, 0, Holder::Handle)?;
        self.registrations.push_within_capacity(index)?;
        self.unposted += 1;
        Ok(Some((index, regions)))
    }

    /// Ends a registration, in the send queue entries that are set aside for its MRs. Does nothing
    /// to any other operation.
    pub(super) fn invalidate(&mut self, index: usize) {
        self.with_queues(|engine, queues| engine.invalidate_in(queues, index));
    }

    fn invalidate_in(&mut self, queues: &Queues, index: usize) {
        let Some(work) = self.operations.work(index) else {
            return;
        };
        if work.keys.len() == 0 || core::mem::replace(&mut work.keys.ending, true) {
            return;
        }
        let first_unposted = self.registrations.len() - self.unposted;
        self.unposted -= usize::from(self.registrations[first_unposted..].contains(&index));
        self.chain.clear();
        let posted = match work.keys.invalidate(&mut self.chain) {
            // SAFETY: Each key was never posted, or the peer's invalidation of it was proof.
            Ok(0) => return unsafe { self.finish(queues, index) },
            // Teardown will end it.
            Ok(_) if self.fault.is_some() => Ok(()),
            Ok(count) => {
                self.usage.invalidated_locally += u64::from(count);
                // SAFETY: The chain names only the MRs of this operation.
                unsafe { self.post(queues, index) }
            }
            Err(error) => Err(error),
        };
        self.check_post(index, posted);
    }

    /// Copies the oldest message, and posts its receive again.
    pub(super) fn receive(&mut self) -> Result<Option<Message>> {
        let _no_io = NoIo::enter();
        let Some((message, index)) = self.receives.copy_oldest()? else {
            return self.ended.map_or(Ok(None), |_| Err(ENOTCONN));
        };
        // SAFETY: The entry's message was just taken.
        unsafe { self.post_receive(index) };
        Ok(Some(message))
    }

    /// # Safety
    ///
    /// Call at most once for each message that is taken from the ring, with its entry.
    pub(super) unsafe fn post_receive(&mut self, index: usize) {
        if let (Some(queues), None) = (&self.queues, self.fault) {
            // SAFETY: The ring was filled for these queues. Taking the message left its entry
            // without an arrival, and it has not been posted since.
            self.fault = unsafe { self.receives.post(queues, index) }.err();
        }
    }
}

/// # Safety
///
/// The work must not have been posted since it was last idle.
unsafe fn undo(work: &mut Work, queues: &Queues) {
    // SAFETY: The device has never seen it.
    unsafe {
        work.release_mrs(queues);
        work.unmap();
    }
}
