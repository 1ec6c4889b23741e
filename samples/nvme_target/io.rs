// SPDX-License-Identifier: GPL-2.0

//! The commands of an I/O queue, checked against the namespace.

use crate::{
    command::{number, Command, Status, READ},
    namespace::Namespace,
};
use core::ops::Range;
use rdma_rw_rs::{conn::Buffer, disk::Disk, prelude::*};

/// What a command asks of the namespace, in bytes.
pub(crate) enum Task {
    Read(Range<u64>),
    Write {
        offset: u64,
        is_fua: bool,
    },
    Flush,
    /// None is empty.
    Discard(KVec<Range<u64>>),
}

impl Task {
    /// `len` is that of the command's data, and `data` is what the host has sent of it.
    pub(crate) fn of(
        command: &Command,
        len: usize,
        data: &Buffer,
        namespace: &Namespace,
    ) -> Result<Self, Status> {
        let opcode = command.opcode().0;
        let discards = || namespace.disk().is_some_and(Disk::can_discard);
        Status::InvalidOpcode.unless(opcode <= READ || opcode == 0x09 && discards())?;
        Status::InvalidNamespace.unless(command.namespace() == 1)?;
        match opcode {
            0x00 => return Ok(Self::Flush),
            0x09 => return ranges(command, data, namespace).map(Self::Discard),
            _ => (),
        }
        let blocks = command.field(48, 2) + 1;
        Status::SglLength.unless(blocks << namespace.block_shift == len as u64)?;
        let bytes = bytes(command.field(40, 8), blocks, namespace)?;
        Ok(match opcode {
            READ => Self::Read(bytes),
            _ => Self::Write {
                offset: bytes.start,
                is_fua: command.field(51, 1) & 0x40 != 0,
            },
        })
    }
}

fn bytes(first: u64, blocks: u64, namespace: &Namespace) -> Result<Range<u64>, Status> {
    let end = first.saturating_add(blocks);
    Status::LbaRange.unless(end <= namespace.blocks)?;
    Ok(first << namespace.block_shift..end << namespace.block_shift)
}

/// What a Dataset Management command deallocates. Its other uses are hints, which are ignored.
fn ranges(
    command: &Command,
    data: &Buffer,
    namespace: &Namespace,
) -> Result<KVec<Range<u64>>, Status> {
    let (mut ranges, mut entry) = (KVec::new(), [0; 16]);
    for index in 0..=command.field(40, 1) as usize {
        let copied = data.copy_to(index * entry.len(), &mut entry);
        copied.map_err(|_| Status::SglLength)?;
        let range = bytes(number(&entry, 8, 8), number(&entry, 4, 4), namespace)?;
        if command.field(44, 1) & 4 != 0 && !range.is_empty() {
            ranges.push(range, GFP_KERNEL).map_err(Error::from)?;
        }
    }
    Ok(ranges)
}
