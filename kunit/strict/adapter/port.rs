// SPDX-License-Identifier: GPL-2.0

//! A RoCE port: its link, its GID table, and the datagrams of its GSI QP, which carry the IB CM.

use super::{
    copy::{End, Failure, Outcome},
    cq::{Extra, Queue, Success},
    keys::{LOCAL_READ, LOCAL_WRITE},
    request::{total_length, Sge},
    State,
};
use crate::{bindings, bus::Bus, Rule};

pub(crate) const GSI_QP_NUMBER: u32 = 1;
pub(crate) const GIDS: usize = 32;
/// The room that a datagram's receive has for the IP header, before the payload.
pub(super) const GRH: usize = 40;
pub(super) const MTU: usize = 4096;

pub(crate) type Gid = [u8; 16];

pub(crate) struct Port {
    pub(crate) is_up: bool,
    pub(crate) gids: [Option<Gid>; GIDS],
    /// The handle of the GSI QP.
    pub(crate) gsi: Option<u32>,
}

impl Port {
    pub(super) fn new() -> Self {
        Self {
            is_up: true,
            gids: [None; GIDS],
            gsi: None,
        }
    }
}

/// What an address handle holds.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) pd: usize,
    pub(crate) source: Gid,
    pub(crate) destination: Gid,
}

#[derive(Clone, Copy)]
pub(crate) struct Datagram {
    pub(crate) path: Path,
    pub(crate) qp_number: u32,
    pub(crate) qkey: u32,
}

impl Path {
    fn is_ipv4(&self) -> bool {
        self.destination[..12] == [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff]
    }

    /// An IPv6 header, or an IPv4 header in the second half. Only the addresses are of use.
    fn header(&self) -> [u8; GRH] {
        let mut header = [0; GRH];
        if self.is_ipv4() {
            header[20] = 0x45;
            header[32..36].copy_from_slice(&self.source[12..]);
            header[36..].copy_from_slice(&self.destination[12..]);
        } else {
            header[0] = 0x60;
            header[8..24].copy_from_slice(&self.source);
            header[24..].copy_from_slice(&self.destination);
        }
        header
    }
}

impl State {
    /// The sender succeeds whether or not the datagram arrives.
    pub(super) fn send_datagram(
        &mut self,
        bus: &Bus,
        gsi: u32,
        sges: &[Sge],
        datagram: &Datagram,
    ) -> Outcome {
        let (path, length) = (&datagram.path, GRH + total_length(sges) as usize);
        let from = End {
            sges,
            // Posting checked that it is the QP's.
            pd: path.pd,
            access: LOCAL_READ,
            status: bindings::IB_WC_LOC_PROT_ERR,
        };
        self.message[..GRH].copy_from_slice(&path.header());
        self.gather(bus, &from, GRH)?;

        let arrives = self.port.is_up
            && self.port.gids.contains(&Some(path.destination))
            && datagram.qp_number == GSI_QP_NUMBER
            // This bit stands for the sender's own Q_Key, which is the only right one.
            && datagram.qkey & bindings::IB_QP_SET_QKEY != 0;
        let Some(receive) = arrives.then(|| self.take_receive(gsi)).flatten() else {
            self.counts.lost_datagrams += 1;
            return Ok(());
        };
        let to = End {
            sges: &receive.sges,
            access: LOCAL_WRITE,
            ..from
        };
        let stored = match length as u64 <= total_length(to.sges) {
            true => self.scatter(bus, length, &to),
            false => Err(Failure::new(
                bindings::IB_WC_LOC_LEN_ERR,
                Rule::ReceiveLength,
            )),
        };
        let success = Success {
            opcode: bindings::IB_WC_RECV,
            length: length as u32,
            extra: Extra::Header {
                ipv4: path.is_ipv4(),
            },
        };
        let outcome = stored.map(|()| success).map_err(|failure| failure.status);
        // An overrun is recorded, and is the receiver's loss.
        let _ = self.complete(gsi, Queue::Receive, &receive.entry, outcome);
        self.counts.datagrams += 1;
        stored
    }

    /// How many buffers ib_core's MAD layer keeps mapped for as long as the device exists.
    pub(super) fn gsi_buffers(&mut self) -> u64 {
        let gsi = self.port.gsi.and_then(|gsi| self.qps.get(gsi));
        gsi.map_or(0, |qp| qp.receive.waiting_keys().count() as u64)
    }
}
