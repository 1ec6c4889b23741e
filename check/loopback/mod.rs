// SPDX-License-Identifier: GPL-2.0

//! A C consumer's view of a port that is connected to itself: QPs, memory and contexts, on the
//! library or on ib_core. Everything here may sleep.
//!
//! `rdma_rw_check.ko` and the tests' `rdma_fixture.ko` both compile this. Each has at its root the
//! library's `bindings`, its name as `OWNER`, and `PEER_PD_FLAGS` for the PD of a peer side.

pub mod api;
pub(crate) mod cm;
pub mod context;
pub mod done;
pub mod memory;
pub mod scatterlist;
pub mod side;
mod signal;
pub mod t10;
pub mod zeroed;

/// The number of a device's first port.
pub const PORT: u32 = 1;

/// A limit from `struct ib_device_attr`. Linux 7.2 has signed ones.
pub(crate) fn limit(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(0)
}
