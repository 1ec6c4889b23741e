// SPDX-License-Identifier: GPL-2.0

//! What the fuzzed files take from the kernel and from the layers below them.

#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

pub(crate) mod prelude {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum Error {
        EINVAL,
        EMSGSIZE,
        EREMOTEIO,
    }

    pub(crate) use Error::*;
    pub(crate) type Result<T = ()> = core::result::Result<T, Error>;
}

pub(crate) mod page {
    pub(crate) const PAGE_SIZE: usize = 4096;
}

pub(crate) mod bindings {
    pub(crate) const SG_CHAIN: u32 = 1;
    pub(crate) const SG_END: u32 = 2;

    /// Never read: a pointer to one only says which page it is.
    pub struct page {}

    #[derive(Default)]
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
    pub(crate) mod page {
        use crate::bindings::page;

        /// A page's pointer is its address. From these on it is device, and peer-to-peer, memory.
        pub(crate) const DEVICE: u64 = 1 << 40;
        pub(crate) const PEER_TO_PEER: u64 = 1 << 41;

        #[derive(Clone, Copy)]
        pub(crate) struct AddressSpace;

        impl AddressSpace {
            pub(crate) fn kernel_virtual() -> Self {
                Self
            }

            /// # Safety
            ///
            /// None is needed here; the kernel's is unsafe.
            pub(crate) unsafe fn address_of(self, page: *mut page) -> Option<u64> {
                Some(page as u64).filter(|&address| address < PEER_TO_PEER)
            }

            /// # Safety
            ///
            /// As for [`Self::address_of`].
            pub(crate) unsafe fn address_of_ordinary(self, page: *mut page) -> Option<u64> {
                Some(page as u64).filter(|&address| address < DEVICE)
            }
        }
    }
}
