// SPDX-License-Identifier: GPL-2.0

//! Learns each device's longest message when the device appears.
//!
//! Only `ib_query_port()` tells, and that takes the RTNL or waits for firmware, which an I/O
//! path must not.

use super::Device;
use crate::{
    bindings::{self, ib_client, ib_device},
    prelude::*,
};
use core::ptr;
use kernel::{error::to_result, page::PAGE_SIZE, sizes::SZ_16M, types::Opaque};

struct StaticClient(Opaque<ib_client>);

// SAFETY: It is written only while the module loads, and afterwards by ib_core under its locks.
unsafe impl Sync for StaticClient {}

static CLIENT: StaticClient = StaticClient(Opaque::zeroed());

/// The library as a client of ib_core. Its data on each device is that device's limit.
pub(crate) struct IbClient(());

impl IbClient {
    /// The shortest limit of any driver with RC QPs, which is mana's.
    pub(crate) const EVERY_PORT_ALLOWS: u32 = SZ_16M as u32;

    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn register() -> Result<Self> {
        // SAFETY: ib_core does not know the structure yet, and zero is a value of every field.
        let client = unsafe { &mut *CLIENT.0.get() };
        client.name = c"rdma_rw_rs".as_char_ptr();
        client.add = Some(add_device);
        client.set_no_kverbs_req(1);
        // SAFETY: The structure is static, and `drop` unregisters it.
        to_result(unsafe { bindings::ib_register_client(CLIENT.0.get()) }).map(|()| Self(()))
    }

    /// How many of `bytes` one READ or WRITE may move.
    #[inline]
    pub(crate) fn max_message(device: &Device, bytes: u32) -> u32 {
        if bytes <= Self::EVERY_PORT_ALLOWS {
            return bytes;
        }
        // SAFETY: The client is registered while the module can be called, so its id is constant.
        let id = unsafe { (*CLIENT.0.get()).client_id } as c_ulong;
        // SAFETY: The device is valid, and `xa_load()` does its own locking.
        let data = unsafe { bindings::xa_load(&raw mut (*device.as_raw()).client_data, id) };
        (data.addr() as u32).max(Self::EVERY_PORT_ALLOWS).min(bytes)
    }
}

impl Drop for IbClient {
    fn drop(&mut self) {
        // SAFETY: `register` registered it.
        unsafe { bindings::ib_unregister_client(CLIENT.0.get()) };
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
    // Whole pages, which an XArray also takes for a plain pointer.
    let data = ptr::without_provenance_mut(limit as usize / PAGE_SIZE * PAGE_SIZE);
    // SAFETY: This is the client's `add`, and nothing follows the pointer.
    unsafe { bindings::ib_set_client_data(raw, CLIENT.0.get(), data) };
    0
}
