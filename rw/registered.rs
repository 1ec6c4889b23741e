// SPDX-License-Identifier: GPL-2.0

//! The strategy with MRs: each window of the transfer is registered, and moved as one SGE.

use super::{
    block::{Block, Spare},
    mapping::Mapping,
    segment::{Merged, Source, Window},
    state::{Kind, State},
    step::{Posting, Step},
    Job,
};
use crate::{
    bindings::{self, ib_send_wr},
    mr_pool::{MrLease, MrLeases, MrPool},
    prelude::*,
    stats::Strategy,
    verbs::{Device, Direction, Mr, MrScratch, Qp, StagedRange},
};
use core::{mem::ManuallyDrop, num::NonZeroU32, ptr::NonNull, slice};

static_assert!(super::plan::MAX_MR_DEPTH as usize == MrScratch::DEPTH);

/// The head of a context that uses MRs.
///
/// # Invariants
///
/// `steps` has the context's `nr_ops` steps, in one of `blocks`, which the context owns. The
/// first `leased` of them each hold a lease from the QP's `sig_mrs` if `integrity` is set, and
/// from its `rdma_mrs` if not.
#[repr(C)]
pub(super) struct Registered {
    /// First, where C finds `reg`.
    steps: *mut Step,
    leased: u32,
    pub(super) direction: Direction,
    blocks: [*mut c_void; 2],
    /// The list of protection information.
    pub(super) protection: Mapping,
    integrity: bool,
    /// Whether these MRs also serve WRITEs, which leave them valid.
    forced: bool,
}

/// Leases MRs, at most `max_mrs`, loads the runs into them, and passes them to `build`.
///
/// Fails with `EAGAIN` if the pool is short of MRs now, and with `E2BIG` if it always will be.
#[inline(always)]
pub(super) fn load<'a, S: Source>(
    job: &Job<'a>,
    runs: &Merged<S>,
    max_mrs: usize,
    build: impl FnOnce(MrLeases<'a>) -> Result<u32>,
) -> Result<u32> {
    let depth = NonZeroU32::new(job.mr_depth()).ok_or(EOPNOTSUPP)?;
    let pool = MrPool::rdma(job.qp);
    let Some(first) = pool.take() else {
        return Err(shortage(pool, 0, runs.clone(), depth, false));
    };
    // Most transfers take one MR. For them, `build` is compiled without its loop.
    let rest = load_by_entries(&first, runs.clone(), depth)?;
    if rest.as_ref().is_some_and(|rest| rest.peek().is_none()) {
        return build(first.into());
    }
    build(load_more(first, (runs.clone(), rest), depth, max_mrs)?)
}

/// Returns the runs that are left, or `None` if the MR turns out to count pages.
#[inline(always)]
fn load_by_entries<S: Source>(
    mr: &Mr,
    mut runs: Merged<S>,
    depth: NonZeroU32,
) -> Result<Option<Merged<S>>> {
    let mut staged = MrScratch::lock();
    let window = runs.window_by_entries(staged.entries(depth.get() as usize), StagedRange::set)?;
    Ok(map(mr, &mut staged, window).is_ok().then_some(runs))
}

/// Goes on after [`load_by_entries`] of `runs` into `first` has given `rest`.
#[inline(never)]
fn load_more<S: Source>(
    first: MrLease<'_>,
    (mut runs, mut rest): (Merged<S>, Option<Merged<S>>),
    depth: NonZeroU32,
    max_mrs: usize,
) -> Result<MrLeases<'_>> {
    let (pool, mut leases) = (first.pool(), MrLeases::from(first));
    loop {
        let by_pages = rest.is_none();
        if let Some(rest) = rest.take() {
            runs = rest;
        } else {
            let mut staged = MrScratch::lock();
            let slots = staged.entries(depth.get() as usize);
            let window = runs.window_by_pages(slots, StagedRange::set)?;
            map(leases.last().ok_or(EINVAL)?, &mut staged, window)?;
        }
        if runs.peek().is_none() {
            return Ok(leases);
        }
        let taken = leases.len();
        if taken >= max_mrs {
            return Err(E2BIG);
        }
        let Some(mr) = leases.add() else {
            return Err(shortage(pool, taken, runs, depth, by_pages));
        };
        if !by_pages {
            rest = load_by_entries(mr, runs.clone(), depth)?;
        }
    }
}

/// Fails unless the MR takes the whole window.
#[inline(always)]
fn map(mr: &Mr, staged: &mut MrScratch, window: Window) -> Result {
    // SAFETY: The runs are mapped. A pooled MR's key is in use by no request, and if it is still
    // valid it is of no use to a peer.
    let entries = unsafe { mr.map(staged, window.entries)? };
    if entries != window.entries || mr.length() != u64::from(window.bytes) {
        return Err(EINVAL);
    }
    Ok(())
}

/// Tells "later" from "never".
#[cold]
#[inline(never)]
fn shortage<S: Source>(
    pool: MrPool<'_>,
    taken: usize,
    rest: Merged<S>,
    depth: NonZeroU32,
    by_pages: bool,
) -> Error {
    match rest.count_windows(depth, by_pages) {
        Ok(more) if taken + more > pool.capacity() => E2BIG,
        Ok(_) => EAGAIN,
        Err(malformed) => malformed,
    }
}

/// Memory for the steps. Getting it is the last thing that can fail.
pub(super) struct Room {
    steps: *mut Step,
    capacity: usize,
    block: Option<Block>,
}

impl Room {
    #[inline(always)]
    pub(super) fn new(steps: usize, spare: &Spare) -> Result<Self> {
        // There are far fewer steps than would wrap: one for each leased MR.
        let bytes = steps.wrapping_mul(size_of::<Step>());
        let block = (bytes > spare.bytes)
            .then(|| Block::new(bytes))
            .transpose()?;
        Ok(Self {
            steps: block.as_ref().map_or(spare.start.cast(), Block::as_ptr),
            capacity: steps,
            block,
        })
    }
}

/// Builds a step for each MR and makes the context live. Returns how many send queue entries any
/// post of it can take.
///
/// `protection` is `Some` for a signature context, with the bytes of its one MR that do not
/// cross the wire.
///
/// # Safety
///
/// `room` must have been made for `leases` and `spare`. The leases must come from the pool that
/// `protection` implies, and hold at most `MAX_BYTES` in all.
#[inline(always)]
pub(super) unsafe fn link(
    job: &Job<'_>,
    mut leases: MrLeases<'_>,
    room: Room,
    spare: Spare,
    protection: Option<(Mapping, u32)>,
) -> u32 {
    let (registration, hidden) = match protection {
        Some((_, hidden)) => (bindings::IB_WR_REG_MR_INTEGRITY, hidden),
        None => (bindings::IB_WR_REG_MR, 0),
    };
    let (mut count, mut wrs, mut done) = (0u32, 0u32, 0u32);
    while let Some(mr) = leases.pop() {
        debug_assert!((count as usize) < room.capacity);
        let len = (mr.length() as u32).wrapping_sub(hidden);
        // SAFETY: There is room for a step for each lease.
        let most = unsafe {
            Step::init(
                room.steps.add(count as usize),
                job,
                mr,
                registration,
                done,
                len,
            )
        };
        (count, wrs, done) = (
            count.wrapping_add(1),
            wrs.wrapping_add(most),
            done.wrapping_add(len),
        );
    }

    // INVARIANT: Each step took a lease over.
    let head = Registered {
        steps: room.steps,
        leased: count,
        direction: job.request.direction,
        blocks: [Block::into_raw(room.block), Block::into_raw(spare.block)],
        protection: protection.map_or(Mapping::NONE, |(mapping, _)| mapping),
        integrity: protection.is_some(),
        forced: job.request.force_mr,
    };
    // SAFETY: The job has the context to itself.
    unsafe {
        (&raw mut (*job.state).head.registered).write(ManuallyDrop::new(head));
        (*job.state).kind = Kind::Registered;
        (*job.state).nr_ops = count;
    }
    if protection.is_some() {
        Strategy::Signature.count(done);
    } else {
        Strategy::Mr.count(done);
    }
    wrs
}

impl Registered {
    /// # Safety
    ///
    /// `state` must be a context of [`Kind::Registered`] that nothing else uses during `'a`.
    #[inline(always)]
    pub(super) unsafe fn of<'a>(state: *mut State) -> &'a mut Self {
        // SAFETY: By the invariant of that kind.
        unsafe { &mut (*state).head.registered }
    }

    #[inline(always)]
    fn steps(&mut self) -> &mut [Step] {
        // SAFETY: By the type invariant.
        unsafe { slice::from_raw_parts_mut(self.steps, self.leased as usize) }
    }

    /// Readies the MRs for a post, ends the chain, and returns its first request. `None` once
    /// the MRs are released.
    #[inline(never)]
    pub(super) fn arm(
        &mut self,
        posting: Posting,
        cqe: *mut bindings::ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        let forced = self.forced;
        let (last, others) = self.steps().split_last_mut()?;
        super::work_request::end_chain(last.transfer(), cqe, next);
        let mut first = last.arm(posting, forced);
        for step in others.iter_mut().rev() {
            step.transfer().next = first;
            first = step.arm(posting, forced);
        }
        NonNull::new(first)
    }

    /// How the context moves its bytes, and how many.
    pub(super) fn describe(&mut self) -> ((Strategy, Direction), u32) {
        let strategy = if self.integrity {
            Strategy::Signature
        } else {
            Strategy::Mr
        };
        let how = (strategy, self.direction);
        (how, self.steps().iter().map(Step::len).sum())
    }

    /// Fires the events of the chain that [`Self::arm`] made, and returns its length.
    pub(super) fn trace_steps(&mut self) -> u32 {
        self.steps().iter().map(Step::trace).sum()
    }

    /// After a [`Posting::Certain`] that stopped at `rejected`, takes back what did not happen.
    #[cold]
    pub(super) fn disarm_from(&mut self, rejected: *const ib_send_wr) {
        let mut steps = self
            .steps()
            .iter_mut()
            .skip_while(|step| !step.has(rejected));
        if let Some(step) = steps.next() {
            step.disarm(Some(rejected));
        }
        steps.for_each(|step| step.disarm(None));
    }

    /// # Safety
    ///
    /// `qp` must be the context's, and the device must be done with the requests.
    #[inline]
    pub(super) unsafe fn release_mrs(&mut self, qp: &Qp) {
        let pool = if self.integrity {
            MrPool::integrity(qp)
        } else {
            MrPool::rdma(qp)
        };
        // SAFETY: The steps hold leases from this pool, and the next line forgets them.
        unsafe { pool.put_all(self.steps().iter().map(Step::mr)) };
        self.leased = 0;
    }

    /// # Safety
    ///
    /// `device` must be the context's and done with its memory. Nothing may use the context
    /// afterwards.
    #[inline]
    pub(super) unsafe fn free(&mut self, device: &Device) {
        // SAFETY: The context owns the mapping and the blocks.
        unsafe {
            if self.integrity {
                self.protection.undo(device, self.direction);
            }
            self.blocks.into_iter().for_each(|block| Block::free(block));
        }
    }
}
