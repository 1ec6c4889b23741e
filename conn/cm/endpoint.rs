// SPDX-License-Identifier: GPL-2.0

//! The steps before a connection: choosing a device, and agreeing with the peer.

use crate::{
    conn::{
        config::{Config, Limits},
        inner::{CloseOnDrop, Inner, Origin},
        status::{PeerTerms, Stage},
        wait::Deadline,
    },
    prelude::*,
    sys::net::Namespace,
    verbs::{
        cm::{CmCaller, CmId, Terms},
        driver::Transport,
    },
};
use core::net::SocketAddr;
use kernel::{sync::Arc, time::Delta};

/// rdma_cm picks a port without asking TCP, where a software driver can then find it taken.
pub(crate) const PORT_RETRIES: u32 = 32;

// The bytes of private data that each message carries on InfiniBand and RoCE.
const IN_REQUEST: usize = 56;
const IN_ACCEPTANCE: usize = 196;
const IN_REJECTION: usize = 148;

/// Where a connection runs.
#[derive(Clone)]
#[non_exhaustive]
pub struct Path {
    /// This side's address, even if the listener's is unspecified.
    pub local: SocketAddr,
    /// The other side's address.
    pub peer: SocketAddr,
    /// Whether the peer is at this side's own address, and so on this machine. Comparing the two
    /// addresses does not show that, since on InfiniBand and RoCE a caller can claim any.
    pub is_loopback: bool,
    /// The protocol on the wire.
    pub transport: Transport,
    /// The namespace of both addresses, for connecting again from any thread.
    pub namespace: Namespace,
}

enum Role {
    Active {
        source: Option<SocketAddr>,
        /// What is left of the time-out for finding the route, which all retries share.
        time_left: Delta,
    },
    /// Boxed, since each move of an endpoint takes its size in stack.
    Passive(KBox<PeerTerms>),
}

/// One end of a connection to be, whose device is known.
///
/// It comes from [`Self::resolve`] or from [`Listener::next`](crate::conn::Listener::next). Dropping
/// the latter rejects the peer's request.
pub struct Endpoint {
    pub(crate) owner: CloseOnDrop,
    pub(crate) limits: Limits,
    pub(crate) path: Path,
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
        let (deadline, caller) = (Deadline::after(timeout), CmCaller::Thread);
        let owner = Inner::open(Origin::New(namespace))?;
        let (inner, millis) = (&owner.inner, || deadline.millis_left().max(1));
        inner.with_cm(caller, |cm| cm.resolve_address(source, peer, millis()))?;
        inner.reach(Stage::AddressResolved, deadline)?;
        inner.with_cm(caller, |cm| cm.resolve_route(millis()))?;
        inner.reach(Stage::RouteResolved, deadline)?;
        let time_left = deadline.left();
        Self::new(owner, namespace, Role::Active { source, time_left }, caller)
    }

    /// For a connection that came from a connection request.
    pub(crate) fn passive(
        owner: CloseOnDrop,
        namespace: &Namespace,
        caller: CmCaller,
    ) -> Result<Self> {
        let request = owner.inner.status.lock().peer.ok_or(EINVAL)?;
        let request = KBox::new(request, GFP_KERNEL)?;
        Self::new(owner, namespace, Role::Passive(request), caller)
    }

    fn new(
        owner: CloseOnDrop,
        namespace: &Namespace,
        role: Role,
        caller: CmCaller,
    ) -> Result<Self> {
        let (limits, (local, peer), is_loopback) = owner.inner.with_cm(caller, |cm| {
            let (port, number) = cm.port()?;
            Ok((Limits::new(port, number), cm.addresses(), cm.is_loopback()))
        })?;
        let path = Path {
            local,
            peer,
            is_loopback,
            transport: limits.transport,
            namespace: namespace.clone(),
        };
        Ok(Self {
            owner,
            limits,
            path,
            role,
            caller,
        })
    }

    /// What the device allows.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The addresses and the transport.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What a peer sent with its request, which the transport may have padded with zeroes.
    pub fn private_data(&self) -> &[u8] {
        match &self.role {
            Role::Active { .. } => &[],
            Role::Passive(request) => request.private_data.bytes(),
        }
    }

    /// Declines the peer's request, with bytes for its [`Ending`](crate::conn::Ending). Sleeps.
    ///
    /// InfiniBand and RoCE carry 148 of them, iWARP 255 and siw 251. More fail with `EMSGSIZE`, and
    /// the request is then declined without any. Fails with `EINVAL` if there is no request.
    pub fn reject(self, private_data: &[u8]) -> Result {
        if let Role::Active { .. } = self.role {
            return Err(EINVAL);
        }
        self.check_private_data(private_data, IN_REJECTION)?;
        let inner = &self.owner.inner;
        inner.with_cm(self.caller, |cm| cm.reject(private_data, self.caller))
    }

    fn check_private_data(&self, data: &[u8], mut room: usize) -> Result {
        if self.limits.transport == Transport::Iwarp {
            room = self.limits.driver.max_iwarp_private_data();
        }
        (data.len() <= room).then_some(()).ok_or(EMSGSIZE)
    }

    /// Creates the queues, and sends the request or accepts the peer's. `attach` runs once that has
    /// worked, and before the connection can be torn down.
    pub(crate) fn start<T>(
        mut self,
        config: &Config<'_>,
        has_callbacks: bool,
        mut attach: impl FnMut(&Self) -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut retries = 0..PORT_RETRIES;
        loop {
            let inner = &self.owner.inner;
            let started = inner.with_cm(self.caller, |cm| {
                self.handshake(cm, config, has_callbacks)?;
                Ok(attach(&self))
            });
            match (started, &self.role) {
                (Ok(attached), _) => return Ok((self, attached?)),
                (Err(EADDRINUSE | EADDRNOTAVAIL), &Role::Active { source, time_left })
                    if source.is_none_or(|source| source.port() == 0)
                        && retries.next().is_some() =>
                {
                    self =
                        Self::resolve_in(&self.path.namespace, source, self.path.peer, time_left)?;
                }
                (Err(error), _) => return Err(error),
            }
        }
    }

    fn handshake(&self, cm: &Arc<CmId>, config: &Config<'_>, has_callbacks: bool) -> Result {
        let (inner, limits) = (&self.owner.inner, self.limits);
        let mut terms = Terms {
            private_data: config.private_data,
            responder_resources: limits.responder_resources.min(config.responder_resources),
            initiator_depth: limits.initiator_depth,
            retry_count: config.retry_count,
            rnr_retry_count: config.rnr_retry_count,
        };
        let Role::Passive(request) = &self.role else {
            self.check_private_data(config.private_data, IN_REQUEST)?;
            inner.create_queues(cm, config, limits, has_callbacks)?;
            return cm.connect(terms);
        };
        self.check_private_data(config.private_data, IN_ACCEPTANCE)?;
        inner.create_queues(cm, config, limits, has_callbacks)?;
        terms.responder_resources = terms.responder_resources.min(request.responder_resources);
        terms.initiator_depth = terms.initiator_depth.min(request.initiator_depth);
        cm.accept(terms, self.caller)
    }
}
