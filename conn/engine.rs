// SPDX-License-Identifier: GPL-2.0

//! A connection's state machine. It runs under the connection's mutex, and never waits.
//!
//! A method that returns `Ok(None)` changed nothing, and is worth calling again after an event.

use super::{
    chain::Chain,
    exposure::{Exposure, Outcome, Phase},
    growth::Growth,
    mapping::MappedMessage,
    queues::{Cm, Pool, Queues},
    receives::{Message, Receives},
    shared::Shared,
    slots::{Slots, Work},
    tag::Tag,
    transfer::Transfer,
    Access, Buffer, Config, Limits, Region, Usage,
};
use crate::{
    prelude::*,
    rw::Request,
    verbs::{cq::Completion, Direction},
};
use core::mem;
use kernel::sync::Arc;

/// # Invariants
///
/// While anything in `slots` or `receives` is posted, it holds the connection's `Shared` alive
/// through the CQ. So the engine is never dropped before [`Engine::release_memory`].
pub(super) struct Engine {
    /// `None` once the connection is being torn down.
    pub(super) queues: Option<Arc<Queues>>,
    limits: Limits,
    max_message: usize,
    max_transfer: usize,
    force_mr: bool,
    pub(super) slots: Slots,
    receives: Receives,
    chain: Chain,
    /// The registrations that wait for a Send.
    unposted: KVec<usize>,
    pub(super) pools: [Growth; 2],
    usage: Usage,
    /// Why nothing more may be posted.
    pub(super) fault: Option<Error>,
    /// `Some` once all memory is released, with whether any message or transfer was cut off.
    ended: Option<bool>,
}

impl Engine {
    /// Also returns how many events can wait for the engine at a time. Sleeps.
    pub(super) fn new(
        cm: &Arc<Cm>,
        handler: Arc<Shared>,
        config: &Config<'_>,
        limits: Limits,
    ) -> Result<(Self, usize)> {
        let entries = config.check(&limits)? as usize;
        let (receives, mrs) = (
            config.receives as usize,
            *config.registration_mrs.end() as usize,
        );
        let slots = config.send_queue as usize + mrs;
        let queues = Queues::new(
            cm,
            handler,
            config,
            &limits,
            Tag::count(slots.max(receives)),
        )?;
        let pooled = limits.mr_depth > 0 && limits.policy(config.force_mr).uses_mrs();
        let transfer_mrs = if pooled {
            &config.transfer_mrs
        } else {
            &(0..=0)
        };
        let engine = Self {
            limits,
            max_message: config.max_message,
            max_transfer: config.max_transfer,
            force_mr: config.force_mr,
            slots: Slots::new(slots, config.send_queue)?,
            receives: Receives::default(),
            chain: Chain::with_capacity(mrs + 1)?,
            unposted: KVec::new(),
            pools: [
                Growth::start(&queues, Pool::Transfers, transfer_mrs)?,
                Growth::start(&queues, Pool::Registrations, &config.registration_mrs)?,
            ],
            queues: Some(queues),
            usage: Usage::default(),
            fault: None,
            ended: None,
        };
        Ok((engine, entries + receives + slots))
    }

    /// Call once, when the engine is in its connection's state.
    pub(super) fn post_receives(&mut self, count: u32) -> Result {
        let queues = self.open()?;
        // SAFETY: By the type invariant, the ring stays until the QP is destroyed.
        unsafe {
            self.receives
                .fill(&queues, count as usize, self.max_message)
        }
    }

    fn open(&self) -> Result<Arc<Queues>> {
        let queues = self.queues.as_ref().filter(|_| self.fault.is_none());
        queues.cloned().ok_or(ENOTCONN)
    }

    /// A failed post may have left a part of the chain running, which only teardown can stop.
    fn check_post(&mut self, slot: usize, result: Result) -> Result {
        result.inspect_err(|&error| {
            self.slots.fail(slot, error);
            self.fault.get_or_insert(error);
        })
    }

    pub(super) fn send(&mut self, bytes: &[u8], invalidate: Option<u32>) -> Result<Option<()>> {
        let queues = self.open()?;
        if bytes.len() > self.max_message {
            return Err(EMSGSIZE);
        }
        if invalidate.is_some() {
            self.limits.require_fast_registration()?;
        }
        let Some(vacancy) = self.slots.vacancy(1) else {
            return Ok(None);
        };
        let message = MappedMessage::outgoing(&queues.domain, bytes)?;
        let mut sge = message.sge(queues.qp());
        let carried = mem::take(&mut self.unposted);
        self.chain.clear();
        let built = carried.iter().try_for_each(|&slot| {
            let exposure = self.slots.exposure(slot).ok_or(EINVAL)?;
            self.usage.registered += exposure.register(&mut self.chain)? as u64;
            Ok(())
        });
        let work = Work::Send {
            _message: message,
            carried,
        };
        let slot = self.slots.insert(vacancy, work, None);
        let posted = built
            .and_then(|()| self.chain.send(&mut sge, invalidate))
            // SAFETY: The message and the MRs are in slots, which end only after this Send.
            .and_then(|()| unsafe { self.chain.post(&queues, slot) });
        self.check_post(slot, posted).map(Some)
    }

    pub(super) fn receive(&mut self) -> Result<Option<Message>> {
        if !self.receives.has_message() {
            return self.ended.map_or(Ok(None), |_| Err(ENOTCONN));
        }
        let Ok(queues) = self.open() else {
            return Ok(self.receives.take().map(|(message, _)| message));
        };
        let replacement = MappedMessage::incoming(&queues.domain, self.max_message)?;
        let (message, index) = self.receives.take().ok_or(EINVAL)?;
        self.fault = self.receives.post(&queues, index, replacement).err();
        Ok(Some(message))
    }

    /// Takes the buffer only if it returns a slot.
    pub(super) fn transfer(
        &mut self,
        buffer: &mut Buffer,
        direction: Direction,
        region: Region,
    ) -> Result<Option<usize>> {
        let queues = self.open()?;
        if buffer.len() > self.max_transfer.min(region.len as usize) {
            return Err(EMSGSIZE);
        }
        if self.slots.vacancy(1).is_none() {
            return Ok(None);
        }
        let mut request = Request::new(direction, region.addr, region.key);
        request.force_mr = self.force_mr;
        // SAFETY: The transfer is dropped in this function, or goes into a slot with the buffer.
        let (transfer, wrs) = match unsafe { Transfer::new(&queues, buffer, request) } {
            Err(shortage @ (EAGAIN | E2BIG)) => {
                let mrs = self.limits.cost(buffer.len(), direction, self.force_mr).mrs;
                let pool = &mut self.pools[Pool::Transfers as usize];
                if shortage == E2BIG && pool.is_full_grown() {
                    return Err(E2BIG);
                }
                return pool.ask_for(mrs as usize).map(|()| None);
            }
            result => result?,
        };
        if wrs > self.slots.queue_size {
            return Err(E2BIG);
        }
        let Some(vacancy) = self.slots.vacancy(wrs) else {
            return Ok(None);
        };
        let buffer = Some(mem::take(buffer));
        let slot = self.slots.insert(vacancy, Work::Transfer(transfer), buffer);
        if let Some(Work::Transfer(transfer)) = self.slots.work(slot) {
            // SAFETY: The transfer is new, and its slot ends only as `post` requires.
            let posted = unsafe { transfer.post(slot) };
            // The handle reports the error, since the buffer cannot go back yet.
            let _ = self.check_post(slot, posted);
        }
        Ok(Some(slot))
    }

    /// Takes the buffer only if it returns a slot.
    pub(super) fn register(
        &mut self,
        buffer: &mut Buffer,
        access: Access,
    ) -> Result<Option<(usize, KVec<Region>)>> {
        let queues = self.open()?;
        self.limits.require_fast_registration()?;
        self.unposted.reserve(1, GFP_KERNEL)?;
        let Some(vacancy) = self.slots.vacancy(0) else {
            return Ok(None);
        };
        let pool = &mut self.pools[Pool::Registrations as usize];
        // SAFETY: The exposure goes into a slot with the buffer.
        match unsafe { Exposure::prepare(&queues, buffer, access)? } {
            Outcome::Short { needed, .. } if needed > pool.max as usize => Err(E2BIG),
            Outcome::Short { missing, .. } => pool.ask_for(missing).map(|()| None),
            Outcome::Ready(exposure, regions) => {
                let buffer = Some(mem::take(buffer));
                let slot = self.slots.insert(vacancy, Work::Exposure(exposure), buffer);
                self.unposted.push_within_capacity(slot)?;
                Ok(Some((slot, regions)))
            }
        }
    }

    /// Ends a registration, in the send queue entries that are set aside for its MRs.
    pub(super) fn invalidate(&mut self, slot: usize) {
        let queues = self.open();
        let Some(exposure) = self.slots.exposure(slot).filter(|e| !e.ending) else {
            return;
        };
        exposure.ending = true;
        self.unposted.retain(|&mut unposted| unposted != slot);
        self.chain.clear();
        let posted = match (exposure.invalidate(&mut self.chain), queues) {
            (Ok(0), _) => {
                // SAFETY: Each key was never posted, or the peer invalidated it after its REG_MR.
                return unsafe { self.slots.succeed(slot) };
            }
            (Ok(count), Ok(queues)) => {
                self.usage.invalidated_locally += count as u64;
                // SAFETY: The MRs are in the slot, which ends only after this chain.
                unsafe { self.chain.post(&queues, slot) }
            }
            // Teardown will end it.
            (Ok(_), Err(_)) => Ok(()),
            (Err(error), _) => Err(error),
        };
        let _ = self.check_post(slot, posted);
    }

    /// Acts on a completion.
    ///
    /// # Safety
    ///
    /// It must come from the connection's CQ, in order and once.
    pub(super) unsafe fn complete(&mut self, completion: Completion) {
        match (Tag::from(completion.tag), completion.status) {
            (Tag::Inner(slot) | Tag::Last(slot), Err(error)) => self.slots.fail(slot, error),
            (Tag::Last(slot), Ok(())) => {
                if let Some(Work::Send { carried, .. }) = self.slots.work(slot) {
                    for registration in mem::take(carried) {
                        if let Some(exposure) = self.slots.exposure(registration) {
                            exposure.phase = Phase::Registered;
                        }
                    }
                }
                // SAFETY: The slot's whole chain has run. A registration's is its LOCAL_INVs,
                // and an iWARP READ's ends with the invalidation of its sink.
                unsafe { self.slots.succeed(slot) };
            }
            (Tag::Receive(index), Ok(())) => {
                if completion
                    .invalidated
                    .is_some_and(|key| !self.note_invalid(key))
                {
                    self.fault.get_or_insert(EPROTO);
                    return;
                }
                // SAFETY: The receive has succeeded.
                unsafe {
                    self.receives
                        .complete(index, completion.len, completion.invalidated)
                };
            }
            (Tag::Inner(_), Ok(())) | (Tag::Receive(_), Err(_)) => {}
        }
    }

    /// Returns whether the key was the peer's to invalidate.
    fn note_invalid(&mut self, key: u32) -> bool {
        let known = self.slots.all_work().any(|work| match work {
            Work::Exposure(exposure) => exposure.invalidated_by_peer(key),
            _ => false,
        });
        self.usage.invalidated_by_peer += u64::from(known);
        known
    }

    pub(super) fn flush(&self) -> Result<Option<()>> {
        match self.ended {
            Some(true) => Err(ENOTCONN),
            _ => Ok(self.slots.is_queue_empty().then_some(())),
        }
    }

    pub(super) fn usage(&self) -> Usage {
        let [transfer_mrs, registration_mrs] = self.pools.each_ref().map(|pool| pool.size);
        Usage {
            transfer_mrs,
            registration_mrs,
            ..self.usage
        }
    }

    /// Returns every MR, to be destroyed with its pool, and lets go of the QP.
    ///
    /// # Safety
    ///
    /// The QP must be drained for good.
    pub(super) unsafe fn release_queues(&mut self) {
        self.queues = None;
        for work in self.slots.all_work() {
            match work {
                // SAFETY: The QP is drained.
                Work::Transfer(transfer) => unsafe { transfer.release_mrs() },
                Work::Exposure(exposure) => {
                    // Without its MRs it would look as if it had no valid key.
                    exposure.ending = true;
                    // SAFETY: The QP is drained.
                    unsafe { exposure.release_mrs() }
                }
                Work::Send { .. } => {}
            }
        }
    }

    /// Unmaps what is left, and lets the handles have their buffers.
    ///
    /// # Safety
    ///
    /// Unless `leak` is set, the QP must be destroyed.
    pub(super) unsafe fn release_memory(&mut self, leak: bool) {
        // SAFETY: The same requirement.
        unsafe {
            self.receives.abandon(leak);
            self.ended = Some(self.slots.fail_all(leak));
        }
    }
}
