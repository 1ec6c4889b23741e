// SPDX-License-Identifier: GPL-2.0

//! Clients of ib_core, which hear of each device and keep a word of data on it.

use super::Device;
use crate::{
    bindings::{self, ib_client, ib_device},
    prelude::*,
};
use core::ptr;
use kernel::{error::to_result, types::Opaque};

/// A static `struct ib_client`.
pub(crate) struct Client(Opaque<ib_client>);

// SAFETY: It is written only while the module loads, and afterwards by ib_core under its locks.
unsafe impl Sync for Client {}

impl Client {
    pub(crate) const fn new() -> Self {
        Self(Opaque::zeroed())
    }

    /// Has `add` called for each device, now and as they appear. Sleeps.
    ///
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads. The functions
    /// must ask no more of their caller than ib_core gives to a client's.
    pub(crate) unsafe fn register(
        &'static self,
        name: &'static CStr,
        add: unsafe extern "C" fn(*mut ib_device) -> c_int,
        remove: Option<unsafe extern "C" fn(*mut ib_device, *mut c_void)>,
    ) -> Result<ClientRegistration> {
        // SAFETY: ib_core does not know the structure yet, and zero is a value of every field.
        let client = unsafe { &mut *self.0.get() };
        (client.name, client.add, client.remove) = (name.as_char_ptr(), Some(add), remove);
        client.set_no_kverbs_req(1);
        // SAFETY: The structure is static, and the result unregisters it.
        to_result(unsafe { bindings::ib_register_client(self.0.get()) })?;
        Ok(ClientRegistration(self))
    }

    /// # Safety
    ///
    /// Only for the client's `add`. `data` must be a multiple of four, as an XArray's pointers are.
    pub(crate) unsafe fn set_data(&self, device: &Device, data: usize) {
        let data = ptr::without_provenance_mut(data);
        // SAFETY: This is the client's `add`, and ib_core does not follow the pointer.
        unsafe { bindings::ib_set_client_data(device.as_raw(), self.0.get(), data) };
    }

    /// Zero before the client's `add` has set it, and after its `remove`. Safe in any context.
    #[inline]
    pub(crate) fn data(&self, device: &Device) -> usize {
        // SAFETY: The client is registered while the module can be called, so its id is constant.
        let id = unsafe { (*self.0.get()).client_id } as c_ulong;
        // SAFETY: The device is valid, and `xa_load()` does its own locking.
        unsafe { bindings::xa_load(&raw mut (*device.as_raw()).client_data, id) }.addr()
    }
}

/// Dropping it calls the client's `remove` for each device, and sleeps.
pub(crate) struct ClientRegistration(&'static Client);

impl Drop for ClientRegistration {
    fn drop(&mut self) {
        // SAFETY: `register` registered it.
        unsafe { bindings::ib_unregister_client(self.0 .0.get()) };
    }
}
