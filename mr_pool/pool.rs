// SPDX-License-Identifier: GPL-2.0

//! A list of free MRs under its QP's lock, and leases on them.

use super::queue::{link, MrQueue, LINK};
use crate::{
    bindings::{self, ib_mr, list_head},
    observe::{
        connections,
        stats::{self, PoolCounters},
    },
    prelude::*,
    sys::{list, spinlock},
    verbs::{Mr, MrShape, Qp},
};
use core::{
    mem::{self, ManuallyDrop},
    ops::Deref,
    ptr::NonNull,
};

/// A list of free MRs, and the QP whose lock guards it: what `ib_mr_pool_*` works on.
///
/// [`Self::get`] leases an MR, and dropping the lease puts it back. Neither sleeps, and any thread may
/// do either. The value is only a handle, so copies of it are the same pool. Destroying the QP frees the
/// MRs that are in its own two pools, and no lease may be left by then.
///
/// # Examples
///
/// ```
/// use rdma_rw_rs::{
///     mr_pool::MrPool,
///     prelude::*,
///     verbs::{MrShape, Qp},
/// };
///
/// fn borrow_one(qp: &Qp) -> Result {
///     let pool = MrPool::rdma(qp);
///     pool.grow(8, MrShape::Pages { depth: 32 })?;
///     drop(pool.get().ok_or(EAGAIN)?);
///     pool.destroy();
///     Ok(())
/// }
/// ```
///
/// # Invariants
///
/// `free` is an initialised list of fast-registration MRs of the QP's PD, linked through
/// `qp_entry`, that is valid for `'a` and only touched under the QP's `mr_lock`.
#[derive(Clone, Copy)]
pub struct MrPool<'a> {
    pub(super) qp: &'a Qp,
    free: *mut list_head,
}

// SAFETY: The list is only touched under the QP's lock.
unsafe impl Send for MrPool<'_> {}
// SAFETY: As for `Send`.
unsafe impl Sync for MrPool<'_> {}

impl<'a> MrPool<'a> {
    /// The pool that READ/WRITE contexts draw on.
    #[inline]
    pub fn rdma(qp: &'a Qp) -> Self {
        // SAFETY: ib_core initialises this list, and follows the same rules for it.
        unsafe { Self::from_raw(qp, &raw mut (*qp.as_raw()).rdma_mrs) }
    }

    /// The pool that signature contexts draw on.
    #[inline]
    pub fn integrity(qp: &'a Qp) -> Self {
        // SAFETY: ib_core initialises this list, and follows the same rules for it.
        unsafe { Self::from_raw(qp, &raw mut (*qp.as_raw()).sig_mrs) }
    }

    /// A pool on a list of the caller's.
    ///
    /// # Safety
    ///
    /// `free` must be an initialised list that stays in place for `'a`, and that nothing but
    /// pools of this QP touch.
    #[inline]
    pub unsafe fn from_raw(qp: &'a Qp, free: *mut list_head) -> Self {
        // INVARIANT: The list is initialised, stays in place and is this QP's.
        Self { qp, free }
    }

    /// Takes whatever MRs the device has.
    pub(super) fn allocate_any(self, count: u32, shape: MrShape) -> Result<NewMrs<'a>> {
        let mut new = NewMrs {
            pool: self,
            queue: MrQueue::new(),
        };
        for _ in 0..count {
            let mr = Mr::allocate(self.qp, shape)?;
            // SAFETY: The MR is new, so it is ours and on no list.
            unsafe { new.queue.push(mr) };
        }
        Ok(new)
    }

    /// Takes the MR that has been free the longest. Does not sleep.
    #[inline]
    pub fn get(self) -> Option<MrLease<'a>> {
        self.lease(false)
    }

    /// Like [`Self::get`], for callers that keep their own statistics.
    #[inline(always)]
    pub(crate) fn take(self) -> Option<MrLease<'a>> {
        self.lease(true)
    }

    #[inline(always)]
    fn lease(self, by_context: bool) -> Option<MrLease<'a>> {
        let mut locked = self.lock();
        let Some(mr) = locked.pop() else {
            stats::count!(self.qp.device(), PoolEmpty);
            return None;
        };
        PoolCounters::of(self.qp.device()).taken(locked.count_used(1), by_context);
        // INVARIANT: The MR just left this pool.
        Some(MrLease { pool: self, mr })
    }

    /// Returns MRs, in one round of the lock. Does not sleep.
    ///
    /// # Safety
    ///
    /// Each must be on lease from this pool, and not be used again.
    #[inline]
    pub(crate) unsafe fn put_all(self, mrs: impl Iterator<Item = NonNull<ib_mr>>) {
        let mut locked = self.lock();
        let counters = PoolCounters::of(self.qp.device());
        for mr in mrs {
            // SAFETY: The caller gives the MR up, and it came from this pool.
            unsafe { locked.push(mr) };
            locked.count_used(-1);
            counters.put_back();
        }
    }

    /// Frees the MRs that are in the pool, and leaves it empty and usable. Sleeps.
    pub fn destroy(self) {
        let mut freed = 0u32;
        loop {
            // Freeing sleeps, so the guard must end with this statement.
            let next = self.lock().pop();
            let Some(mr) = next else { break };
            // SAFETY: The MR just left the pool, so it is ours.
            unsafe { Mr::free(mr) };
            freed = freed.saturating_add(1);
        }
        connections::remove_mrs(self.qp, freed);
    }

    /// At most how many MRs this pool, one of the QP's own two, has when all are back.
    pub(super) fn capacity(self) -> usize {
        let (rdma, integrity) = (Self::rdma(self.qp).free, Self::integrity(self.qp).free);
        let _locked = self.lock();
        let other = if self.free == rdma { integrity } else { rdma };
        // SAFETY: The lock guards both lists.
        let [free, others] = [self.free, other].map(|list| unsafe { list::len(list) });
        // SAFETY: It also guards the count.
        let used = unsafe { (*self.qp.as_raw()).mrs_used }.max(0) as usize;
        // `mrs_used` does not tell the pools apart, but an integrity QP's start out equal.
        if self.qp.has_integrity() {
            (free + used).min((free + others + used).div_ceil(2).max(free))
        } else {
            free + used
        }
    }

    pub(super) fn is_integrity(self) -> bool {
        self.free == Self::integrity(self.qp).free
    }

    #[inline]
    pub(super) fn lock(self) -> Locked<'a> {
        // SAFETY: ib_core initialised the lock.
        let flags = unsafe { spinlock::lock_irqsave(self.mr_lock().cast()) };
        // INVARIANT: Just locked.
        Locked { pool: self, flags }
    }

    #[inline]
    fn mr_lock(self) -> *mut bindings::spinlock_t {
        // SAFETY: The QP is valid.
        unsafe { &raw mut (*self.qp.as_raw()).mr_lock }
    }
}

/// # Invariants
///
/// This thread holds the QP's `mr_lock`, and `flags` is the interrupt state from before.
pub(super) struct Locked<'a> {
    pool: MrPool<'a>,
    flags: c_ulong,
}

impl Locked<'_> {
    #[inline]
    pub(super) fn pop(&mut self) -> Option<NonNull<ib_mr>> {
        // SAFETY: The lock is held.
        let link = unsafe { list::pop_front(self.pool.free) }?;
        // SAFETY: Every entry of the list is the link of an MR.
        Some(unsafe { link.byte_sub(LINK) }.cast())
    }

    /// # Safety
    ///
    /// The caller must own `mr`, which is of the QP's PD and on no list, and give it up.
    #[inline]
    pub(super) unsafe fn push(&mut self, mr: NonNull<ib_mr>) {
        // SAFETY: The lock is held, and the MR lives until it leaves the list again.
        unsafe { list::push_back(self.pool.free, link(mr)) }
    }

    /// Returns the new count.
    #[inline]
    fn count_used(&mut self, change: c_int) -> c_int {
        // SAFETY: The lock guards the count.
        let used = unsafe { &mut (*self.pool.qp.as_raw()).mrs_used };
        *used = used.wrapping_add(change);
        *used
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { spinlock::unlock_irqrestore(self.pool.mr_lock().cast(), self.flags) }
    }
}

/// MRs of the pool's PD that are freed unless they are added to it. Dropping them sleeps.
pub(crate) struct NewMrs<'a> {
    pub(super) pool: MrPool<'a>,
    pub(super) queue: MrQueue,
}

impl NewMrs<'_> {
    pub(crate) fn add_to_pool(mut self) {
        connections::add_mrs(self.pool.qp, self.queue.len() as u32);
        // One round of the lock each, since there can be many thousands.
        for mr in &mut self.queue {
            // SAFETY: The queue gives the MR up.
            unsafe { self.pool.lock().push(mr) };
        }
    }
}

impl Drop for NewMrs<'_> {
    fn drop(&mut self) {
        // SAFETY: The queue gives up each MR that it yields.
        self.queue.by_ref().for_each(|mr| unsafe { Mr::free(mr) });
    }
}

/// An MR that is out of its pool, and goes back when this is dropped.
///
/// # Invariants
///
/// `mr` came from `pool`, and nothing else uses it.
pub struct MrLease<'a> {
    pool: MrPool<'a>,
    mr: NonNull<ib_mr>,
}

// SAFETY: An MR is not tied to a thread, and the lease is its only user.
unsafe impl Send for MrLease<'_> {}

impl<'a> MrLease<'a> {
    /// Keeps the MR out of its pool until [`Self::from_raw`] takes it back.
    #[inline]
    pub fn into_raw(self) -> *mut ib_mr {
        self.into_non_null().as_ptr()
    }

    #[inline]
    pub(crate) fn into_non_null(self) -> NonNull<ib_mr> {
        ManuallyDrop::new(self).mr
    }

    /// Resumes a lease.
    ///
    /// # Safety
    ///
    /// `mr` must be out of `pool`, and the caller must give it up.
    #[inline]
    pub unsafe fn from_raw(pool: MrPool<'a>, mr: *mut ib_mr) -> Self {
        // SAFETY: An MR is not null.
        let mr = unsafe { NonNull::new_unchecked(mr) };
        // INVARIANT: The MR is out of this pool, and the caller gave it up.
        Self { pool, mr }
    }
}

impl Deref for MrLease<'_> {
    type Target = Mr;

    #[inline]
    fn deref(&self) -> &Mr {
        // SAFETY: The lease is the MR's only user, and is not `Sync`.
        unsafe { Mr::from_raw(self.mr.as_ptr()) }
    }
}

impl Drop for MrLease<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { self.pool.put_all(core::iter::once(self.mr)) }
    }
}

/// Any number of leases from one pool, in the order that they were added.
///
/// # Invariants
///
/// Every MR of `queue` is on lease from `pool`.
pub(crate) struct MrLeases<'a> {
    pool: MrPool<'a>,
    queue: MrQueue,
}

impl<'a> MrLeases<'a> {
    #[inline]
    pub(crate) fn new(pool: MrPool<'a>) -> Self {
        Self {
            pool,
            queue: MrQueue::new(),
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    /// Leases one more MR.
    #[inline(always)]
    pub(crate) fn add(&mut self) -> Option<&Mr> {
        let mr = ManuallyDrop::new(self.pool.take()?).mr;
        // SAFETY: The lease was ours and will not be dropped, so the queue alone has the MR.
        unsafe { self.queue.push(mr) };
        // SAFETY: The result borrows the queue.
        Some(unsafe { Mr::from_raw(mr.as_ptr()) })
    }

    /// Gives up the oldest lease.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<MrLease<'a>> {
        let pool = self.pool;
        // INVARIANT: The queue gives the MR up.
        self.queue.next().map(|mr| MrLease { pool, mr })
    }
}

impl Drop for MrLeases<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        /// Only an init that fails has any left. This takes copies, so that the caller's can stay in
        /// registers.
        ///
        /// # Safety
        ///
        /// Each MR must be on lease from the pool.
        #[cold]
        #[inline(never)]
        unsafe fn put_back(pool: MrPool<'_>, queue: MrQueue) {
            // SAFETY: The caller gives up leases from this pool.
            unsafe { pool.put_all(queue) }
        }

        if self.queue.len() != 0 {
            // SAFETY: By the type invariant.
            unsafe { put_back(self.pool, mem::replace(&mut self.queue, MrQueue::new())) }
        }
    }
}
