// SPDX-License-Identifier: GPL-2.0

//! The wire formats, as functions from and to bytes.
//!
//! Nothing here allocates or uses anything but `core`, so it also builds on a host.

#[path = "wire/nfs.rs"]
pub(crate) mod nfs;
#[path = "wire/rpc.rs"]
pub(crate) mod rpc;
#[path = "wire/rpcrdma.rs"]
pub(crate) mod rpcrdma;
#[path = "wire/xdr.rs"]
pub(crate) mod xdr;

/// Why a message could not be built, or is not the answer that was hoped for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WireError {
    /// The message does not fit its buffer.
    TooLong,
    /// The message ends early, or breaks a rule of its protocol.
    Malformed,
    /// The server speaks another version, or does not offer the program or the procedure.
    Unsupported,
    /// The server could not use the chunks that it was offered.
    BadChunk,
    /// The server does not accept the credential.
    Denied,
    /// The server could not decode or run the call.
    ServerFault,
    /// The procedure failed with this `nfsstat3`.
    Nfs(u32),
}

pub(crate) type Result<T = ()> = core::result::Result<T, WireError>;
