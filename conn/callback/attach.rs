// SPDX-License-Identifier: GPL-2.0

//! Giving connections to protocols: one as a client, or all that a server accepts.

use super::queue::{Protocol, Queue};
use crate::{
    conn::{
        cm::{acceptor::Acceptor, endpoint::Endpoint},
        config::Config,
        engine::Event,
        runtime::{self, Group},
    },
    prelude::*,
    sys::net::Namespace,
};
use core::{marker::PhantomData, net::SocketAddr, ops::Deref};
use kernel::sync::Arc;

impl Endpoint {
    /// Like [`Self::connect`], for a connection that calls `protocol`. If this fails, it never does.
    pub fn attach<P: Protocol>(self, config: &Config<'_>, protocol: P) -> Result<Client<P::Op>> {
        let (queue, group) = self.attach_in(None, config, protocol)?;
        Ok(Client { queue, group })
    }

    fn attach_in<P: Protocol>(
        self,
        group: Option<Group>,
        config: &Config<'_>,
        protocol: P,
    ) -> Result<(Queue<P::Op>, Group)> {
        // This is compiled into the same module as the calls of `P` and the code that drops it.
        let code = Queue::call::<P> as fn(_, _, _) as usize;
        // A protocol that is turned away must be dropped outside the connection's locks.
        let mut protocol = Some(protocol);
        let attach = |endpoint: &Self| {
            let (inner, queue) = (&endpoint.owner.inner, Queue::new(endpoint)?);
            let place = KBox::new_uninit(GFP_KERNEL)?;
            let ticket = runtime::enter(inner.clone(), code, group)?;
            let (group, own) = (ticket.group, queue.clone());
            let mut protocol = protocol.take().ok_or(EINVAL)?;
            let callbacks = move |event: Event<'_>| own.call(&mut protocol, event);
            let callbacks: KBox<_> = KBox::write(place, callbacks);
            inner.attach(callbacks, ticket);
            Ok((queue, group))
        };
        let (endpoint, attached) = self.start(config, true, attach)?;
        endpoint.owner.dismiss();
        Ok(attached)
    }
}

/// A connection that calls a [`Protocol`], from [`Endpoint::attach`]. It dereferences to its queue.
///
/// Dropping it does not sleep, and starts to end the connection. Even if it was forgotten, the
/// protocol's module is not unloaded before the last callback has returned.
#[must_use = "dropping a client ends its connection"]
pub struct Client<Op> {
    queue: Queue<Op>,
    group: Group,
}

impl<Op> Client<Op> {
    /// Ends the connection, and waits until the protocol has had its last call and is dropped.
    ///
    /// A callback of the same connection would wait here for ever.
    pub fn stop(self) {
        self.queue.disconnect();
        runtime::join(self.group);
    }
}

impl<Op> Deref for Client<Op> {
    type Target = Queue<Op>;

    fn deref(&self) -> &Queue<Op> {
        &self.queue
    }
}

impl<Op> Drop for Client<Op> {
    fn drop(&mut self) {
        self.queue.disconnect();
    }
}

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

/// Serves an address in the background.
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

    /// Why the server has stopped by itself: `ENODEV` once the device of its address is removed.
    pub fn error(&self) -> Option<Error> {
        self.acceptor.error()
    }

    /// Frees the address and ends every connection. Waits until each callback has had its last call
    /// and is dropped, so one of those would wait here for ever.
    pub fn stop(self) {
        self.acceptor.close(ESHUTDOWN);
        runtime::join(self.group);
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
