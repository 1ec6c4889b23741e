// SPDX-License-Identifier: GPL-2.0

//! A subsystem that is being served: a [`Server`] at each of its addresses.

use crate::{
    name::Nqn, namespace::Namespace, session::Session, settings::Access, subsystem::Subsystem,
};
use kernel::sync::Arc;
use rdma_rw_rs::{
    conn::{Request, Server},
    prelude::*,
};

const IS_IT_FREE: &str =
    ". Is it this machine's, and free? The namespace in RAM takes its port unless mib=0";

/// Dropping it waits until the connections have ended, and the disk is closed.
pub(crate) struct Service {
    servers: KVec<Server>,
    /// Dropped last and by the same task, so the disk is free when that task's system call returns.
    subsystem: Arc<Subsystem>,
}

impl Service {
    pub(crate) fn start(nqn: Nqn, namespace: Namespace, access: Access) -> Result<Self> {
        let mut this = Self {
            servers: KVec::with_capacity(access.addresses.len(), GFP_KERNEL)?,
            subsystem: Arc::pin_init(Subsystem::new(nqn, namespace, access), GFP_KERNEL)?,
        };
        for &address in &this.subsystem.access.addresses {
            let subsystem = this.subsystem.clone();
            let server = Server::start(address, move |request| on_request(request, &subsystem));
            let server = server.inspect_err(|&error| {
                let hint = match error {
                    // rdma_cm gives the second for a port that a wildcard has, too.
                    EADDRINUSE | EADDRNOTAVAIL => IS_IT_FREE,
                    _ => "",
                };
                pr_err!("cannot listen at {address:?}: {error:?}{hint}\n");
            })?;
            this.servers.push_within_capacity(server)?;
        }
        Ok(this)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.servers.drain_all().for_each(Server::stop);
    }
}

/// Dropping a request rejects it.
fn on_request(request: Request<'_>, subsystem: &Arc<Subsystem>) {
    if subsystem.access.allow_remote || request.path().is_loopback {
        if let Err(error) = Session::answer(request, subsystem) {
            pr_warn!("cannot answer a connection request: {error:?}\n");
        }
    } else if subsystem.is_first_refusal() {
        let caller = request.path().peer.ip();
        pr_notice!("rejecting {caller:?}: other addresses need allow_remote=1\n");
    }
}
