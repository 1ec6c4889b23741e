// SPDX-License-Identifier: GPL-2.0

//! How far a connection has come, and why it ends. All of it can change where sleeping is a bug.

use super::{config::Limits, route::Route};
use crate::{
    prelude::*,
    sys::alloc::Table,
    verbs::{cm::Terms, driver::Transport},
};
use kernel::fmt;

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) enum Stage {
    #[default]
    New,
    AddressResolved,
    RouteResolved,
    Established,
}

#[derive(Clone, Copy)]
pub(crate) struct PrivateData {
    bytes: [u8; u8::MAX as usize],
    len: u8,
}

impl PrivateData {
    pub(crate) fn new(data: &[u8]) -> Self {
        let mut bytes = [0; u8::MAX as usize];
        let len = data.len().min(bytes.len());
        bytes[..len].copy_from_slice(&data[..len]);
        Self {
            bytes,
            len: len as u8,
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// The [`Terms`] of the peer's connection request, or of its acceptance.
#[derive(Clone, Copy)]
pub(crate) struct PeerTerms {
    pub(crate) private_data: PrivateData,
    /// As the connection manager has them: from our side.
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    is_request: bool,
}

impl PeerTerms {
    pub(crate) fn new(terms: Terms<'_>, is_request: bool) -> Self {
        Self {
            private_data: PrivateData::new(terms.private_data),
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            is_request,
        }
    }

    pub(crate) fn answers_reads(&self, limits: &Limits) -> bool {
        let depths = (self.responder_resources, self.initiator_depth);
        let depth = match (self.is_request, limits.transport) {
            (false, Transport::Iwarp) => limits.driver.iwarp_accepted_read_depth(depths),
            _ => self.initiator_depth,
        };
        depth.min(limits.initiator_depth) > 0
    }
}

/// Why a connection ended, or never began. `?` keeps only the error.
#[derive(Clone, Copy)]
pub struct Ending {
    /// `ECONNREFUSED` if the peer declined or nothing listens.
    pub error: Error,
    rejection: PrivateData,
}

impl Ending {
    /// What the peer sent with its rejection, perhaps padded with zeroes.
    pub fn private_data(&self) -> &[u8] {
        self.rejection.bytes()
    }
}

impl fmt::Debug for Ending {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Ending")
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}

impl From<Ending> for Error {
    fn from(ending: Ending) -> Self {
        ending.error
    }
}

#[derive(Default)]
pub(crate) struct Status {
    pub(crate) stage: Stage,
    /// The last that was found for calling the peer.
    pub(crate) route: Option<Route>,
    pub(crate) peer: Option<PeerTerms>,
    pub(crate) rejection: Option<PrivateData>,
    /// Why the connection is ending. From then on the worker is not queued again.
    pub(crate) closing: Option<Error>,
    /// This side has asked for the end, though perhaps not first.
    pub(crate) has_hung_up: bool,
    pub(crate) torn_down: bool,
    pub(crate) alarm_has_rung: bool,
    /// The operations whose handles were dropped. Has room for all.
    pub(crate) disowned: Table<usize>,
}

impl Status {
    pub(crate) fn ending(&self, error: Error) -> Ending {
        Ending {
            error,
            rejection: self.rejection.unwrap_or_else(|| PrivateData::new(&[])),
        }
    }
}
