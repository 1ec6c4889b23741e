// SPDX-License-Identifier: GPL-2.0

//! Memory as the device addresses it.

use super::{queues::Domain, Buffer};
use crate::{
    bindings::{self, ib_sge, scatterlist},
    prelude::*,
    rw::SgList,
    verbs::{Direction, Qp},
};
use core::mem;
use kernel::{error::to_result, page::PAGE_SIZE, sync::Arc};

/// The longest cache line of any architecture. Less could share a line with another mapping.
const MIN_ALLOCATION: usize = 256;

/// A scatterlist with an entry for each page of a [`Buffer`].
pub(super) struct PageList(KVec<scatterlist>);

// SAFETY: The entries only name pages.
unsafe impl Send for PageList {}

impl PageList {
    pub(super) fn new(buffer: &mut Buffer) -> Result<Self> {
        let chunks = buffer.chunks_mut();
        let count = u32::try_from(chunks.len())?;
        if count == 0 {
            return Err(EINVAL);
        }
        let mut entries = KVec::with_capacity(chunks.len(), GFP_KERNEL | __GFP_NOWARN)?;
        // SAFETY: There is room for `count` entries, which the first call initialises.
        unsafe {
            bindings::sg_init_table(entries.as_mut_ptr(), count);
            entries.inc_len(chunks.len());
        }
        for (entry, chunk) in entries.iter_mut().zip(chunks) {
            let (start, len) = (chunk.as_mut_ptr().cast(), chunk.len() as c_uint);
            // SAFETY: The entry is initialised, and the chunk is from kmalloc.
            unsafe { bindings::rs_shim_sg_set_buf(entry, start, len) };
        }
        Ok(Self(entries))
    }

    /// # Safety
    ///
    /// The buffer must outlive the result.
    pub(super) unsafe fn as_sg_list(&mut self) -> Result<SgList<'_>> {
        // SAFETY: The list has this many entries, and the caller vouches for their pages.
        unsafe { SgList::from_raw(self.0.as_mut_ptr(), self.0.len() as u32) }
    }
}

/// DMA addresses within one page.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) address: u64,
    pub(super) len: u32,
}

impl Piece {
    /// Whether one MR can hold this and then `next`.
    pub(super) fn adjoins(&self, next: &Self) -> bool {
        (self.address.wrapping_add(self.len.into()) | next.address) % PAGE_SIZE as u64 == 0
    }
}

/// A mapped [`Buffer`].
///
/// # Invariants
///
/// `list` is mapped for the domain's device in `direction`, as `mapped` ranges.
pub(super) struct MappedPages {
    list: PageList,
    mapped: usize,
    direction: Direction,
    domain: Arc<Domain>,
}

impl MappedPages {
    /// # Safety
    ///
    /// The buffer must be neither used nor dropped before the result is.
    pub(super) unsafe fn new(
        domain: &Arc<Domain>,
        buffer: &mut Buffer,
        direction: Direction,
    ) -> Result<Self> {
        let mut list = PageList::new(buffer)?;
        let mut table = bindings::sg_table {
            sgl: list.0.as_mut_ptr(),
            nents: 0,
            orig_nents: list.0.len() as c_uint,
        };
        let device = domain.device().as_raw();
        // SAFETY: The list is valid, and the caller leaves its pages to the device.
        to_result(unsafe {
            bindings::rs_shim_ib_dma_map_sgtable(device, &mut table, direction.as_raw())
        })?;
        // INVARIANT: Just mapped.
        Ok(Self {
            list,
            mapped: table.nents as usize,
            direction,
            domain: domain.clone(),
        })
    }

    /// The ranges, cut up again where an IOMMU merged pages.
    pub(super) fn pieces(&mut self) -> Result<KVec<Piece>> {
        let mut pieces = KVec::with_capacity(self.list.0.len(), GFP_KERNEL)?;
        for entry in self.list.0.iter_mut().take(self.mapped) {
            // SAFETY: The entry is mapped.
            let (mut address, mut left) =
                unsafe { (bindings::sg_dma_address(entry), bindings::sg_dma_len(entry)) };
            while left > 0 {
                let len = left.min((PAGE_SIZE - address as usize % PAGE_SIZE) as u32);
                pieces.push(Piece { address, len }, GFP_KERNEL)?;
                (address, left) = (address.wrapping_add(len.into()), left - len);
            }
        }
        Ok(pieces)
    }
}

impl Drop for MappedPages {
    fn drop(&mut self) {
        let (device, direction) = (self.domain.device().as_raw(), self.direction.as_raw());
        let (first, count) = (self.list.0.as_mut_ptr(), self.list.0.len() as c_int);
        // SAFETY: By the type invariant. Unmapping takes the count from before mapping.
        unsafe { bindings::rs_shim_ib_dma_unmap_sg(device, first, count, direction) };
    }
}

/// The mapped bytes of one message.
///
/// # Invariants
///
/// While `bytes` is not empty, all of it is mapped at `address` for the domain's device.
pub(super) struct MappedMessage {
    bytes: KVec<u8>,
    len: usize,
    address: u64,
    direction: Direction,
    domain: Arc<Domain>,
}

impl MappedMessage {
    pub(super) fn outgoing(domain: &Arc<Domain>, message: &[u8]) -> Result<Self> {
        let mut bytes = KVec::from_elem(0, message.len().max(MIN_ALLOCATION), GFP_KERNEL)?;
        bytes[..message.len()].copy_from_slice(message);
        Self::new(domain, bytes, message.len(), Direction::Write)
    }

    pub(super) fn incoming(domain: &Arc<Domain>, len: usize) -> Result<Self> {
        let bytes = KVec::from_elem(0, len.max(MIN_ALLOCATION), GFP_KERNEL)?;
        Self::new(domain, bytes, len, Direction::Read)
    }

    fn new(
        domain: &Arc<Domain>,
        mut bytes: KVec<u8>,
        len: usize,
        direction: Direction,
    ) -> Result<Self> {
        let (device, mut address) = (domain.device().as_raw(), 0);
        let (start, size) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: The bytes are from kmalloc, and are not touched until they are unmapped.
        to_result(unsafe {
            bindings::rs_shim_ib_dma_map_single(
                device,
                start,
                size,
                direction.as_raw(),
                &mut address,
            )
        })?;
        // INVARIANT: Just mapped.
        Ok(Self {
            bytes,
            len,
            address,
            direction,
            domain: domain.clone(),
        })
    }

    pub(super) fn sge(&self, qp: &Qp) -> ib_sge {
        ib_sge {
            addr: self.address,
            length: self.len as u32,
            lkey: qp.local_dma_lkey(),
        }
    }

    /// Unmaps, and returns the first `len` bytes.
    pub(super) fn into_bytes(mut self, len: usize) -> KVec<u8> {
        let mut bytes = self.unmap();
        bytes.truncate(len.min(self.len));
        bytes
    }

    fn unmap(&mut self) -> KVec<u8> {
        let bytes = mem::take(&mut self.bytes);
        if !bytes.is_empty() {
            let (device, direction) = (self.domain.device().as_raw(), self.direction.as_raw());
            // SAFETY: By the type invariant.
            unsafe {
                bindings::rs_shim_ib_dma_unmap_single(device, self.address, bytes.len(), direction)
            };
        }
        bytes
    }
}

impl Drop for MappedMessage {
    fn drop(&mut self) {
        self.unmap();
    }
}
