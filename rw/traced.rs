// SPDX-License-Identifier: GPL-2.0

//! What a context does besides while tracepoints are on. The events' fields are read back from
//! the finished requests, so that the builders keep nothing for them.

use super::{registered::Registered, state::Kind, work_request, Posting, RawCtx};
use crate::{
    bindings::{ib_cqe, ib_send_wr},
    stats::Strategy,
    trace,
    verbs::{Direction, Qp},
};
use core::{iter, ptr::NonNull, slice};

impl RawCtx {
    /// Passes `wrs` on, so that the caller need not keep it across the call.
    ///
    /// # Safety
    ///
    /// The context must just have been initialised, on `qp`.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn trace_init(&self, qp: &Qp, wrs: u32) -> u32 {
        // SAFETY: The context is live, and still this thread's alone.
        let (how, bytes) = unsafe {
            match self.kind() {
                Some(Kind::Registered) => Registered::of(self.state()).describe(),
                _ => self.describe_direct(),
            }
        };
        trace::Context::at(self).init(qp, how, bytes, wrs);
        wrs
    }

    /// # Safety
    ///
    /// The context must be live, without MRs, and used by nothing else.
    unsafe fn describe_direct(&self) -> ((Strategy, Direction), u32) {
        let state = self.state();
        // SAFETY: The context has `nr_ops` linked requests, each with its SGEs.
        unsafe {
            let first = &*(&raw const (*state).head.wr).cast::<ib_send_wr>();
            let (sges, bytes) = requests(first.into())
                .take((*state).nr_ops as usize)
                .flat_map(|wr| slice::from_raw_parts(wr.sg_list, wr.num_sge as usize))
                .fold((0usize, 0u32), |(sges, bytes), sge| {
                    (sges + 1, bytes.wrapping_add(sge.length))
                });
            let strategy = if sges == 1 {
                Strategy::Single
            } else {
                Strategy::Multi
            };
            ((strategy, work_request::direction(first)), bytes)
        }
    }

    /// # Safety
    ///
    /// As for [`Self::wrs`].
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn arm_traced(
        &self,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        // SAFETY: The same requirements. The context is live if it has a chain.
        unsafe {
            let first = self.link_chain(posting, cqe, next)?;
            let wrs = match self.kind()? {
                Kind::Registered => Registered::of(self.state()).trace_steps(),
                _ => (*self.state()).nr_ops,
            };
            trace::Context::at(self).post(wrs, !next.is_null());
            Some(first)
        }
    }

    /// # Safety
    ///
    /// As for [`Self::destroy`].
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn destroy_traced(&self, qp: &Qp) {
        // SAFETY: The same requirements.
        unsafe {
            self.release_mrs(qp);
            self.unmap(qp.device());
        }
    }
}

/// A chain's requests. A link is followed only when its request is asked for.
///
/// # Safety
///
/// As many requests as are taken must be valid for `'a`.
unsafe fn requests<'a>(first: NonNull<ib_send_wr>) -> impl Iterator<Item = &'a ib_send_wr> {
    let mut next = first.as_ptr();
    iter::from_fn(move || {
        // SAFETY: The caller vouches for each request that it takes.
        let wr = unsafe { next.as_ref() }?;
        next = wr.next;
        Some(wr)
    })
}
