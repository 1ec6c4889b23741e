// SPDX-License-Identifier: GPL-2.0

//! The error numbers under which user space sees what went wrong on the wire.

use crate::wire::WireError;
use rdma_rw_rs::prelude::*;

impl From<WireError> for Error {
    fn from(error: WireError) -> Self {
        match error {
            WireError::TooLong => EMSGSIZE,
            WireError::Malformed => EPROTO,
            WireError::Unsupported => EPROTONOSUPPORT,
            WireError::Denied => EACCES,
            WireError::BadChunk => EBADR,
            WireError::ServerFault => EREMOTEIO,
            WireError::Nfs(status) => from_nfs_status(status),
        }
    }
}

fn from_nfs_status(status: u32) -> Error {
    match status {
        1 => EPERM,
        2 => ENOENT,
        5 => EIO,
        13 => EACCES,
        17 => EEXIST,
        20 => ENOTDIR,
        21 => EISDIR,
        22 => EINVAL,
        27 => EFBIG,
        28 => ENOSPC,
        30 => EROFS,
        63 => ENAMETOOLONG,
        66 => ENOTEMPTY,
        69 => EDQUOT,
        // Stale, or no file handle at all.
        70 | 10001 => ESTALE,
        _ => EREMOTEIO,
    }
}
