// SPDX-License-Identifier: GPL-2.0

//! What a connection's handles, handlers and worker share, and the locks around it.
//!
//! The order of the locks is `cm`, `state`, `status`. A destructor must not sleep, so it leaves a
//! note in `status`, which whoever next runs the engine acts on.

use super::{
    config::Config,
    deadline::Deadline,
    engine::Engine,
    events::Callbacks,
    limits::Limits,
    operations::{Holder, Outcome},
    queues::Pool,
    registry::{Stop, Ticket},
    runtime,
    status::{Ending, PeerTerms, PrivateData, Stage, Status},
    waiters::{Line, Waiters},
};
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    sys::{alloc::Table, net::Namespace, sleeper},
    verbs::{
        cm::{CmEvent, CmHandler, CmId, Context, NewId, Terms},
        cq::{Completion, CqHandler, FLUSHED},
    },
};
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

pub(super) struct State {
    pub(super) engine: Engine,
    /// Whoever takes them out calls them, so they run one at a time and under no lock.
    pub(super) callbacks: Option<KBox<dyn Callbacks>>,
    /// `Some` for a connection with callbacks, until they are dropped.
    pub(super) ticket: Option<Ticket>,
    /// Teardown, while a callback is running.
    pub(super) after_callback: Waiters,
    /// Dropping it cancels the timer.
    timer: Option<ArcHrTimerHandle<Link>>,
}

#[pin_data]
pub(super) struct Link {
    /// `None` once teardown has begun.
    #[pin]
    pub(super) cm: Mutex<Option<Arc<CmId>>>,
    #[pin]
    state: Mutex<State>,
    #[pin]
    pub(super) status: SpinLockIrq<Status>,
    /// Not zero while `status` has news for the engine.
    news: Atomic<i32>,
    /// For the stage, the start of the end, and the end of teardown.
    #[pin]
    pub(super) changed: CondVar,
    #[pin]
    worker: Work<Self>,
    #[pin]
    timer: HrTimer<Self>,
}

impl_has_work! {
    impl HasWork<Self> for Link { self.worker }
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Link {
        mode: RelativeMode<Monotonic>, field: self.timer
    }
}

/// Where a link's identifier comes from.
pub(super) enum Origin<'a> {
    New(&'a Namespace),
    Request(NewId<'a>, Terms<'a>),
}

impl Link {
    /// The result lives until it is closed.
    pub(super) fn new(origin: Origin<'_>) -> Result<Arc<Self>> {
        let init = try_pin_init!(Self {
            cm <- new_mutex!(None),
            state <- new_mutex!(State {
                engine: Engine::new()?,
                callbacks: None,
                ticket: None,
                after_callback: Waiters::new()?,
                timer: None,
            }),
            status <- new_spinlock_irq!(Status::default()),
            news: Atomic::new(0),
            changed <- new_condvar!(),
            worker <- new_work!(),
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
        Ok(this)
    }

    /// Calls the connection manager, while teardown cannot begin.
    pub(super) fn with_cm<T>(
        &self,
        context: Context,
        call: impl FnOnce(&Arc<CmId>) -> Result<T>,
    ) -> Result<T> {
        let cm = match context {
            Context::Thread => self.cm.lock(),
            // Elsewhere this lock comes before the handler's. Only teardown could have it now.
            Context::Handler => self.cm.try_lock().ok_or(ECONNRESET)?,
        };
        self.error().map_or(Ok(()), Err)?;
        call(cm.as_ref().ok_or(ENOTCONN)?)
    }

    /// Creates the QP and the pools, and posts the receives. Call once, within [`Self::with_cm`].
    pub(super) fn create_queues(
        self: &Arc<Self>,
        cm: &Arc<CmId>,
        config: &Config<'_>,
        limits: Limits,
        has_callbacks: bool,
    ) -> Result {
        let operations =
            self.lock()
                .engine
                .start(cm, self.clone(), config, limits, has_callbacks)?;
        let disowned = Table::with_capacity(operations, GFP_KERNEL)?;
        self.status.lock().disowned = disowned;
        Ok(())
    }

    /// Has the callbacks called from now on. Call once, within [`Self::with_cm`].
    pub(super) fn attach(self: &Arc<Self>, callbacks: KBox<dyn Callbacks>, ticket: Ticket) {
        let state = &mut *self.lock();
        (state.callbacks, state.ticket) = (Some(callbacks), Some(ticket));
        self.as_arc_borrow().queue_worker(&self.status.lock());
    }

    #[allow(clippy::result_large_err, reason = "it happens once for a connection")]
    pub(super) fn reach(&self, stage: Stage, deadline: Deadline) -> Result<(), Ending> {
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

    /// Lets the engine post if the connection is established. The first time, returns the peer's
    /// private data.
    #[inline]
    pub(super) fn establish(&self, engine: &mut Engine) -> Option<PrivateData> {
        let limits = &engine
            .queues
            .as_ref()
            .filter(|_| engine.peer_answers_reads.is_none())?
            .limits;
        let status = self.status.lock();
        let peer = status
            .peer
            .as_ref()
            .filter(|_| status.stage == Stage::Established)?;
        engine.peer_answers_reads = Some(peer.answers_reads(limits));
        Some(peer.private_data)
    }

    pub(super) fn wait_torn_down(&self, deadline: Deadline) -> Result {
        let mut status = self.status.lock();
        while !status.torn_down {
            deadline.wait(&self.changed, &mut status)?;
        }
        Ok(())
    }

    pub(super) fn error(&self) -> Option<Error> {
        self.status.lock().closing
    }

    /// Starts teardown at this side's wish. Does not sleep.
    pub(super) fn hang_up(self: &Arc<Self>) {
        self.as_arc_borrow().stop();
    }

    fn close_locked(self: ArcBorrow<'_, Self>, status: &mut Status, cause: Error) {
        self.queue_worker(status);
        match status.closing {
            None => self.changed.notify_all(),
            // The real error can arrive after the flush or the disconnection that it caused.
            Some(FLUSHED) if cause != ESHUTDOWN => {}
            Some(_) => return,
        }
        status.closing = Some(cause);
        self.news.store(1, Relaxed);
    }

    /// Takes note that the handle of an operation is gone. Does not sleep.
    pub(super) fn disown(self: &Arc<Self>, index: usize) {
        let mut status = self.status.lock();
        // There is room for every operation.
        let _ = status.disowned.push_within_capacity(index);
        self.news.store(1, Relaxed);
        self.as_arc_borrow().queue_worker(&status);
    }

    /// Replaces the timer. Once the connection is ending, none is set.
    pub(super) fn set_timer(self: &Arc<Self>, after: Option<Delta>) {
        let state = &mut *self.lock();
        (state.timer, state.engine.ahead_of_timer) = (None, None);
        let mut status = self.status.lock();
        status.timer_has_fired = false;
        let after = after.filter(|_| status.closing.is_none());
        drop(status);
        state.timer =
            after.map(|after| HrTimerPointer::start(self.clone(), after.max(Delta::ZERO)));
    }

    fn queue_worker(self: ArcBorrow<'_, Self>, status: &Status) {
        if status.closing.is_none() {
            // If it is queued already, that run will do.
            let _ = runtime::workqueue().enqueue(Arc::from(self));
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Brings the engine up to date, runs `step`, and passes on what came of both.
    #[inline(always)]
    fn advance<T>(
        self: ArcBorrow<'_, Self>,
        state: &mut State,
        step: impl FnOnce(&mut Engine) -> T,
    ) -> T {
        let engine = &mut state.engine;
        let was_sound = engine.fault.is_none();
        if self.news.load(Relaxed) != 0 {
            self.read_news(engine);
        }
        let result = step(engine);
        // Nobody is calling the callbacks, and no completion may come to start that.
        engine.needs_worker |= state.callbacks.is_some() && engine.has_event();
        if engine.needs_worker || was_sound && engine.fault.is_some() {
            self.follow_up(engine);
        }
        result
    }

    #[cold]
    fn read_news(&self, engine: &mut Engine) {
        loop {
            let mut status = self.status.lock();
            engine.fault = engine.fault.or(status.closing);
            engine.has_hung_up = status.has_hung_up;
            if core::mem::take(&mut status.timer_has_fired) {
                engine.ahead_of_timer = Some(engine.backlog());
            }
            let Some(index) = status.disowned.pop() else {
                return self.news.store(0, Relaxed);
            };
            drop(status);
            engine.invalidate(index);
            engine.pass_to(index, Holder::Nobody);
        }
    }

    #[cold]
    fn follow_up(self: ArcBorrow<'_, Self>, engine: &mut Engine) {
        engine.needs_worker = false;
        match engine.fault {
            Some(fault) => {
                self.close_locked(&mut self.status.lock(), fault);
                engine.announce_room(true);
            }
            None => self.queue_worker(&self.status.lock()),
        }
    }

    /// Runs `step` once. Sleeps.
    pub(super) fn with_engine<T>(self: &Arc<Self>, step: impl FnOnce(&mut Engine) -> T) -> T {
        self.as_arc_borrow().advance(&mut self.lock(), step)
    }

    /// Waits for the outcome of the operation whose handle the caller has.
    pub(super) fn outcome(self: &Arc<Self>, index: usize, timeout: Delta) -> Result<Outcome> {
        let (deadline, mut slept) = (Deadline::after(timeout), Ok(()));
        let mut state = self.lock();
        // No news concerns an operation that still has its handle.
        while !state.engine.operations.has_ended(index) {
            slept?;
            let left = Some(deadline.jiffies_left()).filter(|&left| left > 0);
            let (waiter, left) = state
                .engine
                .operations
                .waiter(index)
                .zip(left)
                .ok_or(ETIMEDOUT)?;
            // SAFETY: This thread leaves below, unless teardown has dropped the sleeper.
            unsafe { waiter.prepare(left) };
            drop(state);
            slept = sleeper::sleep();
            state = self.lock();
            if let Some(waiter) = state.engine.operations.waiter(index) {
                waiter.leave();
            }
        }
        Ok(self
            .as_arc_borrow()
            .advance(&mut state, |engine| engine.collect(index)))
    }

    /// Runs `step` whenever `waiters` are woken, until it has a result.
    pub(super) fn until<T>(
        self: &Arc<Self>,
        deadline: Deadline,
        waiters: impl Fn(&mut Engine) -> &mut Waiters,
        mut step: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<T> {
        let state = &mut self.lock();
        let error = loop {
            let waited = match self.as_arc_borrow().advance(state, &mut step) {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => {
                    Waiters::wait(state, |state| waiters(&mut state.engine), Some(deadline))
                }
                Err(error) => Err(error),
            };
            if let Err(error) = waited {
                break error;
            }
        };
        // This thread may have had a wake-up that it makes no use of.
        if error != ETIMEDOUT {
            waiters(&mut state.engine).wake_one();
        }
        Err(error)
    }

    /// Runs `step` until it finds room, behind the threads that came earlier. Fails with `EAGAIN`
    /// when the time is up. The step learns whether it is this thread's turn.
    #[inline(always)]
    pub(super) fn in_line<T>(
        self: &Arc<Self>,
        timeout: Delta,
        line: Pool,
        mut step: impl FnMut(&mut Engine, bool) -> Result<Option<T>>,
    ) -> Result<T> {
        let state = &mut self.lock();
        let in_turn = state.engine.lines[line as usize].is_empty();
        if let Some(result) = self.as_arc_borrow().advance(
            state,
            #[inline(always)]
            |engine| step(engine, in_turn),
        )? {
            return Ok(result);
        }
        let deadline = Deadline::after(timeout);
        let attempt = |state: &mut State| {
            self.as_arc_borrow()
                .advance(state, |engine| step(engine, true))
        };
        match Line::join(
            state,
            |state| &mut state.engine.lines[line as usize],
            deadline,
            attempt,
        ) {
            Err(ETIMEDOUT) => Err(EAGAIN),
            result => result,
        }
    }

    /// Runs `step`, and calls the callbacks for all that has happened until then, unless another
    /// thread is doing so. What happens meanwhile is left to the worker, behind its other work.
    pub(super) fn dispatch(self: ArcBorrow<'_, Self>, step: impl FnOnce(&mut Engine)) {
        let mut locked = self.lock();
        let callbacks = locked.callbacks.take();
        self.advance(&mut locked, step);
        let Some(mut callbacks) = callbacks else {
            return;
        };
        let private_data = self.establish(&mut locked.engine);
        if let Some(private_data) = private_data.filter(|_| !locked.engine.has_hung_up) {
            drop(locked);
            callbacks.established(private_data.bytes());
            locked = self.lock();
        }
        let mut round = locked.engine.begin_round();
        while let Some(event) = self.advance(&mut locked, |engine| engine.next_event(&mut round)) {
            drop(locked);
            let buffer = event.deliver(&mut *callbacks);
            locked = self.lock();
            if let Some(buffer) = buffer {
                locked.engine.receives.put_back(buffer);
            }
        }
        locked.callbacks = Some(callbacks);
        if locked.engine.has_event() {
            self.queue_worker(&self.status.lock());
        }
        locked.after_callback.wake_one();
    }
}

impl CqHandler for Link {
    fn on_completion(self: ArcBorrow<'_, Self>, completion: Completion) {
        if let Err(error) = completion.status {
            let status = &mut *self.status.lock();
            // A rejection flushes the receives before the event that names it.
            if error != FLUSHED || status.stage == Stage::Established {
                self.close_locked(status, error);
            }
        }
        // SAFETY: ib_core calls this for the connection's CQ, in order and once for each entry.
        self.dispatch(|engine| unsafe { engine.complete(completion) });
    }
}

impl CmHandler for Link {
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

impl HrTimerCallback for Link {
    type Pointer<'a> = Arc<Self>;

    fn run(this: ArcBorrow<'_, Self>, _: HrTimerCallbackContext<'_, Self>) -> HrTimerRestart {
        let mut status = this.status.lock();
        status.timer_has_fired = true;
        this.news.store(1, Relaxed);
        this.queue_worker(&status);
        HrTimerRestart::NoRestart
    }
}

impl Stop for Link {
    fn stop(self: ArcBorrow<'_, Self>) {
        let status = &mut *self.status.lock();
        status.has_hung_up = true;
        self.news.store(1, Relaxed);
        self.close_locked(status, ESHUTDOWN);
    }
}
