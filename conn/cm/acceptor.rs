// SPDX-License-Identifier: GPL-2.0

//! An address that is listened on, and the connection requests that wait there.

use super::{call::PORT_RETRIES, endpoint::Endpoint};
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    conn::{
        inner::{CloseOnDrop, Inner, Origin},
        runtime::{self, Group, Stop, Ticket},
        wait::Deadline,
    },
    prelude::*,
    sys::net::Namespace,
    verbs::cm::{CmCaller, CmEvent, CmHandler, CmId, NewId, Terms},
};
use core::{
    mem,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};
use kernel::{
    impl_has_hr_timer,
    sync::{new_condvar, new_mutex, Arc, ArcBorrow, CondVar, Mutex},
    time::{
        hrtimer::{
            ArcHrTimerHandle, HrTimer, HrTimerCallback, HrTimerCallbackContext, HrTimerPointer,
            HrTimerRestart, RelativeMode,
        },
        Delta, Monotonic,
    },
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

/// How many requests may wait.
const BACKLOG: u16 = 128;
/// No event says when an address can be had again, so the acceptor keeps trying.
const RETRY: Delta = Delta::from_millis(500);

type RequestHandler = KBox<dyn FnMut(Endpoint, Group) + Send>;
type OutageHandler = KBox<dyn FnMut(Option<Error>) + Send>;

struct AcceptorState {
    /// Oldest first. Has no capacity once the acceptor is closed.
    requests: KVec<CloseOnDrop>,
    /// Why it listens no more, for good.
    closed: Option<Error>,
    /// Why it does not listen now, although it keeps trying.
    outage: Option<Error>,
    /// The worker is to listen anew.
    is_stale: bool,
    /// A server's, with its connections.
    group: Option<Group>,
    ends_connections: bool,
}

#[derive(Default)]
struct Binding {
    /// One for each family.
    ids: [Option<CmId>; 2],
    /// With its port, until it is released.
    address: Option<SocketAddr>,
    /// Dropping it cancels the timer.
    retry: Option<ArcHrTimerHandle<Acceptor>>,
}

struct Watcher {
    handler: OutageHandler,
    /// What the handler has last heard.
    told: Option<Error>,
    /// Dropped after the handler.
    _ticket: Ticket,
}

#[pin_data]
pub(crate) struct Acceptor {
    namespace: Namespace,
    #[pin]
    binding: Mutex<Binding>,
    /// A server's, which gets the requests in place of the backlog.
    #[pin]
    handler: Mutex<Option<(RequestHandler, Ticket)>>,
    #[pin]
    watcher: Mutex<Option<Watcher>>,
    #[pin]
    state: SpinLockIrq<AcceptorState>,
    #[pin]
    changed: CondVar,
    #[pin]
    worker: Work<Self>,
    #[pin]
    timer: HrTimer<Self>,
}

impl_has_work! {
    impl HasWork<Self> for Acceptor { self.worker }
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Acceptor {
        mode: RelativeMode<Monotonic>, field: self.timer
    }
}

impl Acceptor {
    /// Once it has an address or a handler, the result lives until it is closed.
    pub(crate) fn new(namespace: &Namespace) -> Result<Arc<Self>> {
        let state = AcceptorState {
            requests: KVec::with_capacity(BACKLOG.into(), GFP_KERNEL)?,
            closed: None,
            outage: None,
            is_stale: false,
            group: None,
            ends_connections: false,
        };
        let init = pin_init!(Self {
            namespace: namespace.clone(),
            binding <- new_mutex!(Binding::default()),
            handler <- new_mutex!(None),
            watcher <- new_mutex!(None),
            state <- new_spinlock_irq!(state),
            changed <- new_condvar!(),
            worker <- new_work!(),
            timer <- HrTimer::new(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Returns the address with its port.
    pub(crate) fn bind(self: &Arc<Self>, mut address: SocketAddr) -> Result<SocketAddr> {
        let (binding, mut retries) = (&mut *self.binding.lock(), 0..PORT_RETRIES);
        // Otherwise the worker may have released the address already.
        self.closed().map_or(Ok(()), Err)?;
        loop {
            match self.listen(address) {
                Err(EADDRINUSE) if address.port() == 0 && retries.next().is_some() => {}
                listening => {
                    let (ids, port) = listening?;
                    address.set_port(port);
                    (binding.ids, binding.address) = (ids, Some(address));
                    return Ok(address);
                }
            }
        }
    }

    fn listen(self: &Arc<Self>, address: SocketAddr) -> Result<([Option<CmId>; 2], u16)> {
        let new_id = || CmId::new(&self.namespace, self.clone());
        let (first, mut second) = (new_id()?, None);
        let port = first.listen(address, BACKLOG)?;
        // On iWARP one identifier for both families would refuse IPv4.
        if address.ip() == IpAddr::V6(Ipv6Addr::UNSPECIFIED) && !self.namespace.binds_v6_only() {
            second
                .insert(new_id()?)
                .listen((Ipv4Addr::UNSPECIFIED, port).into(), BACKLOG)?;
        }
        Ok(([Some(first), second], port))
    }

    /// Replaces identifiers that are tied to a device or a MAC address which the IP address has left.
    fn listen_again(self: &Arc<Self>) {
        let binding = &mut *self.binding.lock();
        let Some(address) = binding.address else {
            return;
        };
        // A device's removal waits for this.
        (binding.ids, binding.retry) = Default::default();
        let failure = self.listen(address).map(|(ids, _)| binding.ids = ids).err();
        let mut state = self.state.lock();
        let before = state.outage;
        state.outage = failure.map(|error| before.unwrap_or(error));
        drop(state);
        match (before, failure) {
            (None, Some(error)) => pr_warn!("cannot listen at {address:?} for now: {error:?}\n"),
            (Some(_), None) => pr_notice!("listening at {address:?} again\n"),
            _ => {}
        }
        binding.retry = failure.map(|_| HrTimerPointer::start(self.clone(), RETRY));
    }

    /// Has the worker call [`Self::listen_again`]. Does not sleep.
    fn mark_stale(self: ArcBorrow<'_, Self>) {
        let mut state = self.state.lock();
        state.is_stale = true;
        if state.closed.is_none() {
            self.queue_worker();
        }
    }

    fn queue_worker(self: ArcBorrow<'_, Self>) {
        // If it is queued already, that run will do.
        let _ = runtime::workqueue().enqueue(Arc::from(self));
    }

    /// Gives every request to `handler`, whose module has `code`. Call once, before binding.
    pub(crate) fn serve(self: &Arc<Self>, handler: RequestHandler, code: usize) -> Result<Group> {
        let ticket = runtime::enter(self.clone(), code, None)?;
        let (group, mut place) = (ticket.group, self.handler.lock());
        if let Some(error) = self.closed() {
            drop((place, handler));
            return Err(error);
        }
        *place = Some((handler, ticket));
        self.state.lock().group = Some(group);
        Ok(group)
    }

    /// Tells `handler`, whose module has `code`, when an outage begins or ends.
    pub(crate) fn watch(self: &Arc<Self>, handler: OutageHandler, code: usize) -> Result {
        let group = self.state.lock().group;
        let mut watcher = Some(Watcher {
            _ticket: runtime::enter(self.clone(), code, group)?,
            handler,
            told: None,
        });
        let mut place = self.watcher.lock();
        // Otherwise the worker may have had its last run.
        self.closed().map_or(Ok(()), Err)?;
        mem::swap(&mut *place, &mut watcher);
        self.as_arc_borrow().queue_worker();
        Ok(())
    }

    fn tell_watcher(&self) {
        let outage = self.state.lock().outage;
        if let Some(watcher) = &mut *self.watcher.lock() {
            if mem::replace(&mut watcher.told, outage) != outage {
                (watcher.handler)(outage);
            }
        }
    }

    /// Waits for a request that `take` has a result for. It has none if the peer has given up.
    pub(crate) fn next<T>(
        &self,
        deadline: Deadline,
        mut take: impl FnMut(Endpoint) -> Result<Option<T>>,
    ) -> Result<T> {
        // Peers that keep calling and giving up must hold off neither the time-out nor a signal.
        let mut overtime = 0..BACKLOG;
        loop {
            let mut backlog = self.state.lock();
            backlog.closed.map_or(Ok(()), Err)?;
            let Ok(request) = backlog.requests.remove(0) else {
                deadline.wait(&self.changed, &mut backlog)?;
                continue;
            };
            drop(backlog);
            // A peer that has given up meanwhile is no fault of the listener.
            if let Ok(endpoint) = Endpoint::passive(request, &self.namespace, CmCaller::Thread) {
                if let Some(result) = take(endpoint)? {
                    return Ok(result);
                }
            }
            if current!().signal_pending() {
                return Err(EINTR);
            }
            if deadline.jiffies_left() == 0 && overtime.next().is_none() {
                return Err(ETIMEDOUT);
            }
        }
    }

    fn closed(&self) -> Option<Error> {
        self.state.lock().closed
    }

    /// Why it is not listening.
    pub(crate) fn error(&self) -> Option<Error> {
        let state = self.state.lock();
        state.closed.or(state.outage)
    }

    /// Stops listening for good, and leaves the connections alone. Does not sleep.
    pub(crate) fn close(self: &Arc<Self>, cause: Error) {
        let mut state = self.state.lock();
        if state.closed.is_none() {
            state.closed = Some(cause);
            self.as_arc_borrow().queue_worker();
        }
        let rejected = mem::take(&mut state.requests);
        drop(state);
        drop(rejected);
        self.changed.notify_all();
    }

    /// Waits for a handler that is running.
    pub(crate) fn release_address(&self) {
        *self.binding.lock() = Binding::default();
    }
}

impl WorkItem for Acceptor {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        if this.closed().is_none() {
            if mem::take(&mut this.state.lock().is_stale) {
                this.listen_again();
            }
            return this.tell_watcher();
        }
        this.release_address();
        let server = this.handler.lock().take();
        let watcher = this.watcher.lock().take();
        drop((server, watcher));
        let state = this.state.lock();
        let group = state.group.filter(|_| state.ends_connections);
        drop(state);
        if let Some(group) = group {
            runtime::stop(group);
        }
    }
}

impl HrTimerCallback for Acceptor {
    type Pointer<'a> = Arc<Self>;

    fn run(this: ArcBorrow<'_, Self>, _: HrTimerCallbackContext<'_, Self>) -> HrTimerRestart {
        this.mark_stale();
        HrTimerRestart::NoRestart
    }
}

impl CmHandler for Acceptor {
    fn on_event(this: ArcBorrow<'_, Self>, event: CmEvent<'_>) {
        let is_server = this.state.lock().group.is_some();
        match event {
            // A listener's thread hears of it, and decides for itself.
            CmEvent::Ended(ENODEV) if !is_server => Arc::from(this).close(ENODEV),
            CmEvent::Ended(_) => this.mark_stale(),
            _ => {}
        }
    }

    fn on_request(this: ArcBorrow<'_, Self>, id: NewId<'_>, terms: Terms<'_>) {
        let Ok(request) = Inner::open(Origin::Request(id, terms)) else {
            return;
        };
        // Here and not on a workqueue, as the kernel's servers do it. siw overlooks a message that
        // overtakes its accepting, and a peer on this host can send none until this returns.
        if let Some((handler, ticket)) = &mut *this.handler.lock() {
            let endpoint = Endpoint::passive(request, &this.namespace, CmCaller::Handler);
            if let (Ok(endpoint), None) = (endpoint, this.closed()) {
                handler(endpoint, ticket.group);
            }
            return;
        }
        let mut backlog = this.state.lock();
        // iWARP does not say when a peer gives up, and the one that has waited longest is the most
        // likely to have. Dropping a request, after the lock, rejects it.
        let is_full = backlog.requests.len() == BACKLOG.into();
        let _oldest = is_full.then(|| backlog.requests.remove(0));
        let _too_late = backlog.requests.push_within_capacity(request);
        drop(backlog);
        this.changed.notify_all();
    }
}

impl Stop for Acceptor {
    fn stop(self: ArcBorrow<'_, Self>) {
        Arc::from(self).close(ESHUTDOWN);
        if !mem::replace(&mut self.state.lock().ends_connections, true) {
            self.queue_worker();
        }
    }
}
