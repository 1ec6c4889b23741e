// SPDX-License-Identifier: GPL-2.0

//! What the library keeps in the bytes of a `struct rdma_rw_ctx`.
//!
//! Consumers allocate that structure and read two things in it: `nr_ops`, to tell whether the
//! context is live, and `reg->mr` of a signature context. The rest is private.

use super::{
    direct::{Multi, Single},
    mapping::{Described, Held},
    mr::Registered,
    sink::Sink,
};
use crate::{
    bindings::{ib_cqe, ib_send_wr, ib_sge, rdma_rw_ctx},
    prelude::*,
    sys::{dma::Unmap, Block},
    verbs::Qp,
};
use core::{
    mem::{self, offset_of, ManuallyDrop},
    ptr::{self, NonNull},
};

/// # Invariants
///
/// While `nr_ops` is zero, the other fields mean nothing and may be uninitialised. Otherwise
/// `kind` says which field of `wrs` is in use, and `holds` whether the block of `held` is a sink,
/// which it can be only if the mapping needs syncs.
#[repr(C)]
pub(super) struct State {
    /// The number of READs or WRITEs.
    pub(super) nr_ops: u32,
    pub(super) kind: Kind,
    pub(super) holds: Holds,
    pub(super) wrs: Wrs,
    pub(super) held: Held,
}

/// Every method is for a live context.
impl State {
    #[inline(always)]
    fn own_sge(&self) -> *mut ib_sge {
        Single::sge((&raw const self.wrs).cast_mut().cast())
    }

    /// The data and the protection information, of a context that has no sink.
    fn memory(&self) -> [Described; 2] {
        let own_sge = self.own_sge();
        let protection = match self.kind {
            // SAFETY: The kind says that this field is in use.
            Kind::Registered => unsafe { &self.wrs.registered.protection },
            _ => &Held::NOTHING,
        };
        [
            self.held.described(own_sge),
            protection.described(ptr::null_mut()),
        ]
    }

    fn last_wr(&mut self) -> Option<&mut ib_send_wr> {
        match self.kind {
            // SAFETY: The kind says that this field is in use. It starts with its work request.
            Kind::Single => unsafe { (&raw mut self.wrs).cast::<ib_send_wr>().as_mut() },
            // SAFETY: The kind says that this field is in use, and the context keeps its chain.
            Kind::Multi => unsafe { self.wrs.multi.ends().1.as_mut() },
            // SAFETY: The kind says that this field is in use.
            Kind::Registered => unsafe { (*self.wrs.registered).last_wr() },
        }
    }

    /// Has a READ's memory synced for the CPU before each completion. After an error the context is
    /// idle. Sleeps.
    ///
    /// # Safety
    ///
    /// The context must be a READ on `qp` that was never posted, and has no sink yet.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn add_sink(&mut self, qp: &Qp) -> Result {
        let memory = self.memory();
        // SAFETY: `free` removes the sink before it unmaps the memory.
        let installed = unsafe { Sink::install(&mut self.held.block, qp, memory) };
        if installed.is_ok() {
            self.holds = Holds::Sink;
            return installed;
        }
        if self.kind == Kind::Registered {
            // SAFETY: The kind says that this field is in use, and its MRs are this QP's and idle.
            unsafe { (*self.wrs.registered).release_mrs(qp) };
        }
        // SAFETY: The device has never seen the context.
        unsafe { self.free(self.kind) };
        installed
    }

    /// Unmaps and frees what the context holds, but for its MRs, and leaves it idle.
    ///
    /// # Safety
    ///
    /// The context must be of this kind, and its device exist and be done with it.
    #[inline(always)]
    pub(super) unsafe fn free(&mut self, kind: Kind) {
        self.nr_ops = 0;
        if !self.held.mapping.is_none() {
            match self.held.mapping.needs_sync() {
                // SAFETY: The device is done, and this is the context's own SGE.
                false => unsafe { self.held.undo(self.own_sge(), Unmap::AndSync) },
                // SAFETY: The device is done.
                true => unsafe { self.unmap_synced() },
            }
        }
        match kind {
            Kind::Single => (),
            // SAFETY: The field is in use, and that of an idle context is not read again.
            Kind::Multi => unsafe { ManuallyDrop::drop(&mut self.wrs.multi) },
            // SAFETY: The same, and the device is done.
            Kind::Registered => unsafe { ManuallyDrop::take(&mut self.wrs.registered).free() },
        }
        // SAFETY: The block of an idle context is not read again.
        unsafe { ptr::drop_in_place(&mut self.held.block) };
    }

    /// Leaves alone what a sink has given to the CPU already.
    ///
    /// # Safety
    ///
    /// Call once, when the device is done with the memory.
    #[cold]
    #[inline(never)]
    unsafe fn unmap_synced(&mut self) {
        // SAFETY: The block is a sink, by the type invariant.
        let how = match self.holds == Holds::Sink && unsafe { Sink::remove(&mut self.held.block) } {
            true => Unmap::Only,
            false => Unmap::AndSync,
        };
        // SAFETY: The device is done, and this is the context's own SGE.
        unsafe { self.held.undo(self.own_sge(), how) };
        if self.kind == Kind::Registered {
            // SAFETY: The kind says that this field is in use.
            let registered = unsafe { &mut *self.wrs.registered };
            let protection = mem::replace(&mut registered.protection, Held::NOTHING);
            // SAFETY: The device is done, and a list that is mapped has its block.
            unsafe { protection.undo(ptr::null_mut(), how) };
        }
    }

    /// Syncs the memory for the chain that starts at `first`, and was just ended for `cqe`.
    ///
    /// # Safety
    ///
    /// The device must still exist, and no post may be running.
    #[inline(never)]
    pub(super) unsafe fn hand_to_device(&mut self, first: NonNull<ib_send_wr>, cqe: *mut ib_cqe) {
        let block = self.held.block.as_ref().map(Block::as_ptr::<Sink>);
        if self.holds != Holds::Sink {
            for part in self.memory() {
                // SAFETY: A live context keeps its mappings and their descriptions.
                unsafe { part.sync_for_device() };
            }
        } else if let (Some(sink), Some(last)) = (block, self.last_wr()) {
            // SAFETY: The block is a sink by the type invariant, and the context's alone.
            unsafe { &mut *sink }.arm(first, last, cqe);
        }
    }
}

/// What destroying a context takes, besides clearing `nr_ops`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Holds {
    Nothing,
    Resources,
    /// Those, and a [`Sink`].
    Sink,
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
