// SPDX-License-Identifier: GPL-2.0

//! A listener that calls back, and owns the connections that it accepts.

use super::{
    acceptor::{Acceptor, Handler},
    config::Config,
    endpoint::Endpoint,
    protocol::Protocol,
    queue::Queue,
    registry::Group,
    runtime,
};
use crate::{prelude::*, sys::net::Namespace};
use core::{marker::PhantomData, net::SocketAddr, ops::Deref};
use kernel::sync::Arc;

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
        Ok(self
            .endpoint
            .attach_in(Some(self.group), config, protocol)?
            .0)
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

/// Serves an address in the background.
///
/// Dropping it does not sleep, and starts to stop it. Even if it was forgotten, the module of its
/// callbacks is not unloaded before the last of them has returned.
#[must_use = "dropping a server stops it"]
pub struct Server {
    acceptor: Arc<Acceptor>,
    address: SocketAddr,
    group: Option<Group>,
}

impl Server {
    /// Listens as [`Listener::bind`](super::Listener::bind) does, and calls `on_request` for one
    /// request after the other. Sleeps.
    ///
    /// `on_request` runs on the connection manager's workqueue. It may sleep, but not wait for
    /// another connection to come or go.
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
        Self::serve(namespace, address, KBox::new(handler, GFP_KERNEL)?, code)
    }

    fn serve(
        namespace: &Namespace,
        address: SocketAddr,
        handler: Handler,
        code: usize,
    ) -> Result<Self> {
        let mut server = Self {
            acceptor: Acceptor::new(namespace)?,
            address,
            group: None,
        };
        let ticket = runtime::registry().enter(server.acceptor.clone(), code, None)?;
        server.group = Some(ticket.group);
        server.acceptor.serve(handler, ticket)?;
        server.address = server.acceptor.bind(address)?;
        Ok(server)
    }

    /// The address, with the port that was picked.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Why the server has stopped by itself: `ENODEV` once the device of its address is removed.
    pub fn error(&self) -> Option<Error> {
        self.acceptor.error()
    }

    /// Frees the address and ends every connection. Waits until each callback has had its last call
    /// and is dropped, so one of those would wait here for ever.
    pub fn stop(self) {
        self.acceptor.close(ESHUTDOWN);
        if let Some(group) = self.group {
            runtime::registry().join(group);
        }
    }
}

fn call<F: FnMut(Request<'_>)>(on_request: &mut F, endpoint: Endpoint, group: Group) {
    on_request(Request {
        endpoint,
        group,
        _during_the_callback: PhantomData,
    });
}

impl Drop for Server {
    fn drop(&mut self) {
        self.acceptor.close(ESHUTDOWN);
    }
}
