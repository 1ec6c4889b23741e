// SPDX-License-Identifier: GPL-2.0

//! Initialising a context: maps the memory in the way that the device needs, and picks a builder.

use super::{
    block::Spare,
    direct::{self, SgeList},
    mapping::{Mapped, Mapping},
    plan::{self, Policy},
    registered::{self, Room},
    segment::{Merged, Segment, Source},
    source::{Bvecs, SgDma, SgList},
    state::{IovaSlots, State},
    step::Step,
    Request,
};
use crate::{
    prelude::*,
    stats,
    verbs::{dma::DmaDevice, page::AddressSpace, Direction, Port, Qp},
};
use core::{mem, num::NonZeroU32};
use kernel::page::PAGE_SIZE;

/// One call that initialises a context.
///
/// # Invariants
///
/// `state` is pinned, valid for writes, and used by nothing else. The memory that is passed to a
/// method may be used by the device in the request's direction until the context is destroyed,
/// and a scatterlist stays in place as long.
#[derive(Clone)]
pub(super) struct Job<'a> {
    pub(super) state: *mut State,
    pub(super) qp: &'a Qp,
    pub(super) request: Request,
    pub(super) port: Port<'a>,
    pub(super) max_sge: NonZeroU32,
}

impl<'a> Job<'a> {
    /// `None` if there is no such port, or the QP has no SGEs.
    ///
    /// # Safety
    ///
    /// The caller must uphold the type invariant.
    #[inline(always)]
    pub(super) unsafe fn new(
        state: *mut State,
        qp: &'a Qp,
        port: u32,
        request: Request,
    ) -> Option<Self> {
        Some(Self {
            state,
            qp,
            request,
            port: qp.device().port(port).ok()?,
            max_sge: NonZeroU32::new(qp.max_sge(request.direction))?,
        })
    }

    #[inline(always)]
    pub(super) fn mr_depth(&self) -> u32 {
        super::provision::mr_depth(self.port.device(), self.qp.has_integrity())
    }

    #[inline(always)]
    pub(super) fn max_bytes(&self) -> u32 {
        plan::max_bytes_at(self.request.remote_addr)
    }

    #[inline(always)]
    fn policy(&self) -> Policy {
        policy(self.port, self.request.force_mr)
    }

    #[inline(always)]
    fn is_read(&self) -> bool {
        self.request.direction == Direction::Read
    }

    #[inline(always)]
    fn requires_mr(&self) -> bool {
        self.policy().requires_mr(self.is_read())
    }

    /// Records what the context's destruction has to unmap.
    #[inline(always)]
    pub(super) fn finish(&self, wrs: u32, mapping: Mapping) -> Result<u32> {
        // SAFETY: By the type invariant.
        unsafe { mapping.store(self.state) };
        Ok(wrs)
    }

    #[inline(always)]
    pub(super) fn scatterlist(&self, list: SgList<'_>, offset: u32) -> Result<u32> {
        if let Some(dma) = self.port.device().dma() {
            return self.scatterlist_on_hardware(dma, list, offset);
        }
        let pages = list.in_space(AddressSpace::kernel_virtual());
        let wrs =
            self.build_for_list(&mut Merged::new(pages, offset, self.max_bytes())?, u32::MAX)?;
        self.finish(wrs, Mapping::NONE)
    }

    /// The commonest transfer, without the builders' loops: one range on a software device.
    #[inline(always)]
    pub(super) fn single(&self, range: Segment) -> Result<u32> {
        if self.requires_mr() {
            // A copy, so that only this branch has to put the job in memory.
            let job = self.clone();
            return job.finish(job.single_with_mr(range)?, Mapping::NONE);
        }
        direct::single(self, range);
        self.finish(1, Mapping::NONE)
    }

    #[inline(always)]
    fn single_with_mr(&self, range: Segment) -> Result<u32> {
        self.with_mrs(&range.into(), usize::MAX)
    }

    #[inline(never)]
    fn scatterlist_on_hardware(
        &self,
        dma: &DmaDevice,
        list: SgList<'_>,
        offset: u32,
    ) -> Result<u32> {
        let survey = list.survey()?;
        match survey.bytes.saturating_sub(offset.into()) {
            0 => return Err(EINVAL),
            bytes if bytes > self.max_bytes().into() => return Err(EMSGSIZE),
            _ => (),
        }
        let (device, direction) = (self.port.device(), self.request.direction);
        // SAFETY: The list passed its survey, and outlives the context by the type invariant.
        // `merged` is not used after `mapped` is gone.
        let (mapped, merged) = unsafe { Mapped::list(device, list, &survey, direction)? };
        let runs = &mut Merged::new(SgDma(merged), offset, self.max_bytes())?;
        let wrs = self.build_for_list(runs, dma.max_segment())?;
        self.finish(wrs, mapped.keep())
    }

    /// A scatterlist may take an MR that it could do without. A bvec array never does: its
    /// consumers size their pools as if it did not.
    #[inline(always)]
    fn build_for_list<S: Source>(&self, runs: &mut Merged<S>, max_len: u32) -> Result<u32> {
        if self.requires_mr() {
            return self.with_mrs(runs, usize::MAX);
        }
        if let Some(sges) =
            self.policy()
                .mr_pays_past(self.is_read(), runs.remaining(), self.max_sge.get())
        {
            if let Some(wrs) = self.with_optional_mrs(runs, sges, max_len)? {
                return Ok(wrs);
            }
        }
        self.directly(runs, max_len)
    }

    #[inline(never)]
    fn with_optional_mrs<S: Source>(
        &self,
        runs: &Merged<S>,
        sges: u32,
        max_len: u32,
    ) -> Result<Option<u32>> {
        if !runs.has_more_than(sges, max_len)? {
            return Ok(None);
        }
        // Gaps or long entries can take more MRs than these. Such a list is better off without.
        let max_mrs = runs.remaining().div_ceil(self.mr_depth().max(1) as usize);
        match self.with_mrs(runs, max_mrs) {
            Err(EAGAIN | E2BIG | EOPNOTSUPP) => {
                stats::count!(MrFallbacks);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    #[inline(always)]
    pub(super) fn bvecs(&self, bvecs: Bvecs<'_>) -> Result<u32> {
        if !plan::fits(self.request.remote_addr, bvecs.bytes()) {
            return Err(EMSGSIZE);
        }
        if let Some(dma) = self.port.device().dma() {
            return self.bvecs_on_hardware(dma, bvecs);
        }
        let runs = &mut Merged::new(bvecs.in_space(AddressSpace::kernel_virtual()), 0, u32::MAX)?;
        let wrs = if self.requires_mr() {
            self.with_mrs(runs, usize::MAX)?
        } else {
            self.directly(runs, u32::MAX)?
        };
        self.finish(wrs, Mapping::NONE)
    }

    #[inline(never)]
    fn bvecs_on_hardware(&self, dma: &DmaDevice, bvecs: Bvecs<'_>) -> Result<u32> {
        let (device, direction, bytes) =
            (self.port.device(), self.request.direction, bvecs.bytes());
        let runs = &mut Merged::new(bvecs.in_space(AddressSpace::physical()), 0, u32::MAX)?;

        // SAFETY: By the type invariant, the slots are ours and the device may use the memory.
        // The builders leave an IOVA's slots alone, but for writing the same range to `sge`.
        unsafe {
            let slots = (&raw mut (*self.state).slots.iova).cast::<IovaSlots>();
            if let Some(mapped) = Mapped::iova(device, dma, runs.clone(), bytes, slots, direction)?
            {
                let run = Segment::new((*slots).sge.addr, (*slots).sge.length).ok_or(EINVAL)?;
                let wrs = if self.requires_mr() {
                    self.single_with_mr(run)?
                } else {
                    direct::single(self, run);
                    1
                };
                return self.finish(wrs, mapped.keep());
            }
        }

        // A range that fits one page needs no limit, and finding the limit takes two calls.
        let max_len = if bytes as usize <= PAGE_SIZE {
            bytes
        } else {
            dma.max_mapping()
        };
        if !self.requires_mr() {
            let sges = SgeList::for_requests(self, runs, max_len)?;
            // SAFETY: The SGEs are the caller's memory, and the context keeps them unchanged. On
            // failure `mapped` is undone before they are freed.
            unsafe {
                let mapped = Mapped::ranges(device, dma, sges.as_raw(), direction)?;
                return self.finish(direct::link(self, sges), mapped.keep());
            }
        }

        // Room for the steps of a list without gaps, so that one allocation serves both.
        let pages = (bytes as usize).div_ceil(PAGE_SIZE) + 1;
        let steps = pages.div_ceil(self.mr_depth().max(1) as usize);
        let sges = SgeList::collect(self, runs, max_len, usize::MAX, |_| {
            steps * size_of::<Step>()
        })?;
        let ranges = sges.as_raw();
        let mut spare = sges.into_spare();
        // SAFETY: As for the direct case; `spare` keeps the SGEs, and is dropped after `mapped`.
        unsafe {
            let mapped = Mapped::ranges(device, dma, ranges, direction)?;
            let runs = &Merged::new((*ranges).iter(), 0, u32::MAX)?;
            let wrs = registered::load(self, runs, usize::MAX, |leases| {
                let room = Room::new(leases.len(), &spare)?;
                let spare = mem::replace(&mut spare, Spare::NONE);
                Ok(registered::link(self, leases, room, spare, None))
            })?;
            self.finish(wrs, mapped.keep())
        }
    }

    #[inline(always)]
    fn directly<S: Source>(&self, runs: &mut Merged<S>, max_len: u32) -> Result<u32> {
        let sges = SgeList::for_requests(self, runs, max_len)?;
        // SAFETY: The list was just made for this job.
        Ok(unsafe { direct::link(self, sges) })
    }

    #[inline(never)]
    fn with_mrs<S: Source>(&self, runs: &Merged<S>, max_mrs: usize) -> Result<u32> {
        registered::load(
            self,
            runs,
            max_mrs,
            #[inline(always)]
            |leases| {
                let room = Room::new(leases.len(), &Spare::NONE)?;
                // SAFETY: The room was just made for these leases, and the callers bound the runs.
                Ok(unsafe { registered::link(self, leases, room, Spare::NONE, None) })
            },
        )
    }
}

#[inline(always)]
pub(super) fn policy(port: Port<'_>, force_mr: bool) -> Policy {
    Policy {
        iwarp: port.is_iwarp(),
        max_sgl_rd: port.device().attributes().max_sgl_rd,
        force_mr,
    }
}
