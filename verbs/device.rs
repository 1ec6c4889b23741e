// SPDX-License-Identifier: GPL-2.0

//! Devices and their ports.

use super::dma::DmaDevice;
use crate::{bindings, prelude::*};
use kernel::types::Opaque;

/// A `struct ib_device`.
///
/// # Invariants
///
/// The device was registered, so its attributes and port data are filled in and constant.
#[repr(transparent)]
pub struct Device(Opaque<bindings::ib_device>);

// SAFETY: The methods read only constant fields.
unsafe impl Sync for Device {}

impl Device {
    /// Borrows a device.
    ///
    /// # Safety
    ///
    /// `raw` must be a device that was registered, and is not freed during `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *mut bindings::ib_device) -> &'a Self {
        // SAFETY: `Self` is transparent, and the caller vouches for `raw`.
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
        if (self.is_switch() || number.wrapping_sub(1) >= count) && !self.is_switch_port(number) {
            return Err(EINVAL);
        }
        // SAFETY: `port_data` has a constant entry at the number of each port.
        let capabilities = unsafe {
            (*(*raw).port_data.add(number as usize))
                .immutable
                .core_cap_flags
        };
        Ok(Port {
            device: self,
            iwarp: capabilities & bindings::RDMA_CORE_CAP_PROT_IWARP != 0,
        })
    }

    #[cold]
    #[inline]
    fn is_switch_port(&self, number: u32) -> bool {
        self.is_switch() && number == 0
    }

    #[inline]
    fn is_switch(&self) -> bool {
        // SAFETY: The bit field is constant, by the type invariant. `is_switch` is its bit 0.
        unsafe { (*self.as_raw())._bitfield_1.get_bit(0) }
    }
}

/// A port that its device has.
#[derive(Clone, Copy)]
pub struct Port<'a> {
    device: &'a Device,
    iwarp: bool,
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
        self.iwarp
    }
}
