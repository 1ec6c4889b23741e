// SPDX-License-Identifier: GPL-2.0

//! P2PDMA pages, from the BAR of QEMU's `ivshmem-plain`.

use core::ptr;

use kernel::{error::to_result, page::PAGE_SIZE, prelude::*};

use super::pci::{self, Claim, Use};
use crate::bindings;

const MEMORY_BAR: c_int = 2;

/// [`Self::SIZE`] bytes of P2PDMA memory. There can be one at a time.
///
/// A device with [`Dma::IommuWithMemory`](crate::Dma) reaches its own by bus address. QEMU's
/// host bridge is not one that the kernel trusts with peer traffic, so for any other device
/// with real DMA, mapping a scatterlist of these pages gives `EREMOTEIO`.
///
/// # Invariants
///
/// `group` is a devres group of the function. `memory` is null or `SIZE` bytes from its pool.
pub struct PeerMemory {
    memory: *mut u8,
    bus_address: u64,
    group: *mut c_void,
    claim: Claim,
}

// SAFETY: Any thread may release the memory.
unsafe impl Send for PeerMemory {}
// SAFETY: The memory is a device's, and is reached only through raw pointers.
unsafe impl Sync for PeerMemory {}

impl PeerMemory {
    /// Its size in bytes.
    pub const SIZE: usize = 64 * PAGE_SIZE;

    /// Gives `ENODEV` if there is no such function, or if its memory is taken. It sleeps.
    pub fn new() -> Result<Self> {
        let claim = Claim::any(pci::IVSHMEM, Use::Memory)?;
        let (function, flags) = (claim.function(), bindings::GFP_KERNEL);
        // P2PDMA is devres-managed, and there is no driver whose unbinding would release it.
        // SAFETY: The claim keeps the device alive.
        let group = unsafe { bindings::devres_open_group(claim.device(), ptr::null_mut(), flags) };
        if group.is_null() {
            return Err(ENOMEM);
        }
        // INVARIANT: The group was just opened, and there is no memory yet.
        let mut this = Self {
            memory: ptr::null_mut(),
            bus_address: 0,
            group,
            claim,
        };
        // SAFETY: The function is alive, and the claim makes its BAR ours.
        unsafe {
            to_result(bindings::pcim_enable_device(function))?;
            to_result(bindings::strict_p2pdma_add_resource(function, MEMORY_BAR))?;
            this.memory = bindings::strict_p2pmem_alloc(function, Self::SIZE).cast();
            this.bus_address = bindings::strict_p2pmem_bus_address(function, this.memory.cast());
        }
        (!this.memory.is_null()).then_some(this).ok_or(ENOMEM)
    }

    fn at(&self, offset: usize, length: usize) -> Result<*mut u8> {
        let end = offset.checked_add(length).filter(|&end| end <= Self::SIZE);
        end.map(|_| self.memory.wrapping_add(offset)).ok_or(EINVAL)
    }

    pub(super) fn resolve(&self, address: u64, end: u64) -> Option<*mut u8> {
        let offset = address.checked_sub(self.bus_address)?;
        self.at(offset as usize, (end - address) as usize).ok()
    }

    /// A range of it, for a scatterlist or a bvec array.
    pub fn bvec(&self, offset: usize, length: usize) -> Result<bindings::bio_vec> {
        let start = self.at(offset, length)?;
        Ok(bindings::bio_vec {
            // SAFETY: The pool's memory is in the direct map and has pages.
            bv_page: unsafe { bindings::strict_virt_to_page(start.cast()) },
            bv_len: length as u32,
            bv_offset: (offset % PAGE_SIZE) as u32,
        })
    }

    /// Copies out of it.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result {
        let start = self.at(offset, bytes.len())?;
        // SAFETY: The range is in the BAR, which is RAM to QEMU, and no reference points there.
        unsafe { ptr::copy_nonoverlapping(start, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Copies into it.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        let start = self.at(offset, bytes.len())?;
        // SAFETY: The range is in the BAR, which is RAM to QEMU, and no reference points there.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
        Ok(())
    }
}

impl Drop for PeerMemory {
    fn drop(&mut self) {
        // SAFETY: By the invariant, and the memory goes back before its pool is released.
        unsafe {
            if !self.memory.is_null() {
                bindings::strict_p2pmem_free(self.claim.function(), self.memory.cast(), Self::SIZE);
            }
            bindings::devres_release_group(self.claim.device(), self.group);
        }
    }
}
