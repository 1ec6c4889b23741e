// SPDX-License-Identifier: GPL-2.0

//! READs and WRITEs: contexts of [`crate::rw`], with what a C caller merely promises to keep.

use super::{limits::Cost, queues::Queues, region::Region};
use crate::{
    bindings::{self, bio_vec, ib_cqe, ib_send_wr},
    prelude::*,
    rw::{Bvecs, Posting, RawCtx, Request},
    sys::alloc::Table,
    verbs::{Device, Direction},
};
use kernel::page::PAGE_SIZE;

/// Counts the MRs that chunks of buffers fill: one more at the depth, and at each hole.
pub(super) struct MrCount {
    depth: u32,
    /// Pages that the last MR can still take.
    room: u32,
    pub(super) total: u32,
}

impl MrCount {
    pub(super) fn new(depth: u32) -> Self {
        Self {
            depth: depth.max(1),
            room: 0,
            total: 0,
        }
    }

    pub(super) fn add(&mut self, chunk: &[u8]) {
        let bytes = chunk.as_ptr_range();
        if self.room == 0 || bytes.start.addr() % PAGE_SIZE != 0 {
            (self.total, self.room) = (self.total + 1, self.depth);
        }
        self.room = if bytes.end.addr() % PAGE_SIZE == 0 {
            self.room - 1
        } else {
            0
        };
    }
}

/// The part of a transfer that goes to or comes from one region.
struct Part {
    /// With the part's length.
    region: Region,
    bvecs: usize,
}

/// Memory that is cut up for its regions. One layout serves all of a connection's transfers.
#[derive(Default)]
pub(super) struct Layout {
    bvecs: Table<bio_vec>,
    parts: Table<Part>,
}

// SAFETY: The bvecs only name pages.
unsafe impl Send for Layout {}

impl Layout {
    /// Fills the regions in turn with `chunks`, and returns what that takes: the most send queue
    /// entries, and the MRs that it cannot do without.
    pub(super) fn cut<'a>(
        &mut self,
        queues: &Queues,
        mut chunks: impl Iterator<Item = &'a [u8]>,
        regions: &[Region],
        direction: Direction,
    ) -> Result<Cost> {
        self.bvecs.clear();
        self.parts.clear();
        let (limits, mut total) = (&queues.limits, Cost::default());
        let mut chunk = chunks.next().ok_or(EINVAL)?;
        for &region in regions.iter().filter(|region| region.len > 0) {
            let (first, mut left) = (self.bvecs.len(), region.len as usize);
            let mut mrs = MrCount::new(limits.mr_depth);
            while left > 0 && !chunk.is_empty() {
                let (now, rest) = chunk.split_at(left.min(chunk.len()));
                push(&mut self.bvecs, bvec(now))?;
                mrs.add(now);
                left -= now.len();
                chunk = if rest.is_empty() {
                    chunks.next().unwrap_or_default()
                } else {
                    rest
                };
            }
            let (bvecs, len) = (self.bvecs.len() - first, region.len - left as u32);
            let region = Region { len, ..region };
            push(&mut self.parts, Part { region, bvecs })?;
            let cost = limits.cost_of(bvecs as u32, mrs.total, direction, queues.force_mr);
            total.wrs = total.wrs.saturating_add(cost.wrs);
            total.mrs = total.mrs.saturating_add(cost.mrs);
            if chunk.is_empty() {
                let read = direction == Direction::Read;
                total.mrs *= u32::from(limits.policy(queues.force_mr).requires_mr(read));
                return Ok(total);
            }
        }
        Err(EMSGSIZE)
    }

    /// Each takes at least one send queue entry.
    pub(super) fn parts(&self) -> usize {
        self.parts.len()
    }
}

/// Like `Vec::push`, without a call while there is room.
#[inline(always)]
fn push<T>(table: &mut Table<T>, value: T) -> Result {
    table
        .push_within_capacity(value)
        .or_else(|full| Ok(table.push(full.0, GFP_KERNEL)?))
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
pub(super) struct Transfer {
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
    pub(super) unsafe fn init(
        &mut self,
        queues: &Queues,
        layout: &Layout,
        direction: Direction,
    ) -> Result<u32> {
        let (mut wrs, mut rest) = (0u32, layout.bvecs.as_slice());
        for Part { region, bvecs } in &layout.parts {
            if self.contexts.len() == self.live {
                self.contexts
                    .push(KBox::pin(RawCtx::new(), GFP_KERNEL)?, GFP_KERNEL)?;
            }
            let mut request = Request::new(direction, region.addr, region.key);
            request.force_mr = queues.force_mr;
            let own;
            (own, rest) = rest.split_at(*bvecs);
            // SAFETY: The pages stay allocated, as the caller promises.
            let own = unsafe { Bvecs::from_slice(own, 0, region.len)? };
            let (context, port) = (&self.contexts[self.live], queues.domain.port);
            // SAFETY: The context is idle and pinned, and the caller leaves the pages to the device.
            let entries = unsafe { context.init_bvec(queues.qp(), port, own, request)? };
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
    pub(super) unsafe fn arm(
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
    pub(super) fn post_failed(&self, error: Error) {
        if let Some(context) = self.contexts[..self.live].first() {
            RawCtx::post_failed(&**context, error);
        }
    }

    /// # Safety
    ///
    /// `queues` must be those of [`Self::init`]. The transfer must be unposted or over, or the QP
    /// drained for good. Call at most once for each transfer.
    #[inline(always)]
    pub(super) unsafe fn release_mrs(&mut self, queues: &Queues) {
        for context in &self.contexts[..self.live] {
            // SAFETY: The QP is the context's, and done with the MRs, as the caller promises.
            unsafe { context.release_mrs(queues.qp()) };
        }
    }

    /// # Safety
    ///
    /// The MRs must be released, and `device`, which is the QP's, unable to reach the memory.
    #[inline(always)]
    pub(super) unsafe fn unmap(&mut self, device: &Device) {
        for context in &self.contexts[..core::mem::take(&mut self.live)] {
            // SAFETY: The device is the context's, and done with it, as the caller promises.
            unsafe { context.unmap(device) };
        }
    }
}
