// SPDX-License-Identifier: GPL-2.0

//! An NVMe over Fabrics target. It serves a namespace in RAM, and any disks that are set up in
//! configfs. It authenticates nobody, so by default only its own machine reaches the first.
//!
//! Start at `service.rs`, which listens, and `session.rs`, which is the protocol. `disk.rs` and
//! `outbox.rs` move the data. The rest is NVMe and set-up, not RDMA.

#![forbid(unsafe_code)]

mod admin;
mod attachment;
mod changes;
mod command;
mod configfs;
mod connect;
mod disk;
mod identify;
mod io;
mod logs;
mod name;
mod namespace;
mod outbox;
mod ram;
mod service;
mod session;
mod settings;
mod subsystem;

use core::{
    borrow::Borrow,
    net::{Ipv6Addr, SocketAddr},
};
use name::{Nqn, RAM_NQN};
use namespace::Namespace;
use rdma_rw_rs::prelude::*;
use service::Service;
use settings::{Access, Hosts};

module! {
    type: Target,
    name: "rdma_nvme_target",
    description: "Sample NVMe-oF target for rdma_rw_rs",
    license: "GPL v2",
    params: {
        port: u16 {
            default: 4420,
            description: "The port of the namespace in RAM, at every address",
        },
        mib: u32 {
            default: 64,
            description: "The size of that namespace in MiB; 0: have none, and leave the port free",
        },
        allow_remote: u32 {
            default: 0,
            description: "1: let other machines read and write that namespace, unauthenticated",
        },
    },
}

/// Unloading drops the service, which ends its connections.
#[pin_data]
struct Target {
    _ram: Option<Service>,
    #[pin]
    _configfs: kernel::configfs::Subsystem<configfs::Root>,
}

impl kernel::InPlaceModule for Target {
    fn init(_module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _ram: serve_ram()?,
            _configfs <- configfs::register(),
        })
    }
}

fn serve_ram() -> Result<Option<Service>> {
    // Linux 7.2 gives a reference to a parameter, and 7.3 its value.
    let mib = *Borrow::<u32>::borrow(&module_parameters::mib.value());
    let port = *Borrow::<u16>::borrow(&module_parameters::port.value());
    let allow_remote = *Borrow::<u32>::borrow(&module_parameters::allow_remote.value()) != 0;
    if mib == 0 {
        return Ok(None);
    }
    let access = Access {
        addresses: kernel::kvec![SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), port)]?,
        hosts: Hosts::Any,
        allow_remote,
    };
    Service::start(Nqn::new(RAM_NQN)?, Namespace::in_ram(mib)?, access).map(Some)
}
