// SPDX-License-Identifier: GPL-2.0

//! Tests of `Disk` and `BufferPool`. `scripts/guest/disk.sh` makes the disks that they open.

use kernel::prelude::*;

mod bounce;
mod callbacks;
mod gate;
mod pool;
mod relay;
mod requests;
mod rig;
mod service;

module! {
    type: Tests,
    name: "rdma_disk_tests",
    description: "KUnit tests of the disks and buffer pools of rdma_rw_rs",
    license: "GPL v2",
}

struct Tests;

impl kernel::Module for Tests {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
