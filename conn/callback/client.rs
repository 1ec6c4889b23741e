// SPDX-License-Identifier: GPL-2.0

//! One connection that calls a protocol, and its owner.

use super::{
    attach::attach,
    queue::{Protocol, Queue},
};
use crate::{
    conn::{
        cm::{call::Call, dialer::Dialer, endpoint::Endpoint},
        config::Config,
        inner::{Inner, Origin},
        route::Route,
        runtime::{self, Group},
    },
    prelude::*,
    sys::net::Namespace,
    verbs::cm::CmCaller,
};
use core::{net::SocketAddr, ops::Deref};
use kernel::{fmt, time::Delta};

/// For the address and the route together. Neighbour discovery gives up after three seconds.
const RESOLVE_TIMEOUT: Delta = Delta::from_secs(10);

impl Endpoint {
    /// Like [`Self::connect`], for a connection that calls `protocol`. If this fails, it never does.
    ///
    /// For the side that connects, only a bad `config` or a lack of memory can fail this. Whatever
    /// the network says reaches [`Protocol::closed`].
    pub fn attach<P: Protocol>(self, config: &Config<'_>, protocol: P) -> Result<Client<P::Op>> {
        let (queue, group) = self.attach_in(None, config, protocol)?;
        Ok(Client { queue, group })
    }
}

/// A connection that calls a [`Protocol`]. It dereferences to its queue.
///
/// Dropping it does not sleep, and starts to end the connection. Even if it was forgotten, the
/// protocol's module is not unloaded before the last callback has returned.
#[must_use = "dropping a client ends its connection"]
pub struct Client<Op> {
    queue: Queue<Op>,
    group: Group,
}

impl<Op> Client<Op> {
    /// Connects to `peer` in the background, `after` from now. It sleeps only for memory, so a
    /// callback may call it.
    ///
    /// Every failure from resolving the address on reaches [`Protocol::closed`], also that of a bad
    /// `config`. For a time-out, call [`Queue::set_timer`] on the result.
    ///
    /// This itself fails only with `ENOMEM`, or with `ESHUTDOWN` once the protocol's module is being
    /// unloaded, and then never calls the protocol. The namespace is this task's, which for a
    /// callback is the initial one.
    pub fn start<P: Protocol<Op = Op>>(
        peer: SocketAddr,
        after: Delta,
        config: &Config<'_>,
        protocol: P,
    ) -> Result<Self> {
        Self::start_in(&Namespace::current()?, None, peer, after, config, protocol)
    }

    /// Like [`Self::start`], in another namespace and from `source` if there is one.
    pub fn start_in<P: Protocol<Op = Op>>(
        namespace: &Namespace,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        after: Delta,
        config: &Config<'_>,
        protocol: P,
    ) -> Result<Self> {
        let call = Call {
            namespace: namespace.clone(),
            source,
            peer,
            time_left: RESOLVE_TIMEOUT,
        };
        let (owner, mut protocol) = (Inner::open(Origin::New(namespace))?, Some(protocol));
        let (inner, route) = (&owner.inner, Route::unknown(namespace, source, peer));
        let dialer = Dialer::new(inner, call, config)?;
        // The caller may be a server's `on_request`. Nobody else knows the connection yet.
        let (queue, group) = inner.with_cm(CmCaller::Handler, |_| {
            attach(inner, &route, None, &mut protocol, || dialer.dial(after))
        })?;
        owner.dismiss();
        Ok(Self { queue, group })
    }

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

impl<Op> fmt::Debug for Client<Op> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Client").field(&self.queue).finish()
    }
}

impl<Op> Drop for Client<Op> {
    fn drop(&mut self) {
        self.queue.disconnect();
    }
}
