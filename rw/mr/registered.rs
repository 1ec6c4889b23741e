// SPDX-License-Identifier: GPL-2.0

//! The strategies with MRs: each part of the transfer is registered, and moved as one SGE.

use super::step::Step;
use crate::{
    bindings::{self, ib_send_wr, scatterlist},
    mr_pool::{keys::Posting, registry, Capacity, MappedList, MrLeases, MrPool},
    observe::stats::Strategy,
    prelude::*,
    rw::{direct::Ends, mapping::Mapping, plan::Plan, sg_table::SgTable},
    sys::Block,
    verbs::{wr::Refusal, Qp},
};
use core::{
    ops::Range,
    ptr::{self, NonNull},
    slice,
};

/// A step for each MR.
///
/// # Invariants
///
/// The first `leased` steps are initialised, and hold leases from the QP's `sig_mrs` if `integrity` is
/// set, and from its `rdma_mrs` if not. `_block` or the context's mapping keeps their memory.
#[repr(C)]
pub(in crate::rw) struct Registered {
    /// First, where C finds `reg`.
    steps: NonNull<Step>,
    _block: Option<Block>,
    leased: u32,
    integrity: bool,
    /// Whether these MRs also serve WRITEs, which leave them valid.
    forced: bool,
    reload: Option<Reload>,
    /// The protection information of a signature context.
    pub(in crate::rw) protection: Option<Mapping>,
}

/// For a device that consumes an MR's page list, which has to be loaded again for each post.
///
/// # Invariants
///
/// `head` starts `ranges` mapped entries, which the context's mapping keeps.
struct Reload {
    head: *mut scatterlist,
    ranges: u32,
    depth: u32,
    lists: PageLists,
}

#[derive(Clone, Copy, PartialEq)]
enum PageLists {
    Fresh,
    Consumed,
    /// After a post that was cut short behind a REG_MR, the device may still be reading them.
    Busy,
}

impl Registered {
    /// Loads the table into at most `max_mrs` MRs, which is `usize::MAX` unless the transfer can do
    /// without them. Sleeps.
    ///
    /// Fails with `EAGAIN` if the pool is short of MRs now, and with `E2BIG` if it always will be.
    ///
    /// # Safety
    ///
    /// The table's mapping must be kept as long as the result is.
    #[inline(always)]
    pub(in crate::rw) unsafe fn load(
        plan: &Plan<'_>,
        table: &mut SgTable,
        max_mrs: usize,
    ) -> Result<Self> {
        let (device, depth) = (plan.device(), plan.mr_depth());
        let capacity = match depth {
            0 => return Err(EOPNOTSUPP),
            _ if device.counts_mr_entries() => Capacity::entries(depth),
            _ => Capacity::pages(depth),
        };
        let pool = MrPool::rdma(plan.qp);
        let (mut leases, mut rest) = (MrLeases::new(pool), table.cursor());
        loop {
            let taken = leases.len();
            let Some(mr) = leases.add() else {
                replenish(pool, taken, &rest, capacity, max_mrs)?;
                continue;
            };
            // SAFETY: No request names a pooled MR's key, and if that is still valid it is of no
            // use to a peer.
            unsafe { rest.load_keeping_key(mr, capacity)? };
            if rest.is_empty() {
                break;
            }
            if leases.len() >= max_mrs {
                return Err(E2BIG);
            }
        }

        // SAFETY: The leases are from the plain pool, and our caller keeps the mapping.
        let mut this = unsafe { Self::new(plan, table, leases, None)? };
        if device.consumes_page_lists() {
            // INVARIANT: By this function's contract.
            this.reload = Some(Reload {
                head: table.head(),
                ranges: table.ranges().len() as u32,
                depth,
                lists: PageLists::Fresh,
            });
        }
        Ok(this)
    }

    /// Builds a step for each loaded MR. Sleeps.
    ///
    /// `wire_bytes` is what the one MR of a signature context moves.
    ///
    /// # Safety
    ///
    /// The leases must be from the pool that `wire_bytes` implies. The table's mapping must
    /// be kept as long as the result is, and [`SgTable::storage`] be used for nothing else.
    #[inline(always)]
    pub(in crate::rw) unsafe fn new(
        plan: &Plan<'_>,
        table: &SgTable,
        mut leases: MrLeases<'_>,
        wire_bytes: Option<u32>,
    ) -> Result<Self> {
        let registration = match wire_bytes {
            Some(_) => bindings::IB_WR_REG_MR_INTEGRITY,
            None => bindings::IB_WR_REG_MR,
        };
        // There are too few MRs for this to wrap.
        let (start, block) = table.storage(leases.len().wrapping_mul(size_of::<Step>()))?;
        let (steps, mut leased, mut offset) = (start.cast::<Step>(), 0u32, 0u32);
        while let Some(mr) = leases.pop() {
            let len = wire_bytes.unwrap_or(mr.length() as u32);
            let slot = steps.as_ptr().wrapping_add(leased as usize);
            // SAFETY: The storage has room for a step for each lease, and does not move.
            unsafe { Step::init(slot, plan, mr, registration, (offset, len)) };
            (leased, offset) = (leased.wrapping_add(1), offset.wrapping_add(len));
        }
        // INVARIANT: Each step took a lease over.
        Ok(Self {
            steps,
            _block: block,
            leased,
            integrity: wire_bytes.is_some(),
            forced: plan.remote.force_mr,
            reload: None,
            protection: None,
        })
    }

    pub(in crate::rw) fn len(&self) -> u32 {
        self.leased
    }

    pub(in crate::rw) fn strategy(&self) -> Strategy {
        match self.integrity {
            true => Strategy::Signature,
            false => Strategy::Mr,
        }
    }

    fn steps(&mut self) -> &mut [Step] {
        // SAFETY: By the type invariant.
        unsafe { slice::from_raw_parts_mut(self.steps.as_ptr(), self.leased as usize) }
    }

    /// Where the work requests are, to recognise one without touching the context.
    #[inline]
    pub(in crate::rw) fn addresses(&self) -> Range<usize> {
        let steps = self.steps.as_ptr();
        steps.addr()..steps.wrapping_add(self.leased as usize).addr()
    }

    /// Readies the MRs for a post, and links their work requests. `None` if the MRs are released, or
    /// cannot be posted again.
    ///
    /// # Safety
    ///
    /// The QP must still exist. No earlier post may still be running, unless [`Self::disarm`]
    /// was told of it.
    #[inline(always)]
    pub(in crate::rw) unsafe fn arm(&mut self, posting: Posting) -> Option<Ends<'_>> {
        if self.reload.is_some() {
            // SAFETY: No post is running, or `disarm` marked the lists as busy.
            unsafe { self.refresh_page_lists() }.ok()?;
        }
        let forced = self.forced;
        let (last, others) = self.steps().split_last_mut()?;
        let mut first = last.arm(posting, forced);
        for step in others.iter_mut().rev() {
            step.transfer.wr.next = first;
            first = step.arm(posting, forced);
        }
        Some((NonNull::new(first)?, &mut last.transfer.wr))
    }

    /// # Safety
    ///
    /// Unless the lists are marked as busy, no request that names the MRs may be queued.
    #[inline(never)]
    unsafe fn refresh_page_lists(&mut self) -> Result {
        let reload = self.reload.as_mut().ok_or(EINVAL)?;
        match reload.lists {
            PageLists::Busy => return Err(EBUSY),
            PageLists::Fresh => reload.lists = PageLists::Consumed,
            PageLists::Consumed => {
                // SAFETY: The entries are mapped by the invariant of `Reload`, and only this
                // context uses them.
                let mut rest = unsafe { MappedList::from_raw(reload.head, reload.ranges) };
                let capacity = Capacity::pages(reload.depth);
                for step in self.steps() {
                    // SAFETY: No request names the MR. This driver's call does not sleep.
                    if unsafe { rest.load_keeping_key(step.mr(), capacity)? } != step.len() {
                        return Err(EINVAL);
                    }
                }
            }
        }
        Ok(())
    }

    /// Fires the events of the chain that [`Self::arm`] made, and returns its length.
    pub(in crate::rw) fn trace(&mut self) -> u32 {
        self.steps().iter().map(Step::trace).sum()
    }

    /// After a [`Posting::Certain`] that stopped at `rejected`, takes back what did not happen.
    /// If that is none of these work requests, none is taken to have run.
    #[cold]
    pub(in crate::rw) fn disarm(&mut self, rejected: *const ib_send_wr) {
        let addresses = self.addresses();
        let complete = match addresses.contains(&rejected.addr()) {
            true => (rejected.addr() - addresses.start) / size_of::<Step>(),
            false => 0,
        };
        for step in self.steps().iter_mut().skip(complete) {
            step.disarm(rejected);
        }
        let none_registered = self
            .steps()
            .first()
            .is_some_and(|first| first.is_ahead_of_transfer(rejected));
        if let Some(reload) = self.reload.as_mut().filter(|_| !none_registered) {
            reload.lists = PageLists::Busy;
        }
    }

    /// # Safety
    ///
    /// `qp` must be the context's, and the device must be done with the work requests.
    #[inline]
    pub(in crate::rw) unsafe fn release(&mut self, qp: &Qp) {
        let pool = match self.integrity {
            true => MrPool::integrity(qp),
            false => MrPool::rdma(qp),
        };
        // SAFETY: The steps hold leases from this pool, and the next line forgets them.
        unsafe { pool.put_all(self.steps().iter().map(Step::lease)) };
        self.leased = 0;
    }
}

/// Has the pool grow by what `rest` takes, unless the transfer would then have over `max_mrs`.
#[cold]
#[inline(never)]
fn replenish(
    pool: MrPool<'_>,
    taken: usize,
    rest: &MappedList<'_>,
    capacity: Capacity,
    max_mrs: usize,
) -> Result {
    match rest.count(capacity)? {
        more if taken + more > max_mrs => Err(E2BIG),
        more if max_mrs == usize::MAX => registry::replenish(pool, taken, more),
        more => registry::replenish_optional(pool, taken, more),
    }
}

/// Posts the work requests at `own` one at a time, and then any that follow them, for a device
/// that would not say truly where it stopped. On failure, returns the first that it refused.
///
/// # Safety
///
/// As for [`Qp::post_send`]. Those at `own` must be the caller's to change, come first, and
/// be unsignalled unless they are last.
#[cold]
#[inline(never)]
pub(in crate::rw) unsafe fn post_singly(
    qp: &Qp,
    mut wr: *mut ib_send_wr,
    own: Range<usize>,
) -> Result<(), Refusal> {
    loop {
        let next = match own.contains(&wr.addr()) {
            // SAFETY: It is the caller's, and the device has not seen it yet.
            true => unsafe { ptr::replace(&raw mut (*wr).next, ptr::null_mut()) },
            false => ptr::null_mut(),
        };
        // SAFETY: It is a part of the caller's chain.
        let posted = unsafe { qp.post_send(wr) };
        if !next.is_null() {
            // SAFETY: Nothing that could complete, and so free it, has been posted.
            unsafe { (*wr).next = next };
        }
        match posted {
            Ok(()) if !next.is_null() => wr = next,
            _ => return posted,
        }
    }
}
