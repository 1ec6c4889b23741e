// SPDX-License-Identifier: GPL-2.0

//! Memory as the device addresses it.

use super::{queues::Domain, Buffer};
use crate::{
    bindings::{self, ib_sge, scatterlist},
    mr_pool::MappedList,
    prelude::*,
    rw::SgList,
    verbs::{Direction, Qp},
};
use core::mem;
use kernel::{error::to_result, sync::Arc};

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

/// A mapped [`Buffer`].
///
/// # Invariants
///
/// `list` is mapped for the domain's device in `direction`, as `mapped` ranges.
pub(super) struct MappedPages {
    list: PageList,
    mapped: u32,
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
        let (first, count) = (list.0.as_mut_ptr(), list.0.len() as u32);
        // SAFETY: The list is valid, and the caller leaves its pages to the device.
        let mapped = unsafe { domain.device().map_sg(first, count, direction)? };
        // INVARIANT: Just mapped.
        Ok(Self {
            list,
            mapped,
            direction,
            domain: domain.clone(),
        })
    }

    pub(super) fn ranges(&mut self) -> MappedList<'_> {
        // SAFETY: By the type invariant, and the borrow keeps others from the list.
        unsafe { MappedList::from_raw(self.list.0.as_mut_ptr(), self.mapped) }
    }
}

impl Drop for MappedPages {
    fn drop(&mut self) {
        let (first, count) = (self.list.0.as_mut_ptr(), self.list.0.len() as u32);
        // SAFETY: By the type invariant. Unmapping takes the count from before mapping.
        unsafe { self.domain.device().unmap_sg(first, count, self.direction) };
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
