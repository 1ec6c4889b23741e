// SPDX-License-Identifier: GPL-2.0

//! What the fuzzed files take from the kernel and from the layers below them.

#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

pub(crate) mod prelude {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum Error {
        EINVAL,
        EMSGSIZE,
    }

    pub(crate) use std::ffi::c_int;
    pub(crate) use Error::*;
    pub(crate) type Result<T = ()> = core::result::Result<T, Error>;
}

pub(crate) mod page {
    pub(crate) const PAGE_SIZE: usize = if cfg!(pages_64k) { 65536 } else { 4096 };
}

pub(crate) mod bindings {
    pub(crate) const SG_CHAIN: u32 = 1;
    pub(crate) const SG_END: u32 = 2;

    /// Never read: a pointer to one is the address of its page.
    pub struct page {
        _bytes: [u8; super::page::PAGE_SIZE],
    }

    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct scatterlist {
        pub page_link: usize,
        pub offset: u32,
        pub length: u32,
        pub dma_address: u64,
    }

    pub struct bio_vec {
        pub bv_page: *mut page,
        pub bv_len: u32,
        pub bv_offset: u32,
    }

    #[derive(Clone, Copy)]
    pub struct bvec_iter {
        pub bi_size: u32,
        pub bi_idx: u32,
        pub bi_offset: u32,
    }

    pub(crate) struct ib_sge {
        pub(crate) addr: u64,
        pub(crate) length: u32,
    }
}

pub(crate) mod compat {
    pub(crate) fn bvec_offset(iter: &super::bindings::bvec_iter) -> u32 {
        iter.bi_offset
    }
}

pub(crate) mod verbs {
    use super::{bindings::scatterlist, page::PAGE_SIZE, prelude::*};
    use crate::sys::sg::{dma_range, SgEntries};
    use std::cell::{Cell, RefCell};

    pub(crate) mod page {
        use crate::bindings::page;

        pub(crate) const HAS_ONE_MEMMAP: bool = true;

        /// From this address on it is device memory.
        pub(crate) const DEVICE: u64 = 1 << 40;

        #[derive(Clone, Copy)]
        pub(crate) struct AddressSpace;

        impl AddressSpace {
            /// # Safety
            ///
            /// None is needed here; the kernel's is unsafe.
            pub(crate) unsafe fn address_of(self, page: *mut page) -> u64 {
                page as u64
            }
        }

        pub(crate) use is_device_memory as is_peer_to_peer;

        /// # Safety
        ///
        /// As for [`AddressSpace::address_of`].
        pub(crate) unsafe fn is_device_memory(page: *mut page) -> bool {
            page as u64 >= DEVICE
        }
    }

    /// Stops at a gap as a driver does, and panics if it is offered more than it holds.
    #[derive(Default)]
    pub struct Mr {
        pub(crate) depth: u32,
        pub(crate) counts_entries: bool,
        pub(crate) ranges: RefCell<Vec<(u64, u64)>>,
        pub(crate) key: Cell<u8>,
        pub(crate) valid: Cell<bool>,
    }

    impl Mr {
        /// # Safety
        ///
        /// `first` must start that many entries.
        pub(crate) unsafe fn map(&self, first: *mut scatterlist, entries: i32) -> Result<i32> {
            const PAGE: u64 = PAGE_SIZE as u64;
            assert!((1..=self.depth as i32).contains(&entries));
            // SAFETY: The list has that many entries.
            let mut list = unsafe { SgEntries::new(first, entries as usize) };
            let mut ranges: Vec<(u64, u64)> = Vec::new();
            while let Some(entry) = list.pop() {
                // SAFETY: The entry is valid.
                let (address, len) = dma_range(unsafe { entry.as_ref() });
                assert_ne!(len, 0);
                match ranges.last().map(|last| last.0 + last.1) {
                    Some(end) if end != address && (end | address) % PAGE != 0 => break,
                    _ => ranges.push((address, len.into())),
                }
            }
            let fitted = ranges.len() as i32;
            self.ranges.replace(ranges);
            let pages = (self.address() % PAGE + self.length()).div_ceil(PAGE);
            assert!(self.counts_entries || pages <= self.depth.into());
            Ok(fitted)
        }

        pub(crate) fn address(&self) -> u64 {
            self.ranges.borrow()[0].0
        }

        pub(crate) fn length(&self) -> u64 {
            self.ranges.borrow().iter().map(|range| range.1).sum()
        }

        pub(crate) fn lkey(&self) -> u32 {
            self.key.get().into()
        }

        pub(crate) fn rkey(&self) -> u32 {
            self.lkey()
        }

        pub(crate) fn set_key_byte(&self, byte: u8) {
            self.key.set(byte);
        }

        pub(crate) fn needs_invalidation(&self) -> bool {
            self.valid.get()
        }

        pub(crate) fn set_needs_invalidation(&self, needed: bool) {
            self.valid.set(needed);
        }
    }
}
