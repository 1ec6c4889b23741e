// SPDX-License-Identifier: GPL-2.0

//! Memory as a device addresses it. A mapping remembers its device, and its owner keeps that alive.
//!
//! Dropping a mapping unmaps it. Whoever posts a request that names one promises to leave it alone
//! until the device is done with that request.

use super::{Device, Direction};
use crate::{
    bindings::{self, ib_device, scatterlist},
    prelude::*,
    sys::{
        alloc::Table,
        dma::{SyncFor, Unmap},
        sg,
    },
};
use core::ptr::NonNull;
use kernel::error::to_result;

/// The longest cache line of any architecture. Less could share a line with another mapping.
const MIN_ALLOCATION: usize = 256;

/// A scatterlist that keeps its storage from one mapping to the next.
///
/// # Invariants
///
/// While `mapped` is `Some`, its device is alive and has all of `list`, as `ranges` ranges.
#[derive(Default)]
pub(crate) struct MappedPages {
    list: Table<scatterlist>,
    ranges: u32,
    mapped: Option<(*mut ib_device, Direction)>,
}

// SAFETY: The entries only name pages, and any thread may use a device.
unsafe impl Send for MappedPages {}

impl MappedPages {
    /// Maps `count` chunks, in place of any earlier ones.
    ///
    /// # Safety
    ///
    /// Each chunk must lie in one page of the linear map. They and the device must stay until they
    /// are unmapped, and they be neither written meanwhile nor, if the device is to write, read.
    pub(crate) unsafe fn map<'a>(
        &mut self,
        device: &Device,
        count: usize,
        chunks: impl Iterator<Item = &'a [u8]>,
        direction: Direction,
    ) -> Result {
        self.unmap();
        let entries = c_uint::try_from(count).ok().filter(|&n| n > 0);
        let entries = entries.ok_or(EINVAL)?;
        self.list.clear();
        self.list.reserve(count, GFP_KERNEL)?;
        // SAFETY: There is room for `count` entries.
        unsafe { bindings::sg_init_table(self.list.as_mut_ptr(), entries) };
        // SAFETY: They were just initialised.
        unsafe { self.list.inc_len(count) };
        for (entry, chunk) in self.list.iter_mut().zip(chunks) {
            let (start, len) = (chunk.as_ptr().cast(), chunk.len() as c_uint);
            // SAFETY: The entry is initialised, and a chunk lies in one page of the linear map.
            unsafe { bindings::rs_shim_sg_set_buf(entry, start, len) };
        }
        let mut table = bindings::sg_table {
            sgl: self.list.as_mut_ptr(),
            nents: 0,
            orig_nents: entries,
        };
        let (device, raw) = (device.as_raw(), direction.as_raw());
        // SAFETY: The list is valid, and the caller leaves its pages to the device.
        to_result(unsafe { bindings::rs_shim_ib_dma_map_sgtable(device, &mut table, raw) })?;
        // INVARIANT: Just mapped.
        (self.ranges, self.mapped) = (table.nents, Some((device, direction)));
        Ok(())
    }

    /// DMA addresses and lengths; no more of them than there were chunks.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = (u64, u32)> + '_ {
        let mapped = self.list.iter().take(self.ranges as usize);
        mapped.map(sg::dma_range)
    }

    /// The first entry, and how many are mapped.
    pub(crate) fn as_raw(&mut self) -> (*mut scatterlist, u32) {
        (self.list.as_mut_ptr(), self.ranges)
    }

    /// Does nothing if nothing is mapped.
    pub(crate) fn unmap(&mut self) {
        if let Some((device, direction)) = self.mapped.take() {
            self.ranges = 0;
            // SAFETY: By the type invariant, the device is alive.
            if let Some(dma) = unsafe { Device::from_raw(device) }.dma() {
                let (head, entries) = (self.list.as_mut_ptr(), self.list.len() as u32);
                // SAFETY: By the type invariant. Unmapping takes the count from before mapping.
                unsafe { dma.unmap_sg(head, entries, direction, Unmap::AndSync) };
            }
        }
    }
}

impl Drop for MappedPages {
    fn drop(&mut self) {
        self.unmap();
    }
}

/// Contiguous memory that stays mapped from one message to the next.
///
/// # Invariants
///
/// While `device` is `Some`, it is alive and has all of `bytes` at `address`, in `direction`.
pub(crate) struct MessageBuffer {
    bytes: KVec<u8>,
    device: Option<NonNull<ib_device>>,
    address: u64,
    direction: bindings::dma_data_direction,
    needs_sync: bool,
}

// SAFETY: Any thread may use a device.
unsafe impl Send for MessageBuffer {}

impl MessageBuffer {
    /// Maps at least `len` zeroes.
    ///
    /// # Safety
    ///
    /// The device must stay until the buffer is unmapped.
    pub(crate) unsafe fn new(device: &Device, len: usize, direction: Direction) -> Result<Self> {
        let (size, mut address) = (len.max(MIN_ALLOCATION), 0);
        let mut bytes = KVec::<u8>::with_capacity(size, GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN)?;
        // SAFETY: That many bytes were allocated, and zeroed.
        unsafe { bytes.inc_len(size) };
        let (dma, device, direction) = (device.dma(), device.as_raw(), direction.as_raw());
        let start = bytes.as_mut_ptr().cast();
        // SAFETY: The bytes are from kmalloc, and the CPU touches them only between two syncs.
        to_result(unsafe {
            bindings::rs_shim_ib_dma_map_single(device, start, size, direction, &mut address)
        })?;
        // INVARIANT: Just mapped.
        Ok(Self {
            bytes,
            device: NonNull::new(device),
            address,
            direction,
            // Only now, since a device starts to need syncs at its first bounce.
            needs_sync: dma.is_some_and(|dma| dma.may_need_sync()),
        })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.bytes.len()
    }

    /// The DMA address and length of the first `len` bytes.
    pub(crate) fn range(&self, len: usize) -> (u64, u32) {
        (self.address, len.min(self.capacity()) as u32)
    }

    /// The first `len` bytes.
    ///
    /// # Safety
    ///
    /// No request that names the buffer may be posted, and these bytes must be synced for the CPU.
    pub(crate) unsafe fn bytes(&self, len: usize) -> &[u8] {
        self.bytes.get(..len).unwrap_or_default()
    }

    /// Hands as much of `message` as fits to the device, and returns its [`Self::range`].
    ///
    /// # Safety
    ///
    /// No request that names the buffer may be posted.
    #[inline(always)]
    pub(crate) unsafe fn write(&mut self, message: &[u8]) -> (u64, u32) {
        let len = message.len().min(self.capacity());
        self.sync(len, SyncFor::Cpu);
        self.bytes[..len].copy_from_slice(&message[..len]);
        self.sync(len, SyncFor::Device);
        self.range(len)
    }

    /// Shows one side what the other has written to the first `len` bytes.
    #[inline]
    pub(crate) fn sync(&mut self, len: usize, to: SyncFor) {
        if !self.needs_sync {
            return;
        }
        if let (Some(device), len @ 1..) = (self.device, len.min(self.capacity())) {
            let (device, address, cpu) = (device.as_ptr(), self.address, to == SyncFor::Cpu);
            // SAFETY: By the type invariant, the range is mapped.
            unsafe { bindings::rs_shim_ib_dma_sync(device, address, len, self.direction, cpu) }
        }
    }

    /// Keeps the bytes. Does nothing the second time.
    pub(crate) fn unmap(&mut self) {
        if let Some(device) = self.device.take() {
            let (device, address, len) = (device.as_ptr(), self.address, self.capacity());
            // SAFETY: By the type invariant, this is the mapping.
            unsafe { bindings::rs_shim_ib_dma_unmap_single(device, address, len, self.direction) };
        }
    }
}

impl Drop for MessageBuffer {
    fn drop(&mut self) {
        self.unmap();
    }
}
