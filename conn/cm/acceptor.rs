// SPDX-License-Identifier: GPL-2.0

//! An address that is listened on, and the connection requests that wait there.

use super::endpoint::{Endpoint, PORT_RETRIES};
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
    sync::{new_condvar, new_mutex, Arc, ArcBorrow, CondVar, Mutex},
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

/// How many requests may wait.
const BACKLOG: u16 = 128;

type RequestHandler = KBox<dyn FnMut(Endpoint, Group) + Send>;

struct WaitingRequests {
    /// Oldest first. Has no capacity once the acceptor is closed.
    requests: KVec<CloseOnDrop>,
    closed: Option<Error>,
}

#[pin_data]
pub(crate) struct Acceptor {
    namespace: Namespace,
    /// One for each family.
    #[pin]
    ids: Mutex<[Option<CmId>; 2]>,
    /// A server's, which gets the requests in place of the backlog.
    #[pin]
    handler: Mutex<Option<(RequestHandler, Ticket)>>,
    #[pin]
    backlog: SpinLockIrq<WaitingRequests>,
    #[pin]
    changed: CondVar,
    #[pin]
    worker: Work<Self>,
}

impl_has_work! {
    impl HasWork<Self> for Acceptor { self.worker }
}

impl Acceptor {
    /// Once it has an address or a handler, the result lives until it is closed.
    pub(crate) fn new(namespace: &Namespace) -> Result<Arc<Self>> {
        let backlog = WaitingRequests {
            requests: KVec::with_capacity(BACKLOG.into(), GFP_KERNEL)?,
            closed: None,
        };
        let init = pin_init!(Self {
            namespace: namespace.clone(),
            ids <- new_mutex!([None, None]),
            handler <- new_mutex!(None),
            backlog <- new_spinlock_irq!(backlog),
            changed <- new_condvar!(),
            worker <- new_work!(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Returns the address with its port.
    pub(crate) fn bind(self: &Arc<Self>, mut address: SocketAddr) -> Result<SocketAddr> {
        let mut retries = 0..PORT_RETRIES;
        loop {
            match self.listen(address).inspect_err(|_| self.release_address()) {
                Err(EADDRINUSE) if address.port() == 0 && retries.next().is_some() => {}
                port => {
                    address.set_port(port?);
                    return Ok(address);
                }
            }
        }
    }

    fn listen(self: &Arc<Self>, address: SocketAddr) -> Result<u16> {
        let [first, second] = &mut *self.ids.lock();
        // Otherwise the worker may have released the address already.
        self.error().map_or(Ok(()), Err)?;
        let new_id = || CmId::new(&self.namespace, self.clone());
        let port = first.insert(new_id()?).listen(address, BACKLOG)?;
        // On iWARP one identifier for both families would refuse IPv4.
        if address.ip() == IpAddr::V6(Ipv6Addr::UNSPECIFIED) && !self.namespace.binds_v6_only() {
            second
                .insert(new_id()?)
                .listen((Ipv4Addr::UNSPECIFIED, port).into(), BACKLOG)?;
        }
        Ok(port)
    }

    /// Gives every request to `handler`, whose module has `code`. Call once, before binding.
    pub(crate) fn serve(self: &Arc<Self>, handler: RequestHandler, code: usize) -> Result<Group> {
        let ticket = runtime::enter(self.clone(), code, None)?;
        let (group, mut place) = (ticket.group, self.handler.lock());
        if let Some(error) = self.error() {
            drop((place, handler));
            return Err(error);
        }
        *place = Some((handler, ticket));
        Ok(group)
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
            let mut backlog = self.backlog.lock();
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

    pub(crate) fn error(&self) -> Option<Error> {
        self.backlog.lock().closed
    }

    /// Does not sleep.
    pub(crate) fn close(self: &Arc<Self>, cause: Error) {
        let mut backlog = self.backlog.lock();
        if backlog.closed.is_none() {
            backlog.closed = Some(cause);
            // Nothing else queues it.
            let _ = runtime::workqueue().enqueue(self.clone());
        }
        let rejected = mem::take(&mut backlog.requests);
        drop(backlog);
        drop(rejected);
        self.changed.notify_all();
    }

    pub(crate) fn release_address(&self) {
        *self.ids.lock() = [None, None];
    }
}

impl WorkItem for Acceptor {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        // This waits for a handler that is running.
        this.release_address();
        let server = this.handler.lock().take();
        if let Some((handler, ticket)) = server {
            drop(handler);
            runtime::stop(ticket.group);
        }
    }
}

impl CmHandler for Acceptor {
    fn on_event(this: ArcBorrow<'_, Self>, event: CmEvent<'_>) {
        if let CmEvent::Ended(cause) = event {
            Arc::from(this).close(cause);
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
            if let (Ok(endpoint), None) = (endpoint, this.error()) {
                handler(endpoint, ticket.group);
            }
            return;
        }
        let mut backlog = this.backlog.lock();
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
    }
}
