// SPDX-License-Identifier: GPL-2.0

//! Thin wrappers of ib_core's objects.
//!
//! C code changes these objects concurrently, so a wrapper reads single fields through a raw
//! pointer and never forms a reference to the whole structure.

mod at_load;
pub(crate) mod cm;
pub(crate) mod cq;
mod device;
pub(crate) mod dma;
pub(crate) mod list;
mod mr;
pub(crate) mod page;
pub(crate) mod pd;
mod qp;

pub(crate) use at_load::AtLoad;
pub use device::{Device, Port};
pub use mr::{Mr, MrShape};
pub(crate) use mr::{MrScratch, ScratchAllocation, StagedRange};
pub use qp::Qp;

use crate::{bindings::dma_data_direction, compat, prelude::*};

/// Which way the bytes of a transfer travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Direction {
    /// An RDMA WRITE, from local memory to the peer: `DMA_TO_DEVICE`.
    Write = 1,
    /// An RDMA READ, from the peer to local memory: `DMA_FROM_DEVICE`.
    Read = 2,
}

impl Direction {
    #[inline]
    pub(crate) fn from_raw(raw: dma_data_direction) -> Result<Self> {
        match raw {
            compat::DMA_TO_DEVICE => Ok(Self::Write),
            compat::DMA_FROM_DEVICE => Ok(Self::Read),
            _ => Err(EINVAL),
        }
    }

    #[inline]
    pub(crate) fn as_raw(self) -> dma_data_direction {
        match self {
            Self::Write => compat::DMA_TO_DEVICE,
            Self::Read => compat::DMA_FROM_DEVICE,
        }
    }
}
