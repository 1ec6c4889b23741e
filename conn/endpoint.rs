// SPDX-License-Identifier: GPL-2.0

//! The steps before a connection: choosing a device, and agreeing with the peer.

use super::{
    config::Config,
    deadline::Deadline,
    limits::Limits,
    link::{Link, Origin},
    status::{PeerTerms, Stage},
};
use crate::{
    prelude::*,
    sys::{module::ModulePin, net::Namespace},
    verbs::{
        cm::{CmId, Context, Terms},
        driver::{Driver, Transport},
    },
};
use core::net::SocketAddr;
use kernel::{sync::Arc, time::Delta};

/// rdma_cm picks a port without asking TCP, where siw can then find it taken.
pub(super) const PORT_RETRIES: u32 = 32;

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

/// Closes a connection when it is dropped.
pub(super) struct Owner {
    pub(super) link: Arc<Link>,
    /// `None` once the connection looks after itself.
    module: Option<ModulePin>,
}

impl Owner {
    pub(super) fn new(origin: Origin<'_>) -> Result<Self> {
        Ok(Self {
            link: Link::new(origin)?,
            module: Some(ModulePin::new()),
        })
    }

    /// For a connection that is in the registry, which ends it at the latest.
    pub(super) fn dismiss(mut self) {
        self.module = None;
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.module.is_some() {
            self.link.hang_up();
        }
    }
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

/// The three messages of the connection manager that carry private data.
enum Handshake {
    Request,
    Accept,
    Reject,
}

/// One end of a connection to be, whose device is known.
///
/// It comes from [`Self::resolve`] or from [`Listener::next`](super::Listener::next). Dropping
/// the latter rejects the peer's request.
pub struct Endpoint {
    pub(super) owner: Owner,
    pub(super) limits: Limits,
    pub(super) path: Path,
    role: Role,
    context: Context,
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
        let deadline = Deadline::after(timeout);
        let owner = Owner::new(Origin::New(namespace))?;
        let link = &owner.link;
        link.with_cm(Context::Thread, |cm| {
            cm.resolve_address(source, peer, deadline.millis_left().max(1))
        })?;
        link.reach(Stage::AddressResolved, deadline)?;
        link.with_cm(Context::Thread, |cm| {
            cm.resolve_route(deadline.millis_left().max(1))
        })?;
        link.reach(Stage::RouteResolved, deadline)?;
        let time_left = deadline.left();
        Self::new(
            owner,
            namespace,
            Role::Active { source, time_left },
            Context::Thread,
        )
    }

    /// For a link that came from a connection request.
    pub(super) fn passive(owner: Owner, namespace: &Namespace, context: Context) -> Result<Self> {
        let request = owner.link.status.lock().peer.ok_or(EINVAL)?;
        let request = KBox::new(request, GFP_KERNEL)?;
        Self::new(owner, namespace, Role::Passive(request), context)
    }

    fn new(owner: Owner, namespace: &Namespace, role: Role, context: Context) -> Result<Self> {
        let (limits, (local, peer), is_loopback) = owner.link.with_cm(context, |cm| {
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
            context,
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

    /// Declines the peer's request, with bytes for its [`Ending`](super::Ending). Sleeps.
    ///
    /// InfiniBand and RoCE carry 148 of them, iWARP 255 and siw 251. More fail with `EMSGSIZE`, and
    /// the request is then declined without any. Fails with `EINVAL` if there is no request.
    pub fn reject(self, private_data: &[u8]) -> Result {
        if let Role::Active { .. } = self.role {
            return Err(EINVAL);
        }
        self.check_private_data(private_data, Handshake::Reject)?;
        self.owner
            .link
            .with_cm(self.context, |cm| cm.reject(private_data, self.context))
    }

    fn check_private_data(&self, data: &[u8], message: Handshake) -> Result {
        let room = match (self.limits.transport, message) {
            // It adds four bytes of its own, and counts them all in eight bits.
            (Transport::Iwarp, _) if self.limits.driver == Driver::Siw => 251,
            (Transport::Iwarp, _) => 255,
            (_, Handshake::Request) => 56,
            (_, Handshake::Accept) => 196,
            (_, Handshake::Reject) => 148,
        };
        (data.len() <= room).then_some(()).ok_or(EMSGSIZE)
    }

    /// Creates the queues, and sends the request or accepts the peer's. `attach`, if any, runs once
    /// that has worked, and before the connection can be torn down.
    pub(super) fn start<T>(
        mut self,
        config: &Config<'_>,
        mut attach: Option<impl FnOnce(&Self) -> Result<T>>,
    ) -> Result<(Self, Option<T>)> {
        let mut retries = 0..PORT_RETRIES;
        loop {
            let link = &self.owner.link;
            let started = link.with_cm(self.context, |cm| {
                self.handshake(cm, config, attach.is_some())?;
                Ok(attach.take().map(|attach| attach(&self)))
            });
            match (started, &self.role) {
                (Ok(attached), _) => return Ok((self, attached.transpose()?)),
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
        let mut terms = Terms {
            private_data: config.private_data,
            responder_resources: self
                .limits
                .responder_resources
                .min(config.responder_resources),
            initiator_depth: self.limits.initiator_depth,
            retry_count: config.retry_count,
            rnr_retry_count: config.rnr_retry_count,
        };
        let start = |message| {
            self.check_private_data(config.private_data, message)?;
            self.owner
                .link
                .create_queues(cm, config, self.limits, has_callbacks)
        };
        match &self.role {
            Role::Active { .. } => {
                start(Handshake::Request)?;
                cm.connect(terms)
            }
            Role::Passive(request) => {
                start(Handshake::Accept)?;
                terms.responder_resources =
                    terms.responder_resources.min(request.responder_resources);
                terms.initiator_depth = terms.initiator_depth.min(request.initiator_depth);
                cm.accept(terms, self.context)
            }
        }
    }
}
