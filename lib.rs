// SPDX-License-Identifier: GPL-2.0

//! The RDMA READ/WRITE API and the MR pool, on ib_core's verbs.
//!
//! Each layer uses only those above it in this list:
//!
//! - [`sys`]: what the kernel crate does not yet provide, such as the DMA API.
//! - [`verbs`]: thin wrappers of ib_core's objects.
//! - `observe`: counters and tracepoints.
//! - [`mr_pool`]: a QP's pool of MRs, leases on them, growth, and the loader.
//! - [`rw`]: READ/WRITE contexts, for callers that own their QP and accept `unsafe`.
//! - `c_api`: the `rs_*` exports for C consumers.
//! - [`conn`]: connections, transfers and registrations for safe Rust.
//!
//! To write a protocol, start at [`conn`].

mod c_api;
pub mod conn;
pub mod mr_pool;
mod observe;
pub mod rw;
pub mod sys;
pub mod verbs;

/// Capability checks, which the kernel crate does not offer to safe code.
pub mod capability {
    pub use crate::sys::capability::Capability;
}

use kernel::debugfs;
use observe::stats;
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
    params: {
        upfront_pools: u32 {
            default: 0,
            description: "1: a bound consumer's QP keeps an MR for each context, as on ib_core",
        },
        mr_idle_ms: u32 {
            default: 20000,
            description: "A pool frees an MR that was idle for between this long and twice that",
        },
    },
}

struct Library {
    _connections: conn::Runtime,
    _stats: Pin<KBox<debugfs::File<stats::Stats>>>,
    _pools: mr_pool::registry::RegistryGuard,
    _relays: rw::Relays,
    _client: verbs::IbClient,
    _blocks: sys::BlockCache,
}

impl kernel::Module for Library {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let upfront_pools = compat::parameter(module_parameters::upfront_pools.value());
        let mr_idle_ms = compat::parameter(module_parameters::mr_idle_ms.value());
        // SAFETY: The module is loading.
        unsafe { sys::page::calibrate() };
        // SAFETY: The module is loading.
        unsafe { rw::learn_force_mr()? };
        // SAFETY: The module is loading.
        unsafe { rw::set_upfront_pools(upfront_pools != 0) };
        let directory = debugfs::Dir::new(c"rdma_rw_rs");
        Ok(Self {
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _connections: unsafe { conn::Runtime::new()? },
            _stats: KBox::pin_init(directory.read_only_file(c"stats", stats::Stats), GFP_KERNEL)?,
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _pools: unsafe { mr_pool::registry::RegistryGuard::new(mr_idle_ms)? },
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _relays: unsafe { rw::Relays::new()? },
            // SAFETY: The module is loading, and keeps the result until it unloads.
            _client: unsafe { verbs::IbClient::register()? },
            // SAFETY: The module drops this last, when it unloads or fails to load.
            _blocks: unsafe { sys::BlockCache::new() },
        })
    }
}
