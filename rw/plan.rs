// SPDX-License-Identifier: GPL-2.0

//! What a caller asks for, checked against its QP and port.

use super::{
    policy::{self, Policy},
    qp::provision,
};
use crate::{
    bindings::{ib_rdma_wr, ib_sge},
    observe::{stats::Strategy, trace},
    sys::dma::DmaDevice,
    verbs::{wr, Device, Direction, Port, Qp},
};
use core::num::NonZeroU32;

/// The remote side of a transfer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Remote {
    /// READ or WRITE.
    pub direction: Direction,
    /// Where the transfer starts in the peer's memory.
    pub address: u64,
    /// The peer's key for that memory.
    pub rkey: u32,
    /// Whether to use MRs even where the device can do without. The QP must have a pool, and
    /// all its transfers must agree.
    pub force_mr: bool,
    /// Whether the caller may use a READ's bytes before it destroys the context, as C consumers do.
    pub(crate) syncs_at_completion: bool,
}

impl Remote {
    /// A transfer that follows ib_core's `force_mr`.
    #[inline]
    pub fn new(direction: Direction, address: u64, rkey: u32) -> Self {
        Self {
            direction,
            address,
            rkey,
            force_mr: provision::ib_core_forces_mr(),
            syncs_at_completion: false,
        }
    }

    pub(super) fn is_read(&self) -> bool {
        self.direction == Direction::Read
    }
}

/// A transfer, on a port that exists and a QP that has SGEs for it.
#[derive(Clone, Copy)]
pub(super) struct Plan<'a> {
    pub(super) qp: &'a Qp,
    pub(super) port: Port<'a>,
    pub(super) remote: Remote,
}

impl<'a> Plan<'a> {
    #[inline(always)]
    pub(super) fn new(qp: &'a Qp, port: u32, remote: Remote) -> Option<Self> {
        let port = qp.device().port(port).ok()?;
        (qp.max_sge(remote.direction) != 0).then_some(Self { qp, port, remote })
    }

    pub(super) fn device(&self) -> &'a Device {
        self.port.device()
    }

    pub(super) fn dma(&self) -> Option<&'a DmaDevice> {
        self.device().dma()
    }

    pub(super) fn direction(&self) -> Direction {
        self.remote.direction
    }

    pub(super) fn max_sge(&self) -> NonZeroU32 {
        NonZeroU32::new(self.qp.max_sge(self.direction())).unwrap_or(NonZeroU32::MIN)
    }

    pub(super) fn policy(&self) -> Policy {
        provision::policy(self.port, self.remote.force_mr)
    }

    pub(super) fn requires_mr(&self) -> bool {
        policy::requires_mr(self.remote.force_mr, self.remote.is_read(), || {
            self.port.is_iwarp()
        })
    }

    pub(super) fn mr_depth(&self) -> u32 {
        provision::mr_depth(self.device(), self.qp.has_integrity())
    }

    pub(super) fn syncs_at_completion(&self) -> bool {
        self.remote.syncs_at_completion && self.remote.is_read()
    }

    /// Counts and traces a new context, and returns its `wrs`.
    #[inline(always)]
    pub(super) fn report<T>(
        &self,
        context: &T,
        (strategy, wrs): (Strategy, u32),
        bytes: u32,
    ) -> u32 {
        strategy.count(self.qp.device(), bytes);
        if trace::enabled() {
            trace::ContextId::at(context).init(self.qp, (strategy, self.direction()), bytes, wrs);
        }
        wrs
    }

    /// An SGE for mapped memory, under the PD's own key.
    pub(super) fn sge(&self, addr: u64, length: u32) -> ib_sge {
        let lkey = self.qp.local_dma_lkey();
        ib_sge { addr, length, lkey }
    }

    /// The READ or WRITE for the part of the transfer that starts `offset` bytes in.
    #[inline]
    pub(super) fn wr(&self, offset: u32, sges: *mut ib_sge, count: u32) -> ib_rdma_wr {
        // `policy::fits` keeps this from wrapping.
        let address = self.remote.address.wrapping_add(offset.into());
        wr::rdma(self.direction(), (address, self.remote.rkey), sges, count)
    }
}
