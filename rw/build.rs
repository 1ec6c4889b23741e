// SPDX-License-Identifier: GPL-2.0

//! The pipeline for a list: read it once, merge, map, and build work requests.

use super::{
    direct::{Multi, Single},
    failure,
    mapping::{Mapping, Method},
    merge,
    mr::{registered::Registered, signature},
    plan::Plan,
    policy,
    sg_table::SgTable,
    source::{Segment, SgList, Source},
    state::{Held, State},
};
use crate::{
    bindings::{ib_sge, ib_sig_attrs},
    observe::stats,
    prelude::*,
    sys::{dma::DmaDevice, page::AddressSpace, Block},
    verbs::IbClient,
};
use core::{
    mem::MaybeUninit,
    ptr::{self, NonNull},
};

/// Makes one context live. Each method returns the most send queue entries of a post, and sleeps.
/// After an error `slot` holds nothing.
///
/// # Invariants
///
/// The device may use the list's memory in the plan's direction. What is written to `slot` is dropped
/// only when the device still exists and is done with that memory.
pub(super) struct Builder<'a, S> {
    slot: &'a mut MaybeUninit<State>,
    plan: Plan<'a>,
    list: S,
}

impl<'a, S: Source> Builder<'a, S> {
    /// `requires_mr` is the plan's. Each method is compiled into a function of its own, without what only
    /// the others need. That saves a lazy IOMMU 55 instructions.
    #[inline(always)]
    pub(super) fn build(&mut self, requires_mr: bool) -> Result<u32> {
        let wants_mr = || self.mr_pays_past(self.list.entries()).is_some();
        match Method::for_list(self.plan.dma(), requires_mr, wants_mr) {
            Method::Virtual => self.in_place(|| Method::Virtual),
            Method::EachSge(dma) => self.in_place(move || Method::EachSge(dma)),
            Method::Run(dma) => self.in_place(move || Method::Run(dma)),
            Method::Table(dma) => self.through_table(dma),
            Method::AnyTable => self.through_any_table(requires_mr),
        }
    }

    pub(super) fn refuse(&mut self, error: Error) -> Result<u32> {
        let whole_read = self.plan.remote.is_read() && self.list.is_whole();
        failure::refuse(self.slot, self.plan.qp, error, whole_read)
    }

    /// Merges the list into SGEs and maps those where they are, which saves it a scatterlist. Without
    /// that, direct DMA takes 200 instructions more, and 30 more for each page.
    #[inline(never)]
    fn in_place(&mut self, method: impl FnOnce() -> Method<'a>) -> Result<u32> {
        let (plan, method) = (&self.plan, method());
        let segments = self.list.segments(plan.remote.address)?;
        let block = Multi::block_for(plan, segments.entries)?;
        let (sges, lkey) = (block.start::<ib_sge>(), plan.qp.local_dma_lkey());
        let sge = |segment: Segment<'_>, addr| {
            let length = segment.len();
            (!segment.is_device_memory()).then_some(ib_sge { addr, length, lkey })
        };
        let space = AddressSpace::of(method.dma());
        // SAFETY: The block is ours, and has room for an SGE for each entry.
        let merged = unsafe { merge::merge(segments, (space, true), sges.as_ptr(), sge) };
        let Some(merged) = merged.filter(|merged| {
            merged.bytes <= IbClient::EVERY_PORT_ALLOWS.into()
                && policy::fits(plan.remote.address, merged.bytes)
        }) else {
            drop(block);
            return self.through_any_table(false);
        };
        // SAFETY: The block starts with the merged SGEs, which are RAM that the device may use.
        let mapped = unsafe { Mapping::of_sges(method, block, merged, plan.direction()) };
        let Some((mapping, count)) = mapped else {
            return self.through_any_table(false);
        };
        if S::IS_BVECS && count != merged.ranges {
            stats::count!(plan.device(), IovaMappings);
        }
        let sges = NonNull::slice_from_raw_parts(sges, count);
        // SAFETY: The mapping keeps the block, which has the size for at least `count` SGEs.
        unsafe { self.finish_sges(sges, None, mapping, merged.bytes as u32) }
    }

    #[inline(never)]
    fn through_table(&mut self, dma: &DmaDevice) -> Result<u32> {
        let table = self.map_table(Some(dma))?;
        match table.only_range() {
            Some(range) => self.finish_single(range, table.into_mapping()),
            None => self.choose_for(table.unmeasured()),
        }
    }

    #[inline(never)]
    fn through_any_table(&mut self, requires_mr: bool) -> Result<u32> {
        let table = self.map_table(self.plan.dma())?;
        match requires_mr {
            true => self.load_mrs(table, None),
            false => self.choose_for(table),
        }
    }

    #[inline(always)]
    fn map_table(&self, dma: Option<&DmaDevice>) -> Result<SgTable> {
        let remote = self.plan.remote;
        // SAFETY: By the type invariant.
        let table = unsafe { SgTable::map((dma, remote.direction), &self.list, remote.address)? };
        if S::IS_BVECS && table.entries() > 1 && dma.is_some_and(DmaDevice::has_iommu) {
            match table.ranges() {
                [_] => stats::count!(self.plan.device(), IovaMappings),
                _ => stats::count!(self.plan.device(), IovaFallbacks),
            }
        }
        Ok(table)
    }

    /// A bvec array takes no MR that it can do without: its consumers size their pools so.
    #[inline]
    fn mr_pays_past(&self, entries: usize) -> Option<u32> {
        let (plan, max_sge) = (&self.plan, self.plan.max_sge().get());
        let may_gain = plan.remote.is_read() && !S::IS_BVECS;
        plan.policy().mr_pays_past(may_gain, entries, max_sge)
    }

    /// Chooses between SGEs and MRs, for a transfer that could do with either.
    #[inline(never)]
    fn choose_for(&mut self, table: SgTable) -> Result<u32> {
        if let Some(range) = table.only_range() {
            return self.finish_single(range, table.into_mapping());
        }
        // Consumers count on no more MRs than the entries take once the DMA API has merged them. A
        // list whose gaps or long entries take more is better off without.
        let ranges = table.ranges().len();
        let entries = match self.plan.dma().is_some_and(DmaDevice::has_iommu) {
            true => ranges,
            false => self.list.segments(0)?.entries,
        };
        if self
            .mr_pays_past(entries)
            .is_some_and(|sges| ranges > sges as usize)
        {
            let max_mrs = entries.div_ceil(self.plan.mr_depth().max(1) as usize);
            return self.load_mrs(table, Some(max_mrs));
        }
        self.copy_to_sges(table)
    }
}

// The steps after mapping, which need no list.
impl<'a, S> Builder<'a, S> {
    /// # Safety
    ///
    /// The caller must uphold the type invariant.
    #[inline]
    pub(super) unsafe fn new(slot: &'a mut MaybeUninit<State>, plan: Plan<'a>, list: S) -> Self {
        Self { slot, plan, list }
    }

    /// If MRs are `optional`, it takes at most that many, or else SGEs.
    #[inline(always)]
    fn load_mrs(&mut self, mut table: SgTable, optional: Option<usize>) -> Result<u32> {
        let (bytes, max_mrs) = (table.bytes(), optional.unwrap_or(usize::MAX));
        // SAFETY: The context keeps the table's mapping with the result.
        match unsafe { Registered::load(&self.plan, &mut table, max_mrs) } {
            Ok(mrs) => self.finish(
                State::Registered(mrs, Held::Plain(table.into_mapping())),
                bytes,
            ),
            Err(EAGAIN | E2BIG | EOPNOTSUPP) if optional.is_some() => {
                stats::count!(self.plan.device(), MrFallbacks);
                self.copy_to_sges(table)
            }
            Err(error) => Err(error),
        }
    }

    /// Also joins what was kept apart for mapping, and keeps each work request within the device's
    /// longest message.
    #[inline(never)]
    fn copy_to_sges(&mut self, table: SgTable) -> Result<u32> {
        let (plan, bytes) = (&self.plan, table.bytes());
        let mut max_len = plan.dma().map_or(u32::MAX, DmaDevice::max_segment);
        let max_message = IbClient::max_message(plan.device(), bytes);
        if bytes > max_message {
            max_len = max_len.min(max_message / plan.max_sge()).max(1);
        }
        let capacity = table.ranges().len() + (bytes / max_len) as usize;

        let (start, block) = table.storage(Multi::size(plan, capacity))?;
        let (sges, mut count) = (start.cast::<ib_sge>(), 0);
        for (address, len) in merge::reshape(table.ranges(), max_len).take(capacity) {
            let slot = sges.as_ptr().wrapping_add(count);
            // SAFETY: There is room for `capacity` SGEs.
            unsafe { slot.write(plan.sge(address, len)) };
            count += 1;
        }
        let sges = NonNull::slice_from_raw_parts(sges, count);
        // SAFETY: A table has a range, and the block or its mapping keeps the storage.
        unsafe { self.finish_sges(sges, block, table.into_mapping(), bytes) }
    }

    /// # Safety
    ///
    /// As for [`Multi::new`], with `mapping` as the context's. There must be an SGE.
    #[inline(always)]
    unsafe fn finish_sges(
        &mut self,
        sges: NonNull<[ib_sge]>,
        block: Option<Block>,
        mapping: Mapping,
        bytes: u32,
    ) -> Result<u32> {
        if sges.len() == 1 {
            // SAFETY: It is initialised.
            let address = unsafe { sges.cast::<ib_sge>().as_ref() }.addr;
            return self.finish_single((address, bytes), mapping);
        }
        // SAFETY: By this function's contract.
        let multi = unsafe { Multi::new(&self.plan, sges, block) };
        self.finish(State::Multi(multi, Held::Plain(mapping)), bytes)
    }

    #[inline(always)]
    fn finish_single(&mut self, (address, len): (u64, u32), mapping: Mapping) -> Result<u32> {
        let (wr, sge) = (
            self.plan.wr(0, ptr::null_mut(), 1),
            self.plan.sge(address, len),
        );
        self.finish(State::Single(Single { wr, sge }, Held::Plain(mapping)), len)
    }

    #[inline(always)]
    fn finish(&mut self, state: State, bytes: u32) -> Result<u32> {
        let (plan, state) = (&self.plan, self.slot.write(state));
        let summary = state.summary();
        if plan.dma().is_some_and(DmaDevice::may_need_sync) {
            state.add_syncs(plan.qp, plan.syncs_at_completion())?;
        }
        Ok(plan.report(state, summary, bytes))
    }
}

impl Builder<'_, (SgList<'_>, u32)> {
    /// Like [`Self::build`], with protection information in one integrity MR.
    ///
    /// # Safety
    ///
    /// The type invariant must hold of `protection` too.
    pub(super) unsafe fn build_signature(
        &mut self,
        protection: Option<SgList<'_>>,
        attributes: &ib_sig_attrs,
    ) -> Result<u32> {
        // SAFETY: The device may use both lists' memory, and the context keeps the mapping.
        let built = unsafe { signature::build(&self.plan, self.list.0, protection, attributes) };
        let (mrs, mapping, bytes) = built?;
        self.finish(State::Registered(mrs, Held::Plain(mapping)), bytes)
    }
}

impl Builder<'_, &[(u64, u32)]> {
    /// Like [`Self::build`], for DMA ranges that their owner has mapped.
    #[inline(always)]
    pub(super) fn build_mapped(&mut self) -> Result<u32> {
        match *self.list {
            [range @ (_, 1..=IbClient::EVERY_PORT_ALLOWS)]
                if !self.plan.requires_mr() && policy::fits(self.plan.remote.address, range.1) =>
            {
                self.finish_single(range, Mapping::default())
            }
            _ => self.through_mapped_table(),
        }
    }

    #[inline(never)]
    fn through_mapped_table(&mut self) -> Result<u32> {
        let table = SgTable::of_mapped(self.list, self.plan.remote)?;
        match self.plan.requires_mr() {
            true => self.load_mrs(table, None),
            false => self.copy_to_sges(table),
        }
    }
}
