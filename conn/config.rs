// SPDX-License-Identifier: GPL-2.0

//! What a device can do, and what a connection asks of it.

use crate::{
    bindings,
    compat::limit,
    prelude::*,
    rw::{self, Policy, Provision},
    verbs::{Direction, Port},
};
use core::ops::RangeInclusive;
use kernel::{page::PAGE_SIZE, sizes::SZ_1M};

/// More SGEs would make every entry of a hardware send queue larger.
const MAX_SGES: u32 = 16;
const MAX_MESSAGE: usize = SZ_1M;

/// The size of a connection. Start from [`Config::default`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Config<'a> {
    /// Send queue entries for messages and transfers in flight; see [`Limits::cost`].
    ///
    /// Each of [`Self::registration_mrs`] gets two more, so it never waits for an entry.
    pub send_queue: u32,
    /// How many messages may arrive before one is taken. On iWARP one more ends the connection.
    pub receives: u32,
    /// The longest message in either direction, up to 1 MiB.
    pub max_message: usize,
    /// The longest READ or WRITE.
    pub max_transfer: usize,
    /// The first and the greatest size of the pool for READs and WRITEs, if they need one.
    pub transfer_mrs: RangeInclusive<u32>,
    /// The first and the greatest size of the pool for registrations.
    pub registration_mrs: RangeInclusive<u32>,
    /// The most pages in an MR of a registration. [`Limits::mr_depth`] applies if it is less.
    pub mr_depth: u32,
    /// Whether READs and WRITEs use MRs even where the device can do without.
    pub force_mr: bool,
    /// Bytes for the peer to see while connecting. InfiniBand and RoCE carry up to 56.
    pub private_data: &'a [u8],
}

impl Default for Config<'_> {
    fn default() -> Self {
        Self {
            send_queue: 128,
            receives: 16,
            max_message: 4096,
            max_transfer: SZ_1M,
            transfer_mrs: 1..=32,
            registration_mrs: 0..=32,
            mr_depth: u32::MAX,
            force_mr: rw::ib_core_forces_mr(),
            private_data: &[],
        }
    }
}

impl Config<'_> {
    /// The send queue entries in all, if the device has room for this connection.
    pub(super) fn check(&self, limits: &Limits) -> Result<u32> {
        if self.send_queue.min(self.receives).min(self.mr_depth) == 0
            || !(1..=MAX_MESSAGE).contains(&self.max_message)
            || self.transfer_mrs.is_empty()
            || self.registration_mrs.is_empty()
        {
            return Err(EINVAL);
        }
        if self.force_mr || *self.registration_mrs.start() > 0 {
            limits.require_fast_registration()?;
        }
        let (transfer, registration) = (*self.transfer_mrs.end(), *self.registration_mrs.end());
        let entries = registration
            .saturating_mul(2)
            .saturating_add(self.send_queue);
        if entries > limits.send_queue
            || self.receives > limits.receives
            || (limits.mr_depth > 0 && transfer.saturating_add(registration) > limits.mrs)
        {
            return Err(E2BIG);
        }
        Ok(entries)
    }
}

/// What the device of an [`Endpoint`](super::Endpoint) allows one connection.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Limits {
    /// The most send queue entries, those of registrations included.
    pub send_queue: u32,
    /// The most for [`Config::receives`].
    pub receives: u32,
    /// The most MRs, which all connections of the device share.
    pub mrs: u32,
    /// The most pages in an MR; 0 if the device lacks fast registration.
    pub mr_depth: u32,
    pub(super) send_sges: u32,
    read_sges: u32,
    pub(super) responder_resources: u8,
    pub(super) initiator_depth: u8,
    policy: Policy,
}

/// What one transfer holds while it is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Entries of [`Config::send_queue`].
    pub wrs: u32,
    /// MRs of [`Config::transfer_mrs`].
    pub mrs: u32,
}

impl Limits {
    pub(super) fn new(port: Port<'_>) -> Self {
        let device = port.device().attributes();
        let extensions = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        let registers = device.device_cap_flags & extensions != 0;
        // Both queues share one CQ, and each keeps an entry for draining.
        let queue = limit(device.max_qp_wr)
            .min(limit(device.max_cqe) / 2)
            .saturating_sub(1);
        let send_sges = limit(device.max_send_sge).min(MAX_SGES);
        Self {
            send_queue: queue,
            receives: queue,
            mrs: limit(device.max_mr),
            mr_depth: Provision::new(port).mr_depth() * u32::from(registers),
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

    /// The most that a transfer of `len` bytes takes, if its buffer has no hole.
    pub fn cost(&self, len: usize, direction: Direction, force_mr: bool) -> Cost {
        let pages = u32::try_from(len.div_ceil(PAGE_SIZE)).unwrap_or(u32::MAX);
        let policy = self.policy(force_mr);
        let (read, sges) = match direction {
            Direction::Read => (true, self.read_sges),
            Direction::Write => (false, self.send_sges),
        };
        let direct = pages.div_ceil(sges.max(1));
        let mrs = pages.div_ceil(self.mr_depth.max(1));
        let registered = mrs.saturating_mul(rw::WRS_PER_MR);
        let (wrs, mrs) = if policy.requires_mr(read) {
            (registered, mrs)
        } else if policy.mr_pays_past(read, pages as usize, sges).is_some() {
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
