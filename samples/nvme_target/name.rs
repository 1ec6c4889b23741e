// SPDX-License-Identifier: GPL-2.0

//! NVMe Qualified Names, and the identity that follows from one.

use core::str;
use kernel::str::BStr;
use rdma_rw_rs::prelude::*;

pub(crate) const DISCOVERY_NQN: &[u8] = b"nqn.2014-08.org.nvmexpress.discovery";
pub(crate) const RAM_NQN: &[u8] = b"nqn.2026-12.org.example:rdma-rw-rs";
const MAX_LEN: usize = 223;

/// The name of a host or a subsystem, padded with zeroes. Letter case counts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Nqn([u8; MAX_LEN]);

impl Nqn {
    /// Fails with `EINVAL` unless `text` is such a name.
    pub(crate) fn new(text: &[u8]) -> Result<Self> {
        let is_text = str::from_utf8(text).is_ok() && text.iter().all(|&byte| byte > b' ');
        let is_name = is_text && text.starts_with(b"nqn.") && text.len() <= MAX_LEN;
        is_name.then(|| Self::from_field(text)).ok_or(EINVAL)
    }

    /// Whatever a host has sent.
    pub(crate) fn from_field(field: &[u8]) -> Self {
        let mut name = [0; MAX_LEN];
        for (to, from) in name.iter_mut().zip(field.iter().take_while(|&&b| b != 0)) {
            *to = *from;
        }
        Self(name)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// For the kernel's log: it shows control characters as escapes.
    pub(crate) fn text(&self) -> &BStr {
        BStr::from_bytes(self.bytes())
    }

    /// A UUID that depends on nothing but the name, so it is the same after every load. It is the
    /// FNV-1a hash, which must never change: hosts know their disks by it.
    pub(crate) fn uuid(&self) -> [u8; 16] {
        const BASIS: u128 = 0x6c62272e_07bb0142_62b82175_6295c58d;
        let step = |hash: u128, &byte: &u8| {
            let hash = hash ^ u128::from(byte);
            (hash << 88).wrapping_add(hash.wrapping_mul(0x13b))
        };
        // The padding spreads the name's last bytes over all bits.
        let padded = Iterator::chain(self.0.iter(), &[0; 16]);
        as_uuid(padded.fold(BASIS, step).to_be_bytes(), 8)
    }
}

/// Sets the version and the variant.
pub(crate) fn as_uuid(mut bytes: [u8; 16], version: u8) -> [u8; 16] {
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | version << 4, bytes[8] & 0x3f | 0x80);
    bytes
}
