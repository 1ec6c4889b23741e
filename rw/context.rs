// SPDX-License-Identifier: GPL-2.0

//! The life of a context: init, post and destroy.
//!
//! A transfer of one range without an MR is the commonest, and runs here from start to end: that
//! halves its 415 instructions. Any other goes on to a [`Builder`].
//!
//! Init passes structures between small functions, and the compiler keeps those in registers only if it
//! inlines them. Together, the `inline(always)` of `rw/` save 35 to 250 instructions for each context.

use super::{
    build::Builder,
    direct::Single,
    failure,
    mapping::{Mapping, Method},
    mr::registered,
    plan::{Plan, Remote},
    policy,
    source::{Bvecs, Segment, SgList, Source},
    state::{Held, State},
};
use crate::{
    bindings::{self, ib_cqe, ib_send_wr},
    mr_pool::keys::Posting,
    observe::{failures, stats::Strategy, trace},
    prelude::*,
    sys::dma::DmaDevice,
    verbs::{wr, Qp},
};
use core::{
    mem::MaybeUninit,
    ptr::{self, NonNull},
};
use kernel::types::Opaque;

/// A `struct rdma_rw_ctx`: the work requests of one READ or WRITE, with its DMA mapping and MRs.
///
/// A context is *idle* until an `init_*` method makes it *live*. It is then posted any number of
/// times or never, and [`Self::destroy`] makes it idle again. It has no destructor, since only its
/// owner knows when the device is done with it.
///
/// # Errors
///
/// A failed initialisation holds nothing and leaves the context idle.
///
/// | Error | Cause |
/// |---|---|
/// | `EINVAL` | No bytes to move, a malformed list, no such port, or a QP without SGEs |
/// | `EMSGSIZE` | More than [`MAX_BYTES`](super::MAX_BYTES), or remote addresses that would wrap |
/// | `EAGAIN` | The QP's pool is short of MRs for now |
/// | `E2BIG` | The pool would be short even with all its MRs back, and at its ceiling if it grows |
/// | `EOPNOTSUPP` | The device or the QP lacks the kind of MR that is needed |
/// | `EREMOTEIO` | Peer-to-peer pages that the device cannot reach |
/// | `ENOMEM`, others | As from the allocator, the DMA API or the driver |
///
/// # Examples
///
/// ```
/// use rdma_rw_rs::{
///     prelude::*,
///     rw::{RawCtx, Remote, SgList},
///     sys::bindings::ib_cqe,
///     verbs::{Direction, Qp},
/// };
///
/// /// Writes `list` to the peer. `wait` returns once `cqe` has completed or, if it is told that the
/// /// post failed, once the QP is drained.
/// ///
/// /// # Safety
/// ///
/// /// Nothing may change the list's memory meanwhile, and `cqe` must be valid.
/// unsafe fn write(
///     (qp, port): (&Qp, u32),
///     list: SgList<'_>,
///     (address, rkey): (u64, u32),
///     cqe: *mut ib_cqe,
///     wait: impl FnOnce(Result) -> Result,
/// ) -> Result {
///     let context = RawCtx::new();
///     let remote = Remote::new(Direction::Write, address, rkey);
///     // SAFETY: The context is idle and stays in this frame, and the device may read the memory.
///     let _send_queue_entries = unsafe { context.init_sg(qp, port, list, 0, remote)? };
///     // SAFETY: It is this QP's and was never posted, and `cqe` is valid.
///     let result = wait(unsafe { RawCtx::post(&context, qp, cqe, core::ptr::null_mut()) });
///     // SAFETY: After `wait` the device is done with the work requests.
///     unsafe { context.destroy(qp) };
///     result
/// }
/// ```
#[repr(transparent)]
pub struct RawCtx(Opaque<bindings::rdma_rw_ctx>);

impl RawCtx {
    /// An idle context.
    pub const fn new() -> Self {
        Self(Opaque::zeroed())
    }

    /// Borrows a C caller's context, which may be uninitialised.
    ///
    /// # Safety
    ///
    /// `raw` must be valid for writes for `'a`. Nothing but an `init_*` method may be called on
    /// memory that is neither zeroed nor was passed to one before.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *mut bindings::rdma_rw_ctx) -> &'a Self {
        // SAFETY: `Self` is transparent, and `Opaque` allows any contents.
        unsafe { &*raw.cast() }
    }

    /// # Safety
    ///
    /// Nothing else may use the context while the result is in use.
    #[allow(clippy::mut_from_ref)]
    unsafe fn slot(&self) -> &mut MaybeUninit<State> {
        // SAFETY: A `State` fits the C structure, which is the caller's alone.
        unsafe { &mut *self.0.get().cast() }
    }

    /// # Safety
    ///
    /// As for [`Self::slot`], and the context must be idle or live.
    #[allow(clippy::mut_from_ref)]
    unsafe fn state(&self) -> &mut State {
        // SAFETY: The bytes are a `State`, and the caller's alone.
        unsafe { &mut *self.0.get().cast() }
    }

    /// Prepares to move a scatterlist's bytes from `offset` on. Returns the most send queue
    /// entries that one post takes. The list itself is only read, and only during the call. Sleeps.
    ///
    /// # Safety
    ///
    /// The context must not be live. Until it is destroyed it must stay in place and be used by
    /// one thread at a time, and the device may access the list's memory in the transfer's
    /// direction.
    #[inline(always)]
    pub unsafe fn init_sg(
        &self,
        qp: &Qp,
        port: u32,
        list: SgList<'_>,
        offset: u32,
        remote: Remote,
    ) -> Result<u32> {
        // SAFETY: The context is not live, and is ours.
        let slot = unsafe { self.slot() };
        // SAFETY: The device may use the memory until the context is destroyed.
        unsafe { init(slot, qp, port, (list, offset), remote) }
    }

    /// Like [`Self::init_sg`], for bvecs.
    ///
    /// # Safety
    ///
    /// As for [`Self::init_sg`], of the memory that the bvecs name.
    #[inline(always)]
    pub unsafe fn init_bvec(
        &self,
        qp: &Qp,
        port: u32,
        bvecs: Bvecs<'_>,
        remote: Remote,
    ) -> Result<u32> {
        // SAFETY: The context is not live, and is ours.
        let slot = unsafe { self.slot() };
        // SAFETY: The device may use the memory until the context is destroyed.
        unsafe { init(slot, qp, port, bvecs, remote) }
    }

    /// Like [`Self::init_sg`], for DMA addresses and lengths.
    ///
    /// # Safety
    ///
    /// As for [`Self::init_sg`]. The ranges must stay mapped for the QP's device until the context is
    /// destroyed, and need no sync.
    #[inline(always)]
    pub(crate) unsafe fn init_mapped(
        &self,
        qp: &Qp,
        port: u32,
        ranges: &[(u64, u32)],
        remote: Remote,
    ) -> Result<u32> {
        // SAFETY: The context is not live, and is ours.
        let slot = unsafe { self.slot() };
        let result = Plan::new(qp, port, remote).ok_or(EINVAL).and_then(|plan| {
            // SAFETY: The device may use the memory until the context is destroyed.
            unsafe { Builder::new(slot, plan, ranges) }.build_mapped()
        });
        result.or_else(|error| failure::refuse(slot, qp, error, false))
    }

    /// Like [`Self::init_sg`], with protection information that the device handles as
    /// `attributes` say. Each list must fit one MR.
    ///
    /// # Safety
    ///
    /// As for [`Self::init_sg`], of both lists.
    pub unsafe fn init_signature(
        &self,
        qp: &Qp,
        port: u32,
        data: SgList<'_>,
        protection: Option<SgList<'_>>,
        attributes: &bindings::ib_sig_attrs,
        remote: Remote,
    ) -> Result<u32> {
        // SAFETY: The context is not live, and is ours.
        let slot = unsafe { self.slot() };
        let result = Plan::new(qp, port, remote).ok_or(EINVAL).and_then(|plan| {
            // SAFETY: The device may use the memory until the context is destroyed.
            let mut builder = unsafe { Builder::new(slot, plan, (data, 0)) };
            // SAFETY: The same.
            unsafe { builder.build_signature(protection, attributes) }
        });
        result.or_else(|error| failure::refuse(slot, qp, error, remote.is_read()))
    }

    /// Ends an init call whose arguments were refused before it came to an `init_*` method. Sleeps.
    ///
    /// # Safety
    ///
    /// The context must not be live, and no other thread may use it.
    pub(crate) unsafe fn refuse(&self, qp: &Qp, error: Error) -> Result<u32> {
        // SAFETY: The context is ours.
        failure::refuse(unsafe { self.slot() }, qp, error, false)
    }

    /// Returns the chain of work requests. It goes on with `next`, which is never read, or if
    /// that is null ends in a completion for `cqe`. A WRITE's source must be filled by now. Does
    /// not sleep.
    ///
    /// `None` if the context is idle, or on cxgb4 if a post was cut short after a REG_MR.
    ///
    /// # Safety
    ///
    /// An earlier post of the context must have completed, and its QP must still exist.
    #[inline]
    pub unsafe fn wrs(
        &self,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        // SAFETY: No post is running, and the QP exists.
        unsafe { self.arm(Posting::Unknown, cqe, next) }
    }

    /// Like [`Self::wrs`], for callers that know more of the chain's fate.
    ///
    /// # Safety
    ///
    /// As for [`Self::wrs`].
    #[inline(always)]
    pub(crate) unsafe fn arm(
        &self,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        // SAFETY: No post is running, so the context is ours.
        let state = unsafe { self.state() };
        // SAFETY: No post is running, and the QP exists.
        arm_plain(state, cqe, next).or_else(|| unsafe { self.arm_any(posting, cqe, next) })
    }

    /// Arms any context. Out of line, so that a plain one does not pay for its stack frame.
    ///
    /// # Safety
    ///
    /// As for [`Self::wrs`].
    #[inline(never)]
    unsafe fn arm_any(
        &self,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        // SAFETY: No post is running, so the context is ours.
        let state = unsafe { self.state() };
        // SAFETY: No post is running, and the QP exists.
        unsafe { state.arm(posting, cqe, next) }
    }

    /// Posts the chain that [`Self::wrs`] describes, or fails with `EINVAL` if there is none. The
    /// completion may come, and destroy the context, before this returns. After an error the
    /// device may still be running a prefix of the chain. Does not sleep.
    ///
    /// # Safety
    ///
    /// As for [`Self::wrs`], and `qp` must be the context's. `next` must be null or a chain that
    /// may be posted, and if it is null, `cqe` must be null or valid until its completion.
    #[inline]
    pub unsafe fn post(
        this: *const Self,
        qp: &Qp,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Result {
        if next.is_null() && cqe.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The context is ours until it is posted.
        let Some(first) = arm_plain(unsafe { (*this).state() }, cqe, next) else {
            // SAFETY: The two functions have one contract.
            return unsafe { Self::post_any(this, qp, cqe, next) };
        };
        // SAFETY: The context's work requests are valid, and `next` may be posted.
        unsafe { qp.post_send(first.as_ptr()) }
            .map_err(|refusal| Self::post_failed(this, qp, refusal.error))
    }

    /// # Safety
    ///
    /// As for [`Self::post`].
    #[inline(never)]
    unsafe fn post_any(
        this: *const Self,
        qp: &Qp,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Result {
        // SAFETY: The context is ours until it is posted.
        let state = unsafe { (*this).state() };
        // SAFETY: No post is running, and the QP exists.
        let first = unsafe { state.arm(Posting::Certain, cqe, next) }.ok_or(EINVAL)?;
        let own = state.mrs().map_or(0..0, |mrs| mrs.addresses());
        let posted = match qp.device().misreports_bad_wr() {
            // SAFETY: The context's work requests come first, and only the last can be signalled.
            true => unsafe { registered::post_singly(qp, first.as_ptr(), own.clone()) },
            // SAFETY: The context's work requests are valid, and `next` may be posted.
            false => unsafe { qp.post_send(first.as_ptr()) },
        };
        let Err(refusal) = posted else { return Ok(()) };

        let rejected = refusal.first_rejected;
        if next.is_null() || own.contains(&rejected.addr()) {
            // SAFETY: The device refused one of the context's own work requests, so no completion
            // has come that could free it.
            if let Some(mrs) = unsafe { (*this).state() }.mrs() {
                mrs.disarm(rejected);
            }
        }
        Err(Self::post_failed(this, qp, refusal.error))
    }

    /// Reports a refused post, and returns its error. The context is not touched, and may be gone.
    #[cold]
    #[inline(never)]
    pub(crate) fn post_failed(this: *const Self, qp: &Qp, error: Error) -> Error {
        failures::in_post(trace::ContextId::at(this), qp, error);
        // Otherwise a caller keeps the error itself, and every post saves one more register for it.
        core::hint::black_box(error)
    }

    /// Releases everything and leaves the context idle. Does nothing if it is idle already. Where
    /// DMA is bounced or not coherent, a READ's bytes are visible only after this. Does not sleep.
    ///
    /// # Safety
    ///
    /// `qp` must be the context's, and the device must be done with the work requests.
    #[inline(always)]
    pub unsafe fn destroy(&self, qp: &Qp) {
        // SAFETY: The device is done, so the context is ours.
        let state = unsafe { self.state() };
        // Leaving out the state's destructor saves 25 to 50 instructions.
        let mapping: *mut Mapping = match state {
            State::Single(_, Held::Plain(mapping)) if !trace::enabled() => mapping,
            State::Multi(multi, Held::Plain(mapping))
                if !multi.has_block() && !trace::enabled() =>
            {
                mapping
            }
            // SAFETY: The two functions have one contract.
            _ => return unsafe { self.destroy_any(qp) },
        };
        // SAFETY: The context is ours. This makes it idle, and leaves its other bytes alone.
        unsafe { (*self.0.get()).nr_ops = 0 };
        // SAFETY: The mapping is all that the state held, and nothing reads it again.
        unsafe { Mapping::drop_at(mapping) };
    }

    /// # Safety
    ///
    /// As for [`Self::destroy`].
    #[inline(never)]
    unsafe fn destroy_any(&self, qp: &Qp) {
        // SAFETY: The QP is the context's, and done with it.
        unsafe { self.release_mrs(qp) };
        // SAFETY: So is its device, which outlives it.
        unsafe { self.unmap() };
    }

    /// The first half of [`Self::destroy`], which needs the QP.
    ///
    /// # Safety
    ///
    /// `qp` must be the context's, and either the device is done with the work requests or the
    /// MRs will only be freed.
    #[inline]
    pub(crate) unsafe fn release_mrs(&self, qp: &Qp) {
        // SAFETY: No other thread uses the context.
        if let Some(mrs) = unsafe { self.state() }.mrs() {
            // SAFETY: They go back to their own QP, idle or to be freed.
            unsafe { mrs.release(qp) };
        }
    }

    /// The second half of [`Self::destroy`], which can wait until the QP is gone.
    ///
    /// # Safety
    ///
    /// The context's device must exist, and be no longer able to reach its memory.
    #[inline]
    pub(crate) unsafe fn unmap(&self) {
        // SAFETY: No other thread uses the context.
        let state = unsafe { self.state() };
        if trace::enabled() && !matches!(state, State::Idle) {
            trace::ContextId::at(self).destroy();
        }
        state.clear();
    }
}

impl Default for RawCtx {
    fn default() -> Self {
        Self::new()
    }
}

/// # Safety
///
/// The device may use the list's memory until the context is destroyed.
#[inline(always)]
unsafe fn init<S: Source>(
    slot: &mut MaybeUninit<State>,
    qp: &Qp,
    port: u32,
    list: S,
    remote: Remote,
) -> Result<u32> {
    let Some(plan) = Plan::new(qp, port, remote) else {
        return failure::refuse(slot, qp, EINVAL, remote.is_read() && list.is_whole());
    };
    let requires_mr = plan.requires_mr();
    let only = (!requires_mr).then(|| list.only_segment()).flatten();
    let fits = |&only: &Segment<'_>| policy::fits(remote.address, only.len());
    if let Some(segment) = only.filter(|&only| Method::takes_alone(only)).filter(fits) {
        // SAFETY: The device may use the segment.
        let result = unsafe { init_one_range(slot, &plan, segment) };
        return result.or_else(|error| failure::refuse(slot, qp, error, false));
    }
    // SAFETY: The device may use the memory.
    let mut builder = unsafe { Builder::new(slot, plan, list) };
    builder
        .build(requires_mr)
        .or_else(|error| builder.refuse(error))
}

/// Fails only with `ENOMEM`.
///
/// # Safety
///
/// As for [`Mapping::of_segment`], until the context is destroyed.
#[inline(always)]
unsafe fn init_one_range(
    slot: &mut MaybeUninit<State>,
    plan: &Plan<'_>,
    segment: Segment<'_>,
) -> Result<u32> {
    let (dma, len) = (plan.dma(), segment.len());
    // SAFETY: The two functions have one contract.
    let (mapping, address) = unsafe { Mapping::of_segment(dma, segment, plan.direction())? };
    let (wr, sge) = (plan.wr(0, ptr::null_mut(), 1), plan.sge(address, len));
    let state = slot.write(State::Single(Single { wr, sge }, Held::Plain(mapping)));
    if dma.is_some_and(DmaDevice::may_need_sync) {
        state.add_syncs(plan.qp, plan.syncs_at_completion())?;
    }
    Ok(plan.report(state, (Strategy::Single, 1), len))
}

/// Ends the chain of a context that needs no MR, sync or tracepoint, and returns its start.
#[inline(always)]
fn arm_plain(
    state: &mut State,
    cqe: *mut ib_cqe,
    next: *mut ib_send_wr,
) -> Option<NonNull<ib_send_wr>> {
    if trace::enabled() {
        return None;
    }
    // Two branches, as a shared tail costs a single WR more instructions.
    if let State::Single(single, Held::Plain(_)) = state {
        let (first, last) = single.ends();
        wr::end_chain(last, cqe, next);
        return Some(first);
    }
    let State::Multi(multi, Held::Plain(_)) = state else {
        return None;
    };
    let (first, last) = multi.ends();
    wr::end_chain(last, cqe, next);
    Some(first)
}
