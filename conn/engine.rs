// SPDX-License-Identifier: GPL-2.0

//! A connection's state machine. It runs under the connection's mutex, and never waits.
//!
//! Posting holds the mutex too, so a completion that comes before its post has returned is simply
//! handled afterwards. This file has what follows a post; `post.rs` has what leads to one.

use super::{
    chain::Chain,
    config::Config,
    events::Backlog,
    growth::Growth,
    limits::Limits,
    operations::{Holder, Operations, Outcome},
    queues::{Pool, Queues},
    receives::Receives,
    tag::Tag,
    transfer::Layout,
    waiters::{Line, Waiters},
};
use crate::{
    prelude::*,
    sys::alloc::Table,
    verbs::{
        cm::CmId,
        cq::{Completion, CqHandler},
    },
};
use core::mem;
use kernel::sync::Arc;

/// A connection's counters.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// The size that the pool for READs and WRITEs has grown to.
    pub transfer_mrs: u32,
    /// The size that the pool for registrations has grown to.
    pub registration_mrs: u32,
    /// REG_MRs posted for registrations.
    pub registered: u64,
    /// LOCAL_INVs posted for registrations.
    pub invalidated_locally: u64,
    /// Keys that the peer invalidated.
    pub invalidated_by_peer: u64,
}

/// # Invariants
///
/// While anything in `operations` or `receives` is posted, its mappings hold the CQ, and the CQ
/// holds the engine's owner. So the engine is never dropped before [`Engine::release_memory`].
pub(super) struct Engine {
    /// `None` before the start, and once the QP is drained.
    pub(super) queues: Option<Arc<Queues>>,
    /// Whether the peer answers READs; `None` until the connection is established.
    pub(super) peer_answers_reads: Option<bool>,
    /// Why nothing more may be posted.
    pub(super) fault: Option<Error>,
    /// `Some` once all memory is released, with whether any message or transfer was cut off.
    pub(super) ended: Option<bool>,
    pub(super) operations: Operations,
    pub(super) receives: Receives,
    pub(super) pools: [Growth; 2],
    pub(super) chain: Chain,
    pub(super) layout: Layout,
    /// The registrations, oldest first, and how many of the newest wait for a Send.
    pub(super) registrations: Table<usize>,
    pub(super) unposted: usize,
    /// Registrations that are invalidated, and wait for the worker to prove their end.
    pub(super) quiescing: Table<usize>,
    pub(super) sends_posted: u64,
    sends_completed: u64,
    pub(super) usage: Usage,
    /// Threads that wait to post, and to register. Neither kind holds the other up.
    pub(super) lines: [Line; 2],
    pub(super) receivers: Waiters,
    pub(super) flushers: Waiters,
    /// Whether room has come up since a callback's operation was last refused for want of it.
    pub(super) room_since_refusal: Option<bool>,
    /// `Some` while the timer is due, with the events that came before it.
    pub(super) ahead_of_timer: Option<Backlog>,
    /// This side has ended the connection, so its protocol is to hear no more messages.
    pub(super) has_hung_up: bool,
    pub(super) needs_worker: bool,
}

impl Engine {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            queues: None,
            peer_answers_reads: None,
            fault: None,
            ended: None,
            operations: Operations::default(),
            receives: Receives::default(),
            pools: Default::default(),
            chain: Chain::default(),
            layout: Layout::default(),
            registrations: Table::new(),
            unposted: 0,
            quiescing: Table::new(),
            sends_posted: 0,
            sends_completed: 0,
            usage: Usage::default(),
            lines: [Line::new()?, Line::new()?],
            receivers: Waiters::new()?,
            flushers: Waiters::new()?,
            room_since_refusal: None,
            ahead_of_timer: None,
            has_hung_up: false,
            needs_worker: false,
        })
    }

    /// Creates the QP and the pools, and posts the receives. Returns how many operations there can
    /// be at a time. Call once. Sleeps.
    pub(super) fn start(
        &mut self,
        cm: &Arc<CmId>,
        handler: Arc<dyn CqHandler>,
        config: &Config<'_>,
        limits: Limits,
        has_callbacks: bool,
    ) -> Result<usize> {
        let mrs = *config.registration_mrs.end() as usize;
        let operations = config.send_queue as usize + mrs;
        let queues = Queues::new(
            cm,
            handler,
            config,
            limits,
            operations.max(config.receives as usize),
        )?;
        let pooled = limits.mr_depth > 0 && limits.policy(config.force_mr).uses_mrs();
        let transfer_mrs = if pooled {
            &config.transfer_mrs
        } else {
            &(0..=0)
        };
        self.operations = Operations::new(operations, config.send_queue);
        self.chain = Chain::new(mrs)?;
        self.quiescing = Table::with_capacity(operations, GFP_KERNEL)?;
        self.pools = [
            Growth::start(&queues, Pool::Transfers, transfer_mrs)?,
            Growth::start(&queues, Pool::Registrations, &config.registration_mrs)?,
        ];
        self.note_pool_sizes();
        let queues = self.queues.insert(queues);
        // SAFETY: By the type invariant, the ring stays until the QP is destroyed.
        unsafe { self.receives.fill(queues, config, has_callbacks)? };
        Ok(operations)
    }

    /// # Safety
    ///
    /// The completion must come from the connection's CQ, in order and once.
    pub(super) unsafe fn complete(&mut self, completion: Completion) {
        // SAFETY: The queues are the connection's, so it comes from their CQ.
        self.with_queues(|engine, queues| unsafe { engine.complete_on(queues, completion) });
    }

    /// Lends out both the engine and its queues, which it lacks meanwhile.
    #[inline(always)]
    pub(super) fn with_queues<T>(
        &mut self,
        step: impl FnOnce(&mut Self, &Queues) -> T,
    ) -> Option<T> {
        let queues = self.queues.take()?;
        let result = step(self, &queues);
        self.queues = Some(queues);
        Some(result)
    }

    /// # Safety
    ///
    /// The completion must come from the CQ of `queues`, in order and once.
    unsafe fn complete_on(&mut self, queues: &Queues, completion: Completion) {
        match (Tag::from(completion.tag), completion.status) {
            (Tag::Inner(index) | Tag::Last(index), Err(error)) => {
                self.operations.fail(index, error)
            }
            // SAFETY: Requests run in order, but for READs, which end a chain or are fenced.
            (Tag::Last(index), Ok(())) => unsafe { self.chain_succeeded(queues, index) },
            (Tag::Receive(index), Ok(())) => {
                let key = completion.arrival.invalidated;
                if key.is_some_and(|key| !self.invalidated_by_peer(queues, key)) {
                    self.fault.get_or_insert(EPROTO);
                    return;
                }
                // SAFETY: The receive has succeeded.
                unsafe { self.receives.complete(index, completion.arrival) };
                self.receivers.wake_one();
            }
            (Tag::Inner(_), Ok(())) | (Tag::Receive(_), Err(_)) => {}
        }
    }

    /// # Safety
    ///
    /// Every request of the operation must have succeeded.
    unsafe fn chain_succeeded(&mut self, queues: &Queues, index: usize) {
        let Some(work) = self.operations.work(index) else {
            return;
        };
        self.sends_completed = work.send.unwrap_or(self.sends_completed);
        match work.keys.quiescence(queues) {
            Some(needs) if needs.new_mr || needs.grace_period => {
                if needs.new_mr {
                    self.pools[Pool::Registrations as usize].retire(work.keys.retire(queues));
                }
                // There is room for every operation.
                let _ = self.quiescing.push_within_capacity(index);
                self.needs_worker = true;
            }
            // SAFETY: A registration's chain is its LOCAL_INVs, which are proof on this device. An
            // iWARP READ's ends with the invalidation of its sink, by what also places the bytes.
            _ => unsafe { self.finish(queues, index) },
        }
    }

    /// Ends an operation with success, unless it has failed.
    ///
    /// # Safety
    ///
    /// The device must be done with it, and no access through its keys possible or under way.
    pub(super) unsafe fn finish(&mut self, queues: &Queues, index: usize) {
        let was_full = self.operations.is_full();
        let Some(work) = self.operations.work(index) else {
            return;
        };
        let was_registration = work.keys.quiescence(queues).is_some();
        self.pools[Pool::Transfers as usize].give_back(work.transfer_mrs);
        if was_registration {
            self.pools[Pool::Registrations as usize].give_back(work.keys.len());
            self.registrations.retain(|&mut other| other != index);
        }
        // SAFETY: The device is done with it, as the caller promises.
        unsafe {
            work.release_mrs(queues);
            self.operations.end(index);
        }
        self.announce_room(was_registration || was_full);
        if self.operations.is_queue_empty() {
            self.flushers.wake_all();
        }
    }

    /// Returns whether the key was the peer's to invalidate.
    fn invalidated_by_peer(&mut self, queues: &Queues, key: u32) -> bool {
        let known = self.registrations.iter().any(|&index| {
            let work = self.operations.work(index);
            work.is_some_and(|work| {
                work.keys
                    .invalidated_by_peer(queues, key, self.sends_completed)
            })
        });
        self.usage.invalidated_by_peer += u64::from(known);
        known
    }

    pub(super) fn announce_room(&mut self, for_registrations: bool) {
        self.lines[Pool::Transfers as usize].wake();
        if for_registrations {
            self.lines[Pool::Registrations as usize].wake();
        }
        self.room_since_refusal = self.room_since_refusal.map(|_| true);
    }

    /// Runs something that may free a place in the table of operations.
    pub(super) fn vacating<T>(&mut self, change: impl FnOnce(&mut Operations) -> T) -> T {
        let was_full = self.operations.is_full();
        let result = change(&mut self.operations);
        if was_full && !self.operations.is_full() {
            self.announce_room(true);
        }
        result
    }

    /// For an operation that has ended.
    pub(super) fn collect(&mut self, index: usize) -> Outcome {
        self.vacating(|operations| operations.vacate(index))
    }

    pub(super) fn pass_to(&mut self, index: usize, holder: Holder) {
        self.vacating(|operations| operations.pass_to(index, holder));
    }

    pub(super) fn flush(&self) -> Result<Option<()>> {
        match self.ended {
            Some(true) => Err(ENOTCONN),
            _ => Ok(self.operations.is_queue_empty().then_some(())),
        }
    }

    /// Records the worker's attempt to add `count` MRs to a pool.
    pub(super) fn grown(&mut self, pool: Pool, count: u32, result: Result) {
        self.pools[pool as usize].record(count, result);
        self.note_pool_sizes();
        self.announce_room(true);
    }

    fn note_pool_sizes(&mut self) {
        let [transfers, registrations] = self.pools.each_ref().map(|pool| pool.size);
        self.usage.transfer_mrs = self.usage.transfer_mrs.max(transfers);
        self.usage.registration_mrs = self.usage.registration_mrs.max(registrations);
    }

    /// Returns every MR, to be destroyed with its pool, and lets go of the QP.
    ///
    /// # Safety
    ///
    /// The QP must be drained for good.
    pub(super) unsafe fn release_queues(&mut self) {
        if let Some(queues) = self.queues.take() {
            for work in self.operations.running() {
                // SAFETY: The QP is drained for good.
                unsafe { work.release_mrs(&queues) };
            }
        }
    }

    /// Unmaps what is left, and lets the holders have their buffers.
    ///
    /// # Safety
    ///
    /// [`Self::release_queues`] must have run. Unless `leak` is set, the QP must be destroyed.
    pub(super) unsafe fn release_memory(&mut self, leak: bool) {
        for index in mem::take(&mut self.quiescing).into_iter().filter(|_| !leak) {
            // SAFETY: The QP is destroyed, which is all that the invalidation still lacked.
            unsafe { self.operations.end(index) };
        }
        // SAFETY: The QP is destroyed unless `leak` is set, and the MRs are released.
        unsafe {
            self.receives.release(leak);
            self.ended = Some(self.operations.end_all(leak));
        }
        self.receivers.wake_all();
        self.flushers.wake_all();
    }
}
