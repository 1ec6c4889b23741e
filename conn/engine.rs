// SPDX-License-Identifier: GPL-2.0

//! A connection's state machine: it posts, and handles completions.
//!
//! It runs under the connection's mutex, and never waits. Posting holds the mutex too, so a
//! completion that comes before its post has returned is simply handled afterwards.
//!
//! A method that returns `Ok(None)` started nothing, and is worth calling again once there is more
//! room. It looks for room before it builds anything, so an operation is built and counted once.
//! `in_turn` is false for a thread that others are waiting ahead of. Reclaim may need this
//! connection to write, so no allocation starts I/O.
//!
//! The steps of [`Engine::submit`] and [`Engine::finish`] are inlined, or skipped if they have
//! nothing to do. A plain message, which needs none of them, goes by [`Engine::send_at_once`].

mod close;
mod events;
mod keys;
mod message;
mod operation;
mod pools;
mod qp;
mod receive;
mod registration;
mod transfer;

pub(crate) use close::Close;
pub(crate) use events::Event;
pub(crate) use operation::{Holder, Outcome};
pub(crate) use qp::{OwnedQp, PoolKind};
pub use receive::{Message, Received};
pub(crate) use registration::Exposure;
pub use transfer::Cost;

use super::{
    batch::Submission,
    buffer::Frozen,
    config::{Config, Limits},
    wait::{FifoWaiters, Waiters},
};
use crate::{
    observe::{connections::During, failures},
    prelude::*,
    rw::WRS_PER_MR,
    sys::alloc::{NoIo, Table},
    verbs::{
        cm::CmId,
        cq::{Completion, CqHandler, Tag, FLUSHED},
        driver::Transport,
        wr::{self, SendKind, WrChain},
        Direction,
    },
};
use core::mem;
use events::{EventCount, RoomWait};
use kernel::sync::Arc;
use operation::Operations;
use pools::PoolSize;
use receive::ReceiveRing;
use transfer::TransferLayout;

/// A connection's counters.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// The size of the pool for READs and WRITEs.
    pub transfer_mrs: u32,
    /// The size of the pool for registrations.
    pub registration_mrs: u32,
    /// REG_MRs posted for registrations.
    pub registered: u64,
    /// LOCAL_INVs posted for registrations.
    pub invalidated_locally: u64,
    /// Keys that the peer invalidated.
    pub invalidated_by_peer: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peer {
    NotConnected,
    AnswersReads,
    AnswersNoReads,
}

/// Whether teardown has released all memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ended {
    NotYet,
    Idle,
    /// A message or a transfer was still in flight.
    CutOff,
}

/// The operations that are registrations, by their indices.
#[derive(Default)]
struct Registrations {
    /// Oldest first.
    live: Table<usize>,
    /// How many of the newest wait for a Send.
    unposted: usize,
    /// Those that are invalidated, and wait for the worker to prove their end.
    quiescing: Table<usize>,
    needs_grace_period: bool,
    sends_posted: u64,
    sends_completed: u64,
}

/// # Invariants
///
/// `qp` keeps the device and the CQ, which holds the engine's owner. Teardown keeps both from
/// [`Engine::release_qp`] until [`Engine::release_memory`], so no mapping is dropped before that.
pub(crate) struct Engine {
    /// `None` before the start, and once the QP is drained.
    pub(crate) qp: Option<Arc<OwnedQp>>,
    pub(crate) peer: Peer,
    /// Why nothing more may be posted.
    pub(crate) fault: Option<Error>,
    pub(crate) close: Close,
    pub(crate) ended: Ended,
    pub(crate) operations: Operations,
    pub(crate) pools: [PoolSize; 2],
    receives: ReceiveRing,
    registrations: Registrations,
    chain: WrChain,
    layout: TransferLayout,
    pub(crate) usage: Usage,
    /// Threads that wait to post, and to register. Neither kind holds the other up.
    pub(crate) lines: [FifoWaiters; 2],
    pub(crate) receivers: Waiters,
    pub(crate) flushers: Waiters,
    /// Teardown, while a callback is running.
    pub(crate) after_callback: Waiters,
    room: RoomWait,
    /// `Some` while the timer is due, with the events that came before it.
    pub(crate) ahead_of_timer: Option<EventCount>,
    /// This side has ended the connection, so its protocol is to hear no more messages.
    pub(crate) has_hung_up: bool,
    /// There is slow work to do, or a new fault to tear the connection down for.
    pub(crate) needs_worker: bool,
}

// Its life.
impl Engine {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            qp: None,
            peer: Peer::NotConnected,
            fault: None,
            close: Close::NotAsked,
            ended: Ended::NotYet,
            operations: Operations::default(),
            pools: Default::default(),
            receives: ReceiveRing::default(),
            registrations: Registrations::default(),
            chain: WrChain::default(),
            layout: TransferLayout::default(),
            usage: Usage::default(),
            lines: [FifoWaiters::new()?, FifoWaiters::new()?],
            receivers: Waiters::new()?,
            flushers: Waiters::new()?,
            after_callback: Waiters::new()?,
            room: RoomWait::NotWanted,
            ahead_of_timer: None,
            has_hung_up: false,
            needs_worker: false,
        })
    }

    /// Creates the QP and the pools, and posts the receives. Returns how many operations there can
    /// be at a time. Call once, or again after the release of a QP that never connected. Sleeps.
    pub(crate) fn start(
        &mut self,
        cm: &Arc<CmId>,
        handler: Arc<dyn CqHandler>,
        config: &Config<'_>,
        limits: Limits,
        has_callbacks: bool,
    ) -> Result<usize> {
        let mrs = *config.registration_mrs.end() as usize;
        let operations = config.send_queue as usize + mrs;
        let indices = operations.max(config.receives as usize);
        let qp = OwnedQp::new(cm, handler, config, limits, indices)?;
        self.ended = Ended::NotYet;
        self.operations = Operations::new(operations, config.send_queue);
        self.chain = WrChain::new(mrs, limits.send_sges as usize)?;
        self.registrations.quiescing = Table::with_capacity(operations, GFP_KERNEL)?;
        let pooled = limits.mr_depth > 0 && limits.policy(config.force_mr).uses_mrs();
        let transfers = pooled.then_some((PoolKind::Transfers, &config.transfer_mrs));
        let registrations = Some((PoolKind::Registrations, &config.registration_mrs));
        for (pool, sizes) in [transfers, registrations].into_iter().flatten() {
            qp.grow(pool, *sizes.start())?;
            self.pools[pool as usize] = PoolSize::new(*sizes.start(), *sizes.end());
        }
        self.pools_changed();
        let qp = self.qp.insert(qp);
        // SAFETY: By the type invariant, the ring stays until the QP is destroyed.
        unsafe { self.receives.fill(qp, config, has_callbacks)? };
        Ok(operations)
    }

    /// Call after an attempt to grow a pool, even one that failed.
    pub(crate) fn pools_changed(&mut self) {
        let [transfers, registrations] = self.pools.each_ref().map(|pool| pool.size);
        self.usage.transfer_mrs = self.usage.transfer_mrs.max(transfers);
        self.usage.registration_mrs = self.usage.registration_mrs.max(registrations);
        self.announce_room(true);
    }

    /// Retires the MRs that nothing has needed since the last call.
    pub(crate) fn shrink_pools(&mut self) {
        let Some(qp) = &self.qp else { return };
        for pool in [PoolKind::Transfers, PoolKind::Registrations] {
            self.pools[pool as usize].shrink(|count| qp.retire_free(pool, count));
        }
        [self.usage.transfer_mrs, self.usage.registration_mrs] =
            self.pools.each_ref().map(|pool| pool.size);
    }

    #[inline]
    fn is_open(&self) -> bool {
        self.fault.is_none() && self.peer != Peer::NotConnected && self.close == Close::NotAsked
    }

    /// Stops all posting. The first error stays.
    pub(crate) fn fail(&mut self, error: Error) {
        self.needs_worker |= self.fault.is_none();
        self.fault.get_or_insert(error);
    }

    /// Returns every MR, to be destroyed with its pool, and lets go of the QP.
    ///
    /// # Safety
    ///
    /// The QP must be drained for good.
    pub(crate) unsafe fn release_qp(&mut self) {
        if let Some(qp) = self.qp.take() {
            for resources in self.operations.running() {
                // SAFETY: The QP is drained for good.
                unsafe { resources.release_mrs(&qp) };
            }
        }
    }

    /// Unmaps what is left, and lets the holders have their buffers.
    ///
    /// # Safety
    ///
    /// [`Self::release_qp`] must have run, and the device still exist. Unless `leak` is set, the QP
    /// must be destroyed.
    pub(crate) unsafe fn release_memory(&mut self, leak: bool) {
        let quiescing = mem::take(&mut self.registrations.quiescing);
        for index in quiescing.into_iter().filter(|_| !leak) {
            // SAFETY: The QP is destroyed, which is all that the invalidation still lacked.
            unsafe { self.operations.end(index) };
        }
        // SAFETY: The QP is destroyed unless `leak` is set.
        unsafe { self.receives.release(leak) };
        let is_idle = self.operations.is_queue_empty();
        self.ended = if is_idle { Ended::Idle } else { Ended::CutOff };
        // SAFETY: The QP is destroyed unless `leak` is set, and the MRs are released.
        unsafe { self.operations.end_all(leak) };
        self.receivers.wake_all();
        self.flushers.wake_all();
    }
}

/// Checks all that does not depend on the connection's state. Returns the request that ends the
/// chain, unless the transfer ends it.
#[inline(always)]
fn check(submission: &Submission<'_>, qp: &OwnedQp) -> Result<Option<SendKind>> {
    let (message, payload) = (submission.message, submission.payload);
    let sources = submission.sources.iter().map(Frozen::len);
    let len = sources.fold(submission.buffer.len(), usize::saturating_add);
    if message.is_some_and(|bytes| bytes.len() > qp.max_message) || len > qp.max_transfer {
        return Err(EMSGSIZE);
    }
    let pages = || payload.iter().flat_map(Frozen::chunks);
    if !payload.is_empty() && pages().nth(qp.limits.payload_pages as usize).is_some() {
        return Err(E2BIG);
    }
    let sends = message.is_some() || !payload.is_empty();
    let transfer = submission.transfer;
    let kind = match (submission.invalidate, submission.immediate, transfer) {
        (Some(key), None, _) => {
            qp.limits.require_fast_registration()?;
            SendKind::Invalidate(key)
        }
        (None, Some(_), _) if qp.limits.transport == Transport::Iwarp => return Err(EOPNOTSUPP),
        (None, Some(data), Some((Direction::Write, regions))) if !sends => {
            // It has no bytes, but some devices check the key all the same.
            let region = regions.iter().find(|region| region.len > 0);
            SendKind::WriteImmediate(data, region.map_or((0, 0), |to| (to.addr, to.key)))
        }
        (None, Some(data), _) => SendKind::Immediate(data),
        (None, None, _) if sends => SendKind::Plain,
        (None, None, Some(_)) => return Ok(None),
        (None, None, None) | (Some(_), Some(_), _) => return Err(EINVAL),
    };
    Ok(Some(kind))
}

// From a submission to its outcome.
impl Engine {
    /// Starts a transfer, a message or both, and returns the operation's index.
    ///
    /// A post that the device refuses counts as started, since a part of the chain may be running.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        submission: &mut Submission<'_>,
        holder: Holder,
        in_turn: bool,
    ) -> Result<Option<usize>> {
        const POOL: PoolKind = PoolKind::Transfers;
        let is_open = self.is_open();
        let qp = self.qp.as_deref().filter(|_| is_open).ok_or(ENOTCONN)?;
        let _no_io = NoIo::enter();
        let last = check(submission, qp)?;
        let (mut cost, mut parts, layout) = (Cost::default(), 0, &mut self.layout);
        if let Some((direction, regions)) = submission.transfer {
            if direction == Direction::Read && self.peer != Peer::AnswersReads {
                return Err(EOPNOTSUPP);
            }
            cost = layout.cut(qp, submission, regions, direction)?;
            parts = layout.parts.len();
        }
        let (size, own) = (self.operations.queue_size, u32::from(last.is_some()));
        if parts.max((WRS_PER_MR * cost.mrs) as usize) + own as usize > size as usize {
            return Err(E2BIG);
        }
        // Adjacent pages can make it fit even if the estimate does not.
        let estimate = cost.wrs.saturating_add(own).min(size);
        let free_mrs = self.pools[POOL as usize].free();
        if cost.mrs > free_mrs || !in_turn || !self.operations.has_room(estimate) {
            return self.await_room(POOL, cost.mrs);
        }

        self.chain.clear();
        let resources = self.operations.vacancy()?;
        // SAFETY: They are idle, and the buffer goes into the operation unless this is undone.
        let built = unsafe { resources.build(qp, submission, layout, &mut self.chain) };
        resources.transfer_mrs = cost.mrs;
        let wrs = match built.map(|wrs| wrs.saturating_add(own)) {
            Ok(wrs) if self.operations.has_room(wrs) => wrs,
            refused => {
                // SAFETY: Nothing was posted.
                unsafe { self.operations.vacancy()?.undo(qp) };
                return match refused {
                    Ok(wrs) if wrs > size => Err(E2BIG),
                    Ok(_) => Ok(None),
                    // Bounce buffers can cut the pages up for more MRs than were set aside.
                    Err(EAGAIN | E2BIG) => self.await_room(POOL, free_mrs.saturating_add(1)),
                    Err(error) => Err(error),
                };
            }
        };
        self.pools[POOL as usize].take(cost.mrs);
        let index = self.operations.start(&mut submission.buffer, wrs, holder)?;
        let after_read = matches!(submission.transfer, Some((Direction::Read, _)));
        let mut posted = last.map_or(Ok(()), |kind| self.end_chain(index, kind, after_read));
        if posted.is_ok() {
            // SAFETY: The operation holds all that the chain names, the REG_MRs aside, whose own
            // operations end only after this Send or a later request.
            posted = unsafe { self.post(index) };
        }
        posted.or_else(|error| self.refused(index, error, holder))?;
        Ok(Some(index))
    }

    /// Like [`Self::submit`], for a protocol. It is not inlined, so the engine stays in the library.
    pub(crate) fn submit_now(&mut self, submission: &mut Submission<'_>, holder: Holder) -> Result {
        let plain = submission.plain_message();
        if let Some(sent) = plain.and_then(|bytes| self.send_at_once(bytes, holder)) {
            return sent;
        }
        let index = self.submit(submission, holder, true)?;
        index.map(drop).ok_or_else(|| self.want_room())
    }

    /// Abandons an operation whose post failed. Returns the error if no outcome will tell of it.
    #[cold]
    fn refused(&mut self, index: usize, error: Error, holder: Holder) -> Result {
        self.abandon(index, error);
        match holder {
            Holder::Nobody => Err(error),
            _ => Ok(()),
        }
    }

    /// Turns an operation away for now, and has the pool grow if it lacks `mrs` free MRs.
    fn await_room<T>(&mut self, pool: PoolKind, mrs: u32) -> Result<Option<T>> {
        let pool = &mut self.pools[pool as usize];
        pool.request(mrs)?;
        self.needs_worker |= mrs > pool.free() && pool.shortfall() > 0;
        Ok(None)
    }

    /// Ends the chain with the message, behind the REG_MRs that wait for a Send.
    fn end_chain(&mut self, index: usize, kind: SendKind, after_read: bool) -> Result {
        self.chain.end_with(kind, after_read);
        if let SendKind::WriteImmediate(..) = kind {
            return Ok(());
        }
        let all = &mut self.registrations;
        all.sends_posted += 1;
        self.operations.resources(index).ok_or(EINVAL)?.send = Some(all.sends_posted);
        for &registration in &all.live[all.live.len() - mem::take(&mut all.unposted)..] {
            let keys = &mut self.operations.resources(registration).ok_or(EINVAL)?.keys;
            keys.register(&mut self.chain, all.sends_posted)?;
            self.usage.registered += u64::from(keys.len());
        }
        Ok(())
    }

    /// Posts the operation's transfer and then the chain. If that fails, call [`Self::abandon`].
    ///
    /// # Safety
    ///
    /// The transfer must not have been posted. The MRs and the memory that the chain names must be
    /// of operations that do not end before it.
    #[inline(always)]
    unsafe fn post(&mut self, index: usize) -> Result {
        let qp = self.qp.as_deref().ok_or(EINVAL)?;
        let transfer = &mut self.operations.resources(index).ok_or(EINVAL)?.transfer;
        let cq = &qp.domain.cq;
        let (last, others) = (cq.cqe(Tag::Last, index), cq.cqe(Tag::Unsignalled, index));
        // SAFETY: It is posted below. If that fails, its MRs are never used again.
        let first = unsafe { transfer.arm(last, self.chain.link(last)) };
        // SAFETY: The operation ends only with its last request or, once it is abandoned, with the
        // QP. The caller vouches for the others.
        let posted = unsafe { wr::post_chain(qp.as_qp(), first, others) };
        posted.inspect_err(|&error| transfer.post_failed(qp.as_qp(), error))
    }

    /// A failed post may have left a part of the chain running, which only teardown can stop.
    fn abandon(&mut self, index: usize, error: Error) {
        self.operations.fail(index, error);
        self.fail(error);
    }

    /// # Safety
    ///
    /// The completion must come from the connection's CQ, in order and once.
    #[inline(always)]
    pub(crate) unsafe fn complete(&mut self, completion: Completion) {
        let index = completion.index;
        match (completion.tag, completion.status) {
            _ if self.qp.is_none() => {}
            (Tag::Last, Ok(())) => {
                let was_full = self.operations.is_full();
                // SAFETY: The last request has succeeded.
                match unsafe { self.operations.end_message(index) } {
                    Some(send) => {
                        self.registrations.sends_completed = send;
                        self.operation_ended(was_full);
                    }
                    // SAFETY: The last request has succeeded.
                    None => unsafe { self.complete_chain(index) },
                }
            }
            (Tag::Receive, Ok(())) => {
                let key = completion.arrival.invalidated;
                if key.is_some_and(|key| !self.invalidated_by_peer(key)) {
                    return self.fail(EPROTO);
                }
                // SAFETY: The receive has succeeded.
                unsafe { self.receives.complete(index, completion.arrival) };
                self.receivers.wake_one();
            }
            (tag, Err(error)) => self.complete_with_error(tag, index, error),
            (Tag::Confirmation, Ok(())) => self.finish_close(),
            (Tag::Unsignalled, Ok(())) => {}
        }
    }

    #[cold]
    fn complete_with_error(&mut self, tag: Tag, index: usize, error: Error) {
        if let Tag::Unsignalled | Tag::Last = tag {
            self.operations.fail(index, error);
        }
        if let Some(qp) = self.qp.as_deref().filter(|_| error != FLUSHED) {
            failures::in_request(qp.as_qp(), During::Completion, error);
        }
    }

    /// # Safety
    ///
    /// The operation's last request must have succeeded.
    unsafe fn complete_chain(&mut self, index: usize) {
        let (Some(qp), Some(resources)) = (&self.qp, self.operations.resources(index)) else {
            return;
        };
        let (all, keys) = (&mut self.registrations, &mut resources.keys);
        all.sends_completed = resources.send.unwrap_or(all.sends_completed);
        let needs = keys.quiescence.unwrap_or_default();
        if !needs.new_mr && !needs.grace_period {
            // SAFETY: Requests run in order, but for READs, which end a chain or are fenced. An
            // iWARP READ ends with the invalidation of its sink, by what also places the bytes. A
            // registration's LOCAL_INVs are proof on this device.
            return unsafe { self.finish(index) };
        }
        if needs.new_mr {
            self.pools[PoolKind::Registrations as usize].retire(keys.retire(qp));
        }
        // There is room for every operation.
        let _ = all.quiescing.push_within_capacity(index);
        all.needs_grace_period |= needs.grace_period;
        self.needs_worker = true;
    }

    /// Ends an operation with success, unless it has failed.
    ///
    /// # Safety
    ///
    /// The device must be done with it, and no access through its keys possible or under way.
    #[inline]
    unsafe fn finish(&mut self, index: usize) {
        let was_full = self.operations.is_full();
        let (Some(qp), Some(resources)) = (&self.qp, self.operations.resources(index)) else {
            return;
        };
        let was_registration = resources.keys.quiescence.is_some();
        self.pools[PoolKind::Transfers as usize].in_use -= resources.transfer_mrs;
        if was_registration {
            self.pools[PoolKind::Registrations as usize].in_use -= resources.keys.len();
            self.registrations.live.retain(|&mut other| other != index);
        }
        // SAFETY: The operation is over, with no access under way, as the caller promises.
        unsafe { resources.release_mrs(qp) };
        // SAFETY: The MRs were just released, and the device is done with the memory.
        unsafe { self.operations.end(index) };
        self.operation_ended(was_registration || was_full);
    }

    #[inline(always)]
    fn operation_ended(&mut self, made_room_for_registrations: bool) {
        self.announce_room(made_room_for_registrations);
        if self.operations.is_queue_empty() {
            self.flushers.wake_all();
            if self.close == Close::Flushing {
                self.confirm_delivery();
            }
        }
    }

    #[inline]
    pub(crate) fn announce_room(&mut self, for_registrations: bool) {
        self.lines[PoolKind::Transfers as usize].first.wake_one();
        if for_registrations {
            self.lines[PoolKind::Registrations as usize]
                .first
                .wake_one();
        }
        if self.room == RoomWait::Wanted {
            self.room = RoomWait::Found;
        }
    }

    /// Runs something that may free a place in the table of operations.
    pub(crate) fn vacating<T>(&mut self, change: impl FnOnce(&mut Operations) -> T) -> T {
        let was_full = self.operations.is_full();
        let result = change(&mut self.operations);
        if was_full && !self.operations.is_full() {
            self.announce_room(true);
        }
        result
    }

    pub(crate) fn pass_to(&mut self, index: usize, holder: Holder) {
        self.vacating(|operations| operations.pass_to(index, holder));
    }
}
