// SPDX-License-Identifier: GPL-2.0

//! The one place that decides how memory is mapped for a device, and undoes it.
//!
//! | Device | Method |
//! |---|---|
//! | Software | None: its addresses are the kernel's |
//! | Direct DMA; any device, for one segment | `dma_map_phys()` of each SGE, in place |
//! | A strict IOMMU | `dma_iova_link()` of each SGE, if they line up |
//! | Any other; any device, for MRs or peer-to-peer memory | `dma_map_sgtable()` |
//!
//! A lazy IOMMU takes the last because that lets it queue the IOTLB's flush, which
//! `dma_iova_destroy()` would wait for. Where `dma_need_unmap()` is false, nothing is undone.

use super::{merge, source::Segment};
use crate::{
    bindings::{ib_sge, scatterlist},
    prelude::*,
    sys::{
        dma::iova::Iova,
        dma::{DmaDevice, Duty, Route, SyncFor, Unmap},
        Block,
    },
    verbs::Direction,
};
use core::{
    mem::offset_of,
    ptr::{self, NonNull},
    slice,
};
use kernel::sizes::SZ_64K;

/// No device limits a mapping to less.
const ALWAYS_MAPPABLE: u32 = SZ_64K as u32;

/// How memory is mapped, and so what describes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    /// SGEs, each a mapping.
    EachSge,
    /// A [`Run`].
    Iova,
    Scatterlist,
}

#[repr(C)]
struct Run {
    /// Where an SGE has its address.
    address: u64,
    iova: Iova,
}

static_assert!(offset_of!(ib_sge, addr) == offset_of!(Run, address));
static_assert!(size_of::<Run>() <= Block::MIN_BYTES);

impl Method {
    /// Whether [`Self::EachSge`] takes the segment on any device.
    pub(super) fn is_plain(segment: Segment) -> bool {
        segment.len <= ALWAYS_MAPPABLE && !segment.is_device_memory()
    }

    /// The method for a list that needs no MR, before it is read.
    #[inline(always)]
    pub(super) fn for_list(dma: Option<&DmaDevice>) -> Self {
        match dma.map(DmaDevice::route) {
            None | Some(Route::Direct) => Self::EachSge,
            Some(Route::StrictIommu) => Self::Iova,
            Some(Route::Iommu | Route::Other) => Self::Scatterlist,
        }
    }
}

/// What has to be undone. A context keeps this, so that it need not trust its destructor's caller.
///
/// # Invariants
///
/// If there is a `dma`, `method` mapped `entries` entries for it in `direction`. Where those are
/// is for the owner to know: it is the *description* that the methods take.
#[derive(Clone, Copy)]
pub(super) struct Mapping {
    dma: Option<NonNull<DmaDevice>>,
    /// As many as were passed to the DMA API, not as many as it returned.
    entries: u32,
    method: Method,
    direction: Direction,
    needs_sync: bool,
}

impl Mapping {
    pub(super) const NONE: Self = Self {
        dma: None,
        entries: 0,
        method: Method::EachSge,
        direction: Direction::Write,
        needs_sync: false,
    };

    /// For entries that were just mapped.
    #[inline(always)]
    fn new(
        dma: &DmaDevice,
        duty: Duty,
        method: Method,
        entries: u32,
        direction: Direction,
    ) -> Self {
        match duty {
            Duty::Nothing => Self::NONE,
            _ => Self {
                dma: Some(dma.into()),
                entries,
                method,
                direction,
                needs_sync: duty == Duty::SyncAndUnmap,
            },
        }
    }

    /// Replaces each SGE's physical address with its DMA address. `None` if that fails.
    ///
    /// # Safety
    ///
    /// The SGEs must be RAM that the device may use in `direction` until they are unmapped.
    #[inline(always)]
    pub(super) unsafe fn of_each(
        dma: &DmaDevice,
        sges: &mut [ib_sge],
        direction: Direction,
    ) -> Option<Self> {
        let (count, head) = (sges.len(), sges.as_ptr().addr());
        for sge in sges.iter_mut() {
            // SAFETY: The device may use the range.
            let Some(address) = (unsafe { dma.map(sge.addr, sge.length, direction) }) else {
                crate::sys::cold();
                let done = ptr::from_mut(sge).addr().wrapping_sub(head) / size_of::<ib_sge>();
                // SAFETY: That many are mapped, and no work request names them.
                unsafe { unmap_each(dma, sges.as_ptr(), done, direction, Unmap::AndSync) };
                return None;
            };
            sge.addr = address;
        }
        Some(Self::new(
            dma,
            dma.duty(),
            Method::EachSge,
            count as u32,
            direction,
        ))
    }

    /// Maps the `count` SGEs at the start of `block` in place, and returns how many are left. If
    /// that is one, only its address is to be read.
    /// `None` if they are better off as a scatterlist, which also gives a precise error.
    ///
    /// # Safety
    ///
    /// As for [`Self::of_each`]. They must have `bytes` in all, `joined` must be set if any was
    /// joined from several segments, and `method` be [`Method::for_list`].
    #[inline(always)]
    pub(super) unsafe fn of_sges(
        dma: &DmaDevice,
        method: Method,
        (block, count): (&Block, usize),
        (bytes, joined): (u32, bool),
        direction: Direction,
    ) -> Option<(Self, usize)> {
        if (joined || bytes > ALWAYS_MAPPABLE)
            && (bytes > dma.max_segment() || dma.max_bounce().is_some())
        {
            return None;
        }
        // SAFETY: The block starts with that many, which are the caller's to change.
        let sges: &mut [ib_sge] = unsafe { slice::from_raw_parts_mut(block.as_ptr(), count) };
        if method == Method::EachSge {
            // SAFETY: The device may use them.
            return Some((unsafe { Self::of_each(dma, sges, direction)? }, count));
        }

        if !merge::line_up(sges) {
            return None;
        }
        // SAFETY: The device may use the ranges, and they line up.
        let iova = unsafe { Iova::map(dma, sges, bytes, direction)? };
        let (run, address) = (block.as_ptr::<Run>(), iova.address());
        // SAFETY: Any block has room for a run.
        unsafe { run.write(Run { address, iova }) };
        // A run cannot be synced. This was the device's first bounce, which changes its route.
        if dma.may_need_sync() {
            crate::sys::cold();
            // SAFETY: The run is live, and no work request names it.
            unsafe { (*run).iova.unmap(dma, direction) };
            return None;
        }
        Some((Self::new(dma, Duty::Unmap, Method::Iova, 1, direction), 1))
    }

    /// Also returns how many entries have DMA ranges.
    ///
    /// # Safety
    ///
    /// The list must have an end mark and no empty entry, and name memory that the device may
    /// use in `direction` until it is unmapped.
    #[inline(always)]
    pub(super) unsafe fn of_scatterlist(
        dma: &DmaDevice,
        list: &mut [scatterlist],
        direction: Direction,
    ) -> Result<(Self, u32)> {
        let entries = list.len() as u32;
        // SAFETY: The list is as the DMA API needs it, and the borrow makes it ours.
        let ranges = unsafe { dma.map_sg(list.as_mut_ptr(), entries, direction)? };
        Ok((
            Self::new(dma, dma.duty(), Method::Scatterlist, entries, direction),
            ranges,
        ))
    }

    pub(super) fn is_none(&self) -> bool {
        self.dma.is_none()
    }

    /// Whether the CPU and the device can see different bytes until it is synced.
    pub(super) fn needs_sync(&self) -> bool {
        self.needs_sync
    }

    /// Does not sleep.
    ///
    /// # Safety
    ///
    /// Call once. The device must still exist and be done with the memory, and `description` be
    /// the mapping's.
    #[inline(always)]
    pub(super) unsafe fn undo(&self, description: *mut c_void, how: Unmap) {
        let Some(dma) = self.dma else { return };
        // SAFETY: The device exists.
        let (dma, direction) = (unsafe { dma.as_ref() }, self.direction);
        match self.method {
            // SAFETY: The description is that many SGEs, each a live mapping.
            Method::EachSge => unsafe {
                unmap_each(
                    dma,
                    description.cast(),
                    self.entries as usize,
                    direction,
                    how,
                )
            },
            // SAFETY: The description is a live run.
            Method::Iova => unsafe { (*description.cast::<Run>()).iova.unmap(dma, direction) },
            // SAFETY: The description is a list that is a live mapping.
            Method::Scatterlist => unsafe {
                dma.unmap_sg(description.cast(), self.entries, direction, how)
            },
        }
    }
}

/// # Safety
///
/// `sges` must be `count` live mappings of the device in `direction`, which it is done with.
#[inline(always)]
unsafe fn unmap_each(
    dma: &DmaDevice,
    sges: *const ib_sge,
    count: usize,
    direction: Direction,
    how: Unmap,
) {
    // SAFETY: There are that many.
    for sge in unsafe { slice::from_raw_parts(sges, count) } {
        // SAFETY: It is a live mapping.
        unsafe { dma.unmap(sge.addr, sge.length, direction, how) };
    }
}

/// A mapping, and where its description is.
#[derive(Clone, Copy)]
pub(super) struct Described {
    mapping: Mapping,
    description: *mut c_void,
}

impl Described {
    /// Shows the device the memory as it is now: nvmet and srpt fill a WRITE's source after init.
    ///
    /// # Safety
    ///
    /// The mapping must be live, and its description still in place.
    pub(super) unsafe fn sync_for_device(&self) {
        // SAFETY: By this function's contract.
        unsafe { self.sync(SyncFor::Device) }
    }

    /// Shows the CPU what a READ has brought.
    ///
    /// # Safety
    ///
    /// As for [`Self::sync_for_device`].
    pub(super) unsafe fn sync_for_cpu(&self) {
        // SAFETY: By this function's contract.
        unsafe { self.sync(SyncFor::Cpu) }
    }

    /// # Safety
    ///
    /// As for [`Self::sync_for_device`].
    unsafe fn sync(&self, to: SyncFor) {
        let Mapping {
            entries, direction, ..
        } = self.mapping;
        let Some(dma) = self.mapping.dma else { return };
        // SAFETY: A device outlives its mappings.
        let dma = unsafe { dma.as_ref() };
        match self.mapping.method {
            Method::EachSge => {
                // SAFETY: The description is that many SGEs.
                let sges: &[ib_sge] =
                    unsafe { slice::from_raw_parts(self.description.cast(), entries as usize) };
                for sge in sges {
                    // SAFETY: Each is a live mapping.
                    unsafe { dma.sync(sge.addr, sge.length, direction, to) };
                }
            }
            // Only a device that needs no sync gets a run.
            Method::Iova => (),
            // SAFETY: The description is a list that is a live mapping.
            Method::Scatterlist => unsafe {
                dma.sync_sg(self.description.cast(), entries, direction, to)
            },
        }
    }
}

/// A mapping with the block that starts with its description.
///
/// # Invariants
///
/// Without a block, any description is the one SGE of the context that holds this.
pub(super) struct Held {
    pub(super) mapping: Mapping,
    pub(super) block: Option<Block>,
}

impl Held {
    pub(super) const NOTHING: Self = Self {
        mapping: Mapping::NONE,
        block: None,
    };

    /// Keeps the block only if the mapping needs it, or if `in_use`.
    #[inline(always)]
    pub(super) fn new(mapping: Mapping, block: Block, in_use: bool) -> Self {
        let block = (in_use || !mapping.is_none()).then_some(block);
        Self { mapping, block }
    }

    #[inline(always)]
    fn description(&self, own_sge: *mut ib_sge) -> *mut c_void {
        self.block.as_ref().map_or(own_sge.cast(), Block::as_ptr)
    }

    pub(super) fn described(&self, own_sge: *mut ib_sge) -> Described {
        Described {
            mapping: self.mapping,
            description: self.description(own_sge),
        }
    }

    /// # Safety
    ///
    /// As for [`Mapping::undo`]. `own_sge` must be that of the context that holds this.
    #[inline(always)]
    pub(super) unsafe fn undo(&self, own_sge: *mut ib_sge, how: Unmap) {
        // SAFETY: That is the description, by the type invariant.
        unsafe { self.mapping.undo(self.description(own_sge), how) }
    }
}
