// SPDX-License-Identifier: GPL-2.0

//! The part of the DMA API that the kernel crate does not wrap.

pub(crate) mod iova;

use super::compat;
use crate::{
    bindings::{self, dma_data_direction, ib_sge, scatterlist},
    prelude::*,
};
use core::{
    mem::transmute,
    ops::Range,
    ptr::{self, NonNull},
};
use kernel::{dma::DataDirection, error::to_result, sizes::SZ_64K, types::Opaque};

/// Which way the bytes of a transfer travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Direction {
    /// An RDMA WRITE, from local memory to the peer: `DMA_TO_DEVICE`.
    Write = 1,
    /// An RDMA READ, from the peer to local memory: `DMA_FROM_DEVICE`.
    Read = 2,
}

impl Direction {
    // Both conversions keep the number, which a `match` would hide from the compiler.

    #[inline]
    pub(crate) fn from_raw(raw: dma_data_direction) -> Result<Self> {
        match compat::direction_number(raw) {
            // SAFETY: These are the two discriminants.
            number @ (1 | 2) => Ok(unsafe { transmute::<u8, Self>(number as u8) }),
            _ => Err(EINVAL),
        }
    }

    #[inline]
    pub(crate) fn as_raw(self) -> dma_data_direction {
        compat::direction_of(self as u8)
    }
}

static_assert!(DataDirection::ToDevice as u32 == Direction::Write as u32);
static_assert!(DataDirection::FromDevice as u32 == Direction::Read as u32);

/// How a device reaches memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// Coherently, by physical addresses, and so far without bounce buffers.
    Direct,
    /// The same, through an IOMMU that flushes its IOTLB at each unmap.
    StrictIommu,
    /// Through any other IOMMU, through bounce buffers, or not coherently.
    Other,
}

/// Whether unmapping a READ's memory shows the CPU what the device wrote.
#[derive(Clone, Copy)]
pub(crate) enum Unmap {
    AndSync,
    /// The memory was synced before, and may have been changed since.
    Only,
}

impl Unmap {
    #[inline]
    fn attributes(self) -> c_ulong {
        match self {
            Self::AndSync => 0,
            Self::Only => bindings::DMA_ATTR_SKIP_CPU_SYNC as c_ulong,
        }
    }
}

/// Memory that is shared needs no sync, and an unmap must copy nothing over what the CPU has written.
const SHARED: c_ulong = bindings::DMA_ATTR_SKIP_CPU_SYNC as c_ulong;

/// Who gets to see a mapping's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SyncFor {
    Cpu,
    Device,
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
        let parameters = NonNull::new(unsafe { (*self.as_raw()).dma_parms });
        // SAFETY: They live as long as the device, whose driver sets the field before any mapping.
        match parameters.map(|it| unsafe { (*it.as_ptr()).max_segment_size }) {
            // The DMA API's default.
            None | Some(0) => SZ_64K as u32,
            Some(bytes) => bytes,
        }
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
            _ => Route::Other,
        }
    }

    /// `dma_need_unmap()`. Ask after mapping: the first bounce changes the answer.
    #[inline]
    pub(crate) fn needs_unmap(&self) -> bool {
        #[cfg(CONFIG_DMA_NEED_SYNC)]
        // SAFETY: The device is valid.
        return self.has_iommu() || unsafe { bindings::dma_need_unmap(self.as_raw()) };
        #[cfg(not(CONFIG_DMA_NEED_SYNC))]
        self.has_iommu()
    }

    #[inline]
    fn has_flag(&self, flag: c_ulong) -> bool {
        // SAFETY: The device is valid, and the word is read as by `test_bit()`.
        unsafe { (&raw const (*self.as_raw()).flags[0]).read_volatile() & flag != 0 }
    }

    /// `use_dma_iommu()`.
    #[inline]
    pub(crate) fn has_iommu(&self) -> bool {
        self.has_flag(bindings::RS_DMA_IOMMU)
    }

    /// Whether its DMA is not coherent, or has been bounced.
    #[inline]
    pub(crate) fn may_need_sync(&self) -> bool {
        cfg!(CONFIG_DMA_NEED_SYNC) && !self.has_flag(bindings::RS_DMA_SKIP_SYNC)
    }

    /// Whether the CPU and the device can see different bytes in a whole page that is mapped now.
    pub(crate) fn pages_need_sync(&self) -> bool {
        // SAFETY: The device is valid.
        let is_coherent = unsafe { bindings::rs_shim_dev_is_dma_coherent(self.as_raw()) };
        // An IOMMU bounces only what shares a page with other data.
        let bounces_pages = !self.has_iommu() && self.max_bounce().is_some();
        self.may_need_sync() && (!is_coherent || bounces_pages)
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
    pub(crate) unsafe fn unmap(&self, address: u64, len: u32, direction: Direction, how: Unmap) {
        let (len, direction) = (len as usize, direction.as_raw());
        // SAFETY: The mapping is live, and was made by `dma_map_phys()` without attributes.
        unsafe {
            bindings::dma_unmap_phys(self.as_raw(), address, len, direction, how.attributes())
        }
    }

    /// Replaces each SGE's physical address with its DMA address. After a failure none is mapped.
    ///
    /// # Safety
    ///
    /// As for [`Self::map`], of each.
    #[inline(always)]
    pub(crate) unsafe fn map_each(&self, sges: &mut [ib_sge], direction: Direction) -> Option<()> {
        for sge in sges.iter_mut() {
            // SAFETY: The device may use the range.
            let Some(address) = (unsafe { self.map(sge.addr, sge.length, direction) }) else {
                let end = ptr::from_ref(sge);
                // SAFETY: Those before it are mapped, and no work request names them.
                unsafe { self.unmap_each(sges.as_ptr()..end, direction, Unmap::AndSync) };
                return None;
            };
            sge.addr = address;
        }
        Some(())
    }

    /// # Safety
    ///
    /// `sges` must be a part of one array, and each a live mapping in `direction`.
    #[inline(never)]
    pub(crate) unsafe fn unmap_each(
        &self,
        sges: Range<*const ib_sge>,
        direction: Direction,
        how: Unmap,
    ) {
        let count = sges.end.addr().wrapping_sub(sges.start.addr()) / size_of::<ib_sge>();
        // SAFETY: There are that many.
        for sge in unsafe { core::slice::from_raw_parts(sges.start, count) } {
            // SAFETY: It is a live mapping.
            unsafe { self.unmap(sge.addr, sge.length, direction, how) };
        }
    }

    /// Shows one side what the other has written.
    ///
    /// # Safety
    ///
    /// As for [`Self::unmap`].
    #[inline]
    pub(crate) unsafe fn sync(&self, address: u64, len: u32, direction: Direction, to: SyncFor) {
        let (direction, for_cpu) = (direction.as_raw(), to == SyncFor::Cpu);
        // SAFETY: The mapping is live, and has this direction.
        unsafe {
            bindings::rs_shim_dma_sync_single(self.as_raw(), address, len, direction, for_cpu)
        }
    }

    /// Maps a scatterlist, and returns how many mapped entries it has.
    ///
    /// # Safety
    ///
    /// `head` must start `entries` entries that nothing else uses, of which none is empty. The
    /// device may use their memory in `direction` until they are unmapped.
    #[inline(always)]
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
        how: Unmap,
    ) {
        let (entries, direction) = (entries as c_int, direction.as_raw());
        // SAFETY: The mapping is live, and was made without attributes.
        unsafe {
            bindings::dma_unmap_sg_attrs(self.as_raw(), head, entries, direction, how.attributes())
        }
    }

    /// Whether the CPU and the device always see the same bytes in a whole page that is mapped now.
    /// `DMA_ATTR_REQUIRE_COHERENT` would ask the DMA API itself, but is not for kernel memory.
    pub(crate) fn can_share(&self) -> bool {
        // SAFETY: The device is valid.
        let is_coherent = unsafe { bindings::rs_shim_dev_is_dma_coherent(self.as_raw()) };
        is_coherent && self.max_bounce().is_none()
    }

    /// Like [`Self::map_sg`] in both directions, for memory that is never synced.
    ///
    /// # Safety
    ///
    /// `head` must start `entries` entries that nothing else uses, of which none is empty. Their
    /// memory must stay allocated until they are unmapped.
    pub(crate) unsafe fn map_shared(&self, head: *mut scatterlist, entries: u32) -> Result<u32> {
        let mut table = bindings::sg_table {
            sgl: head,
            nents: 0,
            orig_nents: entries,
        };
        let both = DataDirection::Bidirectional.into();
        // SAFETY: The table describes the list of this function's contract.
        let status = unsafe { bindings::dma_map_sgtable(self.as_raw(), &mut table, both, SHARED) };
        to_result(status).map(|()| table.nents)
    }

    /// # Safety
    ///
    /// The arguments must be those of a live [`Self::map_shared`].
    pub(crate) unsafe fn unmap_shared(&self, head: *mut scatterlist, entries: u32) {
        let (entries, both) = (entries as c_int, DataDirection::Bidirectional.into());
        // SAFETY: The mapping is live, and was made in this way.
        unsafe { bindings::dma_unmap_sg_attrs(self.as_raw(), head, entries, both, SHARED) }
    }

    /// Like [`Self::sync`].
    ///
    /// # Safety
    ///
    /// As for [`Self::unmap_sg`].
    #[inline]
    pub(crate) unsafe fn sync_sg(
        &self,
        head: *mut scatterlist,
        entries: u32,
        direction: Direction,
        to: SyncFor,
    ) {
        let (direction, for_cpu) = (direction.as_raw(), to == SyncFor::Cpu);
        // SAFETY: The mapping is live, and has this direction.
        unsafe { bindings::rs_shim_dma_sync_sg(self.as_raw(), head, entries, direction, for_cpu) }
    }
}
