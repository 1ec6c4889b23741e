// SPDX-License-Identifier: GPL-2.0

//! What the library keeps in the bytes of a `struct rdma_rw_ctx`.
//!
//! Consumers allocate that structure and read two things in it: `nr_ops`, to tell whether the
//! context is live, and `reg->mr` of a signature context. The rest is private.

use super::{mapping::MappingKind, registered::Registered};
use crate::{
    bindings::{dma_iova_state, ib_rdma_wr, ib_sge, rdma_rw_ctx},
    prelude::*,
};
use core::mem::{offset_of, ManuallyDrop};

/// How many SGEs fit in the context itself.
pub(super) const INLINE_SGES: usize = 2;

/// # Invariants
///
/// While `nr_ops` is zero, the other fields mean nothing and may be uninitialised. Otherwise
/// `kind` says which field of `head` is in use, and `mapping`, `mapped_entries` and `mapped`
/// are the parts of a `Mapping`.
#[repr(C)]
pub(super) struct State {
    /// The number of READ or WRITE requests.
    pub(super) nr_ops: u32,
    pub(super) kind: Kind,
    pub(super) mapping: MappingKind,
    pub(super) mapped_entries: u16,
    pub(super) head: Head,
    pub(super) slots: Slots,
    pub(super) mapped: *mut c_void,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    /// `head.wr` is the only request, and its SGEs are in `slots.sges`.
    Inline,
    /// `head.wr` is the first request, its SGEs start an allocation that the context owns, and
    /// `slots.last` is the last request.
    Spilled,
    /// `head.registered` has the requests.
    Registered,
}

#[repr(C)]
pub(super) union Head {
    pub(super) wr: ManuallyDrop<ib_rdma_wr>,
    pub(super) registered: ManuallyDrop<Registered>,
}

#[repr(C)]
pub(super) union Slots {
    pub(super) sges: ManuallyDrop<[ib_sge; INLINE_SGES]>,
    pub(super) last: *mut ib_rdma_wr,
    pub(super) iova: ManuallyDrop<IovaSlots>,
}

/// An IOVA run needs one SGE, which leaves the other's place for its state.
#[repr(C)]
pub(super) struct IovaSlots {
    pub(super) sge: ib_sge,
    pub(super) state: dma_iova_state,
}

static_assert!(size_of::<State>() <= size_of::<rdma_rw_ctx>());
static_assert!(align_of::<State>() <= align_of::<rdma_rw_ctx>());
static_assert!(offset_of!(State, nr_ops) == offset_of!(rdma_rw_ctx, nr_ops));
static_assert!(offset_of!(State, head) == offset_of!(rdma_rw_ctx, __bindgen_anon_1));
