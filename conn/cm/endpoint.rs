// SPDX-License-Identifier: GPL-2.0

//! The step before a connection: its device is known, and the peer has yet to agree.

use super::call::{self, Call};
use crate::{
    conn::{
        config::{Config, Limits},
        inner::{CloseOnDrop, Inner, Origin},
        route::{Path, Route},
        status::PeerTerms,
    },
    prelude::*,
    sys::net::Namespace,
    verbs::{cm::CmCaller, driver::Transport},
};
use core::net::SocketAddr;
use kernel::{fmt, time::Delta};

// The bytes of private data that each answer carries on InfiniBand and RoCE.
const IN_ACCEPTANCE: usize = 196;
const IN_REJECTION: usize = 148;

/// Boxed, since each move of an endpoint takes its size in stack.
enum Role {
    Active(KBox<Call>),
    Passive(KBox<PeerTerms>),
}

/// One end of a connection to be, whose device is known.
///
/// It comes from [`Self::resolve`] or from [`Listener::next`](crate::conn::Listener::next). Dropping
/// the latter rejects the peer's request.
pub struct Endpoint {
    pub(crate) owner: CloseOnDrop,
    pub(crate) route: Route,
    role: Role,
    caller: CmCaller,
}

impl Endpoint {
    /// Finds the device and the route that lead to `peer` from this task's namespace. Sleeps.
    pub fn resolve(peer: SocketAddr, timeout: Delta) -> Result<Self> {
        Self::resolve_in(&Namespace::current()?, None, peer, timeout)
    }

    /// Like [`Self::resolve`], from `source` if there is one. Its port may be 0 for any.
    pub fn resolve_in(
        namespace: &Namespace,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Delta,
    ) -> Result<Self> {
        let call = Call {
            namespace: namespace.clone(),
            source,
            peer,
            time_left: timeout,
        };
        let mut call = KBox::new(call, GFP_KERNEL)?;
        let owner = Inner::open(Origin::New(namespace))?;
        Ok(Self {
            route: call.resolve(&owner.inner)?,
            owner,
            role: Role::Active(call),
            caller: CmCaller::Thread,
        })
    }

    /// For a connection that came from a connection request.
    pub(crate) fn passive(
        owner: CloseOnDrop,
        namespace: &Namespace,
        caller: CmCaller,
    ) -> Result<Self> {
        let inner = &owner.inner;
        let request = inner.status.lock().peer.ok_or(EINVAL)?;
        Ok(Self {
            role: Role::Passive(KBox::new(request, GFP_KERNEL)?),
            route: inner.with_cm(caller, |cm| Route::of(cm, namespace, IN_ACCEPTANCE))?,
            owner,
            caller,
        })
    }

    /// What the device allows.
    pub fn limits(&self) -> &Limits {
        &self.route.limits
    }

    /// The addresses and the transport.
    pub fn path(&self) -> &Path {
        &self.route.path
    }

    /// What a peer sent with its request, which the transport may have padded with zeroes.
    pub fn private_data(&self) -> &[u8] {
        match &self.role {
            Role::Active(_) => &[],
            Role::Passive(request) => request.private_data.bytes(),
        }
    }

    /// Declines the peer's request, with bytes for its [`Ending`](crate::conn::Ending). Sleeps.
    ///
    /// InfiniBand and RoCE carry 148 of them, iWARP 255 and siw 251. More fail with `EMSGSIZE`, and
    /// the request is then declined without any. Fails with `EINVAL` if there is no request.
    pub fn reject(self, private_data: &[u8]) -> Result {
        let room = match (&self.role, self.limits()) {
            (Role::Active(_), _) => return Err(EINVAL),
            (_, limits) if limits.transport == Transport::Iwarp => limits.private_data,
            _ => IN_REJECTION,
        };
        if private_data.len() > room {
            return Err(EMSGSIZE);
        }
        let inner = &self.owner.inner;
        inner.with_cm(self.caller, |cm| cm.reject(private_data, self.caller))
    }

    /// Creates the queues, and sends the request or accepts the peer's.
    ///
    /// `attach` runs before the connection can be torn down, and if it succeeds, so does this. With
    /// `has_callbacks`, the side that connects then learns of a failure as it would on any other
    /// device: by the connection's end.
    pub(crate) fn start<T>(
        &mut self,
        config: &Config<'_>,
        has_callbacks: bool,
        attach: impl FnOnce(&Route) -> Result<T>,
    ) -> Result<T> {
        let (inner, route, caller) = (&self.owner.inner, &mut self.route, self.caller);
        match &mut self.role {
            Role::Active(call) => {
                let attached = inner.with_cm(caller, |cm| {
                    config.require(&route.limits, cm)?;
                    attach(route)
                })?;
                match call.connect(inner, route, config, has_callbacks) {
                    Err(error) if has_callbacks => inner.fail(error),
                    sent => sent?,
                }
                Ok(attached)
            }
            Role::Passive(request) => inner.with_cm(caller, |cm| {
                inner.create_queues(cm, config, route.limits, has_callbacks)?;
                let mut terms = call::terms(config, &route.limits);
                terms.responder_resources =
                    terms.responder_resources.min(request.responder_resources);
                terms.initiator_depth = terms.initiator_depth.min(request.initiator_depth);
                cm.accept(terms, caller)?;
                attach(route)
            }),
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Endpoint")
            .field("path", self.path())
            .finish_non_exhaustive()
    }
}
