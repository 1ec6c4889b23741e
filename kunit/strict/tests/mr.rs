// SPDX-License-Identifier: GPL-2.0

//! An MR that a test drives by hand.

use core::{marker::PhantomData, mem::ManuallyDrop, ptr};

use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
};
use rdma_fixture::{zeroed, Side};
use rdma_rw_rs::sys::bindings::{self, ib_mr, scatterlist};

use crate::wr::Span;

/// # Invariants
///
/// It owns the MR, whose PD lives for `'a`.
pub(crate) struct Mr<'a>(*mut ib_mr, PhantomData<&'a Side>);

/// Entries with a DMA address and a length, and nothing else.
fn list(spans: &[Span]) -> Result<KVec<scatterlist>> {
    let mut list = KVec::new();
    for span in spans {
        let entry = scatterlist {
            dma_address: span.address,
            length: span.length,
            #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
            dma_length: span.length,
            ..Default::default()
        };
        list.push(entry, GFP_KERNEL)?;
    }
    // ib_sg_to_pages looks at the entry after the last.
    list.push(scatterlist::default(), GFP_KERNEL)?;
    Ok(list)
}

impl<'a> Mr<'a> {
    pub(crate) fn new(side: &'a Side, depth: u32) -> Result<Self> {
        Self::of_type(side, bindings::IB_MR_TYPE_MEM_REG, depth)
    }

    pub(crate) fn of_type(side: &'a Side, kind: bindings::ib_mr_type, depth: u32) -> Result<Self> {
        // SAFETY: The side's PD is alive.
        let mr = unsafe {
            match kind {
                bindings::IB_MR_TYPE_INTEGRITY => {
                    bindings::ib_alloc_mr_integrity(side.pd(), depth, depth)
                }
                _ => bindings::ib_alloc_mr(side.pd(), kind, depth),
            }
        };
        // INVARIANT: It was just allocated.
        Ok(Self(from_err_ptr(mr)?, PhantomData))
    }

    /// A new MR with one range mapped.
    pub(crate) fn over(side: &'a Side, span: Span) -> Result<Self> {
        let mr = Self::new(side, 4)?;
        (mr.map(&[span], 0)? == 1).then_some(mr).ok_or(EINVAL)
    }

    pub(crate) fn as_raw(&self) -> *mut ib_mr {
        self.0
    }

    pub(crate) fn is_integrity(&self) -> bool {
        // SAFETY: It is alive, by the invariant.
        unsafe { (*self.0).type_ == bindings::IB_MR_TYPE_INTEGRITY }
    }

    /// All of it, under its present key.
    pub(crate) fn span(&self) -> Span {
        // SAFETY: It is alive, by the invariant.
        let (address, length, key) = unsafe { ((*self.0).iova, (*self.0).length, (*self.0).lkey) };
        Span {
            address,
            length: length as u32,
            key,
        }
    }

    pub(crate) fn key(&self) -> u32 {
        self.span().key
    }

    /// Changes what the next registration takes from the `ib_mr`.
    pub(crate) fn set(&self, span: Span) {
        // SAFETY: It is alive, by the invariant, and these fields are the consumer's.
        unsafe {
            ((*self.0).iova, (*self.0).length) = (span.address, span.length.into());
            ((*self.0).lkey, (*self.0).rkey) = (span.key, span.key);
        }
    }

    /// Tells how many of the spans were mapped in full.
    pub(crate) fn map(&self, spans: &[Span], mut offset: u32) -> Result<c_int> {
        let (mut list, count, size) = (list(spans)?, spans.len() as c_int, PAGE_SIZE as u32);
        // SAFETY: The MR is alive, and the list has that many entries.
        let mapped =
            unsafe { bindings::ib_map_mr_sg(self.0, list.as_mut_ptr(), count, &mut offset, size) };
        to_result(mapped).map(|()| mapped)
    }

    pub(crate) fn map_protected(
        &self,
        attrs: bindings::ib_sig_attrs,
        data: &[Span],
        metadata: &[Span],
    ) -> Result {
        let (mut data_list, mut metadata_list) = (list(data)?, list(metadata)?);
        if !self.is_integrity() {
            return Err(EINVAL);
        }
        // SAFETY: The MR is alive and has attributes, and the lists have that many entries.
        to_result(unsafe {
            (*self.0).sig_attrs.write(attrs);
            bindings::ib_map_mr_sg_pi(
                self.0,
                data_list.as_mut_ptr(),
                data.len() as c_int,
                ptr::null_mut(),
                metadata_list.as_mut_ptr(),
                metadata.len() as c_int,
                ptr::null_mut(),
                PAGE_SIZE as u32,
            )
        })
    }

    pub(crate) fn signature_error(&self) -> Result<Option<bindings::ib_sig_err>> {
        let (mut status, mask) = (zeroed(), bindings::IB_MR_CHECK_SIG_STATUS);
        // SAFETY: It is alive, by the invariant.
        to_result(unsafe { bindings::ib_check_mr_status(self.0, mask, &mut status) })?;
        Ok((status.fail_status == mask).then_some(status.sig_err))
    }

    /// Gives the MR back if the device refuses.
    pub(crate) fn free(self) -> Result<(), (Error, Self)> {
        let this = ManuallyDrop::new(self);
        // SAFETY: It is owned, by the invariant, and is used again only if it was not freed.
        to_result(unsafe { bindings::ib_dereg_mr_user(this.0, ptr::null_mut()) })
            .map_err(|error| (error, ManuallyDrop::into_inner(this)))
    }
}

impl Drop for Mr<'_> {
    fn drop(&mut self) {
        // SAFETY: It is owned, by the invariant. If it stays, freeing its PD warns.
        unsafe { bindings::ib_dereg_mr_user(self.0, ptr::null_mut()) };
    }
}
