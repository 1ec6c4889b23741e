// SPDX-License-Identifier: GPL-2.0

//! The one place that knows drivers' quirks, which no attribute reports.

use super::{Device, Port};
use crate::bindings;

/// The protocol on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand, or Omni-Path.
    InfiniBand,
    /// RoCE, version 1 or 2.
    Roce,
    /// iWARP.
    Iwarp,
}

/// Who moves a device's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    /// Hardware, by DMA.
    Adapter,
    Rxe,
    Siw,
    /// Another driver that uses kernel addresses, such as those on rdmavt.
    Software,
}

impl Driver {
    pub(crate) fn of(device: &Device) -> Self {
        let raw = device.as_raw();
        // SAFETY: Both fields are constant once the device is registered.
        match unsafe { ((*raw).dma_device.is_null(), (*raw).ops.driver_id) } {
            (false, _) => Self::Adapter,
            (true, bindings::RDMA_DRIVER_RXE) => Self::Rxe,
            (true, bindings::RDMA_DRIVER_SIW) => Self::Siw,
            (true, _) => Self::Software,
        }
    }
}

impl Device {
    #[inline]
    fn driver(&self) -> bindings::rdma_driver_id {
        // SAFETY: A registered device's operations are constant.
        unsafe { (*self.as_raw()).ops.driver_id }
    }

    /// Whether an MR's depth is a number of entries of any length, rather than of pages.
    #[inline]
    pub(crate) fn counts_mr_entries(&self) -> bool {
        self.driver() == bindings::RDMA_DRIVER_SIW
    }

    /// Whether posting a REG_MR can spoil the MR's page list. cxgb4 byte-swaps it in place.
    /// Such a driver's `map_mr_sg` does not sleep.
    #[inline]
    pub(crate) fn consumes_page_lists(&self) -> bool {
        self.driver() == bindings::RDMA_DRIVER_CXGB4
    }

    /// Whether a refused post may name the chain's head, although the device took a part of it.
    #[inline]
    pub(crate) fn misreports_bad_wr(&self) -> bool {
        self.driver() == bindings::RDMA_DRIVER_ERDMA
    }
}

impl Transport {
    pub(crate) fn of(port: Port<'_>, number: u32) -> Self {
        if port.is_iwarp() {
            return Self::Iwarp;
        }
        // SAFETY: The device is registered, and drivers check the number or ignore it.
        match unsafe { bindings::rdma_port_get_link_layer(port.device().as_raw(), number) } {
            bindings::IB_LINK_LAYER_ETHERNET => Self::Roce,
            _ => Self::InfiniBand,
        }
    }
}

pub(crate) fn completion_vectors(device: &Device) -> u32 {
    // SAFETY: The field is constant once the device is registered.
    crate::compat::limit(unsafe { (*device.as_raw()).num_comp_vectors })
}
