// SPDX-License-Identifier: GPL-2.0

//! The adapter's way to memory. The CPU does the copying, where the DMA API would let a device.

use core::ptr;

use kernel::{prelude::*, sync::Arc};

use crate::{bindings, faults::Countdown, Counts, Rule};

mod direct;
mod iommu;
mod ledger;
mod pci;
mod peer_memory;

use ledger::{Ledger, Transfer};
pub use peer_memory::PeerMemory;

/// What a device's DMA addresses are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dma {
    /// Kernel addresses, as with rxe and siw. Nothing is mapped, so no mapping is checked.
    Virtual,
    /// Physical addresses, from dma-direct. Mappings are checked to the byte, if the kernel
    /// wants them undone, as it does with DMA debugging or bounce buffers.
    Direct,
    /// IOVAs of one of QEMU's `edu` functions, checked to the page. It gives `ENODEV` if no such
    /// function is both free and behind an IOMMU.
    Iommu,
    /// The same on QEMU's `ivshmem-plain`, whose BAR is the device's own [`PeerMemory`].
    IommuWithMemory,
}

enum Attachment {
    Virtual,
    Direct(direct::Watch),
    Iommu(iommu::Tap, Option<PeerMemory>),
}

pub(crate) struct Bus {
    attachment: Attachment,
    ledger: Arc<Ledger>,
}

impl Bus {
    pub(crate) fn new(dma: Dma, max_segment_size: u32) -> Result<Self> {
        let ledger = Ledger::new()?;
        let attachment = match dma {
            Dma::Virtual => Attachment::Virtual,
            Dma::Direct => Attachment::Direct(direct::Watch::new(&ledger)?),
            Dma::Iommu => Attachment::Iommu(iommu::Tap::on_any(pci::EDU, &ledger)?, None),
            Dma::IommuWithMemory => {
                let tap = iommu::Tap::on_any(pci::IVSHMEM, &ledger)?;
                Attachment::Iommu(tap, Some(PeerMemory::new()?))
            }
        };
        let bus = Self { attachment, ledger };
        let device = bus.dma_device();
        if !device.is_null() {
            // SAFETY: The device is alive, has DMA parameters, and nothing maps for it yet.
            kernel::error::to_result(unsafe {
                bindings::dma_set_max_seg_size(device, max_segment_size);
                bindings::dma_set_mask_and_coherent(device, u64::MAX)
            })?;
        }
        Ok(bus)
    }

    pub(crate) fn dma_device(&self) -> *mut bindings::device {
        match &self.attachment {
            Attachment::Virtual => ptr::null_mut(),
            Attachment::Direct(watch) => watch.device(),
            Attachment::Iommu(tap, _) => tap.device(),
        }
    }

    pub(crate) fn peer_memory(&self) -> Option<&PeerMemory> {
        match &self.attachment {
            Attachment::Iommu(_, memory) => memory.as_ref(),
            _ => None,
        }
    }

    pub(crate) fn fail_mapping(&self, countdown: Countdown) {
        match &self.attachment {
            Attachment::Direct(watch) => watch.fail_mapping(countdown),
            _ => self.ledger.lock().countdown = countdown,
        }
    }

    pub(crate) fn count(&self, counts: &mut Counts) {
        self.ledger.lock().count(counts);
    }

    /// Calls `copy` with the kernel address, offset and length of each piece of a range.
    fn access(
        &self,
        address: u64,
        length: usize,
        transfer: Transfer,
        mut copy: impl FnMut(*mut u8, usize, usize),
    ) -> Result<(), Rule> {
        let end = address.checked_add(length as u64).ok_or(Rule::Unmapped)?;
        if let Attachment::Virtual = self.attachment {
            // SAFETY: The check takes any address.
            let valid = |address| unsafe { bindings::strict_virt_addr_valid(address) };
            if !valid(address) || !valid(end.saturating_sub(1)) {
                return Err(Rule::Unmapped);
            }
            copy(address as *mut u8, 0, length);
        } else if let Some(own) = self.peer_memory().and_then(|own| own.resolve(address, end)) {
            copy(own, 0, length);
        } else {
            // The lock keeps an unmap from returning while its bytes are in use.
            let ledger = self.ledger.lock();
            let mut done = 0;
            while done < length {
                let (physical, mapped) = ledger.translate(address + done as u64, transfer)?;
                let piece = mapped.min((length - done) as u64) as usize;
                // SAFETY: The conversion is arithmetic.
                let memory = unsafe { bindings::strict_phys_to_virt(physical) };
                copy(memory as *mut u8, done, piece);
                done += piece;
            }
        }
        Ok(())
    }

    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Rule> {
        let total = bytes.len();
        self.access(address, total, Transfer::Read, |memory, at, length| {
            let bytes = &mut bytes[at..][..length];
            // SAFETY: A consumer that posts an address lends the memory there to the device.
            // `bytes` is the device's own buffer, so they do not overlap.
            unsafe { ptr::copy_nonoverlapping(memory, bytes.as_mut_ptr(), length) }
        })
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Rule> {
        let total = bytes.len();
        self.access(address, total, Transfer::Write, |memory, at, length| {
            let bytes = &bytes[at..][..length];
            // SAFETY: A consumer that posts an address lends the memory there to the device.
            // `bytes` is the device's own buffer, so they do not overlap.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), memory, length) }
        })
    }
}
