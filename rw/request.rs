// SPDX-License-Identifier: GPL-2.0

//! What a caller asks for, and the work requests that say so to the device.

use super::{
    plan::{self, Policy},
    provision,
};
use crate::{
    bindings::{ib_rdma_wr, ib_sge},
    verbs::{wr, Direction, Port, Qp},
};
use core::num::NonZeroU32;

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
    /// Whether the caller may use a READ's bytes before it destroys the context.
    pub(crate) syncs_at_completion: bool,
}

impl Request {
    /// A request that follows ib_core's `force_mr`.
    #[inline]
    pub fn new(direction: Direction, remote_addr: u64, rkey: u32) -> Self {
        Self {
            direction,
            remote_addr,
            rkey,
            force_mr: provision::ib_core_forces_mr(),
            syncs_at_completion: false,
        }
    }

    /// A C consumer's request.
    #[inline]
    pub(crate) fn of_consumer(direction: Direction, remote_addr: u64, rkey: u32) -> Self {
        Self {
            syncs_at_completion: true,
            ..Self::new(direction, remote_addr, rkey)
        }
    }

    pub(super) fn is_read(&self) -> bool {
        self.direction == Direction::Read
    }

    /// The READ or WRITE for the part of the transfer that starts `offset` bytes in.
    #[inline(always)]
    pub(super) fn wr(&self, offset: u32, sges: *mut ib_sge, count: u32) -> ib_rdma_wr {
        // `plan::max_bytes_at` keeps this from wrapping.
        let remote_addr = self.remote_addr.wrapping_add(offset.into());
        wr::rdma(self.direction, (remote_addr, self.rkey), sges, count)
    }
}

/// A request, on a port that exists and a QP that has SGEs for it.
#[derive(Clone, Copy)]
pub(super) struct Checked<'a> {
    pub(super) qp: &'a Qp,
    pub(super) port: Port<'a>,
    pub(super) request: Request,
    pub(super) max_sge: NonZeroU32,
}

impl<'a> Checked<'a> {
    #[inline(always)]
    pub(super) fn new(qp: &'a Qp, port: u32, request: Request) -> Option<Self> {
        Some(Self {
            qp,
            port: qp.device().port(port).ok()?,
            request,
            max_sge: NonZeroU32::new(qp.max_sge(request.direction))?,
        })
    }

    pub(super) fn is_read(&self) -> bool {
        self.request.is_read()
    }

    pub(super) fn policy(&self) -> Policy {
        provision::policy(self.port, self.request.force_mr)
    }

    pub(super) fn requires_mr(&self) -> bool {
        self.policy().requires_mr(self.is_read())
    }

    pub(super) fn mr_depth(&self) -> u32 {
        provision::mr_depth(self.port.device(), self.qp.has_integrity())
    }

    pub(super) fn max_bytes(&self) -> u32 {
        plan::max_bytes_at(self.request.remote_addr)
    }
}
