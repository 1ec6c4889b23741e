// SPDX-License-Identifier: GPL-2.0

//! How a host gets the namespace in RAM, so that it cannot take it for that of an earlier load.
//!
//! A new UUID is not enough: a host that reconnects sends its waiting I/O before it looks at that.
//! So a host that is new to this load finds no namespace, and gives up any disk that it had. Then
//! an asynchronous event makes it look again, and the namespace is attached.

use crate::{command::Command, name::Nqn};
use core::net::IpAddr;
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    new_mutex, Mutex,
};
use rdma_rw_rs::{conn::Path, prelude::*};

/// One more makes the oldest lose its disk when it next reconnects.
const MAX_HOSTS: usize = 256;

/// A host on one path. On another path it may still have an earlier load's disk.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Host {
    nqn: Nqn,
    addresses: [IpAddr; 2],
}

impl Host {
    pub(crate) fn new(nqn: Nqn, path: &Path) -> Self {
        let addresses = [path.local.ip(), path.peer.ip()];
        Self { nqn, addresses }
    }
}

/// The hosts that have the namespace, oldest first.
#[pin_data]
pub(crate) struct Attached {
    #[pin]
    hosts: Mutex<KVVec<Host>>,
    /// Counts the hosts that were added.
    generation: Atomic<u32>,
}

impl Attached {
    pub(crate) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            hosts <- new_mutex!(KVVec::with_capacity(MAX_HOSTS, GFP_KERNEL)?),
            generation: Atomic::new(0),
        })
    }

    pub(crate) fn has(&self, host: &Host) -> bool {
        self.hosts.lock().contains(host)
    }

    pub(crate) fn generation(&self) -> u32 {
        self.generation.load(Relaxed)
    }

    pub(crate) fn add(&self, host: Host) -> Result {
        let mut hosts = self.hosts.lock();
        if !hosts.contains(&host) {
            self.generation.add(1, Relaxed);
        }
        hosts.retain(|other| *other != host);
        if hosts.len() == MAX_HOSTS {
            hosts.remove(0)?;
        }
        Ok(hosts.push_within_capacity(host)?)
    }
}

/// One controller's event that says that the namespaces have changed.
#[derive(Default)]
pub(crate) struct Notice {
    /// The host's Asynchronous Event Request, which waits for its answer.
    pub(crate) request: Option<Command>,
    /// The host has been shown that there is no namespace.
    pub(crate) is_due: bool,
    pub(crate) was_sent: bool,
    /// [`Attached::generation`] when the host last heeded the event.
    pub(crate) generation: u32,
}

impl Notice {
    /// The log of changed namespaces, which the host reads before it looks again.
    pub(crate) const LOG_PAGE: u64 = 0x04;

    /// A host with two paths refuses the new namespace on one while the other still has the old one.
    /// So it is told to look again once another path has been attached.
    pub(crate) fn repeat_if_stale(&mut self, attached: &Attached) {
        self.is_due |= self.was_sent && self.generation != attached.generation();
    }

    /// The request and its result, once it can be answered.
    pub(crate) fn take(&mut self) -> Option<(Command, u64)> {
        let request = self.request.take_if(|_| self.is_due)?;
        (self.is_due, self.was_sent) = (false, true);
        Some((request, 2 | Self::LOG_PAGE << 16))
    }
}
