// SPDX-License-Identifier: GPL-2.0

//! One I/O queue's way to the disk.
//!
//! A command's data is in one buffer from the pool, which the disk and the connection have in turn.
//! So it is never copied, and only the disk's driver has to map it.

use crate::{
    command::{Command, Op, ReplyTo, Status, IN_CAPSULE},
    io::Task,
    outbox::Reply,
};
use core::ops::Range;
use rdma_rw_rs::{
    conn::{Buffer, BufferCache, BufferPool, Queue, Region},
    disk::{Disk, Io},
    prelude::*,
};

/// `None` while the disk has the command.
pub(crate) type Progress = Result<Option<Reply>, Status>;

pub(crate) struct DiskQueue {
    disk: Disk,
    buffers: BufferCache,
    /// Commands that the pool had no buffer for, oldest first.
    waiting: KVec<(Command, Region)>,
}

impl DiskQueue {
    pub(crate) fn new(queue: &Queue<Op>, disk: &Disk, pool: &BufferPool) -> Result<Self> {
        Ok(Self {
            disk: disk.clone(),
            buffers: queue.buffers(pool)?,
            waiting: KVec::new(),
        })
    }

    /// A buffer for a command whose data is at the host. With `None` the command waits, for `ready`.
    pub(crate) fn admit(&mut self, command: &Command, region: Region) -> Result<Option<Buffer>> {
        if self.waiting.is_empty() {
            match self.buffers.get(region.len as usize) {
                Err(EAGAIN) => (),
                other => return other.map(Some),
            }
        }
        self.waiting.push((*command, region), GFP_KERNEL)?;
        Ok(None)
    }

    /// The command that has waited longest, if there is a buffer for it now.
    pub(crate) fn resume(&mut self) -> Option<(Command, Region, Result<Buffer>)> {
        let buffer = self.buffers.get(self.waiting.first()?.1.len as usize);
        if let Err(EAGAIN) = buffer {
            return None;
        }
        let (command, region) = self.waiting.remove(0).ok()?;
        Some((command, region, buffer))
    }

    /// For the next capsule's data to land in. That cannot wait, so without one the connection
    /// allocates.
    pub(crate) fn spare(&self) -> Buffer {
        self.buffers.try_get(IN_CAPSULE).unwrap_or_default()
    }

    /// `data` is a write's source or a read's sink.
    #[inline]
    pub(crate) fn start(
        &self,
        queue: &Queue<Op>,
        to: ReplyTo,
        task: Task,
        data: Buffer,
    ) -> Progress {
        let io = match task {
            Task::Read(bytes) => Io::read(bytes.start, data),
            Task::Write { offset, is_fua } => Io::write(offset, data).fua(is_fua),
            Task::Flush => Io::flush(),
            Task::Discard(ranges) => {
                let rest = KBox::new((to, ranges), GFP_KERNEL);
                return self.discard(queue, rest.map_err(Error::from)?);
            }
        };
        self.post(queue, Op::Disk(to), io)
    }

    /// Discards the next range, if there is one.
    pub(crate) fn discard(
        &self,
        queue: &Queue<Op>,
        mut rest: KBox<(ReplyTo, KVec<Range<u64>>)>,
    ) -> Progress {
        let Some(Range { start, end }) = rest.1.pop() else {
            return Ok(Some(Reply::default()));
        };
        self.post(queue, Op::Discard(rest), Io::discard(start, end - start))
    }

    #[inline]
    fn post(&self, queue: &Queue<Op>, op: Op, io: Io) -> Progress {
        self.disk.post(queue, op, io).map_err(Error::from)?;
        Ok(None)
    }
}

/// What the host is told once the disk is done with a command.
#[inline]
pub(crate) fn reply(is_read: bool, data: Buffer, status: Result) -> Result<Reply, Status> {
    match status {
        Ok(()) if is_read => Reply::new(0, data),
        Ok(()) => Ok(Reply::default()),
        Err(ENOMEM | EAGAIN | ETIMEDOUT) => Err(Status::Internal),
        Err(ENOSPC) => Err(Status::CapacityExceeded),
        Err(EOPNOTSUPP) => Err(Status::InvalidOpcode),
        Err(_) if is_read => Err(Status::UnrecoveredRead),
        Err(_) => Err(Status::WriteFault),
    }
}
