// SPDX-License-Identifier: GPL-2.0

//! One MR's work requests: LOCAL_INV if it needs one, REG_MR, and the READ or WRITE.

use crate::{
    bindings::{
        self, ib_mr, ib_rdma_wr, ib_reg_wr, ib_send_wr, ib_sge,
        rdma_rw_ctx__bindgen_ty_1_rdma_rw_reg_ctx as RegCtx,
    },
    mr_pool::{
        keys::{self, Posting},
        MrLease,
    },
    observe::trace::{self, Invalidation},
    prelude::*,
    rw::{plan::Plan, policy::WRS_PER_MR},
    verbs::{
        wr::{self, invalidated_key},
        Mr,
    },
};
use core::{
    mem::offset_of,
    ptr::{self, NonNull},
};

/// # Invariants
///
/// The step holds the lease on `mr`, and its work requests point into the step.
#[repr(C)]
pub(super) struct Step {
    sge: ib_sge,
    pub(super) transfer: ib_rdma_wr,
    register: ib_reg_wr,
    /// Its key is the MR's from before `arm`, and its `next` is null if it is not in the chain.
    invalidate: ib_send_wr,
    mr: NonNull<ib_mr>,
}

// Consumers pass `reg->mr` to ib_check_mr_status().
static_assert!(offset_of!(Step, mr) == offset_of!(RegCtx, mr));

impl Step {
    /// Builds the work requests that move `len` bytes of `mr`, `offset` bytes into the transfer.
    ///
    /// # Safety
    ///
    /// `slot` must be valid for writes, and the step must stay there.
    #[inline]
    pub(super) unsafe fn init(
        slot: *mut Self,
        plan: &Plan<'_>,
        mr: MrLease<'_>,
        registration: bindings::ib_wr_opcode,
        (offset, length): (u32, u32),
    ) {
        let sge = slot.wrapping_byte_add(offset_of!(Self, sge)).cast();
        let next = slot.wrapping_byte_add(offset_of!(Self, transfer)).cast();
        let (mut transfer, mut access) = (plan.wr(offset, sge, 1), 0);
        if plan.remote.is_read() {
            access = bindings::IB_ACCESS_LOCAL_WRITE;
            if plan.port.is_iwarp() {
                access |= bindings::IB_ACCESS_REMOTE_WRITE;
                transfer.wr.opcode = bindings::IB_WR_RDMA_READ_WITH_INV;
            }
        }
        let mut register = wr::register(registration, &mr, 0, access);
        register.wr.next = next;
        let (addr, mr) = (mr.address(), mr.into_non_null());
        // INVARIANT: The lease moves here.
        let step = Self {
            sge: ib_sge {
                addr,
                length,
                lkey: 0,
            },
            transfer,
            register,
            invalidate: wr::unsignalled(bindings::IB_WR_LOCAL_INV),
            mr,
        };
        // SAFETY: `slot` is valid for writes.
        unsafe { slot.write(step) };
    }

    pub(super) fn lease(&self) -> NonNull<ib_mr> {
        self.mr
    }

    pub(super) fn mr(&self) -> &Mr {
        // SAFETY: The step holds the lease.
        unsafe { Mr::from_raw(self.mr.as_ptr()) }
    }

    pub(super) fn len(&self) -> u32 {
        self.sge.length
    }

    fn invalidates_itself(&self) -> bool {
        self.transfer.wr.opcode == bindings::IB_WR_RDMA_READ_WITH_INV
    }

    /// Chooses the key, and returns the step's first work request.
    #[inline]
    pub(super) fn arm(&mut self, posting: Posting, forced: bool) -> *mut ib_send_wr {
        let was_valid = self.mr().needs_invalidation();
        *invalidated_key(&mut self.invalidate) = self.mr().lkey();
        if self.invalidates_itself() {
            keys::for_iwarp_read(self.mr(), posting, forced);
            *invalidated_key(&mut self.transfer.wr) = self.mr().lkey();
        } else {
            keys::for_local_use(self.mr());
        }
        let key = self.mr().lkey();
        (self.register.key, self.sge.lkey) = (key, key);

        let register = &raw mut self.register.wr;
        if was_valid {
            self.invalidate.next = register;
            &raw mut self.invalidate
        } else {
            self.invalidate.next = ptr::null_mut();
            register
        }
    }

    /// Fires the events of the work requests that [`Self::arm`] linked, and returns their number.
    pub(super) fn trace(&self) -> u32 {
        let was_valid = !self.invalidate.next.is_null();
        if was_valid {
            trace::invalidate(self.mr(), Invalidation::Local);
        }
        trace::register(self.mr(), self.register.access as u32);
        if self.invalidates_itself() {
            trace::invalidate(self.mr(), Invalidation::WithRead);
        }
        WRS_PER_MR - u32::from(!was_valid)
    }

    /// Whether `wr` is the step's LOCAL_INV or REG_MR.
    pub(super) fn is_ahead_of_transfer(&self, wr: *const ib_send_wr) -> bool {
        ptr::eq(wr, &self.invalidate) || ptr::eq(wr, &self.register.wr)
    }

    /// Records the MR's state after a post that stopped at `rejected`, in this step or before it.
    pub(super) fn disarm(&mut self, rejected: *const ib_send_wr) {
        let key = match ptr::eq(rejected, &self.transfer.wr) {
            true => self.register.key,
            false => *invalidated_key(&mut self.invalidate),
        };
        keys::refused(self.mr(), key);
    }
}
