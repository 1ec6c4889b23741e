// SPDX-License-Identifier: GPL-2.0

//! The library's suites. They call its C exports as a consumer would, and run twice: with
//! ib_core's `force_mr` and without.

use kernel::prelude::*;
use rdma_fixture::context;

mod adapters;
mod admission;
mod bed;
mod bounce;
mod chains;
mod consumers;
mod growth;
mod layouts;
mod loader;
mod mapping;
mod pool;
mod property;
mod refusals;
mod shortages;
mod signature;
mod sizing;
mod sweeps {
    mod exports;
    mod pools;
}

module! {
    type: Tests,
    name: "rdma_rw_tests",
    description: "KUnit tests of rdma_rw_rs",
    license: "GPL v2",
    params: {
        seed: u64 {
            default: 1,
            description: "The seed of the property test's first layout on each provider",
        },
        layouts: u64 {
            default: 48,
            description: "How many layouts the property test gives each provider",
        },
    },
}

struct Tests;

impl kernel::Module for Tests {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
