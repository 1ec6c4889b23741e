// SPDX-License-Identifier: GPL-2.0

//! Registered memory, as the two sides name it.

/// Memory that one side has registered, as the other addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The address of the first byte.
    pub addr: u64,
    /// The rkey.
    pub key: u32,
    /// The number of bytes.
    pub len: u32,
}

/// What a registration lets the peer do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// READ the buffer, but not WRITE it.
    Read,
    /// WRITE the buffer, but not READ it.
    Write,
}
