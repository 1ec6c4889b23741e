// SPDX-License-Identifier: GPL-2.0

//! The strategies with MRs: each part of the transfer is registered, and moved as one SGE.

use super::{
    list::{List, Storage},
    mapping::Held,
    request::Checked,
    step::Step,
};
use crate::{
    bindings::{self, ib_cqe, ib_send_wr, scatterlist},
    mr_pool::{keys::Posting, registry, Capacity, MappedList, MrLeases, MrPool},
    prelude::*,
    sys::dma::Unmap,
    verbs::{wr::end_chain, Qp, Refusal},
};
use core::{ops::Range, ptr, slice};

/// A step for each MR.
///
/// # Invariants
///
/// The first `leased` steps in `storage` are initialised, and hold leases from the QP's `sig_mrs`
/// if `integrity` is set, and from its `rdma_mrs` if not.
#[repr(C)]
pub(super) struct Registered {
    /// First, where C finds `reg`.
    storage: Storage,
    leased: u32,
    integrity: bool,
    /// Whether these MRs also serve WRITEs, which leave them valid.
    forced: bool,
    reload: Option<Reload>,
    /// The protection information of a signature context.
    pub(super) protection: Held,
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
    /// Loads the list into at most `max_mrs` MRs. Sleeps.
    ///
    /// Fails with `EAGAIN` if the pool is short of MRs now, and with `E2BIG` if it always will be.
    ///
    /// # Safety
    ///
    /// If [`Self::needs_list`], the list's entries must be kept as long as the result is.
    #[inline(always)]
    pub(super) unsafe fn load(
        checked: &Checked<'_>,
        list: &mut List<'_>,
        max_mrs: usize,
    ) -> Result<Self> {
        let (device, depth) = (checked.port.device(), checked.mr_depth());
        let capacity = match depth {
            0 => return Err(EOPNOTSUPP),
            _ if device.counts_mr_entries() => Capacity::entries(depth),
            _ => Capacity::pages(depth),
        };
        let pool = MrPool::rdma(checked.qp);
        let (mut leases, mut rest) = (MrLeases::new(pool), list.cursor());
        loop {
            let taken = leases.len();
            let Some(mr) = leases.add() else {
                replenish(pool, taken, rest.peek(), capacity, max_mrs)?;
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

        // SAFETY: The leases are from the plain pool, and our caller keeps the list.
        let mut this = unsafe { Self::new(checked, list, leases, None)? };
        if device.consumes_page_lists() {
            // INVARIANT: By this function's contract.
            this.reload = Some(Reload {
                head: list.head(),
                ranges: list.ranges().len() as u32,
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
    /// The leases must be from the pool that `wire_bytes` implies. If [`Self::needs_list`], the
    /// list's block must be kept as long as the result is.
    #[inline(always)]
    pub(super) unsafe fn new(
        checked: &Checked<'_>,
        list: &List<'_>,
        mut leases: MrLeases<'_>,
        wire_bytes: Option<u32>,
    ) -> Result<Self> {
        let registration = match wire_bytes {
            Some(_) => bindings::IB_WR_REG_MR_INTEGRITY,
            None => bindings::IB_WR_REG_MR,
        };
        // There are too few MRs for this to wrap.
        let storage = list.storage(leases.len().wrapping_mul(size_of::<Step>()))?;
        let (steps, mut leased, mut offset) = (storage.as_ptr::<Step>(), 0u32, 0u32);
        while let Some(mr) = leases.pop() {
            let len = wire_bytes.unwrap_or(mr.length() as u32);
            // SAFETY: The storage has room for a step for each lease, and does not move.
            unsafe {
                Step::init(
                    steps.add(leased as usize),
                    checked,
                    mr,
                    registration,
                    (offset, len),
                )
            };
            (leased, offset) = (leased.wrapping_add(1), offset.wrapping_add(len));
        }
        // INVARIANT: Each step took a lease over.
        Ok(Self {
            storage,
            leased,
            integrity: wire_bytes.is_some(),
            forced: checked.request.force_mr,
            reload: None,
            protection: Held::NOTHING,
        })
    }

    pub(super) fn mrs(&self) -> u32 {
        self.leased
    }

    pub(super) fn needs_list(&self) -> bool {
        self.reload.is_some() || self.storage.is_in_list()
    }

    fn steps(&mut self) -> &mut [Step] {
        // SAFETY: By the type invariant.
        unsafe { slice::from_raw_parts_mut(self.storage.as_ptr(), self.leased as usize) }
    }

    pub(super) fn last_wr(&mut self) -> Option<&mut ib_send_wr> {
        Some(&mut self.steps().last_mut()?.transfer.wr)
    }

    /// Where the work requests are, to recognise one without touching the context.
    #[inline(always)]
    pub(super) fn addresses(&self) -> Range<usize> {
        let steps = self.storage.as_ptr::<Step>();
        steps.addr()..steps.wrapping_add(self.leased as usize).addr()
    }

    /// Readies the MRs for a post, ends the chain, and returns its first work request. `None` if
    /// the MRs are released, or cannot be posted again.
    ///
    /// # Safety
    ///
    /// The QP must still exist. No earlier post may still be running, unless [`Self::disarm`]
    /// was told of it.
    #[inline(always)]
    pub(super) unsafe fn arm(
        &mut self,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<*mut ib_send_wr> {
        if self.reload.is_some() {
            // SAFETY: No post is running, or `disarm` marked the lists as busy.
            unsafe { self.refresh_page_lists() }.ok()?;
        }
        let forced = self.forced;
        let (last, others) = self.steps().split_last_mut()?;
        end_chain(&mut last.transfer.wr, cqe, next);
        let mut first = last.arm(posting, forced);
        for step in others.iter_mut().rev() {
            step.transfer.wr.next = first;
            first = step.arm(posting, forced);
        }
        Some(first)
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
    pub(super) fn trace(&mut self) -> u32 {
        self.steps().iter().map(Step::trace).sum()
    }

    /// After a [`Posting::Certain`] that stopped at `rejected`, takes back what did not happen.
    /// If that is none of these work requests, none is taken to have run.
    #[cold]
    pub(super) fn disarm(&mut self, rejected: *const ib_send_wr) {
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
    #[inline(always)]
    pub(super) unsafe fn release_mrs(&mut self, qp: &Qp) {
        let pool = match self.integrity {
            true => MrPool::integrity(qp),
            false => MrPool::rdma(qp),
        };
        // SAFETY: The steps hold leases from this pool, and the next line forgets them.
        unsafe { pool.put_all(self.steps().iter().map(Step::lease)) };
        self.leased = 0;
    }

    /// MRs that were not released are leaked.
    ///
    /// # Safety
    ///
    /// The device must still exist, and be done with the memory.
    #[inline(always)]
    pub(super) unsafe fn free(self) {
        // SAFETY: The device exists and is done, and a list that is mapped has its block.
        unsafe { self.protection.undo(ptr::null_mut(), Unmap::AndSync) };
    }
}

/// Has the pool grow by what `rest` takes, unless the transfer would then have over `max_mrs`.
#[cold]
#[inline(never)]
fn replenish(
    pool: MrPool<'_>,
    taken: usize,
    rest: MappedList<'_>,
    capacity: Capacity,
    max_mrs: usize,
) -> Result {
    match rest.count(capacity)? {
        more if taken + more > max_mrs => Err(E2BIG),
        more => registry::replenish(pool, taken, more),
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
pub(super) unsafe fn post_singly(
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
