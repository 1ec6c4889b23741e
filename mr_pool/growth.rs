// SPDX-License-Identifier: GPL-2.0

//! The sizes of one QP's pools, which follow its load.
//!
//! A context that finds an MR on the QP's list never comes here, so nothing records how many MRs
//! are needed. Instead, [`GrowingPools::age`] parks the free ones that it need not hold. A context
//! that then finds the list empty fetches them back, and those that are still parked at the next
//! call were idle for all that time.

use super::{
    pool::{MrPool, NewMrs},
    queue::MrQueue,
};
use crate::{
    observe::pools::{self, Change},
    prelude::*,
    sys::alloc::NoIo,
    verbs::{MrShape, Qp, WeakQp},
};
use core::mem;
use kernel::{
    sync::{new_mutex, Mutex},
    workqueue::{impl_has_work, new_work, Work},
};

/// What one pool holds, and how many of them.
#[derive(Clone, Copy)]
pub(crate) struct PoolLimits {
    pub(crate) shape: MrShape,
    /// The least that it holds.
    pub(crate) reserve: u32,
    /// What it is sure to get. Zero if contexts can do without.
    pub(crate) share: u32,
    pub(crate) ceiling: u32,
    /// Whether it stops at its share while another QP completes to the same CQ.
    pub(crate) needs_whole_cq: bool,
}

/// What a QP's pools were promised.
#[derive(Default)]
pub(super) struct Promise {
    /// The MRs that backing the QP keeps allocated.
    pub(super) beyond_reserve: u32,
    /// Those of the shares that do not exist now.
    pub(super) missing: u32,
    pub(super) is_backed: bool,
}

/// Frees about this many MRs of the device's other QPs, and says whether it found any.
pub(super) type Reclaim<'a> = &'a dyn Fn(&Qp, u32) -> bool;

/// # Invariants
///
/// `parked` owns MRs of the QP's PD with the shape of `limits`. `held` counts those, the ones on
/// the QP's list and those on lease. With `coming` it is at most the ceiling.
struct GrowingPool {
    limits: PoolLimits,
    held: u32,
    /// How many are being allocated.
    coming: u32,
    /// Those of `coming` that the worker has yet to begin with.
    ordered: u32,
    parked: MrQueue,
    /// Whether it holds its whole share, used or not.
    is_backed: bool,
    /// An allocation has failed since the last [`GrowingPools::age`].
    starved: bool,
}

// SAFETY: An MR is not tied to a thread, and the queue is its only user.
unsafe impl Send for GrowingPool {}

impl GrowingPool {
    fn new(limits: PoolLimits) -> Self {
        Self {
            limits,
            held: 0,
            coming: 0,
            ordered: 0,
            parked: MrQueue::new(),
            is_backed: false,
            starved: false,
        }
    }

    /// The least that it is to hold now.
    fn floor(&self) -> u32 {
        let share = if self.is_backed { self.limits.share } else { 0 };
        self.limits.reserve.max(share)
    }

    /// How far it is below `size`, once the MRs that are being allocated have come.
    fn short_of(&self, size: u32) -> u32 {
        size.saturating_sub(self.held + self.coming)
    }

    fn report(&self, list: MrPool<'_>, change: Change, mrs: u32) {
        let sizes = (self.held, self.limits.ceiling);
        pools::report(list.qp, list.is_integrity(), change, mrs, sizes);
    }

    /// How many MRs have to be allocated for a context that has `taken` and needs `more`.
    fn admit(&self, qp: &Qp, taken: u32, more: u32) -> Result<u32> {
        let ceiling = match self.limits.needs_whole_cq && !qp.is_alone_on_send_cq() {
            true => self.limits.share,
            false => self.limits.ceiling,
        };
        if taken.saturating_add(more) > ceiling {
            return Err(E2BIG);
        }
        let room = match self.starved && self.limits.share == 0 {
            // An optional MR is not worth a failing firmware command on every I/O.
            true => 0,
            false => self.short_of(ceiling),
        };
        let missing = more.saturating_sub(self.parked.len() as u32);
        (missing <= room).then_some(missing).ok_or(EAGAIN)
    }

    /// Unparks MRs for a context that has `taken` and needs `more`. Returns how many it still lacks,
    /// which are then coming.
    fn claim(&mut self, list: MrPool<'_>, (taken, more): (u32, u32)) -> Result<u32> {
        let missing = self
            .admit(list.qp, taken, more)
            .inspect_err(|&error| self.report(list, Change::Refused(error), more))?;
        self.unpark(list, more as usize);
        self.coming += missing;
        Ok(missing)
    }

    fn unpark(&mut self, list: MrPool<'_>, count: usize) {
        for mr in self.parked.by_ref().take(count) {
            // SAFETY: The queue gives up an MR of this pool.
            unsafe { list.lock().push(mr) };
        }
    }

    /// Parks the free MRs beyond `keep`.
    fn park(&mut self, list: MrPool<'_>, keep: u32) {
        let surplus = self.held.saturating_sub(keep) as usize;
        while self.parked.len() < surplus {
            let Some(mr) = list.lock().pop() else { break };
            // SAFETY: The MR just left the list, so it is ours.
            unsafe { self.parked.push(mr) };
        }
    }

    /// Gives up the parked MRs beyond `keep`, and unparks the others. Dropping the result frees them.
    fn give_up_parked<'a>(&mut self, list: MrPool<'a>, keep: u32) -> NewMrs<'a> {
        let surplus = self.held.saturating_sub(keep) as usize;
        self.unpark(list, self.parked.len().saturating_sub(surplus));
        let queue = mem::replace(&mut self.parked, MrQueue::new());
        self.held -= queue.len() as u32;
        self.report(list, Change::Returned, queue.len() as u32);
        NewMrs { pool: list, queue }
    }
}

/// Every method that takes a QP or a pool must be given the one that [`Self::qp`] names.
#[pin_data(PinnedDrop)]
pub(super) struct GrowingPools {
    pub(super) qp: WeakQp,
    /// As [`lists`] orders them. No MR is allocated or freed under the lock.
    #[pin]
    pools: Mutex<[GrowingPool; 2]>,
    /// Calls [`Self::deliver`].
    #[pin]
    pub(super) worker: Work<Self>,
}

impl_has_work! { impl HasWork<Self> for GrowingPools { self.worker } }

fn lists(qp: &Qp) -> [MrPool<'_>; 2] {
    [MrPool::rdma(qp), MrPool::integrity(qp)]
}

impl GrowingPools {
    /// Both pools start empty.
    pub(super) fn new(qp: WeakQp, limits: [PoolLimits; 2]) -> impl PinInit<Self> {
        pin_init!(Self {
            qp,
            pools <- new_mutex!(limits.map(GrowingPool::new)),
            worker <- new_work!(),
        })
    }

    fn with<T>(&self, list: MrPool<'_>, action: impl FnOnce(&mut GrowingPool) -> T) -> T {
        let [plain, integrity] = &mut *self.pools.lock();
        action(if list.is_integrity() {
            integrity
        } else {
            plain
        })
    }

    pub(super) fn promise(&self) -> Promise {
        let mut promise = Promise::default();
        // No share is above the device's `max_mr`, nor are both together.
        for pool in self.pools.lock().iter() {
            promise.beyond_reserve += pool.limits.share.saturating_sub(pool.limits.reserve);
            promise.missing += pool.limits.share.saturating_sub(pool.held);
            promise.is_backed |= pool.is_backed;
        }
        promise
    }

    /// Says whether the pools are to hold their whole shares. [`Self::fill`] then allocates them.
    pub(super) fn set_backed(&self, is_backed: bool) {
        for pool in self.pools.lock().iter_mut() {
            pool.is_backed = is_backed;
        }
    }

    /// Lets [`Self::age`] free every idle MR.
    pub(super) fn withdraw_promise(&self) {
        for pool in self.pools.lock().iter_mut() {
            (pool.limits.reserve, pool.limits.share) = (0, 0);
        }
    }

    /// Allocates what the pools must hold, and lack. Sleeps.
    pub(super) fn fill(&self, qp: &Qp, reclaim: Reclaim<'_>) -> Result {
        lists(qp).into_iter().try_for_each(|list| {
            let missing = self.with(list, |pool| {
                let missing = pool.short_of(pool.floor());
                pool.coming += missing;
                missing
            });
            self.allocate(list, missing, Change::Reserved, Ok(()), reclaim)
        })
    }

    /// Puts `more` MRs on the list, for a context that has `taken` already. Fails with `E2BIG` if
    /// the ceiling will never allow that, and otherwise with `EAGAIN`. `make_room` is asked for those
    /// beyond the share. Sleeps.
    pub(super) fn grow(
        &self,
        list: MrPool<'_>,
        need: (u32, u32),
        make_room: impl FnOnce(u32) -> Result,
        reclaim: Reclaim<'_>,
    ) -> Result {
        let (missing, unpromised) = self.with(list, |pool| {
            let promised = pool.short_of(pool.limits.share);
            let missing = pool.claim(list, need)?;
            Ok::<_, Error>((missing, missing.saturating_sub(promised)))
        })?;
        let room = if unpromised == 0 {
            Ok(())
        } else {
            make_room(unpromised)
        };
        // The caller may be a CQ's worker, which writeback is waiting for.
        let _scope = NoIo::enter();
        self.allocate(list, missing, Change::Grown, room, reclaim)
            .map_err(|_| EAGAIN)
    }

    /// Like [`Self::grow`] for the plain pool, but leaves any allocation to [`Self::deliver`].
    /// Returns whether there is one. Sleeps.
    pub(super) fn order(&self, list: MrPool<'_>, need: (u32, u32)) -> Result<bool> {
        self.with(list, |pool| {
            let missing = pool.claim(list, need)?;
            pool.ordered += missing;
            Ok(missing != 0)
        })
    }

    /// Allocates the MRs that were ordered. Sleeps.
    pub(super) fn deliver(&self, qp: &Qp, make_room: impl FnOnce(u32) -> Result) {
        let list = MrPool::rdma(qp);
        let count = self.with(list, |pool| mem::take(&mut pool.ordered));
        if count != 0 {
            // The pool reports a failure, and its contexts go on with SGEs.
            let _ = self.allocate(list, count, Change::Grown, make_room(count), &|_, _| false);
        }
    }

    /// `coming` must count these MRs already. If `room` is an error, that is the result.
    fn allocate(
        &self,
        list: MrPool<'_>,
        count: u32,
        change: Change,
        room: Result,
        reclaim: Reclaim<'_>,
    ) -> Result {
        let limits = self.with(list, |pool| pool.limits);
        let attempt = || {
            list.allocate_any(count, limits.shape)
                .map(NewMrs::add_to_pool)
        };
        let result = room.and_then(|()| match attempt() {
            Err(_) if limits.share != 0 && reclaim(list.qp, count) => attempt(),
            result => result,
        });
        self.with(list, |pool| {
            pool.coming -= count;
            match result {
                Ok(()) => pool.held += count,
                Err(_) => pool.starved = true,
            }
            pool.report(
                list,
                result.map_or_else(Change::Refused, |()| change),
                count,
            );
        });
        result
    }

    /// Whether [`Self::age`] has anything to do.
    pub(super) fn is_unsettled(&self) -> bool {
        let unsettled = |pool: &GrowingPool| pool.held > pool.floor() || pool.starved;
        self.pools.lock().iter().any(unsettled)
    }

    /// Frees the MRs that no context has needed since the last call. Sleeps.
    pub(super) fn age(&self, qp: &Qp) {
        for list in lists(qp) {
            drop(self.with(list, |pool| {
                let idle = pool.give_up_parked(list, pool.floor());
                pool.park(list, pool.floor());
                pool.starved = false;
                idle
            }));
        }
    }

    /// Frees every free MR that was not promised, and returns how many. Sleeps.
    pub(super) fn shrink(&self, qp: &Qp) -> usize {
        let shrink_one = |list| {
            let free = self.with(list, |pool| {
                let keep = pool.limits.reserve.max(pool.limits.share);
                pool.park(list, keep);
                pool.give_up_parked(list, keep)
            });
            free.queue.len()
        };
        lists(qp).into_iter().map(shrink_one).sum()
    }

    /// Leaves all MRs to the QP, whose destruction frees them. The pools no longer change.
    pub(super) fn close(&self, qp: &Qp) {
        for list in lists(qp) {
            self.with(list, |pool| {
                pool.unpark(list, usize::MAX);
                let held = mem::take(&mut pool.held);
                pool.report(list, Change::Destroyed, held);
                (pool.limits.reserve, pool.limits.share, pool.limits.ceiling) = (0, 0, 0);
            });
        }
    }
}

#[pinned_drop]
impl PinnedDrop for GrowingPools {
    fn drop(self: Pin<&mut Self>) {
        // Anything is left only if the QP went straight to ib_core, and the PD may be gone too.
        for pool in self.pools.lock().iter() {
            pools::forget(self.qp.device(), pool.held);
            if let count @ 1.. = pool.parked.len() {
                pr_warn!("leaking {count} MRs of a QP that an unbound module destroyed\n");
            }
        }
    }
}
