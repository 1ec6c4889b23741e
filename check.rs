// SPDX-License-Identifier: GPL-2.0

//! The kernel's side of `rdma-rw check`, which proves the library on a machine's own RDMA ports.
//!
//! Each module uses only those above it in this list:
//!
//! - [`loopback`]: QPs, memory and contexts as a C consumer has them. The tests share it.
//! - `report`: what a command tells user space, and why a check failed.
//! - `port`: a port's limits, and its way of mapping.
//! - `window`: the peer's memory, and the MR by which it is reached.
//! - `bed`: a connection, which stops before the memory of a failed transfer is released.
//! - `shapes`, `stopwatch`: the lists that consumers pass, and what a transfer's cost is read from.
//! - `transfer`, `integrity`: one verified READ or WRITE, without and with T10-PI.
//! - `checks`, `timing`: what the commands run.
//! - `control`: `/dev/rdma_rw_check`.

use kernel::miscdevice::{MiscDeviceOptions, MiscDeviceRegistration};
use rdma_rw_rs::{prelude::*, sys::bindings};

#[path = "check/bed.rs"]
mod bed;
#[path = "check/checks.rs"]
mod checks;
#[path = "check/control.rs"]
mod control;
#[path = "check/integrity.rs"]
mod integrity;
#[path = "check/loopback/mod.rs"]
pub mod loopback;
#[path = "check/port.rs"]
mod port;
#[path = "check/report.rs"]
mod report;
#[path = "check/shapes.rs"]
mod shapes;
#[path = "check/stopwatch.rs"]
mod stopwatch;
#[path = "check/timing.rs"]
mod timing;
#[path = "check/transfer.rs"]
mod transfer;
#[path = "check/window.rs"]
mod window;

const OWNER: &CStr = c"rdma_rw_check";
/// No key reaches any memory but a check's own.
const PEER_PD_FLAGS: u32 = 0;

module! {
    type: Check,
    name: "rdma_rw_check",
    description: "Self-test of rdma_rw_rs on the machine's own RDMA ports",
    license: "GPL v2",
}

#[pin_data]
struct Check {
    #[pin]
    _device: MiscDeviceRegistration<control::Control>,
}

impl kernel::InPlaceModule for Check {
    fn init(_module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _device <- MiscDeviceRegistration::register(MiscDeviceOptions { name: OWNER }),
        })
    }
}
