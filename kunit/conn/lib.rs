// SPDX-License-Identifier: GPL-2.0

//! Tests of the safe API, on rxe, siw and the strict device.

use kernel::prelude::*;

mod buffer;
mod callbacks;
mod faults;
mod ownership;
mod quiescence;
mod recorder;
mod rig;
mod services;
mod setup;
mod sharing;
mod sweeps;
mod traffic;
mod waiting;

module! {
    type: Tests,
    name: "rdma_conn_tests",
    description: "KUnit tests of the safe API of rdma_rw_rs",
    license: "GPL v2",
}

struct Tests;

impl kernel::Module for Tests {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
