// SPDX-License-Identifier: GPL-2.0

//! Memory as the device addresses it. The owner of a mapping keeps its device, and unmaps it.

use crate::{
    bindings::{self, scatterlist},
    mr_pool::MappedList,
    prelude::*,
    sys::{alloc::Table, sg},
    verbs::{Device, Direction},
};
use kernel::error::to_result;

/// The longest cache line of any architecture. Less could share a line with another mapping.
const MIN_ALLOCATION: usize = 256;

/// A scatterlist that keeps its storage from one mapping to the next.
///
/// # Invariants
///
/// While `direction` is `Some`, all of `list` is mapped in that direction, as `ranges` ranges.
#[derive(Default)]
pub(super) struct MappedPages {
    list: Table<scatterlist>,
    ranges: u32,
    direction: Option<Direction>,
}

// SAFETY: The entries only name pages.
unsafe impl Send for MappedPages {}

impl MappedPages {
    /// Maps `count` chunks of buffers.
    ///
    /// # Safety
    ///
    /// Nothing may be mapped yet. The chunks must stay allocated until [`Self::unmap`], and
    /// meanwhile be neither written nor, if the device is to write them, read.
    pub(super) unsafe fn map<'a>(
        &mut self,
        device: &Device,
        count: usize,
        chunks: impl Iterator<Item = &'a [u8]>,
        direction: Direction,
    ) -> Result {
        let entries = c_uint::try_from(count)
            .ok()
            .filter(|&n| n > 0)
            .ok_or(EINVAL)?;
        self.list.clear();
        self.list.reserve(count, GFP_KERNEL)?;
        // SAFETY: There is room for `count` entries, which the first call initialises.
        unsafe {
            bindings::sg_init_table(self.list.as_mut_ptr(), entries);
            self.list.inc_len(count);
        }
        for (entry, chunk) in self.list.iter_mut().zip(chunks) {
            let (start, len) = (chunk.as_ptr().cast(), chunk.len() as c_uint);
            // SAFETY: The entry is initialised, and a chunk lies in one page of the linear map.
            unsafe { bindings::rs_shim_sg_set_buf(entry, start, len) };
        }
        // SAFETY: The list is valid, and the caller leaves its pages to the device.
        self.ranges = unsafe { device.map_sg(self.list.as_mut_ptr(), entries, direction)? };
        // INVARIANT: Just mapped.
        self.direction = Some(direction);
        Ok(())
    }

    /// DMA addresses and lengths; no more of them than there were chunks.
    pub(super) fn ranges(&self) -> impl Iterator<Item = (u64, u32)> + '_ {
        self.list
            .iter()
            .take(self.ranges as usize)
            .map(sg::dma_range)
    }

    pub(super) fn for_loading(&mut self) -> MappedList<'_> {
        // SAFETY: By the type invariant that many are mapped, and the borrow keeps others away.
        unsafe { MappedList::from_raw(self.list.as_mut_ptr(), self.ranges) }
    }

    /// Does nothing if nothing is mapped.
    ///
    /// # Safety
    ///
    /// `device` must be that of the mapping, and done with it.
    pub(super) unsafe fn unmap(&mut self, device: &Device) {
        if let Some(direction) = self.direction.take() {
            let (first, count) = (self.list.as_mut_ptr(), self.list.len() as u32);
            self.ranges = 0;
            // SAFETY: By the type invariant. Unmapping takes the count from before mapping.
            unsafe { device.unmap_sg(first, count, direction) };
        }
    }
}

/// Contiguous memory that stays mapped from one message to the next.
///
/// # Invariants
///
/// While `address` is `Some`, all of `bytes` is mapped there in `direction`.
pub(super) struct MessageBuffer {
    bytes: KVec<u8>,
    address: Option<u64>,
    direction: Direction,
}

impl MessageBuffer {
    /// At least `len` zeroes.
    pub(super) fn new(device: &Device, len: usize, direction: Direction) -> Result<Self> {
        let (size, mut address) = (len.max(MIN_ALLOCATION), 0);
        let mut bytes = KVec::<u8>::with_capacity(size, GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN)?;
        // SAFETY: That many bytes were allocated, and zeroed.
        unsafe { bytes.inc_len(size) };
        let (device, start, raw) = (
            device.as_raw(),
            bytes.as_mut_ptr().cast(),
            direction.as_raw(),
        );
        // SAFETY: The bytes are from kmalloc, and the CPU touches them only between two syncs.
        to_result(unsafe {
            bindings::rs_shim_ib_dma_map_single(device, start, size, raw, &mut address)
        })?;
        // INVARIANT: Just mapped.
        Ok(Self {
            bytes,
            address: Some(address),
            direction,
        })
    }

    pub(super) fn capacity(&self) -> usize {
        self.bytes.len()
    }

    /// The DMA address and length of the first `len` bytes.
    pub(super) fn range(&self, len: usize) -> (u64, u32) {
        (self.address.unwrap_or(0), len.min(self.capacity()) as u32)
    }

    /// The first `len` bytes.
    ///
    /// # Safety
    ///
    /// No request that names the buffer may be posted, and [`Self::sync_for_cpu`] must have covered
    /// these bytes, unless the buffer is no longer mapped.
    pub(super) unsafe fn bytes(&mut self, len: usize) -> &mut [u8] {
        self.bytes.get_mut(..len).unwrap_or_default()
    }

    /// # Safety
    ///
    /// `device` must be that of the mapping.
    pub(super) unsafe fn sync_for_cpu(&self, device: &Device, len: usize) {
        if let (Some(address), len @ 1..) = (self.address, len.min(self.capacity())) {
            let direction = self.direction.as_raw();
            // SAFETY: By the type invariant, the range is mapped.
            unsafe {
                bindings::rs_shim_ib_dma_sync_for_cpu(device.as_raw(), address, len, direction)
            }
        }
    }

    /// # Safety
    ///
    /// `device` must be that of the mapping.
    pub(super) unsafe fn sync_for_device(&self, device: &Device, len: usize) {
        if let (Some(address), len @ 1..) = (self.address, len.min(self.capacity())) {
            let (device, direction) = (device.as_raw(), self.direction.as_raw());
            // SAFETY: By the type invariant, the range is mapped.
            unsafe { bindings::rs_shim_ib_dma_sync_for_device(device, address, len, direction) }
        }
    }

    /// Keeps the bytes. Does nothing the second time.
    ///
    /// # Safety
    ///
    /// `device` must be that of the mapping, and done with it.
    pub(super) unsafe fn unmap(&mut self, device: &Device) {
        if let Some(address) = self.address.take() {
            let (device, direction) = (device.as_raw(), self.direction.as_raw());
            // SAFETY: By the type invariant.
            unsafe {
                bindings::rs_shim_ib_dma_unmap_single(device, address, self.capacity(), direction)
            };
        }
    }
}
