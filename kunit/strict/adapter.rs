// SPDX-License-Identifier: GPL-2.0

//! The hardware, as a model behind one lock.

use core::ops::DerefMut;

use kernel::{
    new_delayed_work, new_mutex, new_work,
    prelude::*,
    sync::{Arc, ArcBorrow, Mutex},
    workqueue::{self, impl_has_delayed_work, impl_has_work, DelayedWork, Work, WorkItem},
};

use crate::{
    bindings,
    bus::Bus,
    cm,
    compat::{new_spinlock_irq, SpinLockIrq},
    faults::Countdowns,
    Counts, Fault, Profile, Rule, Timing,
};

mod copy;
pub(crate) mod cq;
mod events;
mod execute;
pub(crate) mod keys;
mod late;
pub(crate) mod layout;
pub(crate) mod port;
pub(crate) mod qp;
mod queues;
pub(crate) mod receive;
pub(crate) mod request;
pub(crate) mod retry;
mod ring;
pub(crate) mod signature;
mod table;

use table::Table;

pub(crate) const MAX_QPS: u32 = 256;
pub(crate) const MAX_CQS: u32 = 512;
pub(crate) const MAX_SRQS: u32 = 64;
pub(crate) const MAX_CQES: u32 = 1 << 18;
pub(crate) const MAX_READ_DEPTH: u32 = 16;

const RUN: u64 = 0;
const TICK: u64 = 1;
const RETRY: u64 = 2;
const EVENTS: u64 = 3;

/// How often a WR that waits for its peer looks again.
const RETRY_MILLISECONDS: u32 = 4;

#[pin_data]
pub(crate) struct Adapter {
    pub(crate) profile: Profile,
    pub(crate) bus: Bus,
    #[pin]
    state: SpinLockIrq<State>,
    /// Taken before `state`.
    #[pin]
    pub(crate) cm: Mutex<cm::Manager>,
    #[pin]
    run: Work<Self, RUN>,
    #[pin]
    tick: DelayedWork<Self, TICK>,
    #[pin]
    retry: DelayedWork<Self, RETRY>,
    #[pin]
    events: Work<Self, EVENTS>,
}

impl_has_work! { impl HasWork<Self, RUN> for Adapter { self.run } }
impl_has_delayed_work! { impl HasDelayedWork<Self, TICK> for Adapter { self.tick } }
impl_has_delayed_work! { impl HasDelayedWork<Self, RETRY> for Adapter { self.retry } }
impl_has_work! { impl HasWork<Self, EVENTS> for Adapter { self.events } }

/// The workers that a change of the state has left something to do.
#[derive(Default)]
struct Wakes {
    /// There are WRs to execute, or connections to close.
    run: bool,
    retry: bool,
    events: bool,
}

pub(crate) struct State {
    profile: Profile,
    pub(crate) keys: keys::Keys,
    pub(crate) qps: Table<qp::Qp>,
    pub(crate) cqs: Table<cq::Cq>,
    pub(crate) srqs: Table<receive::Srq>,
    pub(crate) port: port::Port,
    pub(crate) counts: Counts,
    pub(crate) countdowns: Countdowns,
    pub(crate) timing: Timing,
    pub(crate) last_violation: Option<Rule>,
    holds_completions: bool,
    late: Option<late::Late>,
    wakes: Wakes,
    /// Every byte passes through here, as through an adapter's packet buffer.
    packet: KVec<u8>,
    /// A datagram with its header, or the inline data of one WR.
    message: KVec<u8>,
}

impl Adapter {
    pub(crate) fn new(profile: &Profile, bus: Bus) -> Result<Arc<Self>> {
        if profile.max_send_sge.max(profile.max_recv_sge) as usize > request::MAX_SGES {
            return Err(EINVAL);
        }
        let state = State {
            profile: *profile,
            keys: keys::Keys::new(profile.max_mr)?,
            qps: Table::new(MAX_QPS)?,
            cqs: Table::new(MAX_CQS)?,
            srqs: Table::new(MAX_SRQS)?,
            port: port::Port::new(),
            counts: Counts::default(),
            countdowns: Countdowns::default(),
            timing: Timing::default(),
            last_violation: None,
            holds_completions: false,
            late: None,
            wakes: Wakes::default(),
            packet: KVec::from_elem(0, 4096, GFP_KERNEL)?,
            message: KVec::from_elem(0, port::GRH + port::MTU, GFP_KERNEL)?,
        };
        let adapter = pin_init!(Self {
            profile: *profile,
            bus,
            state <- new_spinlock_irq!(state),
            cm <- new_mutex!(cm::Manager::default()),
            run <- new_work!("rdma_strict::run"),
            tick <- new_delayed_work!("rdma_strict::tick"),
            retry <- new_delayed_work!("rdma_strict::retry"),
            events <- new_work!("rdma_strict::events"),
        });
        Arc::pin_init(adapter, GFP_KERNEL)
    }

    /// For changes that post no WR and fail no QP. The others need [`Self::update`].
    pub(crate) fn lock(&self) -> impl DerefMut<Target = State> + '_ {
        self.state.lock()
    }

    /// Changes the state, and wakes the workers that this left something to do.
    pub(crate) fn update<T>(self: ArcBorrow<'_, Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        // Each fails only if the work is already queued. The lock is held, so that none is queued
        // for a QP after its destruction.
        let (wakes, queue) = (
            core::mem::take(&mut state.wakes),
            workqueue::system_highpri(),
        );
        if wakes.run {
            let _ = queue.enqueue::<_, RUN>(Arc::from(self));
        }
        if wakes.retry {
            let delay = kernel::time::msecs_to_jiffies(RETRY_MILLISECONDS);
            let _ = queue.enqueue_delayed::<_, RETRY>(Arc::from(self), delay);
        }
        if wakes.events {
            let _ = queue.enqueue::<_, EVENTS>(Arc::from(self));
        }
        result
    }

    /// Has the connection manager's clock advance in a second.
    pub(crate) fn schedule_tick(self: ArcBorrow<'_, Self>) {
        let second = kernel::time::msecs_to_jiffies(1000);
        // It fails only if a tick is already due.
        let _ = workqueue::system_highpri().enqueue_delayed::<_, TICK>(Arc::from(self), second);
    }

    /// Waits for the workers, once no consumer is left to wake them.
    pub(crate) fn quiesce(&self) {
        // SAFETY: All are initialised, and the first two are the `work` of a `delayed_work`, at
        // offset zero.
        unsafe {
            let tick = Work::raw_get(DelayedWork::raw_as_work(&self.tick));
            bindings::flush_delayed_work(tick.cast());
            let retry = Work::raw_get(DelayedWork::raw_as_work(&self.retry));
            bindings::flush_delayed_work(retry.cast());
            bindings::flush_work(Work::raw_get(&self.run));
            bindings::flush_work(Work::raw_get(&self.events));
        }
    }

    pub(crate) fn counts(&self) -> Counts {
        let mut state = self.lock();
        let mut counts = state.counts;
        counts.qps = state.qps.iter().filter(|qp| !qp.attributes.is_gsi).count() as u64;
        counts.srqs = state.srqs.iter().count() as u64;
        counts.cqs = state.cqs.iter().count() as u64;
        state.keys.count(&mut counts);
        self.bus.count(&mut counts);
        counts.mappings = counts.mappings.saturating_sub(state.gsi_buffers());
        counts
    }
}

impl WorkItem<RUN> for Adapter {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        this.as_arc_borrow().update(|state| {
            state.run_all(&this.bus);
            // What that broke is closed next.
            state.wakes.run = false;
        });
        this.cm.lock().close_broken(this.as_arc_borrow());
    }
}

impl WorkItem<RETRY> for Adapter {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        <Self as WorkItem<RUN>>::run(this);
    }
}

impl WorkItem<EVENTS> for Adapter {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        // The lock is not held while a handler runs.
        let next = || this.lock().begin_event();
        while let Some(event) = next() {
            event.report();
            this.lock().end_event(event);
        }
    }
}

impl WorkItem<TICK> for Adapter {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        this.cm.lock().tick(this.as_arc_borrow());
    }
}

impl State {
    pub(crate) fn record(&mut self, rule: Rule) {
        pr_info!("broken rule: {rule:?}\n");
        self.counts.violations += 1;
        self.last_violation = Some(rule);
    }

    /// Records a rule that a call broke, and gives the call's error.
    pub(crate) fn refuse(&mut self, rule: Rule) -> Error {
        self.record(rule);
        match rule {
            Rule::SendQueueFull | Rule::ReceiveQueueFull | Rule::InlineLength => ENOMEM,
            Rule::MrBusy => EBUSY,
            _ => EINVAL,
        }
    }

    /// Fails if the chosen fault is due.
    pub(crate) fn risk(&mut self, fault: Fault) -> Result {
        if self.countdowns[fault as usize].strikes() {
            self.counts.faults += 1;
            return Err(ENOMEM);
        }
        Ok(())
    }
}
