// SPDX-License-Identifier: GPL-2.0

//! The pipeline that makes a context live: read the list once, merge, map, build.

use super::{
    direct::{Multi, Single},
    list::List,
    mapping::{Held, Mapping, Method},
    merge,
    mr::Registered,
    plan::{self, WRS_PER_MR},
    request::Checked,
    signature,
    source::{Segment, SgList, Source},
    state::{Holds, Kind, State},
};
use crate::{
    bindings::{ib_sge, ib_sig_attrs},
    observe::{
        stats::{self, Strategy},
        trace,
    },
    prelude::*,
    sys::{page::AddressSpace, sg, Block},
    verbs::Client,
};
use core::{ptr, slice};

/// One call that initialises a context. Each method returns the send queue entries of a post.
///
/// # Invariants
///
/// `state` is pinned, valid for writes, and used by nothing else. The device may use the memory
/// that is passed to a method, in the request's direction, until the context is destroyed.
#[derive(Clone, Copy)]
pub(super) struct Init<'a> {
    state: *mut State,
    checked: Checked<'a>,
}

impl<'a> Init<'a> {
    /// # Safety
    ///
    /// The caller must uphold the type invariant.
    #[inline(always)]
    pub(super) unsafe fn new(state: *mut State, checked: Checked<'a>) -> Self {
        Self { state, checked }
    }

    /// Of a bvec array, the caller has checked the length.
    #[inline(always)]
    pub(super) fn transfer<S: Source>(self, first: Segment, rest: S) -> Result<u32> {
        let Checked { port, request, .. } = self.checked;
        // The copies keep these values out of memory on the path that does not pass them on.
        if self.checked.requires_mr() {
            return Self { ..self }.through_list(Segment { ..first }, rest);
        }
        if !rest.is_empty() || !Method::is_plain(first) {
            return match self.in_place(first, rest.clone()) {
                Some(result) => result,
                None => Self { ..self }.through_list(Segment { ..first }, rest),
            };
        }

        // The commonest transfer, which needs no memory but the context's.
        if !S::IS_BVECS && !plan::fits(request.remote_addr, first.len) {
            return Err(EMSGSIZE);
        }
        let Some(dma) = port.device().dma() else {
            return self.single(
                (first.address_in(AddressSpace::of(None)), first.len),
                Held::NOTHING,
            );
        };
        let slot = self.slot();
        // SAFETY: The context is pinned and ours to write. Its SGE is then a plain segment, which
        // the device may use by the type invariant.
        let mapping = unsafe {
            Single::init(
                slot,
                &self.checked,
                (first.address_in(AddressSpace::of(Some(dma))), first.len),
            );
            Mapping::of_each(
                dma,
                slice::from_mut(&mut *Single::sge(slot)),
                request.direction,
            )
            .ok_or(ENOMEM)?
        };
        let finish = core::convert::identity(
            #[inline(always)]
            |held| {
                // SAFETY: The `Single` is written, and its SGE describes any mapping.
                unsafe { self.finish((Kind::Single, 1), held, (Strategy::Single, first.len, 1)) }
            },
        );
        // With nothing to undo, what is stored is constant.
        match mapping.is_none() {
            true => finish(Held::NOTHING),
            false => finish(Held {
                mapping,
                block: None,
            }),
        }
    }

    /// Merges the list into SGEs and maps those, where the device and the list allow that.
    /// Otherwise it holds nothing, and returns `None`.
    #[inline(always)]
    fn in_place<S: Source>(&self, first: Segment, rest: S) -> Option<Result<u32>> {
        let (checked, dma) = (&self.checked, self.checked.port.device().dma());
        let method = Some(Method::for_list(dma)).filter(|&method| method != Method::Scatterlist)?;
        let entries = rest.entries().wrapping_add(1);
        if method == Method::EachSge && self.mr_pays_past::<S>(entries).is_some() {
            return None;
        }

        let Ok(block) = Block::new(Multi::size(checked, entries)) else {
            return Some(Err(ENOMEM));
        };
        let sges = block.as_ptr::<ib_sge>();
        let how = (AddressSpace::of(dma), checked.qp.local_dma_lkey());
        // SAFETY: The block is ours, and has room for an SGE for each entry.
        let merged = unsafe { merge::merge::<S, _, true>((first, rest), how, sges)? };
        let bytes = merged.bytes as u32;
        if merged.bytes > Client::EVERY_PORT_ALLOWS.into()
            || !(S::IS_BVECS || plan::fits(checked.request.remote_addr, bytes))
        {
            return None;
        }

        let (ranges, joined) = (merged.ranges, merged.ranges != entries);
        let (mapping, count) = match dma {
            None => (Mapping::NONE, ranges),
            // SAFETY: `merge` joins only RAM, which the device may use by the type invariant.
            Some(dma) => unsafe {
                Mapping::of_sges(
                    dma,
                    method,
                    (&block, ranges),
                    (bytes, joined),
                    checked.request.direction,
                )?
            },
        };
        if count == 1 {
            if S::IS_BVECS && ranges != 1 {
                stats::count!(IovaMappings);
            }
            // SAFETY: The block starts with that SGE.
            let range = (unsafe { (*sges).addr }, bytes);
            return Some(self.single(range, Held::new(mapping, block, false)));
        }
        let (sges, wrs) = (
            ptr::slice_from_raw_parts_mut(sges, count),
            sges.wrapping_add(entries),
        );
        // SAFETY: The block has the size for `entries` SGEs, and the context keeps it.
        let multi = unsafe { Multi::new(checked, sges, wrs.cast(), None) };
        Some(self.multi(
            Strategy::Multi,
            multi,
            Held::new(mapping, block, true),
            bytes,
        ))
    }

    /// Merges the list into a scatterlist, maps that, and builds from its DMA ranges.
    #[inline(never)]
    fn through_list<S: Source>(&self, first: Segment, rest: S) -> Result<u32> {
        let (checked, entries) = (&self.checked, rest.entries().wrapping_add(1));
        let (device, direction) = (checked.port.device(), checked.request.direction);
        // SAFETY: The device may use the memory, by the type invariant.
        let mut list = unsafe {
            List::map(
                device,
                (first, rest),
                checked.request.remote_addr,
                direction,
            )?
        };
        if S::IS_BVECS && list.entries() > 1 && list.is_behind_iommu() {
            match list.ranges() {
                [_] => stats::count!(IovaMappings),
                _ => stats::count!(IovaFallbacks),
            }
        }

        let required = checked.requires_mr();
        let max_mrs = if required {
            Some(usize::MAX)
        } else {
            self.optional_mrs::<S>(&list, entries)
        };
        if let Some(max_mrs) = max_mrs {
            // SAFETY: `registered` keeps the list if it is needed.
            match unsafe { Registered::load(checked, &mut list, max_mrs) } {
                Ok(registered) => {
                    let bytes = list.bytes();
                    return self.registered(Strategy::Mr, registered, list, bytes);
                }
                Err(EAGAIN | E2BIG | EOPNOTSUPP) if !required => stats::count!(MrFallbacks),
                Err(error) => return Err(error),
            }
        }
        match list.ranges() {
            [only] if list.bytes() <= Client::EVERY_PORT_ALLOWS => {
                self.single(sg::dma_range(only), list.into_held(false))
            }
            _ => self.copy_to_sges(list),
        }
    }

    /// A bvec array takes no MR that it can do without: its consumers size their pools so.
    #[inline(always)]
    fn mr_pays_past<S: Source>(&self, entries: usize) -> Option<u32> {
        let checked = &self.checked;
        checked.policy().mr_pays_past(
            checked.is_read() && !S::IS_BVECS,
            entries,
            checked.max_sge.get(),
        )
    }

    /// If MRs would be faster than the list's SGEs, the most that are worth it. Gaps or long
    /// entries can take more, and such a list is better off without.
    #[inline(always)]
    fn optional_mrs<S: Source>(&self, list: &List<'_>, entries: usize) -> Option<usize> {
        let ranges = list.ranges().len();
        let pays =
            |entries| (ranges > self.mr_pays_past::<S>(entries)? as usize).then_some(entries);
        // Consumers count on no more MRs than the entries take once the DMA API has merged them.
        let mut entries = pays(entries)?;
        if list.is_behind_iommu() {
            entries = pays(ranges)?;
        }
        Some(entries.div_ceil(self.checked.mr_depth().max(1) as usize))
    }

    /// Also joins what was kept apart for mapping, and keeps each work request within the
    /// device's longest message.
    #[inline(always)]
    fn copy_to_sges(&self, list: List<'_>) -> Result<u32> {
        let (checked, bytes, device) = (&self.checked, list.bytes(), self.checked.port.device());
        let mut max_len = device.dma().map_or(u32::MAX, |dma| dma.max_segment());
        let max_message = Client::max_message(device, bytes);
        if bytes > max_message {
            max_len = max_len.min(max_message / checked.max_sge);
        }
        let ranges = merge::reshape(list.ranges(), max_len.max(1));
        let capacity = list.ranges().len() + (bytes / max_len.max(1)) as usize;

        let storage = list.storage(Multi::size(checked, capacity))?;
        let (sges, lkey) = (storage.as_ptr::<ib_sge>(), checked.qp.local_dma_lkey());
        let mut count = 0;
        for (addr, length) in ranges.take(capacity) {
            // SAFETY: There is room for `capacity` SGEs.
            unsafe { sges.add(count).write(ib_sge { addr, length, lkey }) };
            count += 1;
        }
        let (held, block) = (list.into_held(storage.is_in_list()), storage.into_block());
        // SAFETY: A list has a range, and one of the two keeps the storage, which has that size.
        let multi = unsafe {
            Multi::new(
                checked,
                ptr::slice_from_raw_parts_mut(sges, count),
                sges.add(capacity).cast(),
                block,
            )
        };
        let how = if count == 1 {
            Strategy::Single
        } else {
            Strategy::Multi
        };
        self.multi(how, multi, held, bytes)
    }

    #[inline(always)]
    fn multi(
        &self,
        how: Strategy,
        (multi, wrs): (Multi, u32),
        held: Held,
        bytes: u32,
    ) -> Result<u32> {
        // SAFETY: The context is ours to write.
        unsafe { self.slot::<Multi>().write(multi) };
        // SAFETY: That is the field of this kind.
        unsafe { self.finish((Kind::Multi, wrs), held, (how, bytes, wrs)) }
    }

    #[inline(always)]
    fn single(&self, range: (u64, u32), held: Held) -> Result<u32> {
        // SAFETY: The context is pinned and ours to write.
        unsafe { Single::init(self.slot(), &self.checked, range) };
        // SAFETY: That is the field of this kind.
        unsafe { self.finish((Kind::Single, 1), held, (Strategy::Single, range.1, 1)) }
    }

    /// Where the context's work requests go.
    fn slot<T>(&self) -> *mut T {
        // SAFETY: The field is in bounds.
        unsafe { &raw mut (*self.state).wrs }.cast()
    }

    pub(super) fn signature(
        &self,
        data: SgList<'_>,
        protection: Option<SgList<'_>>,
        attributes: &ib_sig_attrs,
    ) -> Result<u32> {
        if !self.checked.qp.has_integrity() {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The device may use both lists' memory, by the type invariant.
        let map = |list| unsafe { signature::map(&self.checked, list) };
        // The data comes last, so that its mapping needs syncs if either does: a device starts to
        // need them at its first bounce.
        let protection = protection.map(map).transpose()?;
        let data = map(data)?;
        // SAFETY: `registered` keeps the list if it is needed.
        let (registered, bytes) =
            unsafe { signature::load(&self.checked, &data, protection, attributes)? };
        self.registered(Strategy::Signature, registered, data, bytes)
    }

    #[inline(always)]
    fn registered(
        &self,
        how: Strategy,
        registered: Registered,
        list: List<'_>,
        bytes: u32,
    ) -> Result<u32> {
        let (mrs, held) = (registered.mrs(), list.into_held(registered.needs_list()));
        // SAFETY: The context is ours to write.
        unsafe { self.slot::<Registered>().write(registered) };
        // Even an MR that is free now needs a LOCAL_INV after a post that was cut short.
        let wrs = mrs.wrapping_mul(WRS_PER_MR);
        // SAFETY: That is the field of this kind.
        unsafe { self.finish((Kind::Registered, mrs), held, (how, bytes, wrs)) }
    }

    /// Makes the context live, and counts it. After an error it is idle, and holds nothing.
    ///
    /// # Safety
    ///
    /// The field of `wrs` for `kind` must be written, with `nr_ops` READs or WRITEs.
    #[inline(always)]
    unsafe fn finish(
        &self,
        (kind, nr_ops): (Kind, u32),
        held: Held,
        (strategy, bytes, wrs): (Strategy, u32, u32),
    ) -> Result<u32> {
        let Checked { qp, request, .. } = &self.checked;
        let needs_sync = held.mapping.needs_sync();
        let holds = match kind != Kind::Single || held.block.is_some() || !held.mapping.is_none() {
            false => Holds::Nothing,
            true => Holds::Resources,
        };
        // SAFETY: The context is ours to write.
        unsafe {
            (&raw mut (*self.state).held).write(held);
            (
                (*self.state).holds,
                (*self.state).kind,
                (*self.state).nr_ops,
            ) = (holds, kind, nr_ops);
        }
        if needs_sync {
            crate::sys::cold();
            if request.syncs_at_completion && request.is_read() {
                // SAFETY: The context is a live READ on this QP, new and ours.
                unsafe { (*self.state).add_sink(qp)? };
            }
        }
        strategy.count(bytes);
        if trace::enabled() {
            trace::Context::at(self.state).init(qp, (strategy, request.direction), bytes, wrs);
        }
        Ok(wrs)
    }
}
