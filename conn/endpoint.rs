// SPDX-License-Identifier: GPL-2.0

//! The steps before a connection: choosing a device, and agreeing with the peer.

use super::{
    deadline::Deadline,
    runtime::ModulePin,
    shared::{Offer, Shared, Stage},
    Config, Connection, Limits,
};
use crate::{
    prelude::*,
    verbs::cm::{Call, Terms},
};
use core::net::SocketAddr;
use kernel::{sync::Arc, time::Delta};

/// rdma_cm picks a port without asking TCP, where siw can then find it taken.
pub(super) const PORT_RETRIES: u32 = 32;

/// Closes the connection when it is dropped.
pub(super) struct Owner {
    pub(super) shared: Arc<Shared>,
    _module: ModulePin,
}

impl Owner {
    fn new(call: Option<Call<'_>>) -> Result<Self> {
        Ok(Self {
            shared: Shared::new(call)?,
            _module: ModulePin::new(),
        })
    }

    fn limits(&self) -> Result<Limits> {
        self.shared.with_cm(|cm| Ok(Limits::new(cm.port()?.0)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.close(ESHUTDOWN);
    }
}

/// A peer's call that waits in a listener's backlog.
pub(super) struct Caller {
    owner: Owner,
    offer: Offer,
}

impl Caller {
    pub(super) fn new(call: Call<'_>, terms: Terms<'_>) -> Result<Self> {
        Ok(Self {
            owner: Owner::new(Some(call))?,
            offer: Offer::new(terms),
        })
    }

    pub(super) fn into_endpoint(self) -> Result<Endpoint> {
        Ok(Endpoint {
            limits: self.owner.limits()?,
            owner: self.owner,
            role: Role::Answers(self.offer),
        })
    }
}

#[allow(clippy::large_enum_variant, reason = "an endpoint is short-lived")]
enum Role {
    /// With what is left of the time-out for finding the route, which all retries share.
    Calls(SocketAddr, Delta),
    Answers(Offer),
}

/// One end of a connection to be, whose device is known.
///
/// It comes from [`Self::resolve`] or from [`Listener::next`](super::Listener::next). Dropping
/// the latter rejects the peer's call.
pub struct Endpoint {
    owner: Owner,
    limits: Limits,
    role: Role,
}

impl Endpoint {
    /// Finds the device and the route that lead to `peer`. Sleeps.
    pub fn resolve(peer: SocketAddr, timeout: Delta) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let owner = Owner::new(None)?;
        let shared = &owner.shared;
        shared.with_cm(|cm| cm.resolve_address(peer, deadline.millis_left().max(1)))?;
        shared.reach(Stage::AddressResolved, deadline)?;
        shared.with_cm(|cm| cm.resolve_route(deadline.millis_left().max(1)))?;
        shared.reach(Stage::RouteResolved, deadline)?;
        Ok(Self {
            limits: owner.limits()?,
            owner,
            role: Role::Calls(peer, deadline.left()),
        })
    }

    /// What the device allows.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// What a calling peer sent, which the transport may have padded with zeroes.
    pub fn private_data(&self) -> &[u8] {
        match &self.role {
            Role::Calls(..) => &[],
            Role::Answers(offer) => offer.private_data(),
        }
    }

    /// Creates the queues and the pools, and then calls the peer or accepts its call. Sleeps.
    ///
    /// Fails with `EINVAL` for a `config` that makes no sense, with `E2BIG` for one beyond the
    /// [`Limits`], and with `EOPNOTSUPP` for one that needs MRs which the device does not have.
    pub fn connect(mut self, config: &Config<'_>) -> Result<Connecting> {
        let mut retries = 0..PORT_RETRIES;
        while let Err(error) = self.start(config) {
            match (error, self.role, retries.next()) {
                (EADDRINUSE | EADDRNOTAVAIL, Role::Calls(peer, time_left), Some(_)) => {
                    self = Self::resolve(peer, time_left)?;
                }
                _ => return Err(error),
            }
        }
        Ok(Connecting {
            endpoint: self,
            max_transfer: config.max_transfer,
        })
    }

    fn start(&self, config: &Config<'_>) -> Result {
        let shared = &self.owner.shared;
        shared.start(config, self.limits)?;
        let mut terms = Terms {
            private_data: config.private_data,
            responder_resources: self.limits.responder_resources,
            initiator_depth: self.limits.initiator_depth,
        };
        match &self.role {
            Role::Calls(..) => shared.with_cm(|cm| cm.connect(terms)),
            Role::Answers(offer) => {
                terms.responder_resources =
                    terms.responder_resources.min(offer.responder_resources);
                terms.initiator_depth = terms.initiator_depth.min(offer.initiator_depth);
                shared.with_cm(|cm| cm.accept(terms))
            }
        }
    }
}

/// A connection that waits for the peer's answer.
#[must_use = "dropping this ends the connection"]
pub struct Connecting {
    endpoint: Endpoint,
    max_transfer: usize,
}

impl Connecting {
    /// Waits for the answer. Fails with `ECONNREFUSED` if nothing listens, or the peer declines.
    pub fn established(self, timeout: Delta) -> Result<Connection> {
        let Endpoint {
            owner,
            limits,
            role,
        } = self.endpoint;
        let answer = owner
            .shared
            .reach(Stage::Established, Deadline::after(timeout))?;
        let peer = match role {
            Role::Calls(..) => answer.ok_or(ENOTCONN)?,
            Role::Answers(offer) => offer,
        };
        Ok(Connection {
            owner,
            limits,
            peer,
            max_transfer: self.max_transfer,
        })
    }
}
