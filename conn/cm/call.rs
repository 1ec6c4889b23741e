// SPDX-License-Identifier: GPL-2.0

//! The steps of the side that connects: finding the route, and sending the connection request.

use crate::{
    conn::{
        config::{Config, Limits},
        inner::Inner,
        route::Route,
        status::Stage,
        wait::Deadline,
    },
    prelude::*,
    sys::net::Namespace,
    verbs::cm::{CmCaller, Terms},
};
use core::net::SocketAddr;
use kernel::{sync::Arc, time::Delta};

/// rdma_cm picks a port without asking TCP, where a software driver can then find it taken.
pub(crate) const PORT_RETRIES: u32 = 32;

/// The bytes of private data in a request on InfiniBand and RoCE.
const IN_REQUEST: usize = 56;

/// What this side proposes.
pub(crate) fn terms<'a>(config: &Config<'a>, limits: &Limits) -> Terms<'a> {
    Terms {
        private_data: config.private_data,
        responder_resources: limits.responder_resources.min(config.responder_resources),
        initiator_depth: limits.initiator_depth,
        retry_count: config.retry_count,
        rnr_retry_count: config.rnr_retry_count,
    }
}

/// Whom a connection calls, and from where.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) namespace: Namespace,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) peer: SocketAddr,
    /// What is left of the time-out for finding the route, which all retries share.
    pub(crate) time_left: Delta,
}

impl Call {
    /// Finds the device and the route for a new connection. Sleeps.
    pub(crate) fn resolve(&mut self, inner: &Inner) -> Result<Route> {
        let (deadline, caller) = (Deadline::after(self.time_left), CmCaller::Thread);
        let millis = || deadline.millis_left().max(1);
        inner.with_cm(caller, |cm| {
            cm.resolve_address(self.source, self.peer, millis())
        })?;
        inner.reach(Stage::AddressResolved, deadline)?;
        inner.with_cm(caller, |cm| cm.resolve_route(millis()))?;
        inner.reach(Stage::RouteResolved, deadline)?;
        self.time_left = deadline.left();
        let route = inner.with_cm(caller, |cm| Route::of(cm, &self.namespace, IN_REQUEST))?;
        inner.status.lock().route = Some(route.clone());
        Ok(route)
    }

    /// Creates the queues, and sends the request. `route` must be from [`Self::resolve`], and
    /// changes if another port has to be taken. Sleeps.
    pub(crate) fn connect(
        &mut self,
        inner: &Arc<Inner>,
        route: &mut Route,
        config: &Config<'_>,
        has_callbacks: bool,
    ) -> Result {
        let any_port = self.source.is_none_or(|source| source.port() == 0);
        let mut retries = 0..PORT_RETRIES;
        loop {
            let sent = inner.with_cm(CmCaller::Thread, |cm| {
                inner.create_queues(cm, config, route.limits, has_callbacks)?;
                cm.connect(terms(config, &route.limits))
            });
            match sent {
                Err(EADDRINUSE | EADDRNOTAVAIL) if any_port && retries.next().is_some() => {
                    inner.start_over(&self.namespace)?;
                    *route = self.resolve(inner)?;
                }
                sent => return sent,
            }
        }
    }
}
