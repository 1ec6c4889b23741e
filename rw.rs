// SPDX-License-Identifier: GPL-2.0

//! RDMA READ/WRITE contexts: from a list of local memory and a remote address to a chain of
//! work requests, in the way that the device needs.
//!
//! A context is initialised, posted any number of times or never, and destroyed. It takes one
//! of four strategies:
//!
//! | Strategy | When | Work requests |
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
//!     prelude::*,
//!     rw::{RawCtx, Request, SgList},
//!     sys::bindings::ib_cqe,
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

mod consumer;
mod direct;
mod failure;
mod init;
mod list;
mod mapping;
mod merge;
mod mr;
mod plan;
mod provision;
mod qp;
mod relay;
mod request;
mod signature;
mod sink;
mod source;
mod state;
mod step;

pub(crate) use crate::mr_pool::keys::Posting;
pub(crate) use consumer::Consumer;
pub(crate) use plan::{Policy, WRS_PER_MR};
pub use plan::{MAX_BYTES, MAX_ENTRIES};
pub(crate) use provision::learn_force_mr;
pub use provision::{ib_core_forces_mr, Provision};
pub(crate) use qp::{set_upfront_pools, NewQp};
pub(crate) use relay::Relays;
pub use request::Request;
pub use source::{Bvecs, SgList};

use crate::{
    bindings::{self, ib_cqe, ib_send_wr},
    observe::{stats, trace},
    prelude::*,
    verbs::{wr::end_chain, Qp},
};
use core::ptr::NonNull;
use direct::Multi;
use init::Init;
use kernel::types::Opaque;
use mr::Registered;
use request::Checked;
use state::{Holds, Kind, State};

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
/// | `E2BIG` | The pool would be short even with all its MRs back, and at its ceiling if it grows |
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

    /// Ends an init call that has failed before it came to an `init_*` method. Sleeps.
    ///
    /// # Safety
    ///
    /// The context must not be live, and no other thread may use it.
    #[inline(always)]
    pub(crate) unsafe fn refuse(&self, qp: &Qp, error: Error) -> Result<u32> {
        // SAFETY: By this function's contract.
        unsafe { failure::refuse(self.state(), qp, error, false) }
    }

    /// Prepares to move a scatterlist's bytes from `offset` on. Returns the most send queue
    /// entries that one post takes. The list itself is only read, and only during the call. Sleeps.
    ///
    /// # Safety
    ///
    /// The context must not be live. Until it is destroyed it must stay in place and be used by
    /// one thread at a time, and the device may access the list's memory in the request's
    /// direction.
    #[inline(always)]
    pub unsafe fn init_sg(
        &self,
        qp: &Qp,
        port: u32,
        list: SgList<'_>,
        offset: u32,
        request: Request,
    ) -> Result<u32> {
        // SAFETY: The context is ours, and a failed initialisation does not leave it live.
        let refuse = |error| unsafe {
            failure::refuse(self.state(), qp, error, request.is_read() && offset == 0)
        };
        let (Some(checked), Some((first, rest))) =
            (Checked::new(qp, port, request), list.split_first(offset))
        else {
            return refuse(EINVAL);
        };
        // SAFETY: This function's contract is the invariant of `Init`.
        let init = unsafe { Init::new(self.state(), checked) };
        init.transfer(first, rest).or_else(refuse)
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
        request: Request,
    ) -> Result<u32> {
        // SAFETY: The context is ours, and a failed initialisation does not leave it live.
        let refuse = |error| unsafe { self.refuse(qp, error) };
        let Some(checked) = Checked::new(qp, port, request) else {
            return refuse(EINVAL);
        };
        if !plan::fits(request.remote_addr, bvecs.bytes()) {
            return refuse(EMSGSIZE);
        }
        let Some((first, rest)) = bvecs.split_first() else {
            return refuse(EINVAL);
        };
        // SAFETY: This function's contract is the invariant of `Init`.
        let init = unsafe { Init::new(self.state(), checked) };
        init.transfer(first, rest).or_else(refuse)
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
        let result = Checked::new(qp, port, request)
            .ok_or(EINVAL)
            .and_then(|checked| {
                // SAFETY: This function's contract is the invariant of `Init`.
                unsafe { Init::new(self.state(), checked) }.signature(data, protection, attributes)
            });
        result.or_else(|error| {
            // SAFETY: The context is ours, and a failed initialisation does not leave it live.
            unsafe { failure::refuse(self.state(), qp, error, request.is_read()) }
        })
    }

    /// Whether the CPU and the device can see different bytes until the memory is synced.
    ///
    /// # Safety
    ///
    /// The context must be live.
    #[inline(always)]
    unsafe fn needs_sync(&self) -> bool {
        // SAFETY: The context is live, so the field is set.
        unsafe { (*self.state()).held.mapping.needs_sync() }
    }

    /// The context's MRs, if it has any.
    ///
    /// # Safety
    ///
    /// Nothing else may use the context during `'a`.
    #[inline(always)]
    unsafe fn registered<'a>(&self) -> Option<&'a mut Registered> {
        // SAFETY: The kind says that this field is in use, and the context is ours.
        (self.kind()? == Kind::Registered).then(|| unsafe { &mut *(*self.state()).wrs.registered })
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
        let kind = self.kind()?;
        // SAFETY: The context is live.
        let needs_sync = unsafe { self.needs_sync() };
        if kind == Kind::Registered || needs_sync || trace::enabled() {
            // SAFETY: It is live and of this kind, no post is running, and the QP exists.
            return unsafe { self.arm_slowly(kind, posting, cqe, next) };
        }
        // SAFETY: It is live and of this kind, and no post is running.
        Some(unsafe { self.arm_direct(kind, cqe, next) })
    }

    /// # Safety
    ///
    /// The context must be live and of this kind, which has no MRs. No post may be running.
    #[inline(always)]
    unsafe fn arm_direct(
        &self,
        kind: Kind,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> NonNull<ib_send_wr> {
        // SAFETY: The kind says which field is in use. A `Single` starts with its work request.
        let (first, last) = unsafe {
            let wrs = &raw mut (*self.state()).wrs;
            match kind {
                Kind::Multi => (*wrs.cast::<Multi>()).ends(),
                _ => (wrs.cast(), wrs.cast()),
            }
        };
        // SAFETY: Both are the context's work requests, which the device is not reading.
        unsafe {
            end_chain(&mut *last, cqe, next);
            NonNull::new_unchecked(first)
        }
    }

    /// # Safety
    ///
    /// As for [`Self::wrs`], of a live context of this kind.
    #[inline(never)]
    unsafe fn arm_slowly(
        &self,
        kind: Kind,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        // SAFETY: The context is live and of this kind, no post is running, and the QP exists.
        unsafe { self.arm_any(kind, posting, cqe, next) }
    }

    /// # Safety
    ///
    /// As for [`Self::wrs`], of a live context of this kind.
    #[inline(always)]
    unsafe fn arm_any(
        &self,
        kind: Kind,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        // SAFETY: The context is ours, no post of it is running, and the QP exists.
        let (first, mrs) = unsafe {
            match self.registered() {
                Some(mrs) => (NonNull::new(mrs.arm(posting, cqe, next)?)?, Some(mrs)),
                None => (self.arm_direct(kind, cqe, next), None),
            }
        };
        if trace::enabled() {
            // SAFETY: The context is live, so the field is set.
            let nr_ops = unsafe { (*self.state()).nr_ops };
            trace::Context::at(self).post(mrs.map_or(nr_ops, Registered::trace), !next.is_null());
        }
        // SAFETY: The context is live.
        if unsafe { self.needs_sync() } {
            // SAFETY: It is ours, no post is running, and the device outlives the QP.
            unsafe { (*self.state()).hand_to_device(first, cqe) };
        }
        Some(first)
    }

    /// Posts the chain that [`Self::wrs`] describes, or fails with `EINVAL` if there is none. The
    /// completion may come, and destroy the context, before this returns. After an error the
    /// device may still be running a prefix of the chain. Does not sleep.
    ///
    /// # Safety
    ///
    /// As for [`Self::wrs`], and `qp` must be the context's. `next` must be null or a chain that
    /// may be posted, and if it is null, `cqe` must be null or valid until its completion.
    #[inline(always)]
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
        let context = unsafe { &*this };
        if context.kind() == Some(Kind::Registered) {
            // SAFETY: The context has MRs, and the rest is this function's contract.
            return unsafe { Self::post_registered(this, qp, cqe, next) };
        }
        // SAFETY: No post is running, and the QP exists.
        let first = unsafe { context.arm(Posting::Certain, cqe, next) }.ok_or(EINVAL)?;
        // SAFETY: The context's work requests are valid, and `next` may be posted.
        unsafe { qp.post_send(first.as_ptr()) }.map_err(|refusal| {
            Self::post_failed(this, refusal.error);
            refusal.error
        })
    }

    /// # Safety
    ///
    /// As for [`Self::post`], of a context that has MRs.
    #[inline(never)]
    unsafe fn post_registered(
        this: *const Self,
        qp: &Qp,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Result {
        // SAFETY: The context is ours until it is posted, no post is running, and the QP exists.
        let (first, own) = unsafe {
            let first = (*this)
                .arm_any(Kind::Registered, Posting::Certain, cqe, next)
                .ok_or(EINVAL)?;
            (
                first.as_ptr(),
                (*this).registered().ok_or(EINVAL)?.addresses(),
            )
        };
        // SAFETY: The context's work requests come first and only the last can be signalled.
        // The rest may be posted by this function's contract.
        let posted = unsafe {
            match qp.device().misreports_bad_wr() {
                true => mr::post_singly(qp, first, own.clone()),
                false => qp.post_send(first),
            }
        };
        let Err(refusal) = posted else { return Ok(()) };

        Self::post_failed(this, refusal.error);
        let rejected = refusal.first_rejected;
        if next.is_null() || own.contains(&rejected.addr()) {
            // SAFETY: The device refused one of the context's own work requests, so no completion
            // has come that could free it.
            if let Some(mrs) = unsafe { (*this).registered() } {
                mrs.disarm(rejected);
            }
        }
        Err(refusal.error)
    }

    /// Counts a refused post. The context is not touched, and may be gone.
    #[cold]
    #[inline(never)]
    pub(crate) fn post_failed(this: *const Self, error: Error) {
        stats::count!(PostErrors);
        trace::Context::at(this).error(c"post", error);
    }

    /// Releases everything and leaves the context idle. Does nothing if it is idle already. Where
    /// DMA is bounced or not coherent, a READ's bytes are visible only after this. Does not sleep.
    ///
    /// # Safety
    ///
    /// `qp` must be the context's, and the device must be done with the work requests.
    #[inline(always)]
    pub unsafe fn destroy(&self, qp: &Qp) {
        let (state, Some(kind)) = (self.state(), self.kind()) else {
            return;
        };
        // SAFETY: The context is live, so the field is set.
        if unsafe { (*state).holds } != Holds::Nothing || trace::enabled() {
            // SAFETY: The QP is the context's, and the device is done.
            return unsafe {
                match kind {
                    Kind::Registered => self.destroy_registered(qp),
                    _ => self.destroy_direct(kind),
                }
            };
        }
        // SAFETY: The context is ours, and holds nothing.
        unsafe { (*state).nr_ops = 0 };
    }

    /// # Safety
    ///
    /// As for [`Self::destroy`], of a live context of this kind, which has no MRs.
    #[inline(never)]
    unsafe fn destroy_direct(&self, kind: Kind) {
        let kind = if kind == Kind::Multi {
            Kind::Multi
        } else {
            Kind::Single
        };
        // SAFETY: The context is live and of this kind, and its device is done with it.
        unsafe { self.free(kind) }
    }

    /// # Safety
    ///
    /// As for [`Self::destroy`], of a context that has MRs.
    #[inline(never)]
    unsafe fn destroy_registered(&self, qp: &Qp) {
        // SAFETY: The QP and its device are the context's, and done with it.
        unsafe {
            self.release_mrs(qp);
            self.free(Kind::Registered);
        }
    }

    /// The first half of [`Self::destroy`], which needs the QP.
    ///
    /// # Safety
    ///
    /// `qp` must be the context's, and either the device is done with the work requests or the
    /// MRs will only be freed.
    #[inline(always)]
    pub(crate) unsafe fn release_mrs(&self, qp: &Qp) {
        // SAFETY: The context is ours, and its MRs go back to its own QP, idle or to be freed.
        unsafe {
            if let Some(mrs) = self.registered() {
                mrs.release_mrs(qp);
            }
        }
    }

    /// The second half of [`Self::destroy`], which can wait until the QP is gone.
    ///
    /// # Safety
    ///
    /// The context's device must exist, and be no longer able to reach its memory.
    #[inline(always)]
    pub(crate) unsafe fn unmap(&self) {
        if let Some(kind) = self.kind() {
            // SAFETY: The context is live and of this kind. Its device exists, as the caller promises.
            unsafe { self.free(kind) }
        }
    }

    /// # Safety
    ///
    /// The context must be live and of this kind, and its device exist and be done with it.
    #[inline(always)]
    unsafe fn free(&self, kind: Kind) {
        if trace::enabled() {
            trace::Context::at(self).destroy();
        }
        // SAFETY: The context is live, of this kind and ours, and its device is done with it.
        unsafe { (*self.state()).free(kind) }
    }
}

impl Default for RawCtx {
    fn default() -> Self {
        Self::new()
    }
}
