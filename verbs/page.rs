// SPDX-License-Identifier: GPL-2.0

//! From a `struct page` to its address, without a call into C for each page.

use crate::bindings::{self, page};
use kernel::{
    page::PAGE_SIZE,
    sync::atomic::{Atomic, Relaxed},
};

/// Whether both kinds of address are a linear function of the page's pointer.
const LINEAR: bool = cfg!(all(
    any(CONFIG_SPARSEMEM_VMEMMAP, CONFIG_FLATMEM),
    not(any(CONFIG_KASAN_SW_TAGS, CONFIG_KASAN_HW_TAGS))
)) && PAGE_SIZE % size_of::<page>() == 0;
const SLOPE: u64 = (PAGE_SIZE / size_of::<page>()) as u64;

static VIRTUAL_BIAS: Atomic<u64> = Atomic::new(0);
static PHYSICAL_BIAS: Atomic<u64> = Atomic::new(0);

/// Finds where the two lines lie, which the kernel chooses at boot.
pub(crate) fn calibrate() {
    // SAFETY: The zero page always exists.
    let (known, virt, phys) = unsafe {
        let known = bindings::rs_shim_zero_page();
        let virt = bindings::rs_shim_page_to_virt(known);
        (known, virt, bindings::rs_shim_page_to_phys(known))
    };
    VIRTUAL_BIAS.store(virt.wrapping_sub(scaled(known)), Relaxed);
    PHYSICAL_BIAS.store(phys.wrapping_sub(scaled(known)), Relaxed);
}

#[inline]
fn scaled(page: *mut page) -> u64 {
    (page.addr() as u64).wrapping_mul(SLOPE)
}

/// The addresses that software devices use, or those that the DMA API takes.
#[derive(Clone, Copy)]
pub(crate) struct AddressSpace {
    bias: u64,
    translate: unsafe extern "C" fn(*mut page) -> u64,
}

impl AddressSpace {
    #[inline]
    pub(crate) fn kernel_virtual() -> Self {
        Self {
            bias: VIRTUAL_BIAS.load(Relaxed),
            translate: bindings::rs_shim_page_to_virt,
        }
    }

    #[inline]
    pub(crate) fn physical() -> Self {
        Self {
            bias: PHYSICAL_BIAS.load(Relaxed),
            translate: bindings::rs_shim_page_to_phys,
        }
    }

    /// `None` for a page of PCI peer-to-peer memory, which neither kind of address may name.
    ///
    /// # Safety
    ///
    /// `page` must be a valid page that is not freed meanwhile.
    #[inline]
    pub(crate) unsafe fn address_of(self, page: *mut page) -> Option<u64> {
        #[cfg(CONFIG_PCI_P2PDMA)]
        // SAFETY: The page is valid. Its first word is its flags, whose zone bits are constant.
        unsafe {
            let zone = page.cast::<usize>().read_volatile() & bindings::RS_PAGE_ZONE_MASK;
            if zone == bindings::RS_PAGE_ZONE_DEVICE && bindings::rs_shim_is_pci_p2pdma_page(page) {
                return None;
            }
        }
        Some(if LINEAR {
            scaled(page).wrapping_add(self.bias)
        } else {
            // SAFETY: The page is valid.
            unsafe { (self.translate)(page) }
        })
    }
}
