// SPDX-License-Identifier: GPL-2.0

//! The three ways to map memory for a hardware device, and how to undo each.

use super::{
    block::Block,
    segment::{Merged, Source},
    source::{page_of, SgList, Survey},
    state::{IovaSlots, State},
};
use crate::{
    bindings::{self, ib_sge, scatterlist},
    prelude::*,
    stats,
    verbs::{dma::DmaDevice, Device, Direction},
};
use core::{mem::ManuallyDrop, ptr, slice};
use kernel::error::to_result;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum MappingKind {
    None,
    /// `base` is the caller's scatterlist.
    List,
    /// `base` is a scatterlist in a block of its own.
    ListCopy,
    /// `base` is an array of SGEs, each a mapping.
    Ranges,
    /// `base` is an `IovaSlots`.
    Iova,
}

/// What to unmap. The context keeps it, so that it need not trust what its destructor is told.
#[derive(Clone, Copy)]
pub(super) struct Mapping {
    kind: MappingKind,
    /// The number of entries that were passed in, not the number that they merged into.
    entries: u16,
    base: *mut c_void,
}

impl Mapping {
    pub(super) const NONE: Self = Self {
        kind: MappingKind::None,
        entries: 0,
        base: ptr::null_mut(),
    };

    /// # Safety
    ///
    /// `state` must be valid for writes.
    #[inline(always)]
    pub(super) unsafe fn store(self, state: *mut State) {
        // SAFETY: The caller vouches for `state`.
        unsafe {
            (*state).mapping = self.kind;
            if self.kind != MappingKind::None {
                (*state).mapped_entries = self.entries;
                (*state).mapped = self.base;
            }
        }
    }

    /// # Safety
    ///
    /// `state` must be live.
    #[inline(always)]
    pub(super) unsafe fn load(state: *mut State) -> Option<Self> {
        // SAFETY: `store` wrote these fields.
        unsafe {
            ((*state).mapping != MappingKind::None).then(|| Self {
                kind: (*state).mapping,
                entries: (*state).mapped_entries,
                base: (*state).mapped,
            })
        }
    }

    /// Does not sleep.
    ///
    /// # Safety
    ///
    /// The mapping must be live and of this device and direction, what `base` points to must be
    /// as it was, and the device must be done with the memory.
    #[inline(never)]
    pub(super) unsafe fn undo(self, device: &Device, direction: Direction) {
        // SAFETY: The caller vouches for the mapping, and its kind says what `base` is.
        unsafe {
            match (self.kind, device.dma()) {
                (MappingKind::List | MappingKind::ListCopy, _) => {
                    bindings::rs_shim_ib_dma_unmap_sg(
                        device.as_raw(),
                        self.base.cast(),
                        self.entries.into(),
                        direction.as_raw(),
                    )
                }
                (MappingKind::Ranges, Some(dma)) => {
                    for sge in
                        slice::from_raw_parts::<ib_sge>(self.base.cast(), self.entries.into())
                    {
                        dma.unmap(sge.addr, sge.length, direction);
                    }
                }
                (MappingKind::Iova, Some(dma)) => {
                    let slots = &mut *self.base.cast::<IovaSlots>();
                    dma.destroy_iova(&mut slots.state, slots.sge.length, direction);
                }
                _ => (),
            }
            if self.kind == MappingKind::ListCopy {
                Block::free(self.base);
            }
        }
    }
}

/// A mapping that is undone unless a context takes it over.
///
/// # Invariants
///
/// `mapping` meets the requirements of [`Mapping::undo`].
pub(super) struct Mapped<'a> {
    mapping: Mapping,
    device: &'a Device,
    direction: Direction,
}

impl<'a> Mapped<'a> {
    /// Maps a scatterlist, and returns the entries that it merged into.
    ///
    /// # Safety
    ///
    /// `survey` must be the list's, and the list must outlive the mapping. The returned list is
    /// only valid as long as the mapping is.
    #[inline]
    pub(super) unsafe fn list<'l>(
        device: &'a Device,
        list: SgList<'l>,
        survey: &Survey,
        direction: Direction,
    ) -> Result<(Self, SgList<'l>)> {
        // SAFETY: The survey found every entry, and says whether any is empty.
        unsafe {
            if survey.filled == list.entries() {
                Self::whole_list(device, list, direction)
            } else {
                Self::list_without_empty(device, list, survey.filled.into(), direction)
            }
        }
    }

    /// # Safety
    ///
    /// `list` must have all its entries, none of them empty, and outlive the mapping.
    #[inline]
    unsafe fn whole_list<'l>(
        device: &'a Device,
        list: SgList<'l>,
        direction: Direction,
    ) -> Result<(Self, SgList<'l>)> {
        let mut table = bindings::sg_table {
            sgl: list.head(),
            nents: 0,
            orig_nents: list.entries().into(),
        };
        // SAFETY: The list has all its entries.
        to_result(unsafe {
            bindings::rs_shim_ib_dma_map_sgtable(device.as_raw(), &mut table, direction.as_raw())
        })?;
        let mapping = Mapping {
            kind: MappingKind::List,
            entries: list.entries(),
            base: list.head().cast(),
        };
        // INVARIANT: Just mapped, and the caller keeps the list.
        Ok((
            Self {
                mapping,
                device,
                direction,
            },
            list.first(table.nents),
        ))
    }

    /// Maps a copy of the `filled` entries that are not empty.
    ///
    /// Behind an IOMMU, an empty entry can map to a DMA length of zero, which unmapping takes
    /// for the end of the list. The device would keep its access to the rest.
    ///
    /// # Safety
    ///
    /// The list's pages must outlive the mapping. The returned list is only valid as long as
    /// the mapping is.
    #[cold]
    unsafe fn list_without_empty<'l>(
        device: &'a Device,
        mut list: SgList<'l>,
        filled: u32,
        direction: Direction,
    ) -> Result<(Self, SgList<'l>)> {
        let block = Block::new(filled as usize * size_of::<scatterlist>())?;
        // SAFETY: The block has room for `filled` entries, which the call initialises.
        let (copy, mut vacant) = unsafe {
            let copy = SgList::from_raw(block.as_ptr(), filled)?;
            bindings::sg_init_table(block.as_ptr(), filled);
            (
                copy,
                slice::from_raw_parts_mut(block.as_ptr::<scatterlist>(), filled as usize)
                    .iter_mut(),
            )
        };
        while let Some(entry) = list.pop()? {
            if entry.length != 0 {
                let slot = vacant.next().ok_or(EINVAL)?;
                slot.page_link |= page_of(entry) as usize;
                (slot.offset, slot.length) = (entry.offset, entry.length);
            }
        }
        // SAFETY: The copy is whole and has no empty entry, and the mapping is about to own it.
        let (mut mapped, merged) = unsafe { Self::whole_list(device, copy, direction)? };
        mapped.mapping.kind = MappingKind::ListCopy;
        Block::into_raw(Some(block));
        Ok((mapped, merged))
    }

    /// Maps physical ranges one by one, replacing each address with its DMA address.
    ///
    /// # Safety
    ///
    /// `sges` must be at most `MAX_ENTRIES` ranges of RAM that the device may use, and stay in
    /// place and unchanged for as long as the mapping lives. `dma` must be the device's.
    #[inline]
    pub(super) unsafe fn ranges(
        device: &'a Device,
        dma: &DmaDevice,
        sges: *mut [ib_sge],
        direction: Direction,
    ) -> Result<Self> {
        let mapping = Mapping {
            kind: MappingKind::Ranges,
            entries: 0,
            base: sges.cast(),
        };
        // INVARIANT: `entries` follows the loop.
        let mut mapped = Self {
            mapping,
            device,
            direction,
        };
        for index in 0..sges.len() {
            // SAFETY: The index is in bounds, and the caller vouches for the range.
            unsafe {
                let sge = sges.cast::<ib_sge>().add(index);
                (*sge).addr = dma.map((*sge).addr, (*sge).length, direction)?;
            }
            mapped.mapping.entries = mapped.mapping.entries.wrapping_add(1);
        }
        Ok(mapped)
    }

    /// Maps physical ranges into one run of I/O virtual addresses, which takes one IOTLB flush
    /// and one SGE. `None` if there is nothing to gain, or the ranges do not line up.
    ///
    /// # Safety
    ///
    /// The runs must be `bytes` of RAM that the device may use. `slots` must be valid for
    /// writes, and its `sge.length` and `state` stay as they are for as long as the mapping
    /// lives. `dma` must be the device's.
    #[inline]
    pub(super) unsafe fn iova<S: Source>(
        device: &'a Device,
        dma: &DmaDevice,
        mut runs: Merged<S>,
        bytes: u32,
        slots: *mut IovaSlots,
        direction: Direction,
    ) -> Result<Option<Self>> {
        let Some(first) = runs.peek().filter(|first| first.len.get() < bytes) else {
            return Ok(None);
        };
        if !dma.is_behind_iommu() {
            return Ok(None);
        }
        let reserved = lines_up(runs.clone())?.then(|| dma.reserve_iova(first.address, bytes));
        let Some(state) = reserved.flatten() else {
            stats::count!(IovaFallbacks);
            return Ok(None);
        };
        let sge = ib_sge {
            addr: state.addr,
            length: 0,
            lkey: 0,
        };
        // SAFETY: The caller vouches for `slots`.
        unsafe { slots.write(IovaSlots { sge, state }) };
        let mapping = Mapping {
            kind: MappingKind::Iova,
            entries: 1,
            base: slots.cast(),
        };
        // INVARIANT: `sge.length` follows the loop.
        let mapped = Self {
            mapping,
            device,
            direction,
        };
        // SAFETY: `slots` is initialised. The runs line up and fill the reservation.
        unsafe {
            while let Some(run) = runs.next_in_loop(u32::MAX)? {
                let IovaSlots { sge, state } = &mut *slots;
                dma.link_iova(state, sge.length, run.address, run.len.get(), direction)?;
                sge.length = sge.length.wrapping_add(run.len.get());
            }
            dma.sync_iova(&mut (*slots).state, bytes)?;
        }
        stats::count!(IovaMappings);
        Ok(Some(mapped))
    }

    #[inline(always)]
    pub(super) fn keep(self) -> Mapping {
        ManuallyDrop::new(self).mapping
    }
}

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. No request for the memory was built, so the device
        // never knew of it.
        unsafe { self.mapping.undo(self.device, self.direction) }
    }
}

/// Whether the runs meet at page boundaries only. The IOMMU code warns about any that do not.
fn lines_up<S: Source>(mut runs: Merged<S>) -> Result<bool> {
    while let Some(run) = runs.next_in_loop(u32::MAX)? {
        if runs.peek().is_some_and(|next| run.leaves_gap_before(next)) {
            return Ok(false);
        }
    }
    Ok(true)
}
