// SPDX-License-Identifier: GPL-2.0

//! Where a connection runs, and what the device there allows.

use super::config::Limits;
use crate::{
    prelude::*,
    sys::net::Namespace,
    verbs::{cm::CmId, driver::Transport},
};
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

/// Where a connection runs.
#[derive(Clone, Debug)]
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

#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) limits: Limits,
    pub(crate) path: Path,
}

impl Route {
    /// For an identifier whose route is resolved, or that came with a request. `private_data` is
    /// what its message to the peer carries on InfiniBand and RoCE.
    pub(crate) fn of(cm: &CmId, namespace: &Namespace, private_data: usize) -> Result<Self> {
        let ((port, number), (local, peer)) = (cm.port()?, cm.addresses());
        let limits = Limits::new(port, number, private_data);
        let path = Path {
            local,
            peer,
            is_loopback: cm.is_loopback(),
            transport: limits.transport,
            namespace: namespace.clone(),
        };
        Ok(Self { limits, path })
    }

    /// What is known before anything is resolved.
    pub(crate) fn unknown(
        namespace: &Namespace,
        source: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> Self {
        let any = match peer {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let path = Path {
            local: source.unwrap_or(any),
            peer,
            is_loopback: false,
            transport: Transport::Unknown,
            namespace: namespace.clone(),
        };
        Self {
            limits: Limits::NONE,
            path,
        }
    }
}
