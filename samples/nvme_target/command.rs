// SPDX-License-Identifier: GPL-2.0

//! NVMe's commands and statuses. Numbers are little-endian, at the specification's offsets.

use core::ops::Range;
use kernel::{page::PAGE_SIZE, sizes::SZ_1M};
use rdma_rw_rs::{conn::Region, prelude::*};

pub(crate) const FABRICS: u8 = 0x7f;
pub(crate) const READ: u8 = 0x02;
/// The most data in a command's capsule.
pub(crate) const IN_CAPSULE: usize = PAGE_SIZE;
/// The most data of one command.
pub(crate) const MAX_DATA: usize = SZ_1M;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Status {
    InvalidOpcode = 0x01,
    InvalidField = 0x02,
    Internal = 0x06,
    InvalidNamespace = 0x0b,
    Sequence = 0x0c,
    SglLength = 0x0f,
    SglType = 0x11,
    SglOffset = 0x16,
    LbaRange = 0x80,
    CapacityExceeded = 0x81,
    EventRequestLimit = 0x105,
    InvalidLogPage = 0x109,
    ConnectFormat = 0x180,
    ConnectParameter = 0x182,
    ConnectHost = 0x184,
    WriteFault = 0x280,
    UnrecoveredRead = 0x281,
}

impl Status {
    /// The last field of a completion. Only a passing fault of the target's is worth a retry.
    pub(crate) fn field(self) -> u16 {
        (self as u16) << 1 | u16::from(self != Self::Internal) << 15
    }

    pub(crate) fn unless(self, condition: bool) -> Result<(), Self> {
        condition.then_some(()).ok_or(self)
    }
}

impl From<Error> for Status {
    fn from(_: Error) -> Self {
        Self::Internal
    }
}

/// The number in the `len` bytes at `offset`, or 0 if they are not all there.
#[inline]
pub(crate) fn number(bytes: &[u8], offset: usize, len: usize) -> u64 {
    let mut number = [0; 8];
    if let Some(field) = bytes.get(offset..offset + len) {
        number[..len].copy_from_slice(field);
    }
    u64::from_le_bytes(number)
}

/// Where a command's data is.
pub(crate) enum Data {
    InCapsule { offset: usize, len: usize },
    AtHost { region: Region, invalidate: bool },
}

#[derive(Clone, Copy)]
pub(crate) struct Command(pub(crate) [u8; Self::LEN]);

impl Command {
    pub(crate) const LEN: usize = 64;

    #[inline]
    pub(crate) fn field(&self, offset: usize, len: usize) -> u64 {
        number(&self.0, offset, len)
    }

    /// With the type of a Fabrics command, or else 0.
    pub(crate) fn opcode(&self) -> (u8, u8) {
        (self.0[0], if self.0[0] == FABRICS { self.0[4] } else { 0 })
    }

    #[inline]
    pub(crate) fn reply_to(&self) -> ReplyTo {
        let (region, invalidates) = match self.data() {
            Ok(Data::AtHost { region, invalidate }) => (Some(region), invalidate),
            _ => (None, false),
        };
        ReplyTo {
            id: self.field(2, 2) as u16,
            is_read: self.0[0] == READ,
            region,
            invalidates,
        }
    }

    pub(crate) fn namespace(&self) -> u64 {
        self.field(4, 4)
    }

    pub(crate) fn brings_data(&self) -> bool {
        matches!(self.opcode(), (FABRICS, code) | (code, _) if code & 3 == 1 && code != FABRICS)
    }

    #[inline]
    pub(crate) fn data(&self) -> Result<Data, Status> {
        // Neither fused nor with PRPs.
        Status::InvalidField.unless(self.0[1] & 0xc3 == 0x40)?;
        let address = self.field(24, 8);
        let data = match self.0[39] {
            0x01 if self.brings_data() => Data::InCapsule {
                offset: address.try_into().map_err(|_| Status::SglOffset)?,
                len: self.field(32, 4) as usize,
            },
            kind @ (0x40 | 0x4f) => Data::AtHost {
                region: Region {
                    addr: address,
                    len: self.field(32, 3) as u32,
                    key: self.field(35, 4) as u32,
                },
                invalidate: kind == 0x4f,
            },
            _ => return Err(Status::SglType),
        };
        Status::SglLength.unless(data.len() <= MAX_DATA)?;
        Ok(data)
    }
}

impl Data {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::InCapsule { len, .. } => *len,
            Self::AtHost { region, .. } => region.len as usize,
        }
    }
}

/// All that it takes to answer a command.
#[derive(Clone, Copy)]
pub(crate) struct ReplyTo {
    pub(crate) id: u16,
    pub(crate) is_read: bool,
    /// The host's memory, and whether the answer is to invalidate its key.
    pub(crate) region: Option<Region>,
    pub(crate) invalidates: bool,
}

/// What a queue wants to be reminded of when an operation is done. It is small, since it is moved.
pub(crate) enum Op {
    /// The READ of a command's data from the host.
    Fetch(KBox<Command>),
    /// The disk's read or flush.
    Disk(ReplyTo),
    /// The disk's write, with its offset.
    Write(ReplyTo, u64),
    /// The disk's discard of the range at an offset, with the command's other ranges.
    Discard(KBox<(ReplyTo, KVec<Range<u64>>)>, u64),
}
