// SPDX-License-Identifier: GPL-2.0

//! READs and WRITEs: what they cost, and the contexts of [`crate::rw`] that carry them out.

use super::qp::OwnedQp;
use crate::{
    bindings::{self, bio_vec, ib_cqe, ib_send_wr},
    conn::{batch::Region, config::Limits},
    prelude::*,
    rw::{Bvecs, Posting, RawCtx, Remote, WRS_PER_MR},
    sys::alloc::Table,
    verbs::{Direction, Qp},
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
}

/// Memory that is cut up for its regions. One layout serves all of a connection's transfers.
#[derive(Default)]
pub(crate) struct TransferLayout {
    bvecs: Table<bio_vec>,
    /// Each region, cut to the length that is used, with the number of its bvecs. Each takes at
    /// least one send queue entry.
    pub(crate) parts: Table<(Region, usize)>,
}

// SAFETY: The bvecs only name pages.
unsafe impl Send for TransferLayout {}

impl TransferLayout {
    /// Fills the regions in turn with `chunks`, and returns what that takes: the most send queue
    /// entries, and the MRs that it cannot do without.
    pub(crate) fn cut<'a>(
        &mut self,
        qp: &OwnedQp,
        mut chunks: impl Iterator<Item = &'a [u8]>,
        regions: &[Region],
        direction: Direction,
    ) -> Result<Cost> {
        self.bvecs.clear();
        self.parts.clear();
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
            let (bvecs, len) = (self.bvecs.len() - first, region.len - left as u32);
            let region = Region { len, ..region };
            self.parts.push((region, bvecs), GFP_KERNEL)?;
            let cost = limits.cost_of(bvecs as u32, mrs.total, direction, qp.force_mr);
            total.wrs = total.wrs.saturating_add(cost.wrs);
            total.mrs = total.mrs.saturating_add(cost.mrs);
            if chunk.is_empty() {
                let read = direction == Direction::Read;
                total.mrs *= u32::from(limits.policy(qp.force_mr).requires_mr(read));
                return Ok(total);
            }
        }
        Err(EMSGSIZE)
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
    /// No context may be live. The memory that `layout` was last cut from must stay allocated until
    /// [`Self::unmap`], and meanwhile be neither written nor, for a READ, read.
    #[inline(always)]
    pub(crate) unsafe fn init(
        &mut self,
        qp: &OwnedQp,
        layout: &TransferLayout,
        direction: Direction,
    ) -> Result<u32> {
        let (mut wrs, mut rest) = (0u32, layout.bvecs.as_slice());
        for (region, bvecs) in &layout.parts {
            if self.contexts.len() == self.live {
                self.contexts
                    .push(KBox::pin(RawCtx::new(), GFP_KERNEL)?, GFP_KERNEL)?;
            }
            let mut remote = Remote::new(direction, region.addr, region.key);
            remote.force_mr = qp.force_mr;
            let own;
            (own, rest) = rest.split_at(*bvecs);
            // SAFETY: The pages stay allocated, as the caller promises.
            let own = unsafe { Bvecs::from_slice(own, 0, region.len)? };
            let (context, port) = (&self.contexts[self.live], qp.domain.port);
            // SAFETY: The context is idle and pinned, and the caller leaves the pages to the device.
            let entries = unsafe { context.init_bvec(qp.as_qp(), port, own, remote)? };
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

    /// Counts a refused post, if this took part in it.
    pub(crate) fn post_failed(&self, qp: &Qp, error: Error) {
        if let Some(context) = self.contexts[..self.live].first() {
            RawCtx::post_failed(&**context, qp, error);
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
