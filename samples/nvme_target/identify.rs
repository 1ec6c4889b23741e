// SPDX-License-Identifier: GPL-2.0

//! The Identify command: what a controller tells of itself and of the namespace.

use crate::{
    attachment::{Host, Notice},
    command::{number, Command, Op, Status, IN_CAPSULE, MAX_DATA},
    name::{Nqn, DISCOVERY_NQN},
    subsystem::{Subsystem, MAX_DEPTH},
};
use core::fmt::{Display, Write};
use kernel::str::Formatter;
use rdma_rw_rs::{
    conn::{Buffer, Queue},
    disk::Disk,
    prelude::*,
};

pub(crate) const VERSION: u32 = 0x0001_0300;

/// Fills a field with text, which is padded with spaces.
pub(crate) fn put_text<const LEN: usize>(
    data: &mut Buffer,
    at: usize,
    text: impl Display,
) -> Result {
    let mut field = [b' '; LEN];
    Formatter::new(&mut field).write_fmt(format_args!("{text}"))?;
    data.copy_from(at, &field)
}

/// A controller, as far as the command concerns it.
pub(crate) struct Identity<'a> {
    pub(crate) subsystem: &'a Subsystem,
    pub(crate) id: u16,
    /// `None` for a discovery controller.
    pub(crate) host: Option<&'a Nqn>,
    pub(crate) queue: &'a Queue<Op>,
}

impl Identity<'_> {
    pub(crate) fn answer(
        &self,
        command: &Command,
        len: usize,
        notice: &mut Notice,
    ) -> Result<Buffer, Status> {
        Status::SglLength.unless(len == 4096)?;
        let (mut data, namespace) = (Buffer::new(len)?, &self.subsystem.namespace);
        let is_attached = |nqn: &Nqn| namespace.is_attached(&Host::new(*nqn, self.queue.path()));
        match (command.field(40, 1), command.namespace()) {
            (1, _) => self.describe_controller(&mut data)?,
            _ if self.host.is_none() => return Err(Status::InvalidField),
            // The namespace: its size, capacity and use; that controllers share it; its one format.
            (0, 1) => {
                data.copy_from(0, [namespace.blocks.to_le_bytes(); 3].as_flattened())?;
                data.copy_from(30, &[1])?;
                data.copy_from(130, &[namespace.block_shift as u8])?;
            }
            // The active namespaces after the one that is named.
            (2, 0) if self.host.is_some_and(is_attached) => data.copy_from(0, &[1])?,
            (2, 0) => notice.is_due = true,
            // The namespace's one name.
            (3, 1) => {
                data.copy_from(0, &[3, 16])?;
                data.copy_from(4, &namespace.uuid)?;
            }
            // No further namespace, and no further limits.
            (2 | 6, _) => {}
            (0 | 3, _) => return Err(Status::InvalidNamespace),
            _ => return Err(Status::InvalidField),
        }
        Ok(data)
    }

    fn describe_controller(&self, data: &mut Buffer) -> Result {
        let (kind, nqn, disk) = match self.host {
            Some(_) => (
                1,
                self.subsystem.nqn.bytes(),
                self.subsystem.namespace.disk(),
            ),
            None => (2, DISCOVERY_NQN, None),
        };
        let serial = number(&self.subsystem.nqn.uuid(), 0, 8).swap_bytes();
        put_text::<20>(data, 4, format_args!("{serial:016x}"))?;
        put_text::<40>(data, 24, "rdma_rw_rs sample")?;
        put_text::<8>(data, 64, 1)?;
        let capsule = Command::LEN + IN_CAPSULE.min(self.queue.limits().payload);
        let discards = disk.is_some_and(Disk::can_discard);
        let fields: [(usize, &[u8]); 16] = [
            (76, &[3, (MAX_DATA / 4096).ilog2() as u8]), // Several ports and controllers; MDTS
            (78, &self.id.to_le_bytes()),
            (80, &VERSION.to_le_bytes()),
            (93, &[self.host.is_some().into()]), // Events for changed namespaces
            (111, &[kind]),
            (261, &[4]),          // Log pages take an offset
            (320, &[1]),          // The keep-alive time is good to 100 ms
            (512, &[0x66, 0x44]), // The sizes of commands and completions
            (514, &MAX_DEPTH.to_le_bytes()),
            (516, &[1]),                       // Namespaces
            (520, &[u8::from(discards) << 2]), // Dataset Management
            (525, &[disk.is_some().into()]),   // A write cache, so that hosts send Flush and FUA
            (536, &[5, 0, 0x10]),              // SGLs: keyed, and with an offset into the capsule
            (768, nqn),
            (1792, &(capsule as u32 / 16).to_le_bytes()),
            (1796, &[1, 0, 0, 0, 0, 0, 0, 1]), // No data in a response; one descriptor
        ];
        let mut fields = fields.iter();
        fields.try_for_each(|(offset, bytes)| data.copy_from(*offset, bytes))
    }
}
