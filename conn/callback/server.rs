// SPDX-License-Identifier: GPL-2.0

//! An address whose connection requests go to a closure, and the connections that it accepts.

use super::queue::{Protocol, Queue};
use crate::{
    conn::{
        cm::{acceptor::Acceptor, endpoint::Endpoint},
        config::Config,
        runtime::{self, Group, Stop},
        wait::Deadline,
    },
    prelude::*,
    sys::net::Namespace,
};
use core::{marker::PhantomData, net::SocketAddr, ops::Deref};
use kernel::{fmt, sync::Arc, time::Delta};

/// A peer's connection request. It dereferences to its endpoint, and dropping it rejects the peer.
pub struct Request<'a> {
    endpoint: Endpoint,
    group: Group,
    /// It can be answered only in the connection manager's handler.
    _during_the_callback: PhantomData<&'a ()>,
}

impl Request<'_> {
    /// Accepts, with a connection that calls `protocol` until it ends or the server stops. Fails as
    /// [`Endpoint::connect`] does, and then never calls it.
    pub fn accept<P: Protocol>(self, config: &Config<'_>, protocol: P) -> Result<Queue<P::Op>> {
        let attached = self.endpoint.attach_in(Some(self.group), config, protocol);
        attached.map(|(queue, _)| queue)
    }

    /// As [`Endpoint::reject`].
    pub fn reject(self, private_data: &[u8]) -> Result {
        self.endpoint.reject(private_data)
    }
}

impl Deref for Request<'_> {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Request").field(&self.endpoint).finish()
    }
}

/// Serves an address in the background.
///
/// When a bond fails over or the address's device is removed, the connections there end, and the
/// server listens again as soon as it can.
///
/// Dropping it does not sleep, and starts to stop it. Even if it was forgotten, the module of its
/// callbacks is not unloaded before the last of them has returned.
#[must_use = "dropping a server stops it"]
pub struct Server {
    acceptor: Arc<Acceptor>,
    address: SocketAddr,
    group: Group,
}

impl Server {
    /// Listens as [`Listener::bind`](crate::conn::Listener::bind) does, and calls `on_request` for one
    /// request after the other. Sleeps.
    ///
    /// `on_request` runs on the connection manager's workqueue. It may sleep, which on iWARP holds
    /// up every connection manager event of the machine. It must not wait for another connection to
    /// come or go.
    pub fn start<F>(address: SocketAddr, on_request: F) -> Result<Self>
    where
        F: FnMut(Request<'_>) + Send + 'static,
    {
        Self::start_in(&Namespace::current()?, address, on_request)
    }

    /// Like [`Self::start`], in another namespace.
    pub fn start_in<F>(
        namespace: &Namespace,
        address: SocketAddr,
        mut on_request: F,
    ) -> Result<Self>
    where
        F: FnMut(Request<'_>) + Send + 'static,
    {
        // This is compiled into the same module as the calls of `F` and the code that drops it.
        let code = call::<F> as fn(_, _, _) as usize;
        let handler = move |endpoint, group| call(&mut on_request, endpoint, group);
        let acceptor = Acceptor::new(namespace)?;
        let mut server = Self {
            group: acceptor.serve(KBox::new(handler, GFP_KERNEL)?, code)?,
            acceptor,
            address,
        };
        server.address = server.acceptor.bind(address)?;
        Ok(server)
    }

    /// The address, with the port that was picked.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Why the server is not listening at present: `ENODEV` while its address has no device, or
    /// `ESHUTDOWN` after [`Self::stop_listening`]. Does not sleep.
    pub fn error(&self) -> Option<Error> {
        self.acceptor.error()
    }

    /// Calls `on_change` with the error when the server cannot listen again, or cannot now, and
    /// with `None` once it does. This replaces an earlier closure. Sleeps.
    ///
    /// `on_change` runs on a workqueue. It may sleep, and drop the server, but not call this or wait
    /// for the server.
    pub fn watch<F: FnMut(Option<Error>) + Send + 'static>(&self, mut on_change: F) -> Result {
        // This is compiled into the same module as the calls of `F` and the code that drops it.
        let code = tell::<F> as fn(_, _) as usize;
        let handler = move |outage| tell(&mut on_change, outage);
        self.acceptor.watch(KBox::new(handler, GFP_KERNEL)?, code)
    }

    /// Frees the address for good, and lets the connections go on. Waits for `on_request` if that is
    /// running, which therefore must not call this.
    pub fn stop_listening(&self) {
        self.acceptor.close(ESHUTDOWN);
        self.acceptor.release_address();
    }

    /// After [`Self::stop_listening`], waits until each connection has ended by itself and its
    /// protocol is dropped. Fails with `ETIMEDOUT` or `EINTR`, and then they go on.
    pub fn wait_closed(&self, timeout: Delta) -> Result {
        runtime::join_until(self.group, Deadline::after(timeout))
    }

    /// Frees the address and ends every connection. Waits until each callback has had its last call
    /// and is dropped, so one of those would wait here for ever.
    pub fn stop(self) {
        self.acceptor.as_arc_borrow().stop();
        runtime::join(self.group);
    }
}

fn tell<F: FnMut(Option<Error>)>(on_change: &mut F, outage: Option<Error>) {
    on_change(outage);
}

fn call<F: FnMut(Request<'_>)>(on_request: &mut F, endpoint: Endpoint, group: Group) {
    on_request(Request {
        endpoint,
        group,
        _during_the_callback: PhantomData,
    });
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Server")
            .field("address", &self.address)
            .field("error", &self.error())
            .finish_non_exhaustive()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.acceptor.as_arc_borrow().stop();
    }
}
