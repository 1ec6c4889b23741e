// SPDX-License-Identifier: GPL-2.0

//! A verbs device for tests, which refuses whatever an adapter may refuse.
//!
//! Its connected QPs execute work requests in memory. `verbs` and `cm` translate ib_core's
//! calls, `adapter` models the hardware in safe code, and `bus` is its way to memory.
//!
//! ```ignore
//! let device = Device::new(&Profile::CXGB4, Dma::Direct)?;
//! // Create QPs on `device.as_raw()`, and run the protocol under test.
//! assert_eq!(device.last_violation(), None);
//! assert_eq!(device.counts().mappings, 0);
//! ```

use kernel::prelude::*;

mod adapter;
mod bindings;
mod bus;
mod cm;
mod counts;
mod device;
mod faults;
mod preset;
mod profile;
mod rule;
mod verbs;

/// The library's answers to what differs between kernels, which it does not export.
#[path = "../../sys"]
#[allow(dead_code, unreachable_pub, unused_imports)]
mod library {
    pub(crate) mod compat;
}
use library::compat;

pub use bus::{Dma, PeerMemory};
pub use counts::Counts;
pub use device::Device;
pub use faults::{Fault, LateCopy, Timing};
pub use profile::{Profile, Protocol};
pub use rule::Rule;

module! {
    type: Strict,
    name: "rdma_strict",
    description: "Strict verbs device for tests",
    license: "GPL v2",
}

struct Strict {
    _presets: preset::Presets,
}

impl kernel::Module for Strict {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            _presets: preset::Presets::from_parameter()?,
        })
    }
}
