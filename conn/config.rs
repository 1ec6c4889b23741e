// SPDX-License-Identifier: GPL-2.0

//! What a connection asks of its device, and what the device can do for it.

use crate::{
    bindings,
    compat::limit,
    prelude::*,
    rw::{self, Policy, Provision},
    verbs::{
        driver::{self, Driver, Transport},
        Port,
    },
};
use core::ops::RangeInclusive;
use kernel::{page::PAGE_SIZE, sizes::SZ_1M};

/// More SGEs would make every entry of a hardware queue larger.
const MAX_SGES: u32 = 16;
const MAX_MESSAGE: usize = SZ_1M;
/// Both counts have three bits on the wire.
const MAX_RETRIES: u8 = 7;

/// The size and the settings of a connection. Start from [`Config::default`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Config<'a> {
    /// Send queue entries for messages and transfers in flight; see [`Limits::cost`].
    ///
    /// Each of [`Self::registration_mrs`] gets two more, so it never waits for an entry.
    pub send_queue: u32,
    /// How many messages may arrive before one is taken. On iWARP one more ends the connection.
    pub receives: u32,
    /// The longest message in either direction, without its payload, up to 1 MiB.
    pub max_message: usize,
    /// How many more bytes an incoming message may have. They land in pages of their own, which
    /// [`Received::take_payload`](crate::conn::Received::take_payload) hands over without a copy.
    pub max_payload: usize,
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
    /// Bytes for the peer to see while connecting. InfiniBand and RoCE carry 56 in a request and
    /// 196 in its acceptance; iWARP carries 255, and siw 251.
    pub private_data: &'a [u8],
    /// The most READs of the peer that this side answers at a time, if the device can. With 0 the
    /// peer cannot READ, though an accepting siw raises it to what the peer asked for.
    pub responder_resources: u8,
    /// How often a request that gets no answer is sent again, up to 7. InfiniBand and RoCE only,
    /// where the side that connects chooses for both.
    pub retry_count: u8,
    /// How often the peer sends a message again that found no receive here: up to 6, or 7 for
    /// without limit. InfiniBand and RoCE only.
    pub rnr_retry_count: u8,
    /// Below [`Limits::completion_vectors`]. With `None`, connections take the vectors in turn.
    pub completion_vector: Option<u32>,
}

impl Default for Config<'_> {
    fn default() -> Self {
        Self {
            send_queue: 128,
            receives: 16,
            max_message: 4096,
            max_payload: 0,
            max_transfer: SZ_1M,
            transfer_mrs: 1..=32,
            registration_mrs: 0..=32,
            mr_depth: u32::MAX,
            force_mr: rw::ib_core_forces_mr(),
            private_data: &[],
            responder_resources: u8::MAX,
            retry_count: MAX_RETRIES,
            rnr_retry_count: MAX_RETRIES,
            completion_vector: None,
        }
    }
}

impl Config<'_> {
    /// The send queue entries in all, if the device has room for this connection.
    pub(crate) fn check(&self, limits: &Limits) -> Result<u32> {
        if self.send_queue.min(self.receives).min(self.mr_depth) == 0
            || !(1..=MAX_MESSAGE).contains(&self.max_message)
            || self.transfer_mrs.is_empty()
            || self.registration_mrs.is_empty()
            || self.retry_count.max(self.rnr_retry_count) > MAX_RETRIES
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
            || self.max_payload > limits.payload
            || self.completion_vector >= Some(limits.completion_vectors)
            || (limits.mr_depth > 0 && transfer.saturating_add(registration) > limits.mrs)
        {
            return Err(E2BIG);
        }
        Ok(entries)
    }
}

/// What the device of an [`Endpoint`](crate::conn::Endpoint) allows one connection.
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
    /// The most for [`Config::max_payload`].
    pub payload: usize,
    /// The most pages, whole or in part, that the payload of one Send may lie in.
    pub payload_pages: u32,
    /// How many completion vectors there are to choose from.
    pub completion_vectors: u32,
    pub(crate) driver: Driver,
    pub(crate) transport: Transport,
    pub(crate) send_sges: u32,
    pub(crate) read_sges: u32,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    policy: Policy,
}

impl Limits {
    pub(crate) fn new(port: Port<'_>, number: u32) -> Self {
        let device = port.device().attributes();
        let extensions = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        let registers = device.device_cap_flags & extensions != 0;
        // Both queues share one CQ, and each keeps an entry for draining.
        let queue = |wrs: u32| wrs.min(limit(device.max_cqe) / 2).saturating_sub(1);
        let send_sges = limit(device.max_send_sge).min(MAX_SGES);
        let receive_sges = limit(device.max_recv_sge).min(MAX_SGES);
        Self {
            send_queue: queue(port.device().max_send_wrs(send_sges as u16)),
            receives: queue(limit(device.max_qp_wr)),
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

    pub(crate) fn policy(&self, force_mr: bool) -> Policy {
        Policy {
            force_mr,
            ..self.policy
        }
    }

    pub(crate) fn require_fast_registration(&self) -> Result {
        if self.mr_depth == 0 {
            pr_err!("the device lacks fast registration (IB_DEVICE_MEM_MGT_EXTENSIONS)\n");
            return Err(EOPNOTSUPP);
        }
        Ok(())
    }
}
