// SPDX-License-Identifier: GPL-2.0

//! From a `struct page` to its address, without a call into C for each page.

use super::AtLoad;
use crate::bindings::{self, page};
use kernel::page::PAGE_SIZE;

/// Whether both kinds of address are a linear function of the page's pointer.
const LINEAR: bool = cfg!(all(
    any(CONFIG_SPARSEMEM_VMEMMAP, CONFIG_FLATMEM),
    not(any(CONFIG_KASAN_SW_TAGS, CONFIG_KASAN_HW_TAGS))
)) && PAGE_SIZE % size_of::<page>() == 0;
const SLOPE: u64 = (PAGE_SIZE / size_of::<page>()) as u64;

static VIRTUAL_BIAS: AtLoad<u64> = AtLoad::new(0);
static PHYSICAL_BIAS: AtLoad<u64> = AtLoad::new(0);

/// Finds where the two lines lie, which the kernel chooses at boot.
///
/// # Safety
///
/// The module must still be loading.
pub(crate) unsafe fn calibrate() {
    // SAFETY: The zero page always exists, and the caller vouches for the time.
    unsafe {
        let known = bindings::rs_shim_zero_page();
        VIRTUAL_BIAS.set(bindings::rs_shim_page_to_virt(known).wrapping_sub(scaled(known)));
        PHYSICAL_BIAS.set(bindings::rs_shim_page_to_phys(known).wrapping_sub(scaled(known)));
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
    #[inline(always)]
    pub(crate) fn kernel_virtual() -> Self {
        Self(VIRTUAL_BIAS.get())
    }

    #[inline(always)]
    pub(crate) fn physical() -> Self {
        Self(PHYSICAL_BIAS.get())
    }

    /// `None` for a page of PCI peer-to-peer memory, which neither kind of address may name.
    ///
    /// # Safety
    ///
    /// `page` must be a valid page that is not freed meanwhile.
    #[inline]
    pub(crate) unsafe fn address_of(self, page: *mut page) -> Option<u64> {
        #[cfg(CONFIG_PCI_P2PDMA)]
        // SAFETY: The page is valid.
        if unsafe { may_be_device_memory(page) && is_peer_to_peer(page) } {
            return None;
        }
        // SAFETY: The page is valid.
        Some(unsafe { self.translate(page) })
    }

    /// Like [`Self::address_of`], but `None` for any page that would take a closer look.
    ///
    /// # Safety
    ///
    /// As for [`Self::address_of`].
    #[inline(always)]
    pub(crate) unsafe fn address_of_ordinary(self, page: *mut page) -> Option<u64> {
        // SAFETY: The page is valid.
        unsafe {
            #[cfg(CONFIG_PCI_P2PDMA)]
            if may_be_device_memory(page) {
                return None;
            }
            Some(self.translate(page))
        }
    }

    /// # Safety
    ///
    /// As for [`Self::address_of`].
    #[inline(always)]
    unsafe fn translate(self, page: *mut page) -> u64 {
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

/// # Safety
///
/// `page` must be a valid page.
#[cfg(CONFIG_PCI_P2PDMA)]
#[inline(always)]
unsafe fn may_be_device_memory(page: *mut page) -> bool {
    // The zone is in the upper half, whose mask fits an instruction and so takes no register.
    const ZONE: u32 = (bindings::RS_ZONE_DEVICE << (bindings::RS_ZONES_PGSHIFT - 32)) as u32;
    const UPPER: usize = cfg!(target_endian = "little") as usize;
    // SAFETY: A page's first word is its 64 bits of flags, whose zone bits are constant.
    unsafe { page.cast::<u32>().add(UPPER).read_volatile() & ZONE == ZONE }
}

/// # Safety
///
/// `page` must be a valid page.
#[cfg(CONFIG_PCI_P2PDMA)]
#[cold]
#[inline(never)]
unsafe fn is_peer_to_peer(page: *mut page) -> bool {
    // SAFETY: The page is valid.
    unsafe { bindings::rs_shim_is_pci_p2pdma_page(page) }
}
