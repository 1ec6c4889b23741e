// SPDX-License-Identifier: GPL-2.0

//! What a connection asks of its device, and what the device can do for it.

use crate::{
    bindings,
    compat::limit,
    prelude::*,
    rw::{self, Policy, Provision},
    verbs::{
        cm::CmId,
        driver::{self, Driver, Transport},
        Port,
    },
};
use core::ops::RangeInclusive;
use kernel::{fmt, page::PAGE_SIZE, sizes::SZ_1M};

/// More SGEs would make every entry of a hardware queue larger.
const MAX_SGES: u32 = 16;
const MAX_MESSAGE: usize = SZ_1M;
/// Both counts have three bits on the wire.
const MAX_RETRIES: u8 = 7;
const DEFAULT_MRS: u32 = 32;
/// A REG_MR and a LOCAL_INV.
const ENTRIES_PER_MR: u32 = 2;

/// The size and the settings of a connection. Start from [`Config::default`].
#[derive(Clone, Debug)]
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
    /// Bytes for the peer to see while connecting, up to [`Limits::private_data`].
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
            transfer_mrs: 1..=DEFAULT_MRS,
            registration_mrs: 0..=DEFAULT_MRS,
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
    /// Finds the first field that makes no sense, or that the device has no room for. Connecting
    /// does the same, and logs the result. Does not sleep.
    pub fn check(&self, limits: &Limits) -> Result<(), BadConfig> {
        let within = |field, value: usize, range: RangeInclusive<usize>, if_above| {
            let error = if value > *range.end() {
                if_above
            } else {
                EINVAL
            };
            match range.contains(&value) {
                true => Ok(()),
                false => Err(BadConfig {
                    error,
                    field,
                    value,
                    range,
                }),
            }
        };
        let count = |field, value: u32, least, most: u32, if_above| {
            within(field, value as usize, least..=most as usize, if_above)
        };
        let (transfer, registration) = (&self.transfer_mrs, &self.registration_mrs);
        let has_mrs = limits.mr_depth > 0;
        let mrs = if has_mrs { limits.mrs } else { u32::MAX };
        let with_entries = mrs.min(limits.send_entries.saturating_sub(1) / ENTRIES_PER_MR);
        let send_queue = limits
            .send_entries
            .saturating_sub(self.registration_entries());
        let last_vector = limits.completion_vectors.saturating_sub(1);

        count("transfer_mrs.end", *transfer.end(), 0, mrs, E2BIG)?;
        count(
            "transfer_mrs.start",
            *transfer.start(),
            0,
            *transfer.end(),
            EINVAL,
        )?;
        count(
            "registration_mrs.end",
            *registration.end(),
            0,
            with_entries,
            E2BIG,
        )?;
        count(
            "registration_mrs.start",
            *registration.start(),
            0,
            *registration.end(),
            EINVAL,
        )?;
        if !has_mrs {
            count(
                "registration_mrs.start",
                *registration.start(),
                0,
                0,
                EOPNOTSUPP,
            )?;
            count("force_mr", self.force_mr.into(), 0, 0, EOPNOTSUPP)?;
        }
        count("send_queue", self.send_queue, 1, send_queue, E2BIG)?;
        count("receives", self.receives, 1, limits.receives, E2BIG)?;
        within("max_message", self.max_message, 1..=MAX_MESSAGE, EINVAL)?;
        within("max_payload", self.max_payload, 0..=limits.payload, E2BIG)?;
        count("mr_depth", self.mr_depth, 1, u32::MAX, EINVAL)?;
        within(
            "private_data.len",
            self.private_data.len(),
            0..=limits.private_data,
            EMSGSIZE,
        )?;
        count(
            "retry_count",
            self.retry_count.into(),
            0,
            MAX_RETRIES.into(),
            EINVAL,
        )?;
        count(
            "rnr_retry_count",
            self.rnr_retry_count.into(),
            0,
            MAX_RETRIES.into(),
            EINVAL,
        )?;
        let vector = |vector| count("completion_vector", vector, 0, last_vector, E2BIG);
        self.completion_vector.map_or(Ok(()), vector)
    }

    /// Like [`Self::check`], and names a bad field in the kernel's log.
    pub(crate) fn require(&self, limits: &Limits, cm: &CmId) -> Result {
        let Err(bad) = self.check(limits) else {
            return Ok(());
        };
        if bad.error == EOPNOTSUPP {
            let _ = limits.require_fast_registration();
        }
        cm.port()?.0.device().warn(fmt!("refusing a Config: {bad}"));
        Err(bad.error)
    }

    /// The send queue entries that are set aside, on top of [`Self::send_queue`].
    pub(crate) fn registration_entries(&self) -> u32 {
        self.registration_mrs.end().saturating_mul(ENTRIES_PER_MR)
    }
}

/// A field of a [`Config`] that is out of its range. `?` keeps only the error.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BadConfig {
    /// `EINVAL` if it makes no sense, `E2BIG` beyond the [`Limits`], `EMSGSIZE` for private data,
    /// and `EOPNOTSUPP` for MRs on a device without fast registration.
    pub error: Error,
    /// Its name, such as `receives` or `transfer_mrs.end`.
    pub field: &'static str,
    /// What it was.
    pub value: usize,
    /// What it may be, on this device and with the other fields as they are.
    pub range: RangeInclusive<usize>,
}

impl fmt::Display for BadConfig {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (field, value, range) = (self.field, self.value, &self.range);
        write!(out, "{field} is {value}, and must be within {range:?}")
    }
}

impl From<BadConfig> for Error {
    fn from(bad: BadConfig) -> Self {
        bad.error
    }
}

/// What the device of an [`Endpoint`](crate::conn::Endpoint) allows one connection.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Limits {
    /// The most for [`Config::send_queue`]. Each registration MR beyond the default 32 takes two.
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
    /// The most bytes of [`Config::private_data`], which depends on the side too.
    pub private_data: usize,
    /// Those of registrations included.
    send_entries: u32,
    pub(crate) driver: Driver,
    pub(crate) transport: Transport,
    pub(crate) send_sges: u32,
    pub(crate) read_sges: u32,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    policy: Policy,
}

impl Limits {
    /// Those of a connection that has not found its device.
    pub(crate) const NONE: Self = Self {
        send_queue: 0,
        receives: 0,
        mrs: 0,
        mr_depth: 0,
        payload: 0,
        payload_pages: 0,
        completion_vectors: 0,
        private_data: 0,
        send_entries: 0,
        driver: Driver::Software,
        transport: Transport::Unknown,
        send_sges: 0,
        read_sges: 0,
        responder_resources: 0,
        initiator_depth: 0,
        policy: Policy {
            iwarp: false,
            max_sgl_rd: 0,
            force_mr: false,
        },
    };

    /// `private_data` is what this side's message carries on InfiniBand and RoCE.
    pub(crate) fn new(port: Port<'_>, number: u32, private_data: usize) -> Self {
        let device = port.device().attributes();
        let extensions = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        let registers = device.device_cap_flags & extensions != 0;
        // Both queues share one CQ, and each keeps an entry for draining.
        let queue = |wrs: u32| wrs.min(limit(device.max_cqe) / 2).saturating_sub(1);
        let send_sges = limit(device.max_send_sge).min(MAX_SGES);
        let receive_sges = limit(device.max_recv_sge).min(MAX_SGES);
        let send_entries = queue(port.device().max_send_wrs(send_sges as u16));
        let driver = Driver::of(port.device());
        Self {
            send_queue: send_entries.saturating_sub(DEFAULT_MRS * ENTRIES_PER_MR),
            receives: queue(limit(device.max_qp_wr)),
            mrs: limit(device.max_mr),
            mr_depth: Provision::new(port).mr_depth() * u32::from(registers),
            payload: receive_sges.saturating_sub(1) as usize * PAGE_SIZE,
            payload_pages: send_sges.saturating_sub(1),
            completion_vectors: driver::completion_vectors(port.device()),
            private_data: match port.is_iwarp() {
                true => driver.max_iwarp_private_data(),
                false => private_data,
            },
            send_entries,
            driver,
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

impl fmt::Debug for Limits {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Limits")
            .field("send_queue", &self.send_queue)
            .field("receives", &self.receives)
            .field("mrs", &self.mrs)
            .field("mr_depth", &self.mr_depth)
            .field("payload", &self.payload)
            .field("payload_pages", &self.payload_pages)
            .field("completion_vectors", &self.completion_vectors)
            .field("private_data", &self.private_data)
            .finish_non_exhaustive()
    }
}
