// SPDX-License-Identifier: GPL-2.0

//! RDMA READ/WRITE contexts: from a list of local memory and a remote address to a chain of
//! work requests, in the way that the device needs.
//!
//! A context is initialised, posted any number of times or never, and destroyed. It takes one
//! of four strategies:
//!
//! | Strategy | When | Requests |
//! |---|---|---|
//! | Single | The memory is one range | One READ or WRITE |
//! | Multi | It is several | As many as the QP's SGE limit calls for |
//! | MR | An iWARP READ, `force_mr`, or a READ past `max_sgl_rd` | LOCAL_INV, REG_MR and a READ or WRITE for each MR |
//! | Signature | The caller asks for T10-PI | The same, with one integrity MR |
//!
//! This is the unsafe core under both the C exports and the safe API.
//!
//! # Examples
//!
//! ```
//! use rdma_rw_rs::{
//!     bindings::ib_cqe,
//!     prelude::*,
//!     rw::{RawCtx, Request, SgList},
//!     verbs::Qp,
//! };
//!
//! /// # Safety
//! ///
//! /// `ctx` must be idle. It, the list and `cqe` must stay in place until `cqe` has completed or
//! /// the QP is drained, and then the caller calls `ctx.destroy(qp)`.
//! unsafe fn go(ctx: &RawCtx, qp: &Qp, sg: SgList<'_>, to: Request, cqe: *mut ib_cqe) -> Result {
//!     // SAFETY: The caller keeps everything in place.
//!     unsafe {
//!         let _send_queue_entries = ctx.init_sg(qp, 1, sg, 0, to)?;
//!         RawCtx::post(ctx, qp, cqe, core::ptr::null_mut())
//!     }
//! }
//! ```

mod block;
mod direct;
mod job;
mod mapping;
mod plan;
mod provision;
mod registered;
mod segment;
mod signature;
mod source;
mod state;
mod step;
mod traced;
mod work_request;

pub(crate) use plan::{Policy, WRS_PER_MR};
pub use plan::{MAX_BYTES, MAX_ENTRIES};
pub(crate) use provision::learn_force_mr;
pub use provision::{ib_core_forces_mr, Provision};
use segment::Segment;
pub use source::{Bvecs, SgList};
pub(crate) use step::Posting;

use crate::{
    bindings::{self, ib_cqe, ib_send_wr},
    prelude::*,
    stats, trace,
    verbs::{Device, Direction, Qp},
};
use core::ptr::{self, NonNull};
use job::Job;
use kernel::types::Opaque;
use mapping::Mapping;
use registered::Registered;
use state::{Kind, State};

/// The remote side of a transfer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request {
    /// READ or WRITE.
    pub direction: Direction,
    /// Where the transfer starts in the peer's memory.
    pub remote_addr: u64,
    /// The peer's key for that memory.
    pub rkey: u32,
    /// Whether to use MRs even where the device can do without. The QP must have a pool, and
    /// all its requests must agree.
    pub force_mr: bool,
}

impl Request {
    /// A request that follows ib_core's `force_mr`.
    #[inline]
    pub fn new(direction: Direction, remote_addr: u64, rkey: u32) -> Self {
        Self {
            direction,
            remote_addr,
            rkey,
            force_mr: ib_core_forces_mr(),
        }
    }
}

/// A `struct rdma_rw_ctx`. It has no destructor, and it points into itself while it is live.
///
/// # Errors
///
/// A failed initialisation holds nothing and leaves the context idle.
///
/// | Error | Cause |
/// |---|---|
/// | `EINVAL` | No bytes to move, a malformed list, no such port, or a QP without SGEs |
/// | `EMSGSIZE` | More than [`MAX_BYTES`], or remote addresses that would wrap |
/// | `EAGAIN` | The QP's pool is short of MRs for now |
/// | `E2BIG` | The pool would be short even with all its MRs back |
/// | `EOPNOTSUPP` | The device or the QP lacks the kind of MR that is needed |
/// | `EREMOTEIO` | Peer-to-peer pages that the device cannot reach |
/// | `ENOMEM`, others | As from the allocator, the DMA API or the driver |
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

    #[inline(always)]
    fn state(&self) -> *mut State {
        self.0.get().cast()
    }

    /// The context's kind, or `None` while it is idle.
    #[inline(always)]
    fn kind(&self) -> Option<Kind> {
        // SAFETY: `nr_ops` is initialised, as `new` and `from_raw` see to, and while it is not
        // zero, so is `kind`.
        unsafe { ((*self.state()).nr_ops != 0).then(|| (*self.state()).kind) }
    }

    /// Leaves the context idle after an error, and counts the error.
    #[cold]
    pub(crate) fn refuse(&self, error: Error) -> Error {
        // SAFETY: The context is valid for writes. At worst, this leaks what it held.
        unsafe { (*self.state()).nr_ops = 0 };
        stats::failure(error);
        if trace::enabled() {
            trace::Context::at(self).error(c"init", error);
        }
        error
    }

    /// Reports the outcome of an `init_*` method.
    ///
    /// # Safety
    ///
    /// Unless it is an error, the context must just have been initialised, on `qp`.
    #[inline(always)]
    unsafe fn conclude(&self, qp: &Qp, outcome: Result<u32>) -> Result<u32> {
        match outcome {
            // SAFETY: The same requirements.
            Ok(wrs) if trace::enabled() => Ok(unsafe { self.trace_init(qp, wrs) }),
            Ok(wrs) => Ok(wrs),
            Err(error) => Err(self.refuse(error)),
        }
    }

    /// A short cut to the result of an `init_*` method for one range on a software device,
    /// where that method's own cost would dominate. `None` if it does not apply.
    ///
    /// The result goes through `convert`: in an `Option<Result>` the compiler could not tell a
    /// callee's result from `None`, and would keep the caller's arguments for it.
    ///
    /// # Safety
    ///
    /// As for [`Self::init_sg`], of the memory in `range`.
    #[inline(always)]
    pub(crate) unsafe fn try_single<T>(
        &self,
        qp: &Qp,
        port: u32,
        request: Request,
        range: impl FnOnce() -> Option<Segment>,
        convert: impl FnOnce(Result<u32>) -> T,
    ) -> Option<T> {
        if trace::enabled() || qp.device().dma().is_some() {
            return None;
        }
        let range = range().filter(|range| plan::fits(request.remote_addr, range.len.get()))?;
        // SAFETY: The caller promises what the job needs.
        let job = unsafe { Job::new(self.state(), qp, port, request) }?;
        Some(convert(
            job.single(range).map_err(|error| self.refuse(error)),
        ))
    }

    /// Prepares to move a scatterlist's bytes from `offset` on. Returns the most send queue
    /// entries that one post takes. Sleeps.
    ///
    /// # Safety
    ///
    /// The context must not be live. Until it is destroyed it must stay in place and be used by
    /// one thread at a time, the list must stay valid and unchanged, and the device may access
    /// the list's memory in the request's direction.
    #[inline(always)]
    pub unsafe fn init_sg(
        &self,
        qp: &Qp,
        port: u32,
        list: SgList<'_>,
        offset: u32,
        request: Request,
    ) -> Result<u32> {
        // SAFETY: The caller promises what the job needs.
        unsafe {
            let Some(job) = Job::new(self.state(), qp, port, request) else {
                return Err(self.refuse(EINVAL));
            };
            self.conclude(job.qp, job.scatterlist(list, offset))
        }
    }

    /// Like [`Self::init_sg`], for bvecs. The array itself is not needed after the call.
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
        request: Request,
    ) -> Result<u32> {
        // SAFETY: The caller promises what the job needs.
        unsafe {
            let Some(job) = Job::new(self.state(), qp, port, request) else {
                return Err(self.refuse(EINVAL));
            };
            self.conclude(job.qp, job.bvecs(bvecs))
        }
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
        request: Request,
    ) -> Result<u32> {
        // SAFETY: The caller promises what the job needs.
        unsafe {
            let Some(job) = Job::new(self.state(), qp, port, request) else {
                return Err(self.refuse(EINVAL));
            };
            self.conclude(qp, job.signature(data, protection, attributes))
        }
    }

    /// Returns the chain of requests, or `None` if the context is idle. The chain goes on with
    /// `next`, which is never read, or if that is null ends in a completion for `cqe`. Does not
    /// sleep.
    ///
    /// # Safety
    ///
    /// An earlier post of the context must have completed, and its MRs' QP must still exist.
    #[inline]
    pub unsafe fn wrs(
        &self,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        // SAFETY: The same requirements.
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
        // SAFETY: The same requirements.
        unsafe {
            if trace::enabled() {
                return self.arm_traced(posting, cqe, next);
            }
            self.link_chain(posting, cqe, next)
        }
    }

    /// # Safety
    ///
    /// As for [`Self::wrs`].
    #[inline(always)]
    unsafe fn link_chain(
        &self,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        let state = self.state();
        // SAFETY: The kind says where the requests are, and the device is not using them.
        unsafe {
            let head = (&raw mut (*state).head.wr).cast::<ib_send_wr>();
            let last = match self.kind()? {
                Kind::Inline => head,
                Kind::Spilled => (*state).slots.last.cast(),
                Kind::Registered => return Registered::of(state).arm(posting, cqe, next),
            };
            work_request::end_chain(&mut *last, cqe, next);
            Some(NonNull::new_unchecked(head))
        }
    }

    /// Posts the chain that [`Self::wrs`] describes. The completion may come, and destroy the
    /// context, before this returns. After an error the device may still be running a prefix of
    /// the chain. Does not sleep.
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
        // A request of `next` might complete, and free the context, even though the post fails.
        // Without one, a failure means that no completion for `cqe` will come.
        let posting = if next.is_null() {
            Posting::Certain
        } else {
            Posting::Unknown
        };
        if next.is_null() && cqe.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The caller vouches for the context and for `next`. The context is not touched
        // after a post unless its last request was rejected.
        unsafe {
            let first = (*this).arm(posting, cqe, next).ok_or(EINVAL)?;
            let Err(refusal) = qp.post_send(first.as_ptr()) else {
                return Ok(());
            };
            Self::post_failed(this, refusal.error);
            if posting == Posting::Certain
                && !refusal.first_rejected.is_null()
                && (*this).kind() == Some(Kind::Registered)
            {
                Registered::of((*this).state()).disarm_from(refusal.first_rejected);
            }
            Err(refusal.error)
        }
    }

    /// Counts a refused post. The context is not touched, and may be gone.
    #[cold]
    pub(crate) fn post_failed(this: *const Self, error: Error) {
        stats::count!(PostErrors);
        trace::Context::at(this).error(c"post", error);
    }

    /// Releases everything and leaves the context idle. Does nothing if it is idle already.
    /// Does not sleep.
    ///
    /// # Safety
    ///
    /// `qp` must be the context's, and the device must be done with the requests.
    #[inline(always)]
    pub unsafe fn destroy(&self, qp: &Qp) {
        let state = self.state();
        // SAFETY: A live context has a mapping, and the caller vouches for the rest.
        unsafe {
            if trace::enabled() {
                return self.destroy_traced(qp);
            }
            match self.kind() {
                None => (),
                Some(Kind::Registered) => self.destroy_registered(qp),
                Some(Kind::Inline) if Mapping::load(state).is_none() => (*state).nr_ops = 0,
                Some(kind) => self.destroy_direct(kind, qp),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::destroy`], of a live context of [`Kind::Registered`].
    #[inline(never)]
    unsafe fn destroy_registered(&self, qp: &Qp) {
        // SAFETY: The caller promises what both steps need.
        unsafe {
            Registered::of(self.state()).release_mrs(qp);
            self.unmap_as(Kind::Registered, qp.device());
        }
    }

    /// # Safety
    ///
    /// As for [`Self::destroy`], of a live context of this kind, which holds no MR.
    #[inline(never)]
    unsafe fn destroy_direct(&self, kind: Kind, qp: &Qp) {
        // SAFETY: The same requirements.
        unsafe { self.unmap_as(kind, qp.device()) }
    }

    /// The first half of [`Self::destroy`], which needs the QP.
    ///
    /// # Safety
    ///
    /// `qp` must be the context's, and either the device is done with the requests or the MRs
    /// will only be freed.
    #[inline(always)]
    pub(crate) unsafe fn release_mrs(&self, qp: &Qp) {
        if self.kind() == Some(Kind::Registered) {
            // SAFETY: The kind is right, and the caller vouches for the rest.
            unsafe { Registered::of(self.state()).release_mrs(qp) }
        }
    }

    /// The second half of [`Self::destroy`], which can wait until the QP is gone.
    ///
    /// # Safety
    ///
    /// `device` must be the context's, and no longer able to reach its memory.
    #[inline(always)]
    pub(crate) unsafe fn unmap(&self, device: &Device) {
        if let Some(kind) = self.kind() {
            if trace::enabled() {
                trace::Context::at(self).destroy();
            }
            // SAFETY: The kind is the context's, and the caller vouches for the rest.
            unsafe { self.unmap_as(kind, device) }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::unmap`], of a live context of this kind.
    #[inline(always)]
    unsafe fn unmap_as(&self, kind: Kind, device: &Device) {
        let state = self.state();
        // SAFETY: The context is live, and its kind says what it owns. The mapping goes first,
        // since it may be described in a block.
        unsafe {
            (*state).nr_ops = 0;
            if let Some(mapping) = Mapping::load(state) {
                let direction = match kind {
                    Kind::Registered => Registered::of(state).direction,
                    _ => work_request::direction(&*ptr::addr_of!((*state).head.wr).cast()),
                };
                mapping.undo(device, direction);
            }
            match kind {
                Kind::Inline => (),
                Kind::Spilled => direct::free(state),
                Kind::Registered => Registered::of(state).free(device),
            }
        }
    }
}

impl Default for RawCtx {
    fn default() -> Self {
        Self::new()
    }
}
