// SPDX-License-Identifier: GPL-2.0

//! Every QP whose pools grow, since a `struct ib_qp` has no field for that, and the timers that
//! take idle MRs back and watch how full each device is.

use super::{
    budget::{Budget, EachQp},
    growth::{GrowingPools, PoolLimits, Reclaim},
    pool::{MrPool, NewMrs},
};
use crate::{
    bindings, compat,
    observe::connections,
    prelude::*,
    sys::{alloc::NoIo, parameters, AtLoad},
    verbs::{CqShare, Device, MrShape, Qp, WeakQp},
};
use core::{iter, ops::RangeInclusive, ptr};
use kernel::{
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
    sync::{new_mutex, Arc, ArcBorrow, Mutex, MutexGuard},
    time::{msecs_to_jiffies, Delta},
    workqueue::{self, impl_has_delayed_work, new_delayed_work, DelayedWork, Work, WorkItem},
};

const AGEING: u64 = 0;
const WATCH: u64 = 1;

/// Other users' MRs are counted this often, and less often on a device that has very many.
const WATCH_MS: u32 = 1000;
const WATCH_STEPS_PER_MS: u32 = 16;

/// Devices whose indices are this far apart share a budget, which only makes for more surveys.
const BUDGETS: usize = 16;

/// The addresses of a device and of a QP on it.
type QpKey = (usize, usize);

fn key(qp: &Qp) -> QpKey {
    (qp.device().as_raw().addr(), qp.as_raw().addr())
}

const ALL: RangeInclusive<usize> = 0..=usize::MAX;

fn only(device: &Device) -> RangeInclusive<usize> {
    device.as_raw().addr()..=device.as_raw().addr()
}

#[pin_data]
struct PoolRegistry {
    /// Nothing is allocated, and no other lock is taken, under this one or the next.
    #[pin]
    qps: Mutex<RBTree<QpKey, Arc<GrowingPools>>>,
    /// Of the QPs that the library moved to a CQ with room for their send queues.
    #[pin]
    cq_shares: Mutex<RBTree<QpKey, CqShare>>,
    /// Held while promises are made or backed, and so only under [`NoIo`].
    #[pin]
    budgets: [Mutex<Budget>; BUDGETS],
    /// Runs while any pool holds more than it must.
    #[pin]
    ageing: DelayedWork<Self, AGEING>,
    /// Runs while any QP was promised more than its reserve.
    #[pin]
    watch: DelayedWork<Self, WATCH>,
}

impl_has_delayed_work! {
    impl HasDelayedWork<Self, AGEING> for PoolRegistry { self.ageing }
    impl HasDelayedWork<Self, WATCH> for PoolRegistry { self.watch }
}

impl PoolRegistry {
    fn find(&self, qp: &Qp) -> Option<Arc<GrowingPools>> {
        let qps = self.qps.lock();
        let pools = qps.get(&key(qp))?;
        pools.qp.is(qp).then(|| pools.clone())
    }

    /// The QPs of the devices at these addresses, in order. Holds no lock between two items.
    fn iter(&self, devices: RangeInclusive<usize>) -> impl Iterator<Item = Arc<GrowingPools>> + '_ {
        let mut from = (*devices.start(), 0);
        iter::from_fn(move || {
            let qps = self.qps.lock();
            let cursor = qps.cursor_lower_bound(&from)?;
            let (&(device, qp), pools) = cursor.current();
            from = (device, qp + 1);
            devices.contains(&device).then(|| pools.clone())
        })
    }

    /// Frees `wanted` MRs or more of those that the device's QPs are neither using nor were
    /// promised, and says whether there were any. Sleeps.
    fn reclaim(&self, needy: &Qp, wanted: u32) -> bool {
        let _scope = NoIo::enter();
        let mut freed = 0;
        for pools in self.iter(only(needy.device())) {
            if !pools.qp.is(needy) && pools.is_unsettled() {
                freed += pools.qp.upgrade().map_or(0, |qp| pools.shrink(&qp));
            }
            if freed >= wanted as usize {
                break;
            }
        }
        freed != 0
    }

    /// Calls `action` with the device's budget locked, and with the means to survey it. Sleeps.
    fn with_budget<T>(
        &self,
        device: &Device,
        action: impl FnOnce(MutexGuard<'_, Budget>, (EachQp<'_>, Reclaim<'_>)) -> T,
    ) -> T {
        // A CQ's worker may be waiting for the lock, and writeback for that worker.
        let _scope = NoIo::enter();
        let each_qp: EachQp<'_> = &|visit| {
            for pools in self.iter(only(device)) {
                if let Some(qp) = pools.qp.upgrade() {
                    visit(&pools, &qp);
                }
            }
        };
        let budget = self.budgets[device.index() as usize % BUDGETS].lock();
        action(budget, (each_qp, &|qp, wanted| self.reclaim(qp, wanted)))
    }

    fn make_room(&self, device: &Device, count: u32) -> Result {
        self.with_budget(device, |mut budget, qps| {
            budget.make_room(device, count, qps)
        })
    }

    /// `timer` must be one of this registry's. Sleeps.
    fn stop<const ID: u64>(self: ArcBorrow<'_, Self>, timer: &DelayedWork<Self, ID>) {
        // SAFETY: The timer is valid.
        let work = unsafe { Work::raw_get(DelayedWork::raw_as_work(timer)) };
        // SAFETY: A `delayed_work` starts with its `work_struct`.
        if unsafe { bindings::cancel_delayed_work_sync(work.cast()) } {
            // SAFETY: `enqueue_delayed` gave the timer a reference, which it will now never use.
            drop(unsafe { Arc::from_raw(Arc::as_ptr(&Arc::from(self))) });
        }
    }

    // Each fails only if its timer is running already.

    fn start_ageing(self: ArcBorrow<'_, Self>) {
        let period = msecs_to_jiffies(parameters::mr_idle_ms()).max(1);
        let _ = workqueue::system_long().enqueue_delayed::<_, AGEING>(Arc::from(self), period);
    }

    fn start_watch(self: ArcBorrow<'_, Self>, steps: u32) {
        let delay = msecs_to_jiffies(WATCH_MS + steps / WATCH_STEPS_PER_MS);
        let _ = workqueue::system_long().enqueue_delayed::<_, WATCH>(Arc::from(self), delay);
    }
}

impl WorkItem<AGEING> for PoolRegistry {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        // A QP's destruction waits for this, and writeback may be waiting for that.
        let _scope = NoIo::enter();
        let mut again = false;
        for pools in this.iter(ALL).filter(|pools| pools.is_unsettled()) {
            if let Some(qp) = pools.qp.upgrade() {
                pools.age(&qp);
                again |= pools.is_unsettled();
            }
        }
        if again {
            this.as_arc_borrow().start_ageing();
        }
    }
}

impl WorkItem<WATCH> for PoolRegistry {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        let (mut from, mut all_steps) = (0, None::<u32>);
        let promising = |from| {
            let pools = this.iter(from..=usize::MAX);
            let mut pools = pools.filter(|pools| pools.promise().beyond_reserve != 0);
            pools.find_map(|pools| pools.qp.upgrade())
        };
        // The QP keeps its device.
        while let Some(qp) = promising(from) {
            let device = qp.device();
            let (steps, _) =
                this.with_budget(device, |mut budget, qps| budget.survey(device, 0, qps));
            all_steps = Some(all_steps.unwrap_or(0).saturating_add(steps));
            from = only(device).end() + 1;
        }
        if let Some(steps) = all_steps {
            this.as_arc_borrow().start_watch(steps);
            // For a QP that is no longer backed.
            this.as_arc_borrow().start_ageing();
        }
    }
}

impl WorkItem for GrowingPools {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        // A QP's destruction waits for this, and writeback may be waiting for that.
        let _scope = NoIo::enter();
        if let Some(qp) = this.qp.upgrade() {
            this.deliver(&qp, |count| registry().make_room(qp.device(), count));
            registry().start_ageing();
        }
    }
}

/// No context of the QP may be initialised during this call, or after it. Sleeps.
fn stop_worker(pools: &Arc<GrowingPools>) {
    // SAFETY: The work is valid.
    let work = unsafe { Work::raw_get(&pools.worker) };
    // SAFETY: It is initialised.
    if unsafe { bindings::cancel_work_sync(work) } {
        // SAFETY: `enqueue` gave the work a reference, which it will now never use.
        drop(unsafe { Arc::from_raw(Arc::as_ptr(pools)) });
    }
}

static REGISTRY: AtLoad<usize> = AtLoad::new(0);

fn registry() -> ArcBorrow<'static, PoolRegistry> {
    // SAFETY: The module holds a `RegistryGuard` of that `Arc` for as long as it can be called.
    unsafe { ArcBorrow::from_raw(ptr::with_exposed_provenance(REGISTRY.get())) }
}

/// How long an MR must be idle before it is freed.
pub(crate) fn idle_time() -> Delta {
    Delta::from_millis(parameters::mr_idle_ms().max(1).into())
}

/// The timer may have been started for a period far longer than the new one.
extern "C" fn restart_ageing() {
    let registry = registry();
    registry.stop(&registry.ageing);
    registry.start_ageing();
}

/// Keeps the registry. Dropping it sleeps.
pub(crate) struct RegistryGuard(Arc<PoolRegistry>);

impl RegistryGuard {
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new() -> Result<Self> {
        let registry = pin_init!(PoolRegistry {
            qps <- new_mutex!(RBTree::new()),
            cq_shares <- new_mutex!(RBTree::new()),
            budgets <- pin_init::pin_init_array_from_fn(|_| new_mutex!(Budget::default())),
            ageing <- new_delayed_work!(),
            watch <- new_delayed_work!(),
        });
        let registry = Arc::pin_init(registry, GFP_KERNEL)?;
        // SAFETY: Nothing reads it while the module loads.
        unsafe { REGISTRY.set(Arc::as_ptr(&registry).expose_provenance()) };
        parameters::watch_mr_idle_ms(Some(restart_ageing));
        Ok(Self(registry))
    }
}

impl Drop for RegistryGuard {
    fn drop(&mut self) {
        parameters::watch_mr_idle_ms(None);
        // These QPs went straight to ib_core.
        self.0.iter(ALL).for_each(|pools| stop_worker(&pools));
        // The first starts the second.
        self.0.as_arc_borrow().stop(&self.0.watch);
        self.0.as_arc_borrow().stop(&self.0.ageing);
    }
}

/// Promises a new QP its share of MRs, gives it those that it must hold, and lets its pools grow
/// until [`close`]. `limits` are those of the plain pool and of the integrity pool. After an
/// error the QP must be closed and destroyed. Sleeps.
pub(crate) fn open(qp: &Qp, name: WeakQp, limits: [PoolLimits; 2]) -> Result {
    let (registry, device) = (registry(), qp.device());
    let share = limits[0].share.saturating_add(limits[1].share);
    if share > compat::limit(device.attributes().max_mr) {
        return Err(ENOMEM);
    }
    let pools = Arc::pin_init(GrowingPools::new(name, limits), GFP_KERNEL)?;
    let node = RBTreeNode::new(key(qp), pools.clone(), GFP_KERNEL)?;
    let promised = pools.promise().beyond_reserve;
    connections::set_ceiling(qp, limits[0].ceiling.saturating_add(limits[1].ceiling));

    let mut earlier = None;
    let admitted = registry.with_budget(device, |mut budget, qps| {
        // Earlier QPs come first, so the survey must not see this one yet.
        if share != 0 {
            budget.make_room(device, share, qps)?;
        }
        // An earlier QP at this address is still here if it went straight to ib_core.
        earlier = registry.qps.lock().insert(node);
        pools.set_backed(promised != 0 && !budget.try_promise(promised));
        pools.fill(qp, qps.1)
    });
    // Not under the budget's lock, which the worker takes.
    if let Some(earlier) = earlier {
        stop_worker(&earlier.to_key_value().1);
    }
    if promised != 0 {
        registry.start_watch(0);
    }
    admitted
}

/// Takes a new QP's claim on its send CQ, which [`close`] gives back. Sleeps.
pub(crate) fn keep_cq_share(qp: &Qp, share: &mut Option<CqShare>) -> Result {
    if share.is_some() {
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let node = share.take().map(|share| node.into_node(key(qp), share));
        drop(node.and_then(|node| registry().cq_shares.lock().insert(node)));
    }
    Ok(())
}

/// For a QP that will make no more transfers. Its consumer may keep it for long, as srpt does on
/// iWARP, and its host needs the MRs to reconnect. Sleeps.
pub(crate) fn withdraw_promise(qp: &Qp) {
    if let Some(pools) = registry().find(qp) {
        pools.withdraw_promise();
        registry().start_ageing();
    }
}

/// To be called before any QP is destroyed. The result is to be released after that. Sleeps.
pub(crate) fn close(qp: &Qp) -> Option<CqShare> {
    let pools = registry().qps.lock().remove(&key(qp));
    pools.iter().for_each(stop_worker);
    if let Some(pools) = pools.filter(|pools| pools.qp.is(qp)) {
        pools.close(qp);
    }
    // That of an earlier QP at this address may be of a CQ that is gone.
    let share = registry().cq_shares.lock().remove(&key(qp));
    share.filter(|share| share.cq() == qp.send_cq())
}

impl<'a> MrPool<'a> {
    /// Adds `count` new MRs, of those that no other QP was promised. On failure the pool is as it
    /// was. Sleeps.
    pub fn grow(self, count: u32, shape: MrShape) -> Result {
        self.allocate(count, shape).map(NewMrs::add_to_pool)
    }

    /// The half of [`Self::grow`] that can fail.
    pub(crate) fn allocate(self, count: u32, shape: MrShape) -> Result<NewMrs<'a>> {
        allocate_unpromised(self.qp, count, || self.allocate_any(count, shape))
    }
}

/// Has `allocate` make `count` MRs that `qp` was not promised, without breaking a promise. Sleeps.
fn allocate_unpromised<T>(qp: &Qp, count: u32, allocate: impl Fn() -> Result<T>) -> Result<T> {
    let registry = registry();
    if count == 0 || registry.iter(only(qp.device())).next().is_none() {
        return allocate();
    }
    registry.make_room(qp.device(), count)?;
    match allocate() {
        Err(_) if registry.reclaim(qp, count) => allocate(),
        result => result,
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
    let make_room = |count| registry.make_room(list.qp.device(), count);
    let grown = pools.grow(list, need, make_room, &|qp, wanted| {
        registry.reclaim(qp, wanted)
    });
    registry.start_ageing();
    grown
}

/// Like [`replenish`] for the plain pool, and for a context that can do without MRs. If they have to
/// be allocated it fails with `EAGAIN` at once, and a worker allocates them for later contexts: the
/// caller is usually a CQ's worker, and a firmware command there would hold up every QP of that CQ.
#[cold]
pub(crate) fn replenish_optional(list: MrPool<'_>, taken: usize, more: usize) -> Result {
    let pools = registry().find(list.qp).ok_or(EAGAIN)?;
    if !pools.order(list, (taken.try_into()?, more.try_into()?))? {
        return Ok(());
    }
    // It fails only if the work is already queued.
    let _ = workqueue::system_long().enqueue(pools);
    Err(EAGAIN)
}
