// SPDX-License-Identifier: GPL-2.0

//! The sizes of one QP's pools, which follow its load.
//!
//! A context that finds an MR on the QP's list never comes here, so nothing records how many MRs
//! are needed. Instead, [`GrowingPools::age`] parks the free ones beyond the reserve. A context
//! that then finds the list empty fetches them back, and those that are still parked at the next
//! call were idle for all that time.

use super::{chain::Chain, MrPool, NewMrs};
use crate::{
    observe::pools::{self, Change},
    prelude::*,
    verbs::{alloc::NoIo, MrShape, Qp, WeakQp},
};
use core::mem;
use kernel::sync::{new_mutex, Mutex};

/// What one pool holds, and how many of them.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) shape: MrShape,
    /// The least that it holds. Zero if contexts can do without.
    pub(crate) reserve: u32,
    pub(crate) ceiling: u32,
}

/// Frees about this many MRs elsewhere on the device, and says whether it found any.
pub(super) type Reclaim<'a> = &'a dyn Fn(u32) -> bool;

/// # Invariants
///
/// `parked` owns MRs of the QP's PD with the shape of `limits`. `held` counts those, the ones on
/// the QP's list and those on lease. With `coming` it is at most the ceiling.
struct Pool {
    limits: Limits,
    held: u32,
    /// How many are being allocated.
    coming: u32,
    parked: Chain,
    /// An allocation has failed since the last [`GrowingPools::age`].
    starved: bool,
}

// SAFETY: An MR is not tied to a thread, and the chain is its only user.
unsafe impl Send for Pool {}

impl Pool {
    fn new(limits: Limits) -> Self {
        Self {
            limits,
            held: 0,
            coming: 0,
            parked: Chain::new(),
            starved: false,
        }
    }

    fn report(&self, list: MrPool<'_>, change: Change, mrs: u32) {
        let sizes = (self.held, self.limits.ceiling);
        pools::report(list.qp, list.is_integrity(), change, mrs, sizes);
    }

    /// How many MRs have to be allocated for a context that has `taken` and needs `more`.
    fn admit(&self, taken: u32, more: u32) -> Result<u32> {
        if taken.saturating_add(more) > self.limits.ceiling {
            return Err(E2BIG);
        }
        let room = match self.starved && self.limits.reserve == 0 {
            // An optional MR is not worth a failing firmware command on every I/O.
            true => 0,
            false => self.limits.ceiling - self.held - self.coming,
        };
        let missing = more.saturating_sub(self.parked.len() as u32);
        (missing <= room).then_some(missing).ok_or(EAGAIN)
    }

    fn unpark(&mut self, list: MrPool<'_>, count: usize) {
        for mr in self.parked.by_ref().take(count) {
            // SAFETY: The chain gives up an MR of this pool.
            unsafe { list.lock().push(mr) };
        }
    }

    /// Parks the free MRs beyond the reserve.
    fn park(&mut self, list: MrPool<'_>) {
        let surplus = self.held.saturating_sub(self.limits.reserve) as usize;
        while self.parked.len() < surplus {
            let Some(mr) = list.lock().pop() else { break };
            // SAFETY: The MR just left the list, so it is ours.
            unsafe { self.parked.push(mr) };
        }
    }

    /// Gives up the parked MRs. Dropping the result frees them.
    fn give_up_parked<'a>(&mut self, list: MrPool<'a>) -> NewMrs<'a> {
        let chain = mem::replace(&mut self.parked, Chain::new());
        self.held -= chain.len() as u32;
        self.report(list, Change::Returned, chain.len() as u32);
        NewMrs { pool: list, chain }
    }
}

/// Every method that takes a QP or a pool must be given the one that [`Self::qp`] names.
#[pin_data(PinnedDrop)]
pub(super) struct GrowingPools {
    pub(super) qp: WeakQp,
    /// As [`lists`] orders them. No MR is allocated or freed under the lock.
    #[pin]
    pools: Mutex<[Pool; 2]>,
}

fn lists(qp: &Qp) -> [MrPool<'_>; 2] {
    [MrPool::rdma(qp), MrPool::integrity(qp)]
}

impl GrowingPools {
    /// Both pools start empty.
    pub(super) fn new(qp: WeakQp, limits: [Limits; 2]) -> impl PinInit<Self> {
        pin_init!(Self {
            qp,
            pools <- new_mutex!(limits.map(Pool::new)),
        })
    }

    fn with<T>(&self, list: MrPool<'_>, action: impl FnOnce(&mut Pool) -> T) -> T {
        let [plain, integrity] = &mut *self.pools.lock();
        action(if list.is_integrity() {
            integrity
        } else {
            plain
        })
    }

    /// Allocates the reserves of a new QP. Sleeps.
    pub(super) fn fill_reserves(&self, qp: &Qp, reclaim: Reclaim<'_>) -> Result {
        lists(qp).into_iter().try_for_each(|list| {
            let reserve = self.with(list, |pool| {
                pool.coming = pool.limits.reserve;
                pool.coming
            });
            self.allocate(list, reserve, Change::Reserved, reclaim)
        })
    }

    /// Puts `more` MRs on the list, for a context that has `taken` already. Fails with `E2BIG` if
    /// the ceiling will never allow that, and otherwise with `EAGAIN`. Sleeps.
    pub(super) fn grow(
        &self,
        list: MrPool<'_>,
        (taken, more): (u32, u32),
        reclaim: Reclaim<'_>,
    ) -> Result {
        let missing = self.with(list, |pool| {
            let missing = pool
                .admit(taken, more)
                .inspect_err(|&error| pool.report(list, Change::Refused(error), more))?;
            pool.unpark(list, more as usize);
            pool.coming += missing;
            Ok::<_, Error>(missing)
        })?;
        // The caller may be a CQ's worker, which writeback is waiting for.
        let _scope = NoIo::enter();
        self.allocate(list, missing, Change::Grown, reclaim)
            .map_err(|_| EAGAIN)
    }

    /// `coming` must count these MRs already.
    fn allocate(
        &self,
        list: MrPool<'_>,
        count: u32,
        change: Change,
        reclaim: Reclaim<'_>,
    ) -> Result {
        let limits = self.with(list, |pool| pool.limits);
        let result = match list.grow(count, limits.shape) {
            Err(_) if limits.reserve != 0 && reclaim(count) => list.grow(count, limits.shape),
            result => result,
        };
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
        let unsettled = |pool: &Pool| pool.held > pool.limits.reserve || pool.starved;
        self.pools.lock().iter().any(unsettled)
    }

    /// Frees the MRs that no context has needed since the last call. Sleeps.
    pub(super) fn age(&self, qp: &Qp) {
        for list in lists(qp) {
            drop(self.with(list, |pool| {
                let idle = pool.give_up_parked(list);
                pool.park(list);
                pool.starved = false;
                idle
            }));
        }
    }

    /// Frees every free MR beyond the reserves, and returns how many. Sleeps.
    pub(super) fn shrink(&self, qp: &Qp) -> usize {
        let shrink_one = |list| {
            let free = self.with(list, |pool| {
                pool.park(list);
                pool.give_up_parked(list)
            });
            free.chain.len()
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
                (pool.limits.reserve, pool.limits.ceiling) = (0, 0);
            });
        }
    }
}

#[pinned_drop]
impl PinnedDrop for GrowingPools {
    fn drop(self: Pin<&mut Self>) {
        // Anything is left only if the QP went straight to ib_core, and the PD may be gone too.
        for pool in self.pools.lock().iter() {
            pools::forget(pool.held);
            if let count @ 1.. = pool.parked.len() {
                pr_warn!("leaking {count} MRs of a QP that an unbound module destroyed\n");
            }
        }
    }
}
