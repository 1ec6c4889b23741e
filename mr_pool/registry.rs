// SPDX-License-Identifier: GPL-2.0

//! Every QP whose pools grow, since a `struct ib_qp` has no field for that, and the timer that
//! takes idle MRs back.

use super::{
    growth::{GrowingPools, Limits},
    MrPool,
};
use crate::{
    bindings,
    prelude::*,
    verbs::{alloc::NoIo, AtLoad, Qp, WeakQp},
};
use core::{iter, ptr};
use kernel::{
    rbtree::{RBTree, RBTreeNode},
    sync::{new_mutex, Arc, ArcBorrow, Mutex},
    time::{msecs_to_jiffies, Jiffies},
    workqueue::{self, impl_has_delayed_work, new_delayed_work, DelayedWork, Work, WorkItem},
};

#[pin_data]
struct Registry {
    /// By the QP's address. Nothing is allocated, and no other lock is taken, under this one.
    #[pin]
    qps: Mutex<RBTree<usize, Arc<GrowingPools>>>,
    /// Runs while any pool is above its reserve.
    #[pin]
    timer: DelayedWork<Self>,
    period: Jiffies,
}

impl_has_delayed_work! {
    impl HasDelayedWork<Self> for Registry { self.timer }
}

impl Registry {
    fn find(&self, qp: &Qp) -> Option<Arc<GrowingPools>> {
        let qps = self.qps.lock();
        let pools = qps.get(&qp.as_raw().addr())?;
        pools.qp.is(qp).then(|| pools.clone())
    }

    /// Holds no lock between two items.
    fn iter(&self) -> impl Iterator<Item = Arc<GrowingPools>> + '_ {
        let mut from = 0;
        iter::from_fn(move || {
            let qps = self.qps.lock();
            let cursor = qps.cursor_lower_bound(&from)?;
            let (address, pools) = cursor.current();
            from = address + 1;
            Some(pools.clone())
        })
    }

    /// Frees `wanted` MRs or more of those that the device's other QPs can spare, and says
    /// whether there were any. Sleeps.
    fn reclaim(&self, needy: &Qp, wanted: u32) -> bool {
        let _scope = NoIo::enter();
        let mut freed = 0;
        for pools in self.iter() {
            if pools.qp.is_on(needy.device()) && !pools.qp.is(needy) && pools.is_unsettled() {
                freed += pools.qp.upgrade().map_or(0, |qp| pools.shrink(&qp));
            }
            if freed >= wanted as usize {
                break;
            }
        }
        freed != 0
    }

    fn start_timer(self: ArcBorrow<'_, Self>) {
        // It fails only if the timer is running already.
        let _ = workqueue::system_long().enqueue_delayed(Arc::from(self), self.period);
    }
}

impl WorkItem for Registry {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        // A QP's destruction waits for this, and writeback may be waiting for that.
        let _scope = NoIo::enter();
        let mut again = false;
        for pools in this.iter().filter(|pools| pools.is_unsettled()) {
            if let Some(qp) = pools.qp.upgrade() {
                pools.age(&qp);
                again |= pools.is_unsettled();
            }
        }
        if again {
            this.as_arc_borrow().start_timer();
        }
    }
}

static REGISTRY: AtLoad<usize> = AtLoad::new(0);

fn registry() -> ArcBorrow<'static, Registry> {
    // SAFETY: The module holds an `Owner` of that `Arc` for as long as it can be called.
    unsafe { ArcBorrow::from_raw(ptr::with_exposed_provenance(REGISTRY.get())) }
}

/// Keeps the registry. Dropping it sleeps.
pub(crate) struct Owner(Arc<Registry>);

impl Owner {
    /// An MR is freed once it has been idle for between `idle_ms` and twice that.
    ///
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new(idle_ms: u32) -> Result<Self> {
        let registry = pin_init!(Registry {
            qps <- new_mutex!(RBTree::new()),
            timer <- new_delayed_work!(),
            period: msecs_to_jiffies(idle_ms).max(1),
        });
        let registry = Arc::pin_init(registry, GFP_KERNEL)?;
        // SAFETY: The module is loading.
        unsafe { REGISTRY.set(Arc::as_ptr(&registry).expose_provenance()) };
        Ok(Self(registry))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: The field is valid, and a `delayed_work` starts with its `work_struct`.
        let was_pending = unsafe {
            let work = Work::raw_get(DelayedWork::raw_as_work(&self.0.timer));
            bindings::cancel_delayed_work_sync(work.cast())
        };
        if was_pending {
            // SAFETY: `enqueue_delayed` gave the timer a reference, which it will now never use.
            drop(unsafe { Arc::from_raw(Arc::as_ptr(&self.0)) });
        }
    }
}

/// Gives a new QP its reserves, and lets its pools grow until [`close`]. `limits` are those of the
/// plain pool and of the integrity pool. After an error the QP must be destroyed. Sleeps.
pub(crate) fn open(qp: &Qp, name: WeakQp, limits: [Limits; 2]) -> Result {
    let pools = Arc::pin_init(GrowingPools::new(name, limits), GFP_KERNEL)?;
    let node = RBTreeNode::new(qp.as_raw().addr(), pools.clone(), GFP_KERNEL)?;
    // An earlier QP at this address is still here if it went straight to ib_core.
    let earlier = registry().qps.lock().insert(node);
    drop(earlier);
    pools.fill_reserves(qp, &|wanted| registry().reclaim(qp, wanted))
}

/// To be called before any QP is destroyed. Sleeps.
pub(crate) fn close(qp: &Qp) {
    let pools = registry().qps.lock().remove(&qp.as_raw().addr());
    if let Some(pools) = pools.filter(|pools| pools.qp.is(qp)) {
        pools.close(qp);
    }
}

/// For a context that has `taken` MRs and found the pool empty: adds the `more` that it needs,
/// though another context may get to them first. Sleeps.
///
/// Fails with `EAGAIN` if the pool is short of MRs now, and with `E2BIG` if it always will be.
#[cold]
pub(crate) fn replenish(list: MrPool<'_>, taken: usize, more: usize) -> Result {
    let registry = registry();
    let Some(pools) = registry.find(list.qp) else {
        let never = taken + more > list.capacity();
        return Err(if never { E2BIG } else { EAGAIN });
    };
    let need = (taken.try_into()?, more.try_into()?);
    let grown = pools.grow(list, need, &|wanted| registry.reclaim(list.qp, wanted));
    registry.start_timer();
    grown
}
