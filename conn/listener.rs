// SPDX-License-Identifier: GPL-2.0

//! Waiting for peers to call.

use super::{
    deadline::Deadline,
    endpoint::{Caller, PORT_RETRIES},
    runtime::{self, ModulePin},
    Config, Connection, Endpoint,
};
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    verbs::cm::{CmEvent, CmHandler, CmId},
};
use core::{mem, net::SocketAddr};
use kernel::{
    sync::{new_condvar, new_mutex, Arc, CondVar, Mutex},
    time::Delta,
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

/// Calls beyond this many that nobody has taken are rejected.
const BACKLOG: u16 = 128;

struct Backlog {
    /// Oldest first. Has no capacity once the listener is closed.
    callers: KVec<KBox<Caller>>,
    closed: Option<Error>,
}

#[pin_data]
struct Shared {
    #[pin]
    cm: Mutex<Option<CmId<Self>>>,
    #[pin]
    backlog: SpinLockIrq<Backlog>,
    #[pin]
    changed: CondVar,
    #[pin]
    worker: Work<Self>,
}

impl_has_work! {
    impl HasWork<Self> for Shared { self.worker }
}

impl Shared {
    /// Does not sleep.
    fn close(self: &Arc<Self>, cause: Error) {
        let mut backlog = self.backlog.lock();
        if backlog.closed.is_none() {
            backlog.closed = Some(cause);
            let _ = runtime::workqueue().enqueue(self.clone());
        }
        let rejected = mem::take(&mut backlog.callers);
        drop(backlog);
        drop(rejected);
        self.changed.notify_all();
    }

    fn release_address(&self) {
        *self.cm.lock() = None;
    }
}

impl WorkItem for Shared {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        this.release_address();
    }
}

impl CmHandler for Shared {
    fn on_event(this: &Arc<Self>, event: CmEvent<'_>) {
        match event {
            CmEvent::Request(call, terms) => {
                let caller = Caller::new(call, terms).and_then(|c| Ok(KBox::new(c, GFP_KERNEL)?));
                // A caller that finds no room is dropped after the lock, and so rejected.
                let _excess = caller.map(|c| this.backlog.lock().callers.push_within_capacity(c));
                this.changed.notify_all();
            }
            CmEvent::Ended(cause) => this.close(cause),
            _ => {}
        }
    }
}

/// An address at which peers can connect.
///
/// Dropping it does not sleep, and frees the address a little later. Connections live on.
pub struct Listener {
    shared: Arc<Shared>,
    address: SocketAddr,
    _module: ModulePin,
}

impl Listener {
    /// Listens at `address`, which may be unspecified. A port of 0 picks a free one. Sleeps.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let mut retries = 0..PORT_RETRIES;
        loop {
            match Self::try_bind(address) {
                Err(EADDRINUSE) if address.port() == 0 && retries.next().is_some() => {}
                result => return result,
            }
        }
    }

    fn try_bind(address: SocketAddr) -> Result<Self> {
        let backlog = Backlog {
            callers: KVec::with_capacity(BACKLOG.into(), GFP_KERNEL)?,
            closed: None,
        };
        let init = pin_init!(Shared {
            cm <- new_mutex!(None),
            backlog <- new_spinlock_irq!(backlog),
            changed <- new_condvar!(),
            worker <- new_work!(),
        });
        let mut listener = Self {
            shared: Arc::pin_init(init, GFP_KERNEL)?,
            address,
            _module: ModulePin::new(),
        };
        let mut slot = listener.shared.cm.lock();
        let cm = slot.insert(CmId::new(listener.shared.clone())?);
        listener.address.set_port(cm.listen(address, BACKLOG)?);
        drop(slot);
        Ok(listener)
    }

    /// The address, with the port that was picked.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a call. Fails with `ENODEV` once the address's device is removed.
    pub fn next(&self, timeout: Delta) -> Result<Endpoint> {
        let deadline = Deadline::after(timeout);
        loop {
            let mut backlog = self.shared.backlog.lock();
            backlog.closed.map_or(Ok(()), Err)?;
            let Ok(caller) = backlog.callers.remove(0) else {
                deadline.wait(&self.shared.changed, &mut backlog)?;
                continue;
            };
            drop(backlog);
            // A caller that has given up meanwhile is no fault of the listener.
            if let Ok(endpoint) = KBox::into_inner(caller).into_endpoint() {
                return Ok(endpoint);
            }
        }
    }

    /// Waits for a call, and accepts it.
    pub fn accept(&self, config: &Config<'_>, timeout: Delta) -> Result<Connection> {
        let deadline = Deadline::after(timeout);
        let connecting = self.next(timeout)?.connect(config)?;
        connecting.established(deadline.left())
    }

    /// Like dropping, but the address is free when this returns. Sleeps.
    pub fn close(self) {
        self.shared.release_address();
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.close(ESHUTDOWN);
    }
}
