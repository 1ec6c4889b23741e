// SPDX-License-Identifier: GPL-2.0

//! Learns each device's longest message when the device appears.
//!
//! Only `ib_query_port()` tells, and that takes the RTNL or waits for firmware, which an I/O
//! path must not.

use super::{Client, ClientRegistration, Device};
use crate::{
    bindings::{self, ib_device},
    prelude::*,
};
use kernel::{error::to_result, page::PAGE_SIZE, sizes::SZ_16M, types::Opaque};

static CLIENT: Client = Client::new();

/// The library as a client of ib_core. Its data on each device is that device's limit.
pub(crate) struct IbClient {
    _registration: ClientRegistration,
}

impl IbClient {
    /// The shortest limit of any driver with RC QPs, which is mana's.
    pub(crate) const EVERY_PORT_ALLOWS: u32 = SZ_16M as u32;

    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn register() -> Result<Self> {
        // SAFETY: The caller promises the same, and `add_device` has ib_core's contract.
        let _registration = unsafe { CLIENT.register(c"rdma_rw_rs", add_device, None)? };
        Ok(Self { _registration })
    }

    /// How many of `bytes` one READ or WRITE may move.
    #[inline]
    pub(crate) fn max_message(device: &Device, bytes: u32) -> u32 {
        if bytes <= Self::EVERY_PORT_ALLOWS {
            return bytes;
        }
        let limit = CLIENT.data(device) as u32;
        limit.max(Self::EVERY_PORT_ALLOWS).min(bytes)
    }
}

/// # Safety
///
/// Only for ib_core, which passes a device that it is registering or has registered.
unsafe extern "C" fn add_device(raw: *mut ib_device) -> c_int {
    // SAFETY: The device is registered, and stays so during the call.
    let (device, ports) = unsafe { (Device::from_raw(raw), (*raw).phys_port_cnt) };
    let limit_of = |port| {
        let attributes = Opaque::<bindings::ib_port_attr>::zeroed();
        // SAFETY: The device and `attributes` are valid.
        let status = unsafe { bindings::ib_query_port(raw, port, attributes.get()) };
        // SAFETY: The structure is ours, and was zeroed.
        to_result(status).map_or(0, |()| unsafe { (*attributes.get()).max_msg_sz })
    };
    let ports = (0..=ports).filter(|&port| device.port(port).is_ok());
    let limit = ports.map(limit_of).min().unwrap_or(0).min(1 << 31);
    // SAFETY: This is the client's `add`, and the data is a number of whole pages' bytes.
    unsafe { CLIENT.set_data(device, limit as usize / PAGE_SIZE * PAGE_SIZE) };
    0
}
