// SPDX-License-Identifier: GPL-2.0

//! The part of the DMA API that the kernel crate does not wrap.

use super::Direction;
use crate::{
    bindings::{self, scatterlist},
    prelude::*,
};
use kernel::types::Opaque;

/// How a device reaches memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// Coherently, by physical addresses, and so far without bounce buffers.
    Direct,
    /// The same, through an IOMMU that flushes its IOTLB at each unmap.
    StrictIommu,
    /// Through any other IOMMU.
    Iommu,
    Other,
}

impl Route {
    #[inline]
    pub(crate) fn has_iommu(self) -> bool {
        matches!(self, Self::StrictIommu | Self::Iommu)
    }
}

/// What the owner of a mapping has to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duty {
    /// `dma_need_unmap()` is false: the mapping is arithmetic.
    Nothing,
    Unmap,
    /// DMA is not coherent, or has been bounced.
    SyncAndUnmap,
}

/// The `struct device` that does a hardware device's DMA.
#[repr(transparent)]
pub(crate) struct DmaDevice(Opaque<bindings::device>);

impl DmaDevice {
    #[inline]
    pub(super) fn as_raw(&self) -> *mut bindings::device {
        self.0.get()
    }

    /// The longest entry that the driver allows in a scatterlist.
    #[inline]
    pub(crate) fn max_segment(&self) -> u32 {
        // SAFETY: The device is valid.
        unsafe { bindings::rs_shim_dma_get_max_seg_size(self.as_raw()) }
    }

    /// The longest mapping, if the device goes through bounce buffers. Nothing else bounds it.
    #[inline]
    pub(crate) fn max_bounce(&self) -> Option<u32> {
        // SAFETY: The device is valid.
        let bytes = unsafe { bindings::dma_max_mapping_size(self.as_raw()) };
        u32::try_from(bytes).ok().filter(|&bytes| bytes != u32::MAX)
    }

    #[inline]
    pub(crate) fn route(&self) -> Route {
        // SAFETY: The device is valid.
        match unsafe { bindings::rs_shim_dma_route(self.as_raw()) } {
            bindings::RS_DMA_DIRECT => Route::Direct,
            bindings::RS_DMA_STRICT_IOMMU => Route::StrictIommu,
            bindings::RS_DMA_IOMMU => Route::Iommu,
            _ => Route::Other,
        }
    }

    /// What the mappings made so far call for. Ask after making them: the first that is bounced
    /// changes the answer.
    #[inline(always)]
    pub(crate) fn duty(&self) -> Duty {
        #[cfg(CONFIG_DMA_NEED_SYNC)]
        // SAFETY: The device is valid.
        if unsafe { bindings::dma_need_unmap(self.as_raw()) } {
            return if self.may_need_sync() {
                Duty::SyncAndUnmap
            } else {
                Duty::Unmap
            };
        }
        Duty::Nothing
    }

    #[inline]
    pub(crate) fn may_need_sync(&self) -> bool {
        // SAFETY: The device is valid.
        !unsafe { bindings::rs_shim_dma_skips_sync(self.as_raw()) }
    }

    /// Whether the CPU and the device can see different bytes at `address` until it is synced.
    pub(crate) fn needs_sync(&self, address: u64) -> bool {
        // SAFETY: The device is valid, and the address is only compared.
        unsafe { bindings::rs_shim_dma_need_sync(self.as_raw(), address) }
    }

    /// Maps a physical range, and returns its DMA address.
    ///
    /// # Safety
    ///
    /// The range must be RAM that the device may use in `direction` until it is unmapped.
    #[inline]
    pub(crate) unsafe fn map(&self, physical: u64, len: u32, direction: Direction) -> Option<u64> {
        let (device, direction) = (self.as_raw(), direction.as_raw());
        // SAFETY: The device may use the range, by this function's contract.
        let address =
            unsafe { bindings::dma_map_phys(device, physical, len as usize, direction, 0) };
        // The rest is `dma_mapping_error()`.
        #[cfg(CONFIG_DMA_API_DEBUG)]
        // SAFETY: The device is valid.
        unsafe {
            bindings::debug_dma_mapping_error(device, address)
        };
        (address != bindings::dma_addr_t::MAX).then_some(address)
    }

    /// # Safety
    ///
    /// The arguments must be those of a live mapping from [`Self::map`].
    #[inline]
    pub(crate) unsafe fn unmap(&self, address: u64, len: u32, direction: Direction) {
        let (len, direction) = (len as usize, direction.as_raw());
        // SAFETY: The mapping is live, and was made by `dma_map_phys()` without attributes.
        unsafe { bindings::dma_unmap_phys(self.as_raw(), address, len, direction, 0) }
    }

    /// Shows the device what the CPU wrote since the mapping was made.
    ///
    /// # Safety
    ///
    /// As for [`Self::unmap`], of the source of a WRITE.
    #[inline]
    pub(crate) unsafe fn sync(&self, address: u64, len: u32) {
        // SAFETY: The mapping is live, and is `DMA_TO_DEVICE`.
        unsafe { bindings::rs_shim_dma_sync_single_for_device(self.as_raw(), address, len) }
    }

    /// Maps a scatterlist, and returns how many mapped entries it has.
    ///
    /// # Safety
    ///
    /// As for [`Device::map_sg`](super::Device::map_sg).
    #[inline]
    pub(crate) unsafe fn map_sg(
        &self,
        head: *mut scatterlist,
        entries: u32,
        direction: Direction,
    ) -> Result<u32> {
        let mut table = bindings::sg_table {
            sgl: head,
            nents: 0,
            orig_nents: entries,
        };
        // SAFETY: The table describes the list of this function's contract.
        match unsafe { bindings::dma_map_sgtable(self.as_raw(), &mut table, direction.as_raw(), 0) }
        {
            0 => Ok(table.nents),
            error => Err(Error::from_errno(error)),
        }
    }

    /// # Safety
    ///
    /// The arguments must be those of a live [`Self::map_sg`], with the count that it was given.
    #[inline]
    pub(crate) unsafe fn unmap_sg(
        &self,
        head: *mut scatterlist,
        entries: u32,
        direction: Direction,
    ) {
        let (entries, direction) = (entries as c_int, direction.as_raw());
        // SAFETY: The mapping is live, and was made without attributes.
        unsafe { bindings::dma_unmap_sg_attrs(self.as_raw(), head, entries, direction, 0) }
    }

    /// Like [`Self::sync`].
    ///
    /// # Safety
    ///
    /// As for [`Self::unmap_sg`], of the source of a WRITE.
    #[inline]
    pub(crate) unsafe fn sync_sg(&self, head: *mut scatterlist, entries: u32) {
        // SAFETY: The mapping is live, and is `DMA_TO_DEVICE`.
        unsafe { bindings::rs_shim_dma_sync_sg_for_device(self.as_raw(), head, entries) }
    }
}
