// SPDX-License-Identifier: GPL-2.0

//! What a connection's handles, callbacks and worker share.
//!
//! Callbacks and destructors must not sleep, so they only leave a note in the inbox. Whoever next
//! takes the mutex acts on the notes. Posting holds the mutex too, so a completion that comes
//! before the post returns is simply read afterwards.

use super::{
    deadline::Deadline,
    engine::Engine,
    queues::{Cm, Pool},
    runtime, Config, Limits,
};
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    verbs::{
        cm::{Call, CmEvent, CmHandler, Terms},
        cq::{Completion, CqHandler, FLUSHED},
    },
};
use core::mem;
use kernel::{
    sync::{new_condvar, new_mutex, Arc, CondVar, Mutex, UniqueArc},
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

enum Note {
    Completed(Completion),
    /// The handle of this slot was dropped.
    Disowned(usize),
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Stage {
    #[default]
    New,
    AddressResolved,
    RouteResolved,
    Established,
}

/// The peer's [`Terms`].
#[derive(Clone, Copy)]
pub(super) struct Offer {
    data: [u8; u8::MAX as usize],
    len: usize,
    pub(super) responder_resources: u8,
    pub(super) initiator_depth: u8,
}

impl Offer {
    pub(super) fn new(terms: Terms<'_>) -> Self {
        let mut data = [0; u8::MAX as usize];
        let len = terms.private_data.len().min(data.len());
        data[..len].copy_from_slice(&terms.private_data[..len]);
        Self {
            data,
            len,
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
        }
    }

    pub(super) fn private_data(&self) -> &[u8] {
        &self.data[..self.len]
    }
}

#[derive(Default)]
struct Inbox {
    /// Has room for all that can be outstanding.
    notes: KVec<Note>,
    /// Changes whenever a waiter should look again.
    epoch: u64,
    stage: Stage,
    answer: Option<Offer>,
    /// Why the connection is ending. From then on the worker is not queued again.
    closing: Option<Error>,
    /// Whether the worker must read the notes, since no handle may come to do it.
    unattended: bool,
}

#[derive(Default)]
struct State {
    /// `None` once teardown has begun.
    cm: Option<Arc<Cm>>,
    engine: Option<Engine>,
    /// Changes places with the inbox's.
    notes: KVec<Note>,
    torn_down: bool,
}

#[pin_data]
pub(super) struct Shared {
    #[pin]
    state: Mutex<State>,
    #[pin]
    inbox: SpinLockIrq<Inbox>,
    #[pin]
    changed: CondVar,
    #[pin]
    worker: Work<Self>,
}

impl_has_work! {
    impl HasWork<Self> for Shared { self.worker }
}

impl Shared {
    /// With the identifier of `call`, or a new one. The result lives until it is closed.
    pub(super) fn new(call: Option<Call<'_>>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            state <- new_mutex!(State::default()),
            inbox <- new_spinlock_irq!(Inbox::default()),
            changed <- new_condvar!(),
            worker <- new_work!(),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        // An adopted identifier must not be dropped here, so all that can fail comes first.
        let cm = UniqueArc::new_uninit(GFP_KERNEL)?;
        // Elsewhere this lock comes before the handler's, which is held for a call.
        let mut state = this.state.try_lock().ok_or(EBUSY)?;
        state.cm = Some(Arc::from(cm.write(match call {
            Some(call) => call.adopt(this.clone()),
            None => Cm::new(this.clone())?,
        })));
        drop(state);
        Ok(this)
    }

    /// Calls the connection manager, while teardown cannot begin.
    pub(super) fn with_cm<T>(&self, call: impl FnOnce(&Cm) -> Result<T>) -> Result<T> {
        let state = self.state.lock();
        self.error().map_or(Ok(()), Err)?;
        call(state.cm.as_ref().ok_or(ENOTCONN)?)
    }

    /// Creates the QP and the pools, and posts the receives. Call once.
    pub(super) fn start(self: &Arc<Self>, config: &Config<'_>, limits: Limits) -> Result {
        let mut state = self.state.lock();
        self.error().map_or(Ok(()), Err)?;
        let cm = state.cm.as_ref().ok_or(ENOTCONN)?;
        let (engine, notes) = Engine::new(cm, self.clone(), config, limits)?;
        state.notes = KVec::with_capacity(notes, GFP_KERNEL | __GFP_NOWARN)?;
        let notes = KVec::with_capacity(notes, GFP_KERNEL | __GFP_NOWARN)?;
        self.inbox.lock().notes = notes;
        state.engine.insert(engine).post_receives(config.receives)
    }

    /// Returns the peer's answer, if `stage` has one.
    pub(super) fn reach(&self, stage: Stage, deadline: Deadline) -> Result<Option<Offer>> {
        let mut inbox = self.inbox.lock();
        while inbox.stage < stage {
            inbox.closing.map_or(Ok(()), Err)?;
            deadline.wait(&self.changed, &mut inbox)?;
        }
        Ok(inbox.answer)
    }

    pub(super) fn error(&self) -> Option<Error> {
        self.inbox.lock().closing
    }

    /// Starts teardown. Does not sleep.
    pub(super) fn close(self: &Arc<Self>, cause: Error) {
        self.close_locked(&mut self.inbox.lock(), cause);
    }

    fn close_locked(self: &Arc<Self>, inbox: &mut Inbox, cause: Error) {
        self.queue_worker(inbox);
        match inbox.closing {
            None => self.wake(inbox),
            // The real error can arrive after the flush or the disconnection that it caused.
            Some(FLUSHED) if cause != ESHUTDOWN => {}
            Some(_) => return,
        }
        inbox.closing = Some(cause);
    }

    /// Takes note that the handle of `slot` is gone. Does not sleep.
    pub(super) fn disown(self: &Arc<Self>, slot: usize) {
        let mut inbox = self.inbox.lock();
        inbox.unattended = true;
        self.note(&mut inbox, Note::Disowned(slot));
    }

    fn note(self: &Arc<Self>, inbox: &mut Inbox, note: Note) {
        if inbox.notes.push_within_capacity(note).is_err() {
            self.close_locked(inbox, EOVERFLOW);
        }
        if inbox.unattended {
            self.queue_worker(inbox);
        }
        self.wake(inbox);
    }

    fn wake(&self, inbox: &mut Inbox) {
        inbox.epoch = inbox.epoch.wrapping_add(1);
        self.changed.notify_all();
    }

    fn queue_worker(self: &Arc<Self>, inbox: &Inbox) {
        if inbox.closing.is_none() {
            // If it is queued already, that run will do.
            let _ = runtime::workqueue().enqueue(self.clone());
        }
    }

    /// Brings the engine up to date, runs `step`, and passes on what came of both. Also returns
    /// the epoch that `step` saw.
    fn with_state<T>(self: &Arc<Self>, step: impl FnOnce(&mut State) -> T) -> (T, u64) {
        let state = &mut *self.state.lock();
        let (epoch, closing) = {
            let inbox = &mut *self.inbox.lock();
            mem::swap(&mut inbox.notes, &mut state.notes);
            (inbox.epoch, inbox.closing)
        };
        if let Some(engine) = &mut state.engine {
            engine.fault = engine.fault.or(closing);
            for note in state.notes.drain_all() {
                match note {
                    // SAFETY: The inbox keeps the CQ's order, and each note is read once.
                    Note::Completed(completion) => unsafe { engine.complete(completion) },
                    Note::Disowned(slot) => {
                        engine.invalidate(slot);
                        engine.slots.disown(slot);
                    }
                }
            }
        }
        let result = step(state);
        if let Some(engine) = &mut state.engine {
            let inbox = &mut *self.inbox.lock();
            if let Some(fault) = engine.fault {
                self.close_locked(inbox, fault);
            }
            inbox.unattended = engine.slots.has_orphans();
            if (inbox.unattended && !inbox.notes.is_empty())
                || engine.pools.iter().any(|pool| pool.shortfall() > 0)
            {
                self.queue_worker(inbox);
            }
            if mem::take(&mut engine.slots.released) {
                self.wake(inbox);
            }
        }
        (result, epoch)
    }

    /// Runs `step` once. Sleeps.
    pub(super) fn with_engine<T>(
        self: &Arc<Self>,
        step: impl FnOnce(&mut Engine) -> T,
    ) -> Option<T> {
        self.with_state(|state| state.engine.as_mut().map(step)).0
    }

    /// Runs `step` after every event, until it has a result.
    pub(super) fn until<T>(
        self: &Arc<Self>,
        deadline: Deadline,
        mut step: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<T> {
        self.until_state(deadline, |state| {
            step(state.engine.as_mut().ok_or(ENOTCONN)?)
        })
    }

    pub(super) fn wait_torn_down(self: &Arc<Self>, deadline: Deadline) -> Result {
        self.until_state(deadline, |state| Ok(state.torn_down.then_some(())))
    }

    fn until_state<T>(
        self: &Arc<Self>,
        deadline: Deadline,
        mut step: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            let (result, seen) = self.with_state(&mut step);
            if let Some(value) = result? {
                return Ok(value);
            }
            let mut inbox = self.inbox.lock();
            if inbox.epoch == seen {
                deadline.wait(&self.changed, &mut inbox)?;
            } else if deadline.millis_left() == 0 {
                // Other threads' events must not keep this one here.
                return Err(ETIMEDOUT);
            }
        }
    }

    /// Allocates without the mutex, so that I/O goes on meanwhile.
    fn grow(self: &Arc<Self>, pool: Pool) {
        let order =
            self.with_engine(|e| Some((e.queues.clone()?, e.pools[pool as usize].shortfall())));
        if let Some(Some((queues, count @ 1..))) = order {
            let result = queues.grow(pool, count);
            self.with_engine(|engine| engine.pools[pool as usize].record(count, result));
            self.wake(&mut self.inbox.lock());
        }
    }

    /// Needs nothing from any handle, and does the steps that can take long without the mutex.
    fn tear_down(self: &Arc<Self>) {
        // Once the mutex is ours no post is under way, and later ones are refused.
        let Some(cm) = self.state.lock().cm.take() else {
            return;
        };
        if let Some(Some(queues)) = self.with_engine(|engine| engine.queues.clone()) {
            queues.drain();
            // SAFETY: The QP is drained, and nothing more is posted.
            self.with_engine(|engine| unsafe { engine.release_queues() });
            let domain = queues.domain.clone();
            drop(queues);
            let leak = domain.cq.is_in_use();
            if leak {
                pr_err!("leaking a connection whose QP the device would not destroy\n");
                mem::forget((domain.clone(), runtime::ModulePin::new()));
            }
            // SAFETY: The QP has let go of its CQ, so it is destroyed, or else `leak` is set.
            self.with_engine(|engine| unsafe { engine.release_memory(leak) });
        }
        drop(cm);
        self.state.lock().torn_down = true;
        self.wake(&mut self.inbox.lock());
    }
}

impl WorkItem for Shared {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        if this.error().is_some() {
            this.tear_down();
        } else {
            // These also read the notes.
            this.grow(Pool::Transfers);
            this.grow(Pool::Registrations);
        }
    }
}

impl CqHandler for Shared {
    fn on_completion(this: &Arc<Self>, completion: Completion) {
        let inbox = &mut *this.inbox.lock();
        this.note(inbox, Note::Completed(completion));
        match completion.status {
            // A rejection flushes the receives before the event that names it.
            Err(FLUSHED) if inbox.stage < Stage::Established => {}
            Err(error) => this.close_locked(inbox, error),
            Ok(()) => {}
        }
    }
}

impl CmHandler for Shared {
    fn on_event(this: &Arc<Self>, event: CmEvent<'_>) {
        let inbox = &mut *this.inbox.lock();
        inbox.stage = match event {
            CmEvent::AddressResolved => Stage::AddressResolved,
            CmEvent::RouteResolved => Stage::RouteResolved,
            CmEvent::Established(terms) => {
                inbox.answer = Some(Offer::new(terms));
                Stage::Established
            }
            CmEvent::Ended(cause) => return this.close_locked(inbox, cause),
            CmEvent::Request(..) => return,
        };
        this.wake(inbox);
    }
}
