// SPDX-License-Identifier: GPL-2.0

//! What a connection's handles, handlers and worker share, and the locks around it.
//!
//! The order of the locks is `cm`, `locked`, `status`. A destructor must not sleep, so it leaves a
//! note in `status`, which the next [`EngineGuard`] acts on.

mod alarms;
mod errand;
mod worker;

pub(crate) use errand::{Errand, Errands};

use super::{
    config::{Config, Limits},
    engine::{Engine, Event, Holder, Outcome, Peer},
    runtime::{self, Stop, Ticket},
    status::{Ending, PeerTerms, PrivateData, Stage, Status},
    wait::{Deadline, Waiters},
};
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    sys::{alloc::Table, module::ModulePin, net::Namespace, read_once, sleeper},
    verbs::{
        cm::{CmCaller, CmEvent, CmHandler, CmId, NewId, Terms},
        cq::{Completion, CqHandler, FLUSHED},
    },
};
use alarms::{Alarm, Alarms};
use core::{
    mem,
    ops::{Deref, DerefMut},
};
use errand::Mailbox;
use kernel::{
    impl_has_hr_timer,
    sync::{
        atomic::{Atomic, Relaxed},
        new_condvar, new_mutex, Arc, ArcBorrow, CondVar, Mutex, MutexGuard, UniqueArc,
    },
    time::{
        hrtimer::{
            ArcHrTimerHandle, HrTimer, HrTimerCallback, HrTimerCallbackContext, HrTimerPointer,
            HrTimerRestart, RelativeMode,
        },
        Delta, Monotonic,
    },
    workqueue::{impl_has_work, new_work, Work},
};

/// A protocol with its types erased.
pub(crate) type Callbacks = KBox<dyn FnMut(Event<'_>) + Send>;

struct LockedState {
    engine: Engine,
    /// Whoever takes them out calls them, so they run one at a time and under no lock.
    callbacks: Option<Callbacks>,
    /// `Some` for a connection with callbacks, until they are dropped.
    ticket: Option<Ticket>,
    alarms: Alarms,
    /// Dropping it cancels the timer.
    timer: Option<ArcHrTimerHandle<Inner>>,
    /// The worker is to look for idle MRs.
    is_shrinking_due: bool,
}

impl LockedState {
    /// Replaces an earlier setting. Once the connection is ending, no alarm rings.
    fn set_alarm(&mut self, inner: ArcBorrow<'_, Inner>, alarm: Alarm, after: Option<Delta>) {
        self.alarms.set(alarm, after);
        self.restart_timer(inner);
    }

    fn restart_timer(&mut self, inner: ArcBorrow<'_, Inner>) {
        self.timer = None;
        let after = self.alarms.until_next().filter(|_| inner.error().is_none());
        self.timer = after.map(|after| HrTimerPointer::start(Arc::from(inner), after));
    }

    fn ring_alarms(&mut self, inner: ArcBorrow<'_, Inner>) {
        if self.alarms.take_if_due(Alarm::Protocol) {
            self.engine.ahead_of_timer = Some(self.engine.waiting_events());
        }
        if self.alarms.take_if_due(Alarm::Close) {
            self.engine.fail(ETIMEDOUT);
        }
        if self.alarms.take_if_due(Alarm::Shrink) {
            (self.is_shrinking_due, self.engine.needs_worker) = (true, true);
        }
        self.restart_timer(inner);
    }
}

#[pin_data]
pub(crate) struct Inner {
    /// `None` once teardown has begun.
    #[pin]
    cm: Mutex<Option<Arc<CmId>>>,
    #[pin]
    locked: Mutex<LockedState>,
    #[pin]
    pub(crate) status: SpinLockIrq<Status>,
    /// Not zero while `status` has news for the engine.
    news: Atomic<usize>,
    /// For the stage, the start of the end, and the end of teardown.
    #[pin]
    changed: CondVar,
    #[pin]
    worker: Work<Self>,
    #[pin]
    mailbox: Mailbox,
    #[pin]
    courier: Work<Self, { errand::COURIER }>,
    #[pin]
    timer: HrTimer<Self>,
}

impl_has_work! {
    impl HasWork<Self> for Inner { self.worker }
    impl HasWork<Self, { errand::COURIER }> for Inner { self.courier }
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Inner {
        mode: RelativeMode<Monotonic>, field: self.timer
    }
}

/// Where a connection's identifier comes from.
pub(crate) enum Origin<'a> {
    New(&'a Namespace),
    Request(NewId<'a>, Terms<'a>),
}

/// Closes a connection when it is dropped.
pub(crate) struct CloseOnDrop {
    pub(crate) inner: Arc<Inner>,
    /// `None` once the connection looks after itself.
    module: Option<ModulePin>,
}

impl CloseOnDrop {
    /// For a connection that is in the registry, which ends it at the latest.
    pub(crate) fn dismiss(mut self) {
        self.module = None;
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        if self.module.is_some() {
            self.inner.hang_up();
        }
    }
}

impl Inner {
    pub(crate) fn open(origin: Origin<'_>) -> Result<CloseOnDrop> {
        let init = try_pin_init!(Self {
            cm <- new_mutex!(None),
            locked <- new_mutex!(LockedState {
                engine: Engine::new()?,
                callbacks: None,
                ticket: None,
                alarms: Alarms::new(),
                timer: None,
                is_shrinking_due: false,
            }),
            status <- new_spinlock_irq!(Status::default()),
            news: Atomic::new(0),
            changed <- new_condvar!(),
            worker <- new_work!(),
            mailbox <- Mailbox::new(),
            courier <- new_work!(),
            timer <- HrTimer::new(),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        // An adopted identifier must not be dropped here, so all that can fail comes first.
        let id = UniqueArc::new_uninit(GFP_KERNEL)?;
        // Elsewhere this lock comes before the handler's, which is held for a request.
        let mut cm = this.cm.try_lock().ok_or(EBUSY)?;
        *cm = Some(Arc::from(id.write(match origin {
            Origin::New(namespace) => CmId::new(namespace, this.clone())?,
            Origin::Request(id, terms) => {
                this.status.lock().peer = Some(PeerTerms::new(terms, true));
                id.adopt(this.clone())
            }
        })));
        drop(cm);
        let (inner, module) = (this, Some(ModulePin::new()));
        Ok(CloseOnDrop { inner, module })
    }

    /// Calls the connection manager, while teardown cannot begin.
    pub(crate) fn with_cm<T>(
        &self,
        caller: CmCaller,
        call: impl FnOnce(&Arc<CmId>) -> Result<T>,
    ) -> Result<T> {
        let cm = match caller {
            CmCaller::Thread => self.cm.lock(),
            // Elsewhere this lock comes before the handler's. Only teardown could have it now.
            CmCaller::Handler => self.cm.try_lock().ok_or(ECONNRESET)?,
        };
        self.error().map_or(Ok(()), Err)?;
        call(cm.as_ref().ok_or(ENOTCONN)?)
    }

    /// Creates the QP and the pools, and posts the receives. Call once for each identifier, within
    /// [`Self::with_cm`].
    pub(crate) fn create_queues(
        self: &Arc<Self>,
        cm: &Arc<CmId>,
        config: &Config<'_>,
        limits: Limits,
        has_callbacks: bool,
    ) -> Result {
        config.require(&limits, cm)?;
        let engine = &mut self.locked.lock().engine;
        let operations = engine.start(cm, self.clone(), config, limits, has_callbacks)?;
        let disowned = Table::with_capacity(operations, GFP_KERNEL)?;
        self.status.lock().disowned = disowned;
        Ok(())
    }

    /// Gives up an identifier whose request could not be sent, and its queues, for a new one.
    pub(crate) fn start_over(self: &Arc<Self>, namespace: &Namespace) -> Result {
        let mut cm = self.cm.lock();
        self.error().map_or(Ok(()), Err)?;
        let fresh = Arc::new(CmId::new(namespace, self.clone())?, GFP_KERNEL)?;
        let (old, qp) = (cm.replace(fresh), self.drain());
        // SAFETY: The QP is drained. It was never connected, so nothing is posted and no callback
        // has a message.
        unsafe { self.release(qp) };
        drop(old);
        self.status.lock().stage = Stage::New;
        Ok(())
    }

    /// Has the callbacks called from now on. Call once, within [`Self::with_cm`].
    pub(crate) fn attach(self: &Arc<Self>, callbacks: Callbacks, ticket: Ticket) {
        let state = &mut *self.locked.lock();
        (state.callbacks, state.ticket) = (Some(callbacks), Some(ticket));
        self.as_arc_borrow().queue_worker(&self.status.lock());
    }

    #[allow(clippy::result_large_err, reason = "it happens once for a connection")]
    pub(crate) fn reach(&self, stage: Stage, deadline: Deadline) -> Result<(), Ending> {
        let mut status = self.status.lock();
        while status.stage < stage {
            let waited = match status.closing {
                Some(error) => Err(error),
                None => deadline.wait(&self.changed, &mut status),
            };
            waited.map_err(|error| status.ending(error))?;
        }
        Ok(())
    }

    pub(crate) fn wait_torn_down(&self, deadline: Deadline) -> Result {
        let mut status = self.status.lock();
        while !status.torn_down {
            deadline.wait(&self.changed, &mut status)?;
        }
        Ok(())
    }

    pub(crate) fn error(&self) -> Option<Error> {
        self.status.lock().closing
    }

    /// Starts teardown at this side's wish. Does not sleep.
    pub(crate) fn hang_up(self: &Arc<Self>) {
        self.as_arc_borrow().stop();
    }

    /// Starts teardown for another reason. Does not sleep.
    pub(crate) fn fail(self: &Arc<Self>, cause: Error) {
        self.as_arc_borrow()
            .close_locked(&mut self.status.lock(), cause);
    }

    /// Starts teardown once the peer has all that was posted, or else after `timeout`.
    pub(crate) fn close(self: &Arc<Self>, timeout: Delta) {
        let mut engine = self.engine();
        if engine.start_close() {
            engine
                .locked
                .set_alarm(self.as_arc_borrow(), Alarm::Close, Some(timeout));
        }
    }

    fn close_locked(self: ArcBorrow<'_, Self>, status: &mut Status, cause: Error) {
        self.queue_worker(status);
        match status.closing {
            None => {
                self.mailbox.close();
                self.changed.notify_all();
            }
            // The real error can arrive after the flush or the disconnection that it caused.
            Some(FLUSHED) if cause != ESHUTDOWN => {}
            Some(_) => return,
        }
        status.closing = Some(cause);
        self.news.store(1, Relaxed);
    }

    /// Takes note that the handle of an operation is gone. Does not sleep.
    pub(crate) fn disown(self: &Arc<Self>, index: usize) {
        let mut status = self.status.lock();
        // There is room for every operation.
        let _ = status.disowned.push_within_capacity(index);
        self.news.store(1, Relaxed);
        self.as_arc_borrow().queue_worker(&status);
    }

    /// Replaces the protocol's timer.
    pub(crate) fn set_timer(self: &Arc<Self>, after: Option<Delta>) {
        let state = &mut *self.locked.lock();
        state.engine.ahead_of_timer = None;
        state.set_alarm(self.as_arc_borrow(), Alarm::Protocol, after);
    }

    fn queue_worker(self: ArcBorrow<'_, Self>, status: &Status) {
        if status.closing.is_none() {
            // If it is queued already, that run will do.
            let _ = runtime::workqueue().enqueue::<_, 0>(Arc::from(self));
        }
    }

    /// Locks the engine. Sleeps.
    #[inline]
    pub(crate) fn engine(self: &Arc<Self>) -> EngineGuard<'_> {
        EngineGuard::new(self.as_arc_borrow(), self.locked.lock())
    }

    /// Waits for the outcome of the operation whose handle the caller has.
    pub(crate) fn outcome(self: &Arc<Self>, index: usize, timeout: Delta) -> Result<Outcome> {
        let (deadline, mut slept) = (Deadline::after(timeout), Ok(()));
        let mut state = self.locked.lock();
        // No news concerns an operation that still has its handle.
        while !state.engine.operations.has_ended(index) {
            slept?;
            let left = deadline.jiffies_left();
            let waiter = state.engine.operations.waiter(index);
            let waiter = waiter.filter(|_| left > 0).ok_or(ETIMEDOUT)?;
            // SAFETY: This thread leaves below, unless teardown has dropped the sleeper.
            unsafe { waiter.prepare(left) };
            drop(state);
            slept = sleeper::sleep();
            state = self.locked.lock();
            if let Some(waiter) = state.engine.operations.waiter(index) {
                waiter.leave();
            }
        }
        let mut engine = EngineGuard::new(self.as_arc_borrow(), state);
        Ok(engine.vacating(|operations| operations.vacate(index)))
    }
}

/// The locked engine. It has heard the news in `status`, and unlocking it starts what it asked for.
pub(crate) struct EngineGuard<'a> {
    inner: ArcBorrow<'a, Inner>,
    locked: MutexGuard<'a, LockedState>,
}

impl<'a> EngineGuard<'a> {
    #[inline(always)]
    fn new(inner: ArcBorrow<'a, Inner>, locked: MutexGuard<'a, LockedState>) -> Self {
        let mut this = Self { inner, locked };
        this.read_news();
        this
    }

    #[inline(always)]
    fn read_news(&mut self) {
        if read_once(&self.inner.news) != 0 {
            apply_news(self.inner, &mut self.locked);
        }
    }

    #[inline(always)]
    fn follow_up(&mut self) {
        let state = &mut *self.locked;
        // If nobody is calling the callbacks, no completion may come to start that.
        if state.engine.needs_worker || state.callbacks.is_some() && state.engine.has_event() {
            call_worker(self.inner, &mut state.engine);
        }
    }

    /// Sleeps once, unlocked, `among` some of the engine's waiters. Fails as [`Deadline::wait`]
    /// does. Without a deadline, it ignores signals too.
    pub(crate) fn wait(
        &mut self,
        among: impl Fn(&mut Engine) -> &mut Waiters,
        deadline: Option<Deadline>,
    ) -> Result {
        self.follow_up();
        among(self).count += 1;
        let (queue, mut woken) = (among(self).queue.clone(), Ok(()));
        match deadline {
            Some(deadline) => woken = deadline.wait(&queue, &mut self.locked),
            None => queue.wait(&mut self.locked),
        }
        among(self).count -= 1;
        self.read_news();
        woken
    }

    /// Lets the engine post if the connection is established. The first time, returns the peer's
    /// private data.
    pub(crate) fn establish(&mut self) -> Option<PrivateData> {
        let (status, engine) = (self.inner.status.lock(), &mut self.locked.engine);
        let is_new = engine.peer == Peer::NotConnected && status.stage == Stage::Established;
        let peer = status.peer.as_ref().filter(|_| is_new)?;
        engine.peer = match peer.answers_reads(&engine.qp.as_ref()?.limits) {
            true => Peer::AnswersReads,
            false => Peer::AnswersNoReads,
        };
        self.inner.mailbox.open();
        Some(peer.private_data)
    }

    /// Makes a callback, under no lock.
    fn call(self, callbacks: &mut Callbacks, event: Event<'_>) -> Self {
        let (inner, mutex) = (self.inner, self.locked.lock_ref());
        drop(self);
        callbacks(event);
        Self::new(inner, mutex.lock())
    }

    /// Calls `callbacks` for all that has happened until now.
    fn deliver(mut self, callbacks: &mut Callbacks) -> Self {
        let mut round = self.begin_round();
        while let Some(event) = self.next_event(&mut round) {
            self = self.call(callbacks, event);
        }
        self.end_round(round);
        self
    }

    /// Delivers the events, unless another thread is doing so. What happens meanwhile is left to
    /// the worker, behind its other work.
    fn dispatch(mut self) {
        let Some(mut callbacks) = self.locked.callbacks.take() else {
            return;
        };
        if self.peer == Peer::NotConnected {
            if let Some(data) = self.establish().filter(|_| !self.has_hung_up) {
                self = self.call(&mut callbacks, Event::Established(data.bytes()));
            }
        }
        let is_attending = self.inner.mailbox.attend();
        self = self.deliver(&mut callbacks);
        if is_attending || self.inner.mailbox.has_mail() {
            self = self.fetch_mail(&mut callbacks);
        }
        self.locked.callbacks = Some(callbacks);
        self.after_callback.wake_one();
    }
}

#[cold]
fn apply_news(inner: ArcBorrow<'_, Inner>, state: &mut LockedState) {
    loop {
        let mut status = inner.status.lock();
        if let Some(cause) = status.closing {
            state.engine.fail(cause);
        }
        state.engine.has_hung_up = status.has_hung_up;
        if mem::take(&mut status.alarm_has_rung) {
            drop(status);
            state.ring_alarms(inner);
            continue;
        }
        let Some(index) = status.disowned.pop() else {
            return inner.news.store(0, Relaxed);
        };
        drop(status);
        state.engine.invalidate(index);
        state.engine.pass_to(index, Holder::Nobody);
    }
}

#[cold]
fn call_worker(inner: ArcBorrow<'_, Inner>, engine: &mut Engine) {
    engine.needs_worker = false;
    match engine.fault {
        Some(fault) => {
            inner.close_locked(&mut inner.status.lock(), fault);
            engine.announce_room(true);
        }
        None => inner.queue_worker(&inner.status.lock()),
    }
}

impl Deref for EngineGuard<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.locked.engine
    }
}

impl DerefMut for EngineGuard<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.locked.engine
    }
}

impl Drop for EngineGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.follow_up();
    }
}

impl CqHandler for Inner {
    fn on_completion(self: ArcBorrow<'_, Self>, completion: Completion) {
        if let Err(error) = completion.status {
            let status = &mut *self.status.lock();
            // A rejection flushes the receives before the event that names it.
            if error != FLUSHED || status.stage == Stage::Established {
                self.close_locked(status, error);
            }
        }
        let mut engine = EngineGuard::new(self, self.locked.lock());
        // SAFETY: ib_core calls this for the connection's CQ, in order and once for each entry.
        unsafe { engine.complete(completion) };
        let is_quiet = || !engine.has_event() && engine.peer != Peer::NotConnected;
        if engine.locked.callbacks.is_some() && !is_quiet() {
            engine.dispatch();
        }
    }
}

impl CmHandler for Inner {
    fn on_event(this: ArcBorrow<'_, Self>, event: CmEvent<'_>) {
        let status = &mut *this.status.lock();
        status.stage = match event {
            CmEvent::AddressResolved => Stage::AddressResolved,
            CmEvent::RouteResolved => Stage::RouteResolved,
            CmEvent::Established(terms) => {
                status
                    .peer
                    .get_or_insert_with(|| PeerTerms::new(terms, false));
                this.queue_worker(status);
                Stage::Established
            }
            CmEvent::Rejected(private_data) => {
                status.rejection = Some(PrivateData::new(private_data));
                return this.close_locked(status, ECONNREFUSED);
            }
            CmEvent::Ended(cause) => return this.close_locked(status, cause),
        };
        this.changed.notify_all();
    }
}

impl HrTimerCallback for Inner {
    type Pointer<'a> = Arc<Self>;

    fn run(this: ArcBorrow<'_, Self>, _: HrTimerCallbackContext<'_, Self>) -> HrTimerRestart {
        let mut status = this.status.lock();
        status.alarm_has_rung = true;
        this.news.store(1, Relaxed);
        this.queue_worker(&status);
        HrTimerRestart::NoRestart
    }
}

impl Stop for Inner {
    fn stop(self: ArcBorrow<'_, Self>) {
        let status = &mut *self.status.lock();
        status.has_hung_up = true;
        self.news.store(1, Relaxed);
        self.close_locked(status, ESHUTDOWN);
    }
}
