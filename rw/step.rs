// SPDX-License-Identifier: GPL-2.0

//! One MR's requests, and the keys that they carry.
//!
//! A consumer may ask for a chain and drop it, or post it many times, and the library cannot
//! tell. So whatever is recorded about an MR must be true whether or not the chain runs:
//!
//! - A key without remote access never leaves the host, so it keeps its value. Invalidating it
//!   before the next use is then right whether or not it was registered.
//! - An iWARP READ gives its key to the peer, so it takes a new one. READ_WITH_INV leaves the
//!   MR free, as it was before, so nothing ever has to name the old key again.
//! - With `force_mr`, iWARP READs share their MRs with WRITEs, which do name the old key. There
//!   a READ takes a new key only when the library posts it, and so knows what ran.

use super::{
    plan::WRS_PER_MR,
    work_request::{self, invalidated_key},
    Job,
};
use crate::{
    bindings::{
        self, ib_mr, ib_rdma_wr, ib_reg_wr, ib_send_wr, ib_sge,
        rdma_rw_ctx__bindgen_ty_1_rdma_rw_reg_ctx as RegCtx,
    },
    mr_pool::MrLease,
    prelude::*,
    trace::{self, Invalidation},
    verbs::{Direction, Mr},
};
use core::{
    mem::offset_of,
    ptr::{self, NonNull},
};

/// What is known of a chain's fate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Posting {
    /// The consumer may post it, or not.
    Unknown,
    /// It is about to be posted. If that fails, the MRs are disarmed or never used again.
    Certain,
}

/// # Invariants
///
/// The step holds the lease on `mr`, and its requests point into the step.
#[repr(C)]
pub(super) struct Step {
    sge: ib_sge,
    transfer: ib_rdma_wr,
    register: ib_reg_wr,
    /// Its key is the MR's from before `arm`, and its `next` is null if it is not in the chain.
    invalidate: ib_send_wr,
    mr: NonNull<ib_mr>,
}

// Consumers pass `reg->mr` to ib_check_mr_status().
static_assert!(offset_of!(Step, mr) == offset_of!(RegCtx, mr));

impl Step {
    /// Builds the requests that move `len` bytes of `mr`, `offset` bytes into the transfer.
    /// Returns how many of them a post can have.
    ///
    /// # Safety
    ///
    /// `slot` must be valid for writes, and the step must stay there.
    #[inline(always)]
    pub(super) unsafe fn init(
        slot: *mut Self,
        job: &Job<'_>,
        mr: MrLease<'_>,
        registration: bindings::ib_wr_opcode,
        offset: u32,
        len: u32,
    ) -> u32 {
        // SAFETY: The caller vouches for `slot`.
        let (sge, next) = unsafe { (&raw mut (*slot).sge, &raw mut (*slot).transfer.wr) };
        let mut transfer = work_request::transfer(job.request, offset, sge, 1);
        let (mut access, mut wrs) = (0, WRS_PER_MR);
        if job.request.direction == Direction::Read {
            access = bindings::IB_ACCESS_LOCAL_WRITE;
            if job.port.is_iwarp() {
                access |= bindings::IB_ACCESS_REMOTE_WRITE;
                transfer.wr.opcode = bindings::IB_WR_RDMA_READ_WITH_INV;
                wrs -= u32::from(!mr.needs_invalidation());
            }
        }
        let addr = mr.address();
        let mr = mr.into_raw();
        // SAFETY: The caller vouches for `slot`, and a leased MR is not null.
        unsafe {
            slot.write(Self {
                sge: ib_sge {
                    addr,
                    length: len,
                    lkey: 0,
                },
                transfer,
                register: ib_reg_wr {
                    wr: ib_send_wr {
                        next,
                        ..work_request::quiet(registration)
                    },
                    mr,
                    key: 0,
                    access: access as c_int,
                },
                invalidate: work_request::quiet(bindings::IB_WR_LOCAL_INV),
                mr: NonNull::new_unchecked(mr),
            });
        }
        wrs
    }

    #[inline(always)]
    pub(super) fn mr(&self) -> NonNull<ib_mr> {
        self.mr
    }

    #[inline(always)]
    pub(super) fn transfer(&mut self) -> &mut ib_send_wr {
        &mut self.transfer.wr
    }

    /// Chooses the key, and returns the step's first request.
    #[inline(always)]
    pub(super) fn arm(&mut self, posting: Posting, forced: bool) -> *mut ib_send_wr {
        // SAFETY: The step holds the lease.
        let mr = unsafe { Mr::from_raw(self.mr.as_ptr()) };
        let was_valid = mr.needs_invalidation();
        *invalidated_key(&mut self.invalidate) = mr.lkey();
        if self.transfer.wr.opcode == bindings::IB_WR_RDMA_READ_WITH_INV {
            if posting == Posting::Certain || !(was_valid || forced) {
                mr.advance_key();
                mr.set_needs_invalidation(false);
            }
            *invalidated_key(&mut self.transfer.wr) = mr.lkey();
        } else {
            mr.set_needs_invalidation(true);
        }
        (self.register.key, self.sge.lkey) = (mr.lkey(), mr.lkey());

        let register = &raw mut self.register.wr;
        if was_valid {
            self.invalidate.next = register;
            &raw mut self.invalidate
        } else {
            self.invalidate.next = ptr::null_mut();
            register
        }
    }

    pub(super) fn len(&self) -> u32 {
        self.sge.length
    }

    /// Fires the events of the requests that [`Self::arm`] linked, and returns their number.
    pub(super) fn trace(&self) -> u32 {
        // SAFETY: The step holds the lease.
        let mr = unsafe { Mr::from_raw(self.mr.as_ptr()) };
        let was_valid = !self.invalidate.next.is_null();
        if was_valid {
            trace::invalidate(mr, Invalidation::Local);
        }
        trace::register(mr, self.register.access as u32);
        if self.transfer.wr.opcode == bindings::IB_WR_RDMA_READ_WITH_INV {
            trace::invalidate(mr, Invalidation::WithRead);
        }
        WRS_PER_MR - u32::from(!was_valid)
    }

    pub(super) fn has(&self, wr: *const ib_send_wr) -> bool {
        [&self.invalidate, &self.register.wr, &self.transfer.wr]
            .map(ptr::from_ref)
            .contains(&wr)
    }

    /// Records the MR's state after only the requests before `rejected` ran, or none of them.
    pub(super) fn disarm(&mut self, rejected: Option<*const ib_send_wr>) {
        // SAFETY: The step holds the lease.
        let mr = unsafe { Mr::from_raw(self.mr.as_ptr()) };
        if rejected == Some(&raw const self.transfer.wr) {
            mr.set_needs_invalidation(true);
            return;
        }
        let invalidated = rejected == Some(&raw const self.register.wr);
        mr.set_key_byte(*invalidated_key(&mut self.invalidate) as u8);
        mr.set_needs_invalidation(!self.invalidate.next.is_null() && !invalidated);
    }
}
