// SPDX-License-Identifier: GPL-2.0

//! The part of the DMA API that the kernel crate does not wrap.

use super::Direction;
use crate::{bindings, prelude::*};
use kernel::{error::to_result, types::Opaque};

/// The `struct device` that does a hardware device's DMA.
#[repr(transparent)]
pub(crate) struct DmaDevice(Opaque<bindings::device>);

impl DmaDevice {
    #[inline]
    fn as_raw(&self) -> *mut bindings::device {
        self.0.get()
    }

    /// The longest range that the driver lets two ranges merge into.
    #[inline]
    pub(crate) fn max_segment(&self) -> u32 {
        // SAFETY: The device is valid.
        unsafe { bindings::rs_shim_dma_get_max_seg_size(self.as_raw()) }
    }

    /// Like [`Self::max_segment`], for ranges that are yet to be mapped.
    #[inline]
    pub(crate) fn max_mapping(&self) -> u32 {
        // SAFETY: The device is valid.
        let bytes = unsafe { bindings::dma_max_mapping_size(self.as_raw()) };
        u32::try_from(bytes)
            .unwrap_or(u32::MAX)
            .min(self.max_segment())
    }

    #[inline]
    pub(crate) fn is_behind_iommu(&self) -> bool {
        // SAFETY: The device is valid.
        unsafe { bindings::rs_shim_use_dma_iommu(self.as_raw()) }
    }

    /// Maps a physical range, and returns its DMA address.
    ///
    /// # Safety
    ///
    /// The range must be RAM that the device may use in `direction` until it is unmapped.
    #[inline]
    pub(crate) unsafe fn map(
        &self,
        mut address: u64,
        len: u32,
        direction: Direction,
    ) -> Result<u64> {
        let (device, direction) = (self.as_raw(), direction.as_raw());
        // SAFETY: The caller vouches for the range.
        to_result(unsafe {
            bindings::rs_shim_dma_map_phys(device, &mut address, len as usize, direction)
        })?;
        Ok(address)
    }

    /// # Safety
    ///
    /// The arguments must be those of a live mapping from [`Self::map`].
    #[inline]
    pub(crate) unsafe fn unmap(&self, address: u64, len: u32, direction: Direction) {
        // SAFETY: The caller vouches for the mapping.
        unsafe {
            bindings::dma_unmap_phys(self.as_raw(), address, len as usize, direction.as_raw(), 0)
        }
    }

    /// Reserves one run of I/O virtual addresses for `len` bytes that start at `physical`.
    pub(crate) fn reserve_iova(&self, physical: u64, len: u32) -> Option<bindings::dma_iova_state> {
        let mut state = pin_init::zeroed();
        // SAFETY: The device and `state` are valid.
        unsafe {
            bindings::rs_shim_dma_iova_try_alloc(self.as_raw(), &mut state, physical, len as usize)
        }
        .then_some(state)
    }

    /// Maps a physical range at `offset` in a reserved run.
    ///
    /// # Safety
    ///
    /// As for [`Self::map`]. `state` must be a live run of this device with room for the range,
    /// and the range must start on a page boundary in it unless it is the first.
    #[inline]
    pub(crate) unsafe fn link_iova(
        &self,
        state: &mut bindings::dma_iova_state,
        offset: u32,
        physical: u64,
        len: u32,
        direction: Direction,
    ) -> Result {
        let (offset, len, direction) = (offset as usize, len as usize, direction.as_raw());
        // SAFETY: The caller vouches for the run and the range.
        to_result(unsafe {
            bindings::rs_shim_dma_iova_link(self.as_raw(), state, physical, offset, len, direction)
        })
    }

    /// Makes the links visible to the device.
    ///
    /// # Safety
    ///
    /// `state` must be a live run of this device with `linked` bytes linked.
    pub(crate) unsafe fn sync_iova(
        &self,
        state: &mut bindings::dma_iova_state,
        linked: u32,
    ) -> Result {
        // SAFETY: The caller vouches for the run.
        to_result(unsafe { bindings::rs_shim_dma_iova_sync(self.as_raw(), state, linked as usize) })
    }

    /// Unmaps and frees a run.
    ///
    /// # Safety
    ///
    /// As for [`Self::sync_iova`]. The run must not be used again.
    pub(crate) unsafe fn destroy_iova(
        &self,
        state: &mut bindings::dma_iova_state,
        linked: u32,
        direction: Direction,
    ) {
        let (linked, direction) = (linked as usize, direction.as_raw());
        // SAFETY: The caller vouches for the run.
        unsafe { bindings::rs_shim_dma_iova_destroy(self.as_raw(), state, linked, direction) }
    }
}
