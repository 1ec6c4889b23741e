// SPDX-License-Identifier: GPL-2.0

//! Work requests, as the device keeps them once the post has returned.

use core::ops::Deref;

use super::{cq::Extra, port::Datagram, signature};
use crate::bindings;

pub(crate) const MAX_SGES: usize = 32;

/// A range of addresses under a key, local or remote.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sge {
    pub(crate) address: u64,
    pub(crate) length: u32,
    pub(crate) key: u32,
}

#[derive(Default)]
pub(crate) struct SgeList {
    entries: [Sge; MAX_SGES],
    len: usize,
}

impl FromIterator<Sge> for SgeList {
    fn from_iter<I: IntoIterator<Item = Sge>>(sges: I) -> Self {
        let mut list = Self::default();
        for (entry, sge) in list.entries.iter_mut().zip(sges) {
            *entry = sge;
            list.len += 1;
        }
        list
    }
}

impl Deref for SgeList {
    type Target = [Sge];

    fn deref(&self) -> &[Sge] {
        &self.entries[..self.len]
    }
}

pub(crate) fn total_length(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

/// What a driver reads from the WR and the `ib_mr` while it posts a registration.
#[derive(Clone, Copy)]
pub(crate) struct Registration {
    pub(crate) mr: u32,
    pub(crate) key: u32,
    pub(crate) access: u32,
    pub(crate) iova: u64,
    pub(crate) length: u64,
    pub(crate) signature: Option<signature::Settings>,
}

#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    /// With what the receiver's completion is to say.
    Send(Extra),
    Datagram(Datagram),
    Write {
        to: Remote,
        immediate: Option<u32>,
    },
    Read {
        from: Remote,
        invalidate: Option<u32>,
    },
    Register(Registration),
    Invalidate(u32),
}

impl Operation {
    /// Whether it goes to the other end of a connection.
    pub(super) fn needs_peer(&self) -> bool {
        matches!(self, Self::Send(_) | Self::Write { .. } | Self::Read { .. })
    }

    /// Whether it takes a receive there.
    pub(super) fn takes_receive(&self) -> bool {
        matches!(
            self,
            Self::Send(_)
                | Self::Write {
                    immediate: Some(_),
                    ..
                }
        )
    }

    pub(super) fn completion_opcode(&self) -> bindings::ib_wc_opcode {
        match self {
            Self::Send(_) | Self::Datagram(_) => bindings::IB_WC_SEND,
            Self::Write { .. } => bindings::IB_WC_RDMA_WRITE,
            Self::Read { .. } => bindings::IB_WC_RDMA_READ,
            Self::Register(_) => bindings::IB_WC_REG_MR,
            Self::Invalidate(_) => bindings::IB_WC_LOCAL_INV,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) operation: Operation,
    pub(crate) signalled: bool,
    pub(crate) fenced: bool,
    /// How many bytes the post copied, in place of SGEs.
    pub(crate) inline: u32,
}
