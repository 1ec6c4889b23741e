// SPDX-License-Identifier: GPL-2.0

//! Devices and their ports.

use crate::{
    bindings, compat,
    prelude::*,
    sys::{dma::DmaDevice, net::Namespace},
};
use core::ptr;
use kernel::{fmt, types::Opaque};

/// A `struct ib_device`.
///
/// # Invariants
///
/// The device was registered, so its attributes and port data are filled in and constant.
#[repr(transparent)]
pub struct Device(Opaque<bindings::ib_device>);

// SAFETY: The methods read constant fields, or call the DMA API, which does its own locking.
unsafe impl Sync for Device {}

impl Device {
    /// Borrows a device.
    ///
    /// # Safety
    ///
    /// `raw` must be a device that was registered, and is not freed during `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *mut bindings::ib_device) -> &'a Self {
        // SAFETY: `Self` is transparent, and `raw` is a device that was registered.
        unsafe { &*raw.cast() }
    }

    /// The C structure.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::ib_device {
        self.0.get()
    }

    #[inline]
    pub(crate) fn attributes(&self) -> &bindings::ib_device_attr {
        // SAFETY: Constant, by the type invariant.
        unsafe { &(*self.as_raw()).attrs }
    }

    /// A number that no other device has, or has had of late.
    #[inline]
    pub(crate) fn index(&self) -> u32 {
        // SAFETY: The field is constant once the device is registered.
        unsafe { (*self.as_raw()).index }
    }

    /// Its name, up to a NUL. During a rename it may be a mixture of two.
    pub(crate) fn name(&self) -> [u8; bindings::IB_DEVICE_NAME_MAX as usize] {
        // SAFETY: The device is valid. A rename changes the array, so this is `READ_ONCE()`.
        unsafe { (&raw const (*self.as_raw()).name).read_volatile() }
    }

    pub(crate) fn is_usable_in(&self, namespace: &Namespace) -> bool {
        // SAFETY: Both are valid, and it only compares pointers.
        unsafe { bindings::rdma_dev_access_netns(self.as_raw(), namespace.as_raw()) }
    }

    /// How many MRs exist on the device, whoever has them. Visits each, under a spinlock.
    pub(crate) fn count_mrs(&self) -> u32 {
        let kind = bindings::RDMA_RESTRACK_MR;
        // SAFETY: A device keeps its tables until it is freed.
        compat::limit(unsafe { bindings::rdma_restrack_count(self.as_raw(), kind, true) })
    }

    /// Logs a warning under the device's name, unless there have been too many of late.
    pub(crate) fn warn(&self, message: fmt::Arguments<'_>) {
        // SAFETY: It does its own locking.
        if unsafe { bindings::rs_shim_may_warn() } {
            let format = c"rdma_rw_rs: %pA\n".as_char_ptr();
            // SAFETY: The device is valid, and `%pA` takes a pointer to such arguments.
            unsafe { bindings::ibdev_warn(self.as_raw(), format, ptr::from_ref(&message)) };
        }
    }

    /// `None` for a software device, whose DMA addresses are kernel virtual addresses.
    #[inline]
    pub(crate) fn dma(&self) -> Option<&DmaDevice> {
        // SAFETY: Set at registration, to null or to a device that outlives this one.
        unsafe { (*self.as_raw()).dma_device.cast::<DmaDevice>().as_ref() }
    }

    /// Looks up a port, or fails with `EINVAL`.
    #[inline]
    pub fn port(&self, number: u32) -> Result<Port<'_>> {
        let raw = self.as_raw();
        // SAFETY: Constant, by the type invariant.
        let count = unsafe { (*raw).phys_port_cnt };
        // A switch has only port 0, and other devices have every port but that.
        if self.is_switch() || number.wrapping_sub(1) >= count {
            crate::sys::cold();
            if number != 0 || !self.is_switch() {
                return Err(EINVAL);
            }
        }
        // INVARIANT: Just checked.
        Ok(Port {
            device: self,
            number,
        })
    }

    #[inline]
    fn is_switch(&self) -> bool {
        const FIRST_BIT: u8 = if cfg!(target_endian = "big") { 0x80 } else { 1 };
        // SAFETY: The device is valid. `is_switch` is constant, but netlink may change its
        // neighbour `use_cq_dim`, so the byte is read as by `READ_ONCE()`, with no reference.
        let bits = unsafe {
            (&raw const (*self.as_raw())._bitfield_1)
                .cast::<u8>()
                .read_volatile()
        };
        bits & FIRST_BIT != 0
    }
}

/// A port of a device.
///
/// # Invariants
///
/// The device has a port of this number.
#[derive(Clone, Copy)]
pub struct Port<'a> {
    device: &'a Device,
    number: u32,
}

impl<'a> Port<'a> {
    /// The device that has this port.
    #[inline]
    pub fn device(self) -> &'a Device {
        self.device
    }

    /// Whether the port speaks iWARP, rather than InfiniBand or RoCE.
    #[inline]
    pub fn is_iwarp(self) -> bool {
        // SAFETY: The field is constant.
        let data = unsafe { (*self.device.as_raw()).port_data }.wrapping_add(self.number as usize);
        // SAFETY: There is an entry at the number of each port, whose `immutable` is constant.
        let capabilities = unsafe { (*data).immutable.core_cap_flags };
        capabilities & bindings::RDMA_CORE_CAP_PROT_IWARP != 0
    }
}
