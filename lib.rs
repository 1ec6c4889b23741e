// SPDX-License-Identifier: GPL-2.0

//! The RDMA READ/WRITE API and the MR pool, on ib_core's verbs.
//!
//! Each layer uses only those above it in this list:
//!
//! - [`sys`]: what the kernel crate does not yet provide, such as the DMA API.
//! - [`verbs`]: thin wrappers of ib_core's objects.
//! - `observe`: counters, the list of connections, and tracepoints.
//! - [`mr_pool`]: a QP's pool of MRs, leases on them, growth, and the loader.
//! - [`rw`]: READ/WRITE contexts, for callers that own their QP and accept `unsafe`.
//! - `c_api`: the `rs_*` exports for C consumers.
//! - [`conn`]: connections, transfers and registrations for safe Rust.
//! - [`disk`]: block I/O with the same buffers.
//!
//! To write a protocol, start at [`conn`].

#![warn(missing_debug_implementations)]

mod c_api;
pub mod conn;
mod debug;
#[cfg(CONFIG_BLOCK)]
pub mod disk;
pub mod mr_pool;
mod observe;
pub mod rw;
pub mod sys;
pub mod verbs;

/// Capability checks, which the kernel crate does not offer to safe code.
pub mod capability {
    pub use crate::sys::capability::Capability;
}

use prelude::*;
use sys::{bindings, compat};

/// The kernel's prelude, with the library's error codes even where the kernel crate lacks them.
pub mod prelude {
    #[cfg(linux_7_2)]
    pub use crate::compat::codes::*;
    #[doc(no_inline)]
    pub use kernel::prelude::*;
}

module! {
    type: Library,
    name: "rdma_rw_rs",
    description: "RDMA READ/WRITE API and MR pool",
    license: "GPL v2",
}

/// The fields are dropped in this order, and each may use those after it.
struct Library {
    #[cfg(CONFIG_BLOCK)]
    _disks: disk::Completions,
    _runtime: conn::Runtime,
    _files: observe::files::Files,
    _pools: mr_pool::registry::RegistryGuard,
    _relays: rw::Relays,
    _client: verbs::IbClient,
    _devices: observe::devices::Devices,
    _connections: observe::connections::Table,
    _blocks: sys::BlockCache,
}

impl kernel::Module for Library {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        // SAFETY: The module is loading.
        unsafe { sys::page::calibrate() };
        // SAFETY: The module is loading.
        unsafe { rw::learn_force_mr()? };
        Ok(Self {
            #[cfg(CONFIG_BLOCK)]
            _disks: disk::Completions,
            // SAFETY: The module drops this last, when it unloads or fails to load.
            _blocks: unsafe { sys::BlockCache::new() },
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _connections: unsafe { observe::connections::Table::new()? },
            // SAFETY: The table exists, and all that counts is dropped before this.
            _devices: unsafe { observe::devices::Devices::new()? },
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _client: unsafe { verbs::IbClient::register()? },
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _relays: unsafe { rw::Relays::new()? },
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _pools: unsafe { mr_pool::registry::RegistryGuard::new()? },
            // SAFETY: The devices and the table are dropped after this.
            _files: unsafe { observe::files::Files::new()? },
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _runtime: unsafe { conn::Runtime::new()? },
        })
    }
}
