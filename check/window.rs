// SPDX-License-Identifier: GPL-2.0

//! The peer's memory, which it maps and registers with plain verbs, as an initiator does.

use crate::{
    bindings::{self, ib_mr, ib_reg_wr, scatterlist},
    loopback::{
        memory::{piece, Memory},
        scatterlist::ScatterList,
        side::Side,
        zeroed::zeroed,
    },
    report::{Failure, Outcome},
};
use core::ptr;
use kernel::{
    dma::DataDirection,
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
};
use rdma_rw_rs::prelude::*;

const BOTH_WAYS: DataDirection = DataDirection::Bidirectional;

/// All pages of a [`Memory`], mapped in both directions.
///
/// # Invariants
///
/// `first` is the first entry of `list`, which is mapped for the side's device as `ranges` ranges.
pub(crate) struct Mapping<'a> {
    side: &'a Side,
    pub(crate) memory: &'a Memory,
    list: ScatterList,
    first: *mut scatterlist,
    ranges: u32,
}

impl<'a> Mapping<'a> {
    pub(crate) fn new(side: &'a Side, memory: &'a Memory) -> Outcome<Self> {
        let mut pages = KVec::new();
        for page in 0..memory.size() / PAGE_SIZE {
            pages.push(piece(page, 0, PAGE_SIZE), GFP_KERNEL)?;
        }
        let mut list = memory.scatterlist(&pages)?;
        let mut table = bindings::sg_table {
            sgl: list.as_raw(),
            nents: 0,
            orig_nents: list.count(),
        };
        // SAFETY: The side keeps its device, and the pages outlive the mapping.
        to_result(unsafe {
            bindings::rs_shim_ib_dma_map_sgtable(side.device(), &mut table, BOTH_WAYS.into())
        })
        .map_err(Failure::at("mapping the peer's memory"))?;
        // INVARIANT: It was just mapped.
        Ok(Self {
            side,
            memory,
            list,
            first: table.sgl,
            ranges: table.nents,
        })
    }

    /// The DMA address of its first page.
    pub(crate) fn address(&self) -> u64 {
        // SAFETY: The entry is valid, by the invariant.
        unsafe { (*self.first).dma_address }
    }

    /// `None` for a software device, which has nothing to sync or unmap.
    fn dma(&self) -> Option<*mut bindings::device> {
        // SAFETY: The side keeps its device, and the field is constant.
        Some(unsafe { (*self.side.device()).dma_device }).filter(|dma| !dma.is_null())
    }

    pub(crate) fn sync_for_cpu(&self) {
        self.sync(true);
    }

    pub(crate) fn sync_for_device(&self) {
        self.sync(false);
    }

    fn sync(&self, for_cpu: bool) {
        if let Some(dma) = self.dma() {
            let (count, direction) = (self.list.count(), BOTH_WAYS.into());
            // SAFETY: The list is mapped, by the invariant.
            unsafe { bindings::rs_shim_dma_sync_sg(dma, self.first, count, direction, for_cpu) };
        }
    }
}

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        if let Some(dma) = self.dma() {
            let (count, direction) = (self.list.count() as c_int, BOTH_WAYS.into());
            // SAFETY: The list is mapped, by the invariant.
            unsafe { bindings::dma_unmap_sg_attrs(dma, self.first, count, direction, 0) };
        }
    }
}

/// A mapping with an MR, through which the other side may READ and WRITE.
///
/// # Invariants
///
/// It owns `mr`, which is in the PD of the mapping's side.
pub(crate) struct Window<'a> {
    mr: *mut ib_mr,
    pub(crate) mapping: Mapping<'a>,
}

impl<'a> Window<'a> {
    /// Its key is valid once [`Self::registration`] has completed.
    pub(crate) fn new(side: &'a Side, memory: &'a Memory) -> Outcome<Self> {
        let mapping = Mapping::new(side, memory)?;
        let (kind, pages) = (bindings::IB_MR_TYPE_MEM_REG, mapping.list.count());
        // SAFETY: The side keeps its PD, and outlives the window.
        let mr = from_err_ptr(unsafe { bindings::ib_alloc_mr(side.pd(), kind, pages) })
            .map_err(Failure::at("allocating the peer's MR"))?;
        // INVARIANT: It was just allocated.
        let window = Self { mr, mapping };
        let (first, ranges) = (window.mapping.first, window.mapping.ranges as c_int);
        // SAFETY: The MR is new, and the list is mapped as that many ranges.
        let loaded =
            unsafe { bindings::ib_map_mr_sg(mr, first, ranges, ptr::null_mut(), PAGE_SIZE as u32) };
        if loaded != ranges {
            let error = to_result(loaded).err().unwrap_or(EMSGSIZE);
            return Err(Failure::Call("loading the peer's MR", error));
        }
        // SAFETY: The MR is ours, and these fields are its consumer's to change.
        let (lkey, rkey) = unsafe { (&mut (*mr).lkey, &mut (*mr).rkey) };
        // Initiators change the key's last byte for each registration, so drivers may count on it.
        let byte = u32::from((*rkey as u8).wrapping_add(1));
        (*lkey, *rkey) = ((*lkey & !0xff) | byte, (*rkey & !0xff) | byte);
        Ok(window)
    }

    /// An unsignalled REG_MR, to be posted once.
    pub(crate) fn registration(&self) -> ib_reg_wr {
        let access = bindings::IB_ACCESS_LOCAL_WRITE
            | bindings::IB_ACCESS_REMOTE_READ
            | bindings::IB_ACCESS_REMOTE_WRITE;
        let mut request = zeroed::<ib_reg_wr>();
        request.wr.opcode = bindings::IB_WR_REG_MR;
        (request.mr, request.key, request.access) = (self.mr, self.key(), access as c_int);
        request
    }

    pub(crate) fn key(&self) -> u32 {
        // SAFETY: The MR is ours, by the invariant.
        unsafe { (*self.mr).rkey }
    }

    /// The remote address of the byte at `offset`.
    pub(crate) fn address(&self, offset: usize) -> u64 {
        // SAFETY: The MR is ours, by the invariant.
        unsafe { (*self.mr).iova }.wrapping_add(offset as u64)
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        // SAFETY: The MR is ours, by the invariant.
        unsafe { bindings::ib_dereg_mr_user(self.mr, ptr::null_mut()) };
    }
}
