// SPDX-License-Identifier: GPL-2.0

//! The one place that knows drivers' quirks, which no attribute reports.

use super::{Device, Port};
use crate::{bindings, prelude::*};

/// The protocol on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand, or Omni-Path.
    InfiniBand,
    /// RoCE, version 1 or 2.
    Roce,
    /// iWARP.
    Iwarp,
    /// The connection has not found its device yet.
    Unknown,
}

/// Who moves a device's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    /// Hardware, by DMA.
    Adapter,
    Rxe,
    Siw,
    /// Another driver that uses kernel addresses, such as those on rdmavt.
    Software,
}

impl Driver {
    pub(crate) fn of(device: &Device) -> Self {
        match (device.dma(), device.driver()) {
            (Some(_), _) => Self::Adapter,
            (None, bindings::RDMA_DRIVER_RXE) => Self::Rxe,
            (None, bindings::RDMA_DRIVER_SIW) => Self::Siw,
            (None, _) => Self::Software,
        }
    }

    /// The most private data on iWARP, whose length has eight bits. siw adds four bytes of its own.
    pub(crate) fn max_iwarp_private_data(self) -> usize {
        if self == Self::Siw {
            251
        } else {
            255
        }
    }

    /// How many READs at a time the peer answers, by the depths that its iWARP acceptance shows.
    pub(crate) fn iwarp_accepted_read_depth(self, (responder, initiator): (u8, u8)) -> u8 {
        match self {
            // siw swaps the two, and the adapters do not agree.
            Self::Siw => responder,
            _ => responder.max(initiator),
        }
    }

    /// For a registration that the peer may WRITE, or else READ.
    pub(crate) fn quiescence(self, peer_writes: bool) -> Quiescence {
        let like_siw = matches!(self, Self::Siw | Self::Software);
        Quiescence {
            local_inv: like_siw && !peer_writes,
            new_mr: matches!(self, Self::Rxe | Self::Software),
            grace_period: like_siw && peer_writes,
        }
    }
}

/// What it takes, beyond an invalidation, to prove that the peer's access to an MR has ended.
///
/// An adapter completes an invalidation only once no access through the key is under way. A
/// software driver merely clears a flag, while another CPU may be past its check of that flag and
/// still copying. `docs/safety.md` has the argument for each driver.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quiescence {
    /// The peer's invalidation proves nothing, since the receiving side of the driver carries it
    /// out while the sending side answers a READ. A LOCAL_INV runs after that answer.
    pub(crate) local_inv: bool,
    /// After a LOCAL_INV, destroying the MR. A copy holds a reference that this waits for.
    pub(crate) new_mr: bool,
    /// After a LOCAL_INV, an RCU grace period. A WRITE is placed under a spinning lock.
    pub(crate) grace_period: bool,
}

/// Names a request that the device claims to have, and then refuses. hns does so for both.
pub(crate) fn explain_refusal(opcode: Option<bindings::ib_wr_opcode>, error: Error) -> Error {
    let name = match (opcode, error) {
        (Some(bindings::IB_WR_LOCAL_INV), EINVAL | EOPNOTSUPP) => "LOCAL_INV",
        (Some(bindings::IB_WR_REG_MR), EOPNOTSUPP) => "REG_MR",
        _ => return error,
    };
    pr_err!("ending a connection: the device refuses {name} work requests\n");
    EOPNOTSUPP
}

impl Device {
    #[inline]
    fn driver(&self) -> bindings::rdma_driver_id {
        // SAFETY: A registered device's operations are constant.
        unsafe { (*self.as_raw()).ops.driver_id }
    }

    /// Whether an MR's depth is a number of entries of any length, rather than of pages.
    #[inline]
    pub(crate) fn counts_mr_entries(&self) -> bool {
        self.driver() == bindings::RDMA_DRIVER_SIW
    }

    /// Whether posting a REG_MR can spoil the MR's page list. cxgb4 byte-swaps it in place.
    /// Such a driver's `map_mr_sg` does not sleep.
    #[inline]
    pub(crate) fn consumes_page_lists(&self) -> bool {
        self.driver() == bindings::RDMA_DRIVER_CXGB4
    }

    /// Whether a refused post may name the chain's head, although the device took a part of it.
    #[inline]
    pub(crate) fn misreports_bad_wr(&self) -> bool {
        self.driver() == bindings::RDMA_DRIVER_ERDMA
    }

    /// The longest send queue of an RC QP whose requests have up to `sges` SGEs.
    ///
    /// mlx5 limits a queue's bytes, and reports `max_qp_wr` for requests of 256. A request takes 132
    /// bytes and 16 for each SGE, in blocks of 64.
    pub(crate) fn max_send_wrs(&self, sges: u16) -> u32 {
        let reported = crate::compat::limit(self.attributes().max_qp_wr);
        if self.driver() != bindings::RDMA_DRIVER_MLX5 {
            return reported;
        }
        let size = (132 + 16 * u64::from(sges)).next_multiple_of(64);
        let bytes = u64::from(reported) * 256;
        bytes.checked_div(size.max(256)).unwrap_or(0) as u32
    }
}

impl Transport {
    pub(crate) fn of(port: Port<'_>, number: u32) -> Self {
        if port.is_iwarp() {
            return Self::Iwarp;
        }
        // SAFETY: The device is registered, and drivers check the number or ignore it.
        match unsafe { bindings::rdma_port_get_link_layer(port.device().as_raw(), number) } {
            bindings::IB_LINK_LAYER_ETHERNET => Self::Roce,
            _ => Self::InfiniBand,
        }
    }
}

pub(crate) fn completion_vectors(device: &Device) -> u32 {
    // SAFETY: The field is constant once the device is registered.
    crate::compat::limit(unsafe { (*device.as_raw()).num_comp_vectors })
}
