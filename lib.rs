// SPDX-License-Identifier: GPL-2.0

//! The RDMA READ/WRITE API and the MR pool, on ib_core's verbs.

use kernel::prelude::*;

pub mod bindings;

module! {
    type: Library,
    name: "rdma_rw_rs",
    description: "RDMA READ/WRITE API and MR pool",
    license: "GPL v2",
}

struct Library;

impl kernel::Module for Library {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
