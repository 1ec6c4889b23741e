// SPDX-License-Identifier: GPL-2.0

//! Shows that each check of the strict device refuses a wrong request and passes a right one.

use kernel::prelude::*;

mod bed;
mod connections;
mod datagrams;
mod dma;
mod endpoint;
mod events;
mod extra_qp;
mod faults;
mod ib_cm;
mod ib_core;
mod integrity;
mod keys;
mod mr;
mod payloads;
mod queues;
mod quirks;
mod registration;
mod retries;
mod shared_receives;
mod wr;

module! {
    type: Tests,
    name: "rdma_strict_tests",
    description: "KUnit tests of rdma_strict",
    license: "GPL v2",
}

struct Tests;

impl kernel::Module for Tests {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
