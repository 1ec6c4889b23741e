// SPDX-License-Identifier: GPL-2.0

//! The strategies without an MR: SGEs under the PD's own key, cut into as many requests as the
//! QP's limit calls for.

use super::{
    block::{Block, Spare},
    segment::{Merged, Segment, Source},
    state::{Kind, State, INLINE_SGES},
    work_request, Job,
};
use crate::{
    bindings::{ib_rdma_wr, ib_sge},
    prelude::*,
    stats::Strategy,
};
use core::{mem::MaybeUninit, ptr, slice};

static_assert!(INLINE_SGES == 2);

/// A transfer's SGEs, in the context itself if they are few, and otherwise in a block.
///
/// # Invariants
///
/// `sges` has `len` initialised SGEs, at least one, whose lengths add up to a `u32`. They start
/// `spare.block` if there is one, and are the context's `slots` if not.
pub(super) struct SgeList {
    sges: *mut ib_sge,
    len: usize,
    spare: Spare,
}

impl SgeList {
    /// Gathers the runs. If more than `inline` of them need a block, `spare_bytes` says how much
    /// more it needs for a number of SGEs.
    #[inline(always)]
    pub(super) fn collect<S: Source>(
        job: &Job<'_>,
        runs: &mut Merged<S>,
        max_len: u32,
        inline: usize,
        spare_bytes: impl FnOnce(usize) -> usize,
    ) -> Result<Self> {
        let lkey = job.qp.local_dma_lkey();

        let store = move |slot: &mut MaybeUninit<ib_sge>, addr, length| {
            slot.write(ib_sge { addr, length, lkey });
        };
        // SAFETY: The job has the context to itself.
        let (slots, vacant) = unsafe {
            let slots = (&raw mut (*job.state).slots.sges).cast::<ib_sge>();
            (
                slots,
                slice::from_raw_parts_mut(slots.cast(), inline.min(INLINE_SGES)),
            )
        };
        let mut len = runs.fill(vacant, max_len, store)?;
        if runs.peek().is_none() {
            // INVARIANT: `Merged` yields at least one run, and bounds their sum.
            return Ok(Self {
                sges: slots,
                len,
                spare: Spare::NONE,
            });
        }

        // No size wraps, since a source has at most `MAX_ENTRIES` ranges.
        let capacity = len.wrapping_add(runs.remaining());
        let (sge_bytes, spare_bytes) = (
            capacity.wrapping_mul(size_of::<ib_sge>()),
            spare_bytes(capacity),
        );
        let block = Block::new(sge_bytes.wrapping_add(spare_bytes))?;
        let sges = block.as_ptr::<ib_sge>();
        // SAFETY: The block is ours, and holds `capacity` SGEs, of which `len` are in `slots`.
        let vacant = unsafe {
            sges.write(slots.read());
            if len > 1 {
                sges.add(1).write(slots.add(1).read());
            }
            slice::from_raw_parts_mut(
                sges.add(len).cast::<MaybeUninit<ib_sge>>(),
                capacity.wrapping_sub(len),
            )
        };
        len = len.wrapping_add(runs.fill_many(vacant, max_len, store)?);
        // INVARIANT: As above, and they start the block.
        Ok(Self {
            sges,
            len,
            spare: Spare {
                start: sges.wrapping_add(capacity).cast(),
                bytes: spare_bytes,
                block: Some(block),
            },
        })
    }

    /// Gathers the runs, with room for their requests.
    #[inline(always)]
    pub(super) fn for_requests<S: Source>(
        job: &Job<'_>,
        runs: &mut Merged<S>,
        max_len: u32,
    ) -> Result<Self> {
        let max_sge = job.max_sge.get() as usize;
        // The first request is in the context.
        let spare_bytes = |sges: usize| {
            (sges.wrapping_sub(1) as u32 / job.max_sge) as usize * size_of::<ib_rdma_wr>()
        };
        Self::collect(job, runs, max_len, max_sge, spare_bytes)
    }

    /// The SGEs. They stay in place when the list moves, and after [`link`] consumes it.
    #[inline(always)]
    pub(super) fn as_raw(&self) -> *mut [ib_sge] {
        ptr::slice_from_raw_parts_mut(self.sges, self.len)
    }

    #[inline(always)]
    pub(super) fn into_spare(self) -> Spare {
        self.spare
    }
}

/// Makes the context live with one request for one range.
#[inline(always)]
pub(super) fn single(job: &Job<'_>, run: Segment) {
    // SAFETY: The job has the context to itself, and a QP with a job takes one SGE.
    unsafe {
        let sges = (&raw mut (*job.state).slots.sges).cast::<ib_sge>();
        sges.write(ib_sge {
            addr: run.address,
            length: run.len.get(),
            lkey: job.qp.local_dma_lkey(),
        });
        // INVARIANT: Just written, to the context's slots.
        link(
            job,
            SgeList {
                sges,
                len: 1,
                spare: Spare::NONE,
            },
        );
    }
}

/// Builds the requests and makes the context live. Returns their number.
///
/// # Safety
///
/// `list` must come from [`SgeList::for_requests`] for this job.
#[inline(always)]
pub(super) unsafe fn link(job: &Job<'_>, list: SgeList) -> u32 {
    // SAFETY: By the invariant of `SgeList`.
    let sges = unsafe { &*list.as_raw() };
    let state = job.state;
    // SAFETY: The job has the context to itself.
    let first = unsafe { &raw mut (*state).head.wr }.cast::<ib_rdma_wr>();

    if list.spare.block.is_none() {
        // SAFETY: As above. An inline list is within the QP's limit.
        unsafe {
            first.write(work_request::transfer(job.request, 0, list.sges, list.len));
            (*state).kind = Kind::Inline;
            (*state).nr_ops = 1;
        }
        match sges {
            [first, second] => Strategy::Multi.count(first.length.wrapping_add(second.length)),
            [only, ..] => Strategy::Single.count(only.length),
            [] => (),
        }
        return 1;
    }

    let max_sge = job.max_sge.get();
    let (mut count, mut done, mut room) = (0u32, 0u32, 0u32);
    let (mut last, mut wr, mut vacant) = (first, first, list.spare.start.cast::<ib_rdma_wr>());
    for sge in sges {
        if room == 0 {
            let sg_list = list.sges.with_addr(ptr::from_ref(sge).addr());
            let mut request = work_request::transfer(job.request, done, sg_list, max_sge as usize);
            // The last link is set when the chain is asked for.
            request.wr.next = vacant.cast();
            // SAFETY: `for_requests` left room for a request for each `max_sge` after the first.
            unsafe { wr.write(request) };
            (last, wr, vacant) = (wr, vacant, vacant.wrapping_add(1));
            (count, room) = (count.wrapping_add(1), max_sge);
        }
        (done, room) = (done.wrapping_add(sge.length), room.wrapping_sub(1));
    }
    // From here the first request's `sg_list` owns the block.
    Block::into_raw(list.spare.block);
    // SAFETY: The job has the context to itself, and the list is not empty, so `last` is written.
    unsafe {
        (*last).wr.num_sge = max_sge.wrapping_sub(room) as c_int;
        (*state).slots.last = last;
        (*state).kind = Kind::Spilled;
        (*state).nr_ops = count;
    }
    Strategy::Multi.count(done);
    count
}

/// Frees what [`link`] kept.
///
/// # Safety
///
/// `state` must be a context of [`Kind::Spilled`], whose requests are not used again.
#[inline(always)]
pub(super) unsafe fn free(state: *mut State) {
    // SAFETY: By the invariant of that kind.
    unsafe {
        Block::free(
            (*(&raw mut (*state).head.wr).cast::<ib_rdma_wr>())
                .wr
                .sg_list
                .cast(),
        )
    }
}
