// SPDX-License-Identifier: GPL-2.0

//! Waiting for peers to connect.

use super::connection::Connection;
use crate::{
    conn::{
        cm::{acceptor::Acceptor, endpoint::Endpoint},
        config::Config,
        wait::Deadline,
    },
    prelude::*,
    sys::{module::ModulePin, net::Namespace},
};
use core::net::SocketAddr;
use kernel::{fmt, sync::Arc, time::Delta};

/// An address at which peers can connect.
///
/// Up to 128 requests wait for [`Self::next`]; one more rejects the oldest. Dropping the listener
/// does not sleep, and frees the address a little later. Connections live on. After a bond's
/// failover it listens again by itself.
pub struct Listener {
    acceptor: Arc<Acceptor>,
    address: SocketAddr,
    _module: ModulePin,
}

impl Listener {
    /// Listens at `address` in this task's namespace. A port of 0 picks a free one. Sleeps.
    ///
    /// The address may be unspecified. `[::]` takes IPv4 too, unless `net.ipv6.bindv6only` is set.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        Self::bind_in(&Namespace::current()?, address)
    }

    /// Like [`Self::bind`], in another namespace.
    pub fn bind_in(namespace: &Namespace, address: SocketAddr) -> Result<Self> {
        let mut listener = Self {
            acceptor: Acceptor::new(namespace)?,
            address,
            _module: ModulePin::new(),
        };
        listener.address = listener.acceptor.bind(address)?;
        Ok(listener)
    }

    /// The address, with the port that was picked.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a connection request. Fails with `ENODEV` once the address's device is removed.
    ///
    /// On iWARP only connecting shows that the peer has given up, with `ECONNRESET`.
    pub fn next(&self, timeout: Delta) -> Result<Endpoint> {
        let take = |endpoint| Ok(Some(endpoint));
        self.acceptor.next(Deadline::after(timeout), take)
    }

    /// Waits for a request and accepts it. Passes over peers that have given up.
    pub fn accept(&self, config: &Config<'_>, timeout: Delta) -> Result<Connection> {
        let deadline = Deadline::after(timeout);
        self.acceptor.next(deadline, |endpoint| {
            let connecting = endpoint.connect(config);
            match connecting.and_then(|connecting| connecting.established(deadline.left())) {
                Err(ECONNRESET | ECONNREFUSED | ECONNABORTED | EHOSTUNREACH | EPIPE) => Ok(None),
                // The connection manager's own time-out is the peer's doing too.
                Err(ETIMEDOUT) if deadline.millis_left() > 0 => Ok(None),
                result => result.map(Some),
            }
        })
    }

    /// Rejects all requests from now on. [`Self::next`] and [`Self::accept`] fail with `ESHUTDOWN`,
    /// also in threads that are waiting for a request. Does not sleep.
    pub fn shut_down(&self) {
        self.acceptor.close(ESHUTDOWN);
    }

    /// Like dropping, but the address is free when this returns. Sleeps.
    pub fn close(self) {
        self.acceptor.release_address();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Listener")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shut_down();
    }
}
