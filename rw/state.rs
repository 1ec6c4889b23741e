// SPDX-License-Identifier: GPL-2.0

//! What the library keeps in the bytes of a `struct rdma_rw_ctx`.
//!
//! Consumers allocate that structure and read two things in it: `nr_ops`, to tell whether the
//! context is live, and `reg->mr` of a signature context. The rest is private.

use super::{
    direct::{Multi, Single},
    mapping::Mapping,
    mr::registered::Registered,
    policy::WRS_PER_MR,
    sync::synced::Synced,
};
use crate::{
    bindings::{ib_cqe, ib_send_wr, rdma_rw_ctx},
    mr_pool::keys::Posting,
    observe::{stats::Strategy, trace},
    prelude::*,
    verbs::{wr, Qp},
};
use core::{
    mem::{self, offset_of},
    ptr::{self, NonNull},
};

/// The tag is C's `nr_ops`, and the first field of a variant starts where C has `reg`.
///
/// Dropping it unmaps and frees everything but MRs, which need their QP.
#[repr(u32)]
pub(super) enum State {
    Idle = 0,
    Single(Single, Held),
    Multi(Multi, Held),
    Registered(Registered, Held),
}

static_assert!(size_of::<State>() <= size_of::<rdma_rw_ctx>());
static_assert!(align_of::<State>() <= align_of::<rdma_rw_ctx>());
static_assert!(offset_of!(rdma_rw_ctx, nr_ops) == 0);
static_assert!(offset_of!(rdma_rw_ctx, __bindgen_anon_1) == align_of::<Registered>());

/// A context's memory.
pub(super) enum Held {
    Plain(Mapping),
    Synced(Synced),
}

impl State {
    #[inline]
    pub(super) fn mrs(&mut self) -> Option<&mut Registered> {
        match self {
            Self::Registered(mrs, _) => Some(mrs),
            _ => None,
        }
    }

    /// The strategy, and the most send queue entries that one post takes.
    #[inline(always)]
    pub(super) fn summary(&self) -> (Strategy, u32) {
        match self {
            Self::Idle | Self::Single(..) => (Strategy::Single, 1),
            Self::Multi(multi, _) => (Strategy::Multi, multi.len()),
            // Even an MR that is free now needs a LOCAL_INV after a post that was cut short.
            Self::Registered(mrs, _) => (mrs.strategy(), mrs.len().wrapping_mul(WRS_PER_MR)),
        }
    }

    /// Has the memory of a new context on `qp` synced at each post and, with `at_completion`, before
    /// each completion. After an error the context is idle. Sleeps.
    #[cold]
    #[inline(never)]
    pub(super) fn add_syncs(&mut self, qp: &Qp, at_completion: bool) -> Result {
        let (held, protection) = match self {
            Self::Idle => return Ok(()),
            Self::Single(_, held) | Self::Multi(_, held) => (held, None),
            Self::Registered(mrs, held) => (held, mrs.protection.as_mut()),
        };
        let Held::Plain(data) = held else {
            return Ok(());
        };
        let take = || {
            [
                mem::take(data),
                protection.map(mem::take).unwrap_or_default(),
            ]
        };
        let result = Synced::new(at_completion.then_some(qp), take);
        let result = result.map(|synced| *held = Held::Synced(synced));
        if result.is_err() {
            if let Some(mrs) = self.mrs() {
                // SAFETY: They are this QP's, and the device has never seen the context.
                unsafe { mrs.release(qp) };
            }
            self.clear();
        }
        result
    }

    /// Readies any context for a post, ends its chain, and returns the chain's start.
    ///
    /// # Safety
    ///
    /// As for [`Registered::arm`].
    #[inline(always)]
    pub(super) unsafe fn arm(
        &mut self,
        posting: Posting,
        cqe: *mut ib_cqe,
        next: *mut ib_send_wr,
    ) -> Option<NonNull<ib_send_wr>> {
        let ((first, last), held) = match self {
            Self::Idle => return None,
            Self::Single(single, held) => (single.ends(), held),
            Self::Multi(multi, held) => (multi.ends(), held),
            // SAFETY: The two functions have one contract.
            Self::Registered(mrs, held) => (unsafe { mrs.arm(posting) }?, held),
        };
        wr::end_chain(last, cqe, next);
        if let Held::Synced(synced) = held {
            synced.hand_to_device(first, last, cqe);
        }
        if trace::enabled() {
            let wrs = self.mrs().map(Registered::trace);
            let wrs = wrs.unwrap_or_else(|| self.summary().1);
            trace::ContextId::at(self).post(wrs, !next.is_null());
        }
        Some(first)
    }

    /// `*self = Idle`, without first copying the old value aside.
    #[inline]
    pub(super) fn clear(&mut self) {
        // SAFETY: The next line replaces the value.
        unsafe { ptr::drop_in_place(self) };
        // SAFETY: A reference is valid for writes.
        unsafe { ptr::write(self, Self::Idle) };
    }
}
