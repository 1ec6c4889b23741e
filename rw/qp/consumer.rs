// SPDX-License-Identifier: GPL-2.0

//! What the kernel's consumers can and cannot cope with, from their source.

use crate::prelude::*;

/// The module that a QP belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Consumer {
    Nvmet,
    Svcrdma,
    Isert,
    Srpt,
    SmbDirect,
    /// It is given what the manual says, and nothing else.
    Other,
}

impl Consumer {
    /// `module` is the one that allocated the PD.
    pub(crate) fn named(module: &CStr) -> Self {
        match module.to_bytes() {
            b"nvmet_rdma" => Self::Nvmet,
            b"rpcrdma" => Self::Svcrdma,
            b"ib_isert" => Self::Isert,
            b"ib_srpt" => Self::Srpt,
            b"smbdirect" => Self::SmbDirect,
            _ => Self::Other,
        }
    }

    /// Whether it keeps count of its send queue, and waits while that is full. Others drop the
    /// command.
    pub(super) fn waits_for_room(self) -> bool {
        matches!(self, Self::Nvmet | Self::Svcrdma)
    }

    /// Whether it uses what a receive's later SGEs hold without syncing them.
    pub(super) fn skips_sync_of_inline_data(self) -> bool {
        self == Self::Nvmet
    }

    /// Whether returning `error` from an init call ends well: the host either tries again, or is
    /// told of a command that could never work. `whole_read` is a READ from the list's first byte.
    pub(crate) fn can_take(self, error: Error, whole_read: bool) -> bool {
        let is_permanent = matches!(error, EINVAL | EMSGSIZE | E2BIG | EOPNOTSUPP | EREMOTEIO);
        match self {
            // svcrdma closes the connection by itself.
            Self::Svcrdma | Self::Other => true,
            // They fail the command, whatever the error.
            Self::Nvmet | Self::SmbDirect => is_permanent,
            // After immediate data it ignores the error, and the command hangs. Before a WRITE it
            // has posted the command's receive again, and would do so twice.
            Self::Isert => is_permanent && whole_read,
            // It answers through a command that it has not set up, and dereferences NULL.
            Self::Srpt => false,
        }
    }
}
