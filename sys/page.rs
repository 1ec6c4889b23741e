// SPDX-License-Identifier: GPL-2.0

//! What a `struct page` tells, without a call into C: that saves 14 instructions for each page.

use super::{dma::DmaDevice, AtLoad};
use crate::bindings::{self, page};
use kernel::page::PAGE_SIZE;

/// Whether adjacent pages have adjacent `struct page`s, as one scatterlist entry needs.
pub(crate) const HAS_ONE_MEMMAP: bool = cfg!(any(CONFIG_SPARSEMEM_VMEMMAP, CONFIG_FLATMEM));

/// Whether a page's addresses are a linear function of its pointer.
const LINEAR: bool = HAS_ONE_MEMMAP
    && !cfg!(any(CONFIG_KASAN_SW_TAGS, CONFIG_KASAN_HW_TAGS))
    && PAGE_SIZE % size_of::<page>() == 0;
const SLOPE: u64 = (PAGE_SIZE / size_of::<page>()) as u64;

static VIRTUAL_BIAS: AtLoad<u64> = AtLoad::new(0);
static PHYSICAL_BIAS: AtLoad<u64> = AtLoad::new(0);

/// Finds where the two lines lie, which the kernel chooses at boot.
///
/// # Safety
///
/// The module must still be loading.
pub(crate) unsafe fn calibrate() {
    // SAFETY: The zero page always exists.
    let known = unsafe { bindings::rs_shim_zero_page() };
    // SAFETY: The page is valid.
    let virtual_address = unsafe { bindings::rs_shim_page_to_virt(known) };
    // SAFETY: The page is valid.
    let physical_address = unsafe { bindings::rs_shim_page_to_phys(known) };
    for (bias, address) in [
        (&VIRTUAL_BIAS, virtual_address),
        (&PHYSICAL_BIAS, physical_address),
    ] {
        // SAFETY: Nothing reads a bias while the module loads.
        unsafe { bias.set(address.wrapping_sub(scaled(known))) };
    }
}

#[inline]
fn scaled(page: *mut page) -> u64 {
    (page.addr() as u64).wrapping_mul(SLOPE)
}

/// The addresses that software devices use, or those that the DMA API takes, known by their bias.
#[derive(Clone, Copy)]
pub(crate) struct AddressSpace(u64);

impl AddressSpace {
    /// Its addresses tell only which memory is adjacent, and cost an addition less.
    pub(crate) const RELATIVE: Self = Self(0);

    #[inline]
    pub(crate) fn of(dma: Option<&DmaDevice>) -> Self {
        match dma {
            None => Self(VIRTUAL_BIAS.get()),
            Some(_) => Self(PHYSICAL_BIAS.get()),
        }
    }

    /// # Safety
    ///
    /// `page` must be a valid page.
    #[inline]
    pub(crate) unsafe fn address_of(self, page: *mut page) -> u64 {
        if LINEAR {
            return scaled(page).wrapping_add(self.0);
        }
        // SAFETY: The page is valid.
        unsafe {
            if self.0 == VIRTUAL_BIAS.get() {
                bindings::rs_shim_page_to_virt(page)
            } else {
                bindings::rs_shim_page_to_phys(page)
            }
        }
    }
}

/// `is_pci_p2pdma_page()`.
///
/// # Safety
///
/// `page` must be a valid page.
pub(crate) unsafe fn is_peer_to_peer(page: *mut page) -> bool {
    // SAFETY: The page is valid.
    unsafe { bindings::rs_shim_is_pci_p2pdma_page(page) }
}

/// Whether the page is in `ZONE_DEVICE`, as peer-to-peer memory is. Without P2PDMA, false.
///
/// # Safety
///
/// `page` must be a valid page.
#[cfg(CONFIG_PCI_P2PDMA)]
#[inline]
pub(crate) unsafe fn is_device_memory(page: *mut page) -> bool {
    // The zone is in the upper half, whose mask fits an instruction and so takes no register.
    const ZONE: u32 = (bindings::RS_ZONE_DEVICE << (bindings::RS_ZONES_PGSHIFT - 32)) as u32;
    const UPPER: usize = cfg!(target_endian = "little") as usize;
    // SAFETY: A page's first word is its 64 bits of flags, read here as by `READ_ONCE()`.
    unsafe { page.cast::<u32>().add(UPPER).read_volatile() & ZONE == ZONE }
}

/// # Safety
///
/// None is needed without P2PDMA.
#[cfg(not(CONFIG_PCI_P2PDMA))]
#[inline]
pub(crate) unsafe fn is_device_memory(_page: *mut page) -> bool {
    false
}
