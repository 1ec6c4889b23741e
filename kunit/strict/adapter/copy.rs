// SPDX-License-Identifier: GPL-2.0

//! Moves the bytes of a WR, once their keys have passed.

use kernel::prelude::*;

use super::{
    keys::{self, REMOTE_READ, REMOTE_WRITE},
    request::Sge,
    State,
};
use crate::{bindings, bus::Bus, Fault, Rule};

/// Why a WR failed.
#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub(super) status: bindings::ib_wc_status,
    pub(super) rule: Option<Rule>,
}

pub(super) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub(super) fn new(status: bindings::ib_wc_status, rule: Rule) -> Self {
        let rule = Some(rule);
        Self { status, rule }
    }

    /// A failure that is not the consumer's doing.
    pub(super) fn blameless(status: bindings::ib_wc_status) -> Self {
        Self { status, rule: None }
    }

    pub(super) fn is_remote(&self) -> bool {
        matches!(
            self.status,
            bindings::IB_WC_REM_ACCESS_ERR
                | bindings::IB_WC_REM_INV_REQ_ERR
                | bindings::IB_WC_REM_OP_ERR
        )
    }
}

/// One end of a transfer, and the status that a fault there gives the requester.
pub(super) struct End<'a> {
    pub(super) sges: &'a [Sge],
    pub(super) pd: usize,
    pub(super) access: u32,
    pub(super) status: bindings::ib_wc_status,
}

impl State {
    pub(super) fn check(&mut self, end: &End<'_>) -> Outcome {
        let mut used = end.sges.iter().filter(|sge| sge.length > 0);
        used.try_for_each(|sge| self.keys.check(sge, end.pd, end.access))
            .map_err(|rule| Failure::new(end.status, rule))
    }

    /// Copies all of `from` to the start of `to`. No byte moves unless every key passes.
    pub(super) fn transfer(&mut self, bus: &Bus, from: &End<'_>, to: &End<'_>) -> Outcome {
        self.check(from)?;
        self.check(to)?;
        let remote = [from, to]
            .into_iter()
            .find(|end| matches!(end.access, REMOTE_READ | REMOTE_WRITE));
        let mr = remote
            .and_then(|end| end.sges.first())
            .map(|sge| keys::handle(sge.key));
        if mr.is_some_and(|mr| self.begin_late_copy(mr, from.sges, to.sges)) {
            return Ok(());
        }
        let mut damage = u8::from(remote.is_some() && self.risk(Fault::Corruption).is_err());
        let mut sources = from.sges.iter().copied().filter(|sge| sge.length > 0);
        let mut sinks = to.sges.iter().copied().filter(|sge| sge.length > 0);
        let (mut next_source, mut next_sink) = (sources.next(), sinks.next());
        while let (Some(source), Some(sink)) = (next_source, next_sink) {
            let length = source.length.min(sink.length).min(self.packet.len() as u32);
            let packet = &mut self.packet[..length as usize];
            let fetched = self.keys.read(bus, &source, packet);
            fetched.map_err(|rule| Failure::new(from.status, rule))?;
            packet[0] ^= core::mem::take(&mut damage);
            let stored = self.keys.write(bus, &sink, packet);
            stored.map_err(|rule| Failure::new(to.status, rule))?;
            next_source = rest(source, length).or_else(|| sources.next());
            next_sink = rest(sink, length).or_else(|| sinks.next());
        }
        Ok(())
    }

    /// Copies all of `from` into `self.message`, from `offset` on. Posting checked that it fits.
    pub(super) fn gather(&mut self, bus: &Bus, from: &End<'_>, mut offset: usize) -> Outcome {
        self.check(from)?;
        for sge in from.sges.iter().filter(|sge| sge.length > 0) {
            let bytes = &mut self.message[offset..][..sge.length as usize];
            offset += bytes.len();
            let fetched = self.keys.read(bus, sge, bytes);
            fetched.map_err(|rule| Failure::new(from.status, rule))?;
        }
        Ok(())
    }

    /// Copies the first `length` bytes of `self.message` to the start of `to`.
    pub(super) fn scatter(&mut self, bus: &Bus, length: usize, to: &End<'_>) -> Outcome {
        self.check(to)?;
        let mut left = &self.message[..length];
        for sge in to.sges {
            let bytes;
            (bytes, left) = left.split_at(left.len().min(sge.length as usize));
            if !bytes.is_empty() {
                let stored = self.keys.write(bus, sge, bytes);
                stored.map_err(|rule| Failure::new(to.status, rule))?;
            }
        }
        Ok(())
    }
}

fn rest(sge: Sge, used: u32) -> Option<Sge> {
    (sge.length > used).then(|| Sge {
        address: sge.address.wrapping_add(used.into()),
        length: sge.length - used,
        key: sge.key,
    })
}
