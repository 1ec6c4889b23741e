// SPDX-License-Identifier: GPL-2.0

//! READs and WRITEs: what they cost, and the contexts of [`crate::rw`] that carry them out.

use super::qp::OwnedQp;
use crate::{
    bindings::{self, bio_vec, ib_cqe, ib_send_wr},
    conn::{
        batch::{Region, Submission},
        buffer::Frozen,
        config::Limits,
    },
    observe::{connections::During, failures},
    prelude::*,
    rw::{Bvecs, Posting, RawCtx, Remote, WRS_PER_MR},
    sys::alloc::Table,
    verbs::{kept::clip, Direction, Qp},
};
use kernel::page::PAGE_SIZE;

/// What one transfer holds while it is in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Entries of [`Config::send_queue`](crate::conn::Config::send_queue).
    pub wrs: u32,
    /// MRs of [`Config::transfer_mrs`](crate::conn::Config::transfer_mrs).
    pub mrs: u32,
}

impl Limits {
    /// The most that a transfer of `len` bytes with one region takes, if its memory has no hole.
    pub fn cost(&self, len: usize, direction: Direction, force_mr: bool) -> Cost {
        let pages = u32::try_from(len.div_ceil(PAGE_SIZE)).unwrap_or(u32::MAX);
        let mrs = pages.div_ceil(self.mr_depth.max(1));
        self.cost_of(pages, mrs, direction, force_mr)
    }

    /// The same for `ranges` ranges within a page each, which would fill `mrs` MRs.
    fn cost_of(&self, ranges: u32, mrs: u32, direction: Direction, force_mr: bool) -> Cost {
        let policy = self.policy(force_mr);
        let (read, sges) = match direction {
            Direction::Read => (true, self.read_sges),
            Direction::Write => (false, self.send_sges),
        };
        let direct = ranges.div_ceil(sges.max(1));
        let registered = mrs.saturating_mul(WRS_PER_MR);
        let (wrs, mrs) = if policy.requires_mr(read) {
            (registered, mrs)
        } else if policy.mr_pays_past(read, ranges as usize, sges).is_some() {
            (registered.max(direct), mrs)
        } else {
            (direct, 0)
        };
        Cost { wrs, mrs }
    }
}

/// Counts the MRs that chunks of buffers fill: one more at the depth, and at each hole.
#[derive(Default)]
pub(crate) struct MrCount {
    /// Pages that the last MR can still take.
    room: u32,
    pub(crate) total: u32,
}

impl MrCount {
    pub(crate) fn add(&mut self, chunk: &[u8], depth: u32) {
        let bytes = chunk.as_ptr_range();
        if self.room == 0 || bytes.start.addr() % PAGE_SIZE != 0 {
            (self.total, self.room) = (self.total + 1, depth.max(1));
        }
        let ends_in_hole = bytes.end.addr() % PAGE_SIZE != 0;
        self.room = if ends_in_hole { 0 } else { self.room - 1 };
    }

    /// Like [`Self::add`], for a DMA range of any length.
    #[inline]
    fn add_range(&mut self, (address, len): (u64, u32), depth: u32) {
        let (skip, depth) = (address as usize % PAGE_SIZE, depth.max(1));
        let (end, room) = (skip + len as usize, if skip == 0 { self.room } else { 0 });
        let pages = end.div_ceil(PAGE_SIZE) as u32;
        let more = pages.saturating_sub(room).div_ceil(depth);
        self.total += more;
        self.room = match end % PAGE_SIZE {
            0 => room + more * depth - pages,
            _ => 0,
        };
    }
}

/// Memory that is cut up for its regions. One layout serves all of a connection's transfers.
#[derive(Default)]
pub(crate) struct TransferLayout {
    bvecs: Table<bio_vec>,
    /// DMA ranges, in place of the bvecs, if all of the memory is mapped already.
    ranges: Table<(u64, u32)>,
    /// Each region, cut to the length that is used, with the number of its bvecs or ranges. Each takes
    /// at least one send queue entry.
    pub(crate) parts: Table<(Region, usize)>,
}

// SAFETY: The bvecs only name pages.
unsafe impl Send for TransferLayout {}

impl TransferLayout {
    /// Fills the regions in turn with the submission's memory, and returns what that takes: the most
    /// send queue entries, and the MRs that it cannot do without.
    #[inline(always)]
    pub(crate) fn cut(
        &mut self,
        qp: &OwnedQp,
        submission: &Submission<'_>,
        regions: &[Region],
        direction: Direction,
    ) -> Result<Cost> {
        self.bvecs.clear();
        self.ranges.clear();
        self.parts.clear();
        let (keeper, buffer) = (&qp.domain.kept.0, &submission.buffer);
        let (contents, bytes) = match submission.sources {
            [] => (buffer.contents(), 0..buffer.len()),
            [only] => (only.contents(), only.range()),
            several => return self.cut_several(qp, several, regions),
        };
        match (contents.use_on(keeper), submission.sources) {
            (Some(all), _) => self.cut_mapped(qp, clip(all, bytes), regions, direction),
            (None, [only]) => self.cut_chunks(qp, only.chunks(), regions, direction),
            (None, _) => self.cut_chunks(qp, buffer.chunks(), regions, direction),
        }
    }

    fn cut_several(
        &mut self,
        qp: &OwnedQp,
        sources: &[Frozen],
        regions: &[Region],
    ) -> Result<Cost> {
        let (keeper, direction) = (&qp.domain.kept.0, Direction::Write);
        let mapped = sources.iter().filter_map(|source| {
            let all = source.contents().use_on(keeper)?;
            Some(clip(all, source.range()))
        });
        let chunks = sources.iter().flat_map(Frozen::chunks);
        match mapped.clone().count() == sources.len() {
            true => self.cut_mapped(qp, mapped.flatten(), regions, direction),
            false => self.cut_chunks(qp, chunks, regions, direction),
        }
    }

    fn cut_chunks<'a>(
        &mut self,
        qp: &OwnedQp,
        mut chunks: impl Iterator<Item = &'a [u8]>,
        regions: &[Region],
        direction: Direction,
    ) -> Result<Cost> {
        let (limits, mut total) = (&qp.limits, Cost::default());
        let mut chunk = chunks.next().ok_or(EINVAL)?;
        for &region in regions.iter().filter(|region| region.len > 0) {
            let (first, mut left) = (self.bvecs.len(), region.len as usize);
            let mut mrs = MrCount::default();
            while left > 0 && !chunk.is_empty() {
                let (now, rest) = chunk.split_at(left.min(chunk.len()));
                self.bvecs.push(bvec(now), GFP_KERNEL)?;
                mrs.add(now, limits.mr_depth);
                left -= now.len();
                chunk = if rest.is_empty() {
                    chunks.next().unwrap_or_default()
                } else {
                    rest
                };
            }
            let (pieces, len) = (self.bvecs.len() - first, region.len - left as u32);
            self.add_part(
                qp,
                (Region { len, ..region }, pieces),
                mrs,
                direction,
                &mut total,
            )?;
            if chunk.is_empty() {
                return Ok(total);
            }
        }
        Err(EMSGSIZE)
    }

    fn cut_mapped(
        &mut self,
        qp: &OwnedQp,
        mut ranges: impl Iterator<Item = (u64, u32)>,
        regions: &[Region],
        direction: Direction,
    ) -> Result<Cost> {
        let (mut total, (mut address, mut rest)) = (Cost::default(), ranges.next().ok_or(EINVAL)?);
        for &region in regions.iter().filter(|region| region.len > 0) {
            let (first, mut left) = (self.ranges.len(), region.len);
            let mut mrs = MrCount::default();
            while left > 0 && rest > 0 {
                let now = left.min(rest);
                self.ranges.push((address, now), GFP_KERNEL)?;
                mrs.add_range((address, now), qp.limits.mr_depth);
                left -= now;
                (address, rest) = match rest - now {
                    0 => ranges.next().unwrap_or_default(),
                    rest => (address + u64::from(now), rest),
                };
            }
            let (pieces, len) = (self.ranges.len() - first, region.len - left);
            self.add_part(
                qp,
                (Region { len, ..region }, pieces),
                mrs,
                direction,
                &mut total,
            )?;
            if rest == 0 {
                return Ok(total);
            }
        }
        Err(EMSGSIZE)
    }

    #[inline(always)]
    fn add_part(
        &mut self,
        qp: &OwnedQp,
        part: (Region, usize),
        mrs: MrCount,
        direction: Direction,
        total: &mut Cost,
    ) -> Result {
        self.parts.push(part, GFP_KERNEL)?;
        let (limits, read) = (&qp.limits, direction == Direction::Read);
        let cost = limits.cost_of(part.1 as u32, mrs.total, direction, qp.force_mr);
        total.wrs = total.wrs.saturating_add(cost.wrs);
        if limits.policy(qp.force_mr).requires_mr(read) {
            total.mrs = total.mrs.saturating_add(cost.mrs);
        }
        Ok(())
    }
}

fn bvec(bytes: &[u8]) -> bio_vec {
    let mut bvec: bio_vec = pin_init::zeroed();
    let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as c_uint);
    // SAFETY: A buffer's chunk lies in one page of the linear map.
    unsafe { bindings::rs_shim_bvec_set_virt(&mut bvec, start, len) };
    bvec
}

/// A context for each region of a transfer. They are kept for the next one.
///
/// # Invariants
///
/// The first `live` contexts are live, and the others idle.
#[derive(Default)]
pub(crate) struct Transfer {
    contexts: Table<Pin<KBox<RawCtx>>>,
    live: usize,
}

// SAFETY: A context may be used by any one thread at a time.
unsafe impl Send for Transfer {}

impl Transfer {
    /// Returns the send queue entries that it takes. Even a failure can leave contexts to release.
    ///
    /// # Safety
    ///
    /// No context may be live, and `layout` must have been cut for `qp`. The memory that `layout` was last cut from must stay allocated until
    /// [`Self::unmap`], and meanwhile be neither written nor, for a READ, read.
    #[inline(always)]
    pub(crate) unsafe fn init(
        &mut self,
        qp: &OwnedQp,
        layout: &TransferLayout,
        direction: Direction,
    ) -> Result<u32> {
        let (mut wrs, mut first) = (0u32, 0);
        for &(region, pieces) in &layout.parts {
            if self.contexts.len() == self.live {
                self.contexts
                    .push(KBox::pin(RawCtx::new(), GFP_KERNEL)?, GFP_KERNEL)?;
            }
            let mut remote = Remote::new(direction, region.addr, region.key);
            remote.force_mr = qp.force_mr;
            let (context, port) = (&self.contexts[self.live], qp.domain.port);
            let own = first..first + pieces;
            first = own.end;
            let entries = if let Some(bvecs) = layout.bvecs.get(own.clone()) {
                // SAFETY: The pages stay allocated, as the caller promises.
                let bvecs = unsafe { Bvecs::from_slice(bvecs, 0, region.len)? };
                // SAFETY: The context is idle and pinned, and the caller leaves the pages to the device.
                unsafe { context.init_bvec(qp.as_qp(), port, bvecs, remote)? }
            } else {
                let ranges = layout.ranges.get(own).ok_or(EINVAL)?;
                // SAFETY: The same. They are mapped for as long as the memory and the QP exist.
                unsafe { context.init_mapped(qp.as_qp(), port, ranges, remote)? }
            };
            wrs = wrs.saturating_add(entries);
            self.live += 1;
        }
        Ok(wrs)
    }

    /// Puts the requests in front of `next`, and returns the first. If `next` is null, the last
    /// request is signalled for `cqe`.
    ///
    /// # Safety
    ///
    /// Call once, and post the chain. If that fails, the MRs must never be used again.
    #[inline(always)]
    pub(crate) unsafe fn arm(
        &mut self,
        cqe: *mut ib_cqe,
        mut next: *mut ib_send_wr,
    ) -> *mut ib_send_wr {
        for context in self.contexts[..self.live].iter().rev() {
            // SAFETY: The context was never posted, and the caller makes the posting certain.
            let first = unsafe { context.arm(Posting::Certain, cqe, next) };
            next = first.map_or(next, |first| first.as_ptr());
        }
        next
    }

    /// Reports a refused post, as a context's if this took part in it.
    pub(crate) fn post_failed(&self, qp: &Qp, error: Error) {
        match self.contexts[..self.live].first() {
            Some(context) => _ = RawCtx::post_failed(&**context, qp, error),
            None => failures::in_request(qp, During::Post, error),
        }
    }

    /// # Safety
    ///
    /// `qp` must be that of [`Self::init`]. The transfer must be unposted or over, or the QP
    /// drained for good. Call at most once for each transfer.
    #[inline(always)]
    pub(crate) unsafe fn release_mrs(&mut self, qp: &OwnedQp) {
        for context in &self.contexts[..self.live] {
            // SAFETY: The QP is the context's, and done with the MRs, as the caller promises.
            unsafe { context.release_mrs(qp.as_qp()) };
        }
    }

    /// # Safety
    ///
    /// The MRs must be released, and the device alive but unable to reach the memory.
    #[inline(always)]
    pub(crate) unsafe fn unmap(&mut self) {
        for context in &self.contexts[..core::mem::take(&mut self.live)] {
            // SAFETY: The device is alive and done with it, as the caller promises.
            unsafe { context.unmap() };
        }
    }
}
