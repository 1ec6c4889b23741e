// SPDX-License-Identifier: GPL-2.0

//! What the library keeps in the bytes of a `struct rdma_rw_ctx`.
//!
//! Consumers allocate that structure and read two things in it: `nr_ops`, to tell whether the
//! context is live, and `reg->mr` of a signature context. The rest is private.

use super::{
    direct::{Multi, Single},
    mapping::Held,
    mr::Registered,
};
use crate::{bindings::rdma_rw_ctx, prelude::*};
use core::mem::{offset_of, ManuallyDrop};

/// # Invariants
///
/// While `nr_ops` is zero, the other fields mean nothing and may be uninitialised. Otherwise
/// `kind` says which field of `wrs` is in use.
#[repr(C)]
pub(super) struct State {
    /// The number of READs or WRITEs.
    pub(super) nr_ops: u32,
    pub(super) kind: Kind,
    /// Whether destroying it takes more than clearing `nr_ops`.
    pub(super) holds_anything: bool,
    pub(super) from_bvecs: bool,
    pub(super) wrs: Wrs,
    pub(super) held: Held,
}

impl State {
    /// What describes the mapping of a live context.
    #[inline(always)]
    pub(super) fn description(&mut self) -> *mut c_void {
        self.held
            .description(Single::sge((&raw mut self.wrs).cast()))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    Single,
    Multi,
    Registered,
}

#[repr(C)]
pub(super) union Wrs {
    pub(super) single: ManuallyDrop<Single>,
    pub(super) multi: ManuallyDrop<Multi>,
    pub(super) registered: ManuallyDrop<Registered>,
}

static_assert!(size_of::<State>() <= size_of::<rdma_rw_ctx>());
static_assert!(align_of::<State>() <= align_of::<rdma_rw_ctx>());
static_assert!(offset_of!(State, nr_ops) == offset_of!(rdma_rw_ctx, nr_ops));
static_assert!(offset_of!(State, wrs) == offset_of!(rdma_rw_ctx, __bindgen_anon_1));
