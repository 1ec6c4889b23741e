// SPDX-License-Identifier: GPL-2.0

//! What a device can do for one connection.

use crate::{
    bindings,
    compat::limit,
    prelude::*,
    rw::{self, Policy, Provision},
    verbs::{
        driver::{self, Driver, Transport},
        Direction, Port,
    },
};
use kernel::page::PAGE_SIZE;

/// More SGEs would make every entry of a hardware queue larger.
pub(super) const MAX_SGES: usize = 16;

/// What the device of an [`Endpoint`](super::Endpoint) allows one connection.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Limits {
    /// The most send queue entries, those of registrations included.
    pub send_queue: u32,
    /// The most for [`Config::receives`](super::Config::receives).
    pub receives: u32,
    /// The most MRs, which all connections of the device share.
    pub mrs: u32,
    /// The most pages in an MR; 0 if the device lacks fast registration.
    pub mr_depth: u32,
    /// The most for [`Config::max_payload`](super::Config::max_payload).
    pub payload: usize,
    /// The most pages, whole or in part, that the payload of one Send may lie in.
    pub payload_pages: u32,
    /// How many completion vectors there are to choose from.
    pub completion_vectors: u32,
    pub(super) driver: Driver,
    pub(super) transport: Transport,
    pub(super) send_sges: u32,
    read_sges: u32,
    pub(super) responder_resources: u8,
    pub(super) initiator_depth: u8,
    policy: Policy,
}

/// What one transfer holds while it is in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Entries of [`Config::send_queue`](super::Config::send_queue).
    pub wrs: u32,
    /// MRs of [`Config::transfer_mrs`](super::Config::transfer_mrs).
    pub mrs: u32,
}

impl Limits {
    pub(super) fn new(port: Port<'_>, number: u32) -> Self {
        let device = port.device().attributes();
        let extensions = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        let registers = device.device_cap_flags & extensions != 0;
        // Both queues share one CQ, and each keeps an entry for draining.
        let queue = limit(device.max_qp_wr)
            .min(limit(device.max_cqe) / 2)
            .saturating_sub(1);
        let send_sges = limit(device.max_send_sge).min(MAX_SGES as u32);
        let receive_sges = limit(device.max_recv_sge).min(MAX_SGES as u32);
        Self {
            send_queue: queue,
            receives: queue,
            mrs: limit(device.max_mr),
            mr_depth: Provision::new(port).mr_depth() * u32::from(registers),
            payload: receive_sges.saturating_sub(1) as usize * PAGE_SIZE,
            payload_pages: send_sges.saturating_sub(1),
            completion_vectors: driver::completion_vectors(port.device()),
            driver: Driver::of(port.device()),
            transport: Transport::of(port, number),
            send_sges,
            read_sges: send_sges.min(limit(device.max_sge_rd)),
            responder_resources: device.max_qp_rd_atom.try_into().unwrap_or(u8::MAX),
            initiator_depth: device.max_qp_init_rd_atom.try_into().unwrap_or(u8::MAX),
            policy: Policy {
                iwarp: port.is_iwarp(),
                max_sgl_rd: device.max_sgl_rd,
                force_mr: false,
            },
        }
    }

    /// The most that a transfer of `len` bytes with one region takes, if its memory has no hole.
    pub fn cost(&self, len: usize, direction: Direction, force_mr: bool) -> Cost {
        let pages = u32::try_from(len.div_ceil(PAGE_SIZE)).unwrap_or(u32::MAX);
        let mrs = pages.div_ceil(self.mr_depth.max(1));
        self.cost_of(pages, mrs, direction, force_mr)
    }

    /// The same for `ranges` ranges within a page each, which would fill `mrs` MRs.
    pub(super) fn cost_of(
        &self,
        ranges: u32,
        mrs: u32,
        direction: Direction,
        force_mr: bool,
    ) -> Cost {
        let policy = self.policy(force_mr);
        let (read, sges) = match direction {
            Direction::Read => (true, self.read_sges),
            Direction::Write => (false, self.send_sges),
        };
        let direct = ranges.div_ceil(sges.max(1));
        let registered = mrs.saturating_mul(rw::WRS_PER_MR);
        let (wrs, mrs) = if policy.requires_mr(read) {
            (registered, mrs)
        } else if policy.mr_pays_past(read, ranges as usize, sges).is_some() {
            (registered.max(direct), mrs)
        } else {
            (direct, 0)
        };
        Cost { wrs, mrs }
    }

    pub(super) fn policy(&self, force_mr: bool) -> Policy {
        Policy {
            force_mr,
            ..self.policy
        }
    }

    pub(super) fn require_fast_registration(&self) -> Result {
        if self.mr_depth == 0 {
            pr_err!("the device lacks fast registration (IB_DEVICE_MEM_MGT_EXTENSIONS)\n");
            return Err(EOPNOTSUPP);
        }
        Ok(())
    }
}
