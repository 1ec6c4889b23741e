// SPDX-License-Identifier: GPL-2.0

//! The one place that decides how memory is mapped for a device, and undoes it.

use super::{merge::Merged, source::Segment};
use crate::{
    bindings::{ib_sge, scatterlist},
    prelude::*,
    sys::{
        self,
        dma::{iova::Iova, Direction, DmaDevice, Route, SyncFor, Unmap},
        page::AddressSpace,
        Block,
    },
};
use core::{
    ptr::{self, NonNull},
    slice,
};
use kernel::sizes::SZ_64K;

/// No device limits a mapping to less.
const ALWAYS_MAPPABLE: u32 = SZ_64K as u32;

/// How a list is mapped.
#[derive(Clone, Copy)]
pub(super) enum Method<'a> {
    /// Not at all: a software device uses the kernel's addresses.
    Virtual,
    /// `dma_map_phys()` of each SGE.
    EachSge(&'a DmaDevice),
    /// `dma_iova_link()` of each SGE, into one run of I/O addresses.
    Run(&'a DmaDevice),
    /// `dma_map_sgtable()`, which will most likely give one range.
    Table(&'a DmaDevice),
    /// The same, for any device and list. A driver loads an MR from such a table. It also takes what
    /// the others turn down: peer-to-peer memory, gaps in a run, and ranges past a device's limits.
    AnyTable,
}

impl<'a> Method<'a> {
    /// Whether a list of this one segment is mapped by `dma_map_phys()`, on any device.
    #[inline]
    pub(super) fn takes_alone(segment: Segment<'_>) -> bool {
        segment.len() <= ALWAYS_MAPPABLE && !segment.is_device_memory()
    }

    /// Chooses before the list is read. `wants_mr` says whether an MR may be faster than its SGEs.
    #[inline]
    pub(super) fn for_list(
        dma: Option<&'a DmaDevice>,
        requires_mr: bool,
        wants_mr: impl FnOnce() -> bool,
    ) -> Self {
        if requires_mr {
            return Self::AnyTable;
        }
        match dma.map(|dma| (dma, dma.route())) {
            // A run is one SGE, so no MR can be faster.
            Some((dma, Route::StrictIommu)) => Self::Run(dma),
            // A lazy IOMMU queues a table's flush, which `dma_iova_destroy()` would wait for.
            Some((dma, Route::Other)) => Self::Table(dma),
            _ if wants_mr() => Self::AnyTable,
            Some((dma, Route::Direct)) => Self::EachSge(dma),
            None => Self::Virtual,
        }
    }

    /// The device, if a range may be longer than it or its bounce buffers take.
    #[inline(always)]
    pub(super) fn limiting(dma: Option<&DmaDevice>, merged: Merged) -> Option<&DmaDevice> {
        let is_long = merged.bytes > ALWAYS_MAPPABLE.into();
        let dma = dma.filter(|_| merged.is_shorter || is_long)?;
        // A device that has never bounced is spared the question, and so 40 instructions.
        let may_bounce = is_long || dma.may_need_sync();
        (merged.bytes > dma.max_segment().into() || may_bounce && dma.max_bounce().is_some())
            .then_some(dma)
    }

    /// The device that this is for, if the method tells.
    pub(super) fn dma(self) -> Option<&'a DmaDevice> {
        match self {
            Self::EachSge(dma) | Self::Run(dma) | Self::Table(dma) => Some(dma),
            Self::Virtual | Self::AnyTable => None,
        }
    }
}

/// Mapped memory. A context keeps this, so that it need not trust its destructor's caller.
/// Dropping it unmaps the memory, and does not sleep.
///
/// # Invariants
///
/// If there is a `dma`, that device exists and `mapped` is a live mapping of it. There is none
/// where unmapping would do nothing.
#[derive(Default)]
pub(super) struct Mapping {
    dma: Option<NonNull<DmaDevice>>,
    mapped: Mapped,
}

/// What was mapped. A block may hold work requests too, after what its variant names.
#[repr(u8)]
enum Mapped {
    /// A length, and a DMA address.
    Range(Direction, u32, u64),
    /// That many SGEs, each a mapping.
    Sges(Direction, u32, Block),
    /// That many entries were passed to the DMA API, which may have returned fewer.
    Table(Direction, u32, Block),
    /// A [`Run`].
    Run(Direction, Block),
}

impl Default for Mapped {
    fn default() -> Self {
        Self::Range(Direction::Write, 0, 0)
    }
}

#[repr(C)]
struct Run {
    sge: ib_sge,
    iova: Iova,
}

static_assert!(size_of::<Run>() <= Block::MIN_BYTES);

/// Each constructor's caller must see to it that the device may use the memory in that direction,
/// and that the result is dropped only when the device still exists and is done with the memory.
impl Mapping {
    /// Ask after mapping: the first bounce changes whether a device needs to unmap.
    #[inline]
    fn new(dma: Option<&DmaDevice>, mapped: Mapped) -> Self {
        let dma = dma.filter(|dma| dma.needs_unmap()).map(NonNull::from);
        Self { dma, mapped }
    }

    /// Also returns the segment's DMA address.
    ///
    /// # Safety
    ///
    /// As for any constructor, and [`Method::takes_alone`] must hold.
    #[inline]
    pub(super) unsafe fn of_segment(
        dma: Option<&DmaDevice>,
        segment: Segment<'_>,
        direction: Direction,
    ) -> Result<(Self, u64)> {
        let Some(dma) = dma else {
            return Ok((Self::default(), segment.address_in(AddressSpace::of(None))));
        };
        let physical = segment.address_in(AddressSpace::of(Some(dma)));
        // SAFETY: The range is RAM that the device may use.
        let address = unsafe { dma.map(physical, segment.len(), direction) }.ok_or(ENOMEM)?;
        let mapped = Mapped::Range(direction, segment.len(), address);
        Ok((Self::new(Some(dma), mapped), address))
    }

    /// Replaces the SGEs at the start of `block` with mapped ones, and returns their number.
    /// `None` if they are better off as a table, which also gives a precise error.
    ///
    /// # Safety
    ///
    /// As for any constructor. The SGEs must be RAM in the method's address space, as `merged`
    /// describes them.
    #[inline(always)]
    pub(super) unsafe fn of_sges(
        method: Method<'_>,
        block: Block,
        merged: Merged,
        direction: Direction,
    ) -> Option<(Self, usize)> {
        let (count, bytes) = (merged.ranges, merged.bytes as u32);
        if Method::limiting(method.dma(), merged).is_some() {
            return None;
        }
        // SAFETY: The block is ours, and starts with that many.
        let sges: &mut [ib_sge] = unsafe { slice::from_raw_parts_mut(block.as_ptr(), count) };
        match method {
            Method::Virtual => (),
            // SAFETY: The SGEs are RAM that the device may use.
            Method::EachSge(dma) => unsafe { dma.map_each(sges, direction) }?,
            Method::Run(dma) if merged.lines_up => {
                // SAFETY: The same, and they line up.
                let iova = unsafe { Iova::map(dma, sges, bytes, direction) }?;
                let mut sge = ib_sge { ..*sges.first()? };
                (sge.addr, sge.length) = (iova.address(), bytes);
                // SAFETY: Any block has room for a run.
                unsafe { block.start().write(Run { sge, iova }) };
                // A run cannot be synced. This was the device's first bounce, which changes its route.
                if dma.may_need_sync() {
                    sys::cold();
                    // SAFETY: The run is live, and no work request names it.
                    unsafe { (*block.as_ptr::<Run>()).iova.unmap(dma, direction) };
                    return None;
                }
                let (dma, mapped) = (Some(dma.into()), Mapped::Run(direction, block));
                return Some((Self { dma, mapped }, 1));
            }
            _ => return None,
        }
        let mapped = Mapped::Sges(direction, count as u32, block);
        Some((Self::new(method.dma(), mapped), count))
    }

    /// Maps the scatterlist at the start of `block`, and returns how many entries have DMA ranges.
    ///
    /// # Safety
    ///
    /// As for any constructor. The list must have `entries` entries, none empty, and an end mark.
    /// For a software device they must have their addresses already.
    #[inline(always)]
    pub(super) unsafe fn of_table(
        dma: Option<&DmaDevice>,
        block: Block,
        entries: u32,
        direction: Direction,
    ) -> Result<(Self, u32)> {
        let ranges = match dma {
            // SAFETY: The list is as the DMA API needs it, and is ours.
            Some(dma) => unsafe { dma.map_sg(block.as_ptr(), entries, direction)? },
            None => entries,
        };
        let mapped = Mapped::Table(direction, entries, block);
        Ok((Self::new(dma, mapped), ranges))
    }

    /// Whether the DMA addresses are only an offset from the memory's own.
    pub(super) fn is_arithmetic(&self) -> bool {
        self.dma.is_none()
    }

    /// Shows one side what the other has written.
    pub(super) fn sync(&self, to: SyncFor) {
        // SAFETY: The device exists, by the type invariant.
        let Some(dma) = self.dma.map(|dma| unsafe { dma.as_ref() }) else {
            return;
        };
        match self.mapped {
            // SAFETY: The mapping is live, by the type invariant.
            Mapped::Range(direction, len, address) => unsafe {
                dma.sync(address, len, direction, to)
            },
            Mapped::Sges(direction, count, ref block) => {
                // SAFETY: The block starts with that many.
                let sges: &[ib_sge] =
                    unsafe { slice::from_raw_parts(block.as_ptr(), count as usize) };
                for sge in sges {
                    // SAFETY: Each is a live mapping.
                    unsafe { dma.sync(sge.addr, sge.length, direction, to) };
                }
            }
            // SAFETY: The block starts with a list that is a live mapping.
            Mapped::Table(direction, entries, ref block) => unsafe {
                dma.sync_sg(block.as_ptr(), entries, direction, to)
            },
            // Only a device that needs no sync gets a run.
            Mapped::Run(..) => (),
        }
    }

    /// Unmaps the memory now, and not when this is dropped. Does not sleep.
    #[inline(always)]
    pub(super) fn unmap(&mut self, how: Unmap) {
        // SAFETY: The device exists, by the type invariant.
        let Some(dma) = self.dma.take().map(|dma| unsafe { dma.as_ref() }) else {
            return;
        };
        match self.mapped {
            // SAFETY: The mapping was live, and `take` sees to it that this runs once.
            Mapped::Range(direction, len, address) => unsafe {
                dma.unmap(address, len, direction, how)
            },
            // SAFETY: The same, of the list that the block starts with.
            Mapped::Table(direction, entries, ref block) => unsafe {
                dma.unmap_sg(block.as_ptr::<scatterlist>(), entries, direction, how)
            },
            // SAFETY: The same, of its run.
            Mapped::Run(direction, ref block) => unsafe {
                (*block.as_ptr::<Run>()).iova.unmap(dma, direction)
            },
            Mapped::Sges(direction, count, ref block) => {
                let first = block.as_ptr::<ib_sge>().cast_const();
                // SAFETY: The same, of its SGEs.
                unsafe { dma.unmap_each(first..first.wrapping_add(count as usize), direction, how) }
            }
        }
    }

    /// `drop_in_place()`, with no call of the library's own for one range.
    ///
    /// # Safety
    ///
    /// As for that function.
    #[inline(always)]
    pub(super) unsafe fn drop_at(this: *mut Self) {
        // SAFETY: It is valid, and ours.
        match unsafe { &mut *this } {
            range @ Self {
                mapped: Mapped::Range(..),
                ..
            } => range.unmap(Unmap::AndSync),
            // SAFETY: The caller gives it up.
            _ => unsafe { Self::drop_with_block(this) },
        }
    }

    /// # Safety
    ///
    /// As for `drop_in_place()`, of a mapping that has a block.
    #[inline(never)]
    unsafe fn drop_with_block(this: *mut Self) {
        // SAFETY: It is valid, and ours.
        let this = unsafe { &mut *this };
        let (Mapped::Sges(.., block) | Mapped::Table(.., block) | Mapped::Run(_, block)) =
            &this.mapped
        else {
            return;
        };
        // SAFETY: The caller gives the mapping up, so this is the block's one owner.
        let _block = unsafe { ptr::read(block) };
        this.unmap(Unmap::AndSync);
    }
}

impl Drop for Mapping {
    #[inline]
    fn drop(&mut self) {
        self.unmap(Unmap::AndSync);
    }
}
