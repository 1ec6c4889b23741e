// SPDX-License-Identifier: GPL-2.0

//! Memory regions for fast registration.

use super::Qp;
use crate::{bindings, prelude::*};
use core::ptr::{self, NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    sizes::SZ_4K,
    types::Opaque,
};

/// The type and capacity of an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MrShape {
    /// `IB_MR_TYPE_MEM_REG`: pages with no gap between them.
    Pages {
        /// The most pages.
        depth: u32,
    },
    /// `IB_MR_TYPE_SG_GAPS`: any list of ranges.
    Gaps {
        /// The most ranges.
        depth: u32,
    },
    /// `IB_MR_TYPE_INTEGRITY`: data with protection information.
    Integrity {
        /// The most data entries.
        depth: u32,
        /// The most entries of protection information.
        protection_depth: u32,
    },
}

/// A `struct ib_mr` for fast registration.
///
/// It is not `Sync`: whoever took it from its pool is its only user.
#[repr(transparent)]
pub struct Mr(Opaque<bindings::ib_mr>);

impl Mr {
    /// Allocates an MR in the QP's PD. Sleeps.
    pub(crate) fn allocate(qp: &Qp, shape: MrShape) -> Result<NonNull<bindings::ib_mr>> {
        // SAFETY: The PD outlives the QP.
        let mr = unsafe {
            match shape {
                MrShape::Pages { depth } => {
                    bindings::ib_alloc_mr(qp.pd(), bindings::IB_MR_TYPE_MEM_REG, depth)
                }
                MrShape::Gaps { depth } => {
                    bindings::ib_alloc_mr(qp.pd(), bindings::IB_MR_TYPE_SG_GAPS, depth)
                }
                MrShape::Integrity {
                    depth,
                    protection_depth,
                } => bindings::ib_alloc_mr_integrity(qp.pd(), depth, protection_depth),
            }
        };
        NonNull::new(from_err_ptr(mr)?).ok_or(ENOMEM)
    }

    /// Frees an MR, or leaks it if the device refuses. Sleeps.
    ///
    /// # Safety
    ///
    /// The caller must own `raw`, which is on no list, and not use it again.
    pub(crate) unsafe fn free(raw: NonNull<bindings::ib_mr>) {
        // SAFETY: The caller gives the MR up.
        let status = unsafe { bindings::ib_dereg_mr_user(raw.as_ptr(), ptr::null_mut()) };
        if status != 0 {
            pr_warn!("leaking an MR that the device would not free: error {status}\n");
        }
    }

    /// Borrows an MR.
    ///
    /// # Safety
    ///
    /// `raw` must be a fast-registration MR that no other thread uses or frees during `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *mut bindings::ib_mr) -> &'a Self {
        // SAFETY: `Self` is transparent, and `raw` is an MR that only this thread uses.
        unsafe { &*raw.cast() }
    }

    /// The C structure.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::ib_mr {
        self.0.get()
    }

    #[inline]
    pub(crate) fn lkey(&self) -> u32 {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).lkey }
    }

    #[inline]
    pub(crate) fn rkey(&self) -> u32 {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).rkey }
    }

    /// Sets the byte of both keys that is the consumer's to choose.
    #[inline]
    pub(crate) fn set_key_byte(&self, byte: u8) {
        let raw = self.as_raw();
        // SAFETY: This thread is the MR's only user.
        unsafe { (*raw).lkey = self.lkey() & !0xff | u32::from(byte) };
        // SAFETY: The same.
        unsafe { (*raw).rkey = self.rkey() & !0xff | u32::from(byte) };
    }

    /// Whether the device may hold the MR as valid, so that registering it would fail.
    #[inline]
    pub(crate) fn needs_invalidation(&self) -> bool {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).need_inval }
    }

    #[inline]
    pub(crate) fn set_needs_invalidation(&self, needed: bool) {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).need_inval = needed };
    }

    /// The address of the first mapped byte, as the MR's keys name it.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).iova }
    }

    /// How many bytes are mapped.
    #[inline]
    pub(crate) fn length(&self) -> u64 {
        // SAFETY: This thread is the MR's only user.
        unsafe { (*self.as_raw()).length }
    }

    /// Makes `entries` entries the MR's page list, and returns how many of them fitted whole.
    /// May sleep, as hns does.
    ///
    /// # Safety
    ///
    /// `first` must start that many DMA-mapped entries, and no key of the MR may be in use: some
    /// drivers change what a valid key reaches at once.
    #[inline(always)]
    pub(crate) unsafe fn map(
        &self,
        first: *mut bindings::scatterlist,
        entries: c_int,
    ) -> Result<c_int> {
        // No offset is ever passed: siw would move the MR's address by it but not its data, and
        // hns refuses most.
        let (offset, page_size) = (ptr::null_mut(), PAGE_SIZE as c_uint);
        // SAFETY: The entries are mapped and the MR is idle, by this function's contract.
        match unsafe { bindings::ib_map_mr_sg(self.as_raw(), first, entries, offset, page_size) } {
            error @ ..0 => Err(Error::from_errno(error)),
            fitted => Ok(fitted),
        }
    }

    /// Like [`Self::map`], for an integrity MR, which must take all of both lists. Returns how
    /// many bytes of its length are protection information.
    ///
    /// # Safety
    ///
    /// The entries must be DMA-mapped, and no key of the MR may be in use.
    pub(crate) unsafe fn map_integrity(
        &self,
        data: &[bindings::scatterlist],
        protection: &[bindings::scatterlist],
        attributes: &bindings::ib_sig_attrs,
    ) -> Result<u32> {
        // SAFETY: This thread is the MR's only user.
        let own = NonNull::new(unsafe { (*self.as_raw()).sig_attrs }).ok_or(EINVAL)?;
        // SAFETY: These attributes are the MR's own copy.
        unsafe { own.copy_from(attributes.into(), 1) };
        let head = |list: &[bindings::scatterlist]| {
            list.first().map_or(ptr::null(), ptr::from_ref).cast_mut()
        };
        // SAFETY: The lists have these many mapped entries, which drivers only read.
        let status = unsafe {
            bindings::ib_map_mr_sg_pi(
                self.as_raw(),
                head(data),
                data.len().try_into()?,
                ptr::null_mut(),
                head(protection),
                protection.len().try_into()?,
                ptr::null_mut(),
                SZ_4K as c_uint,
            )
        };
        to_result(status)?;
        // SAFETY: The driver is done with the MR's attributes.
        let metadata = unsafe { own.as_ref() }.meta_length;
        u32::try_from(metadata)
            .ok()
            .filter(|_| status == 0)
            .ok_or(EINVAL)
    }
}
