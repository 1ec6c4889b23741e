// SPDX-License-Identifier: GPL-2.0

//! One I/O queue's way to the disk.
//!
//! A command's data is in one buffer from the pool, which the disk and the connection have in turn.
//! So it is never copied, and only the disk's driver has to map it.

use crate::{
    changes::Changes,
    command::{Command, Op, ReplyTo, Status, IN_CAPSULE},
    io::Task,
    outbox::Reply,
};
use core::{mem, ops::Range};
use kernel::{sync::Arc, time::Delta};
use rdma_rw_rs::{
    conn::{Buffer, BufferCache, BufferPool, Queue, Region},
    disk::{Disk, Io},
    prelude::*,
};

/// How soon a change that overlaps another is tried again. Hosts seldom send one.
const OVERLAP_DELAY: Delta = Delta::from_millis(5);

/// `None` while the disk has the command.
pub(crate) type Progress = Result<Option<Reply>, Status>;

pub(crate) struct DiskQueue {
    disk: Disk,
    buffers: BufferCache,
    /// Commands that the pool had no buffer for, oldest first.
    waiting: KVec<(Command, Region)>,
    changes: Arc<Changes>,
    /// Commands that overlap one of those, until the queue's timer.
    held_back: KVec<(ReplyTo, Task, Buffer)>,
}

impl DiskQueue {
    pub(crate) fn new(
        queue: &Queue<Op>,
        disk: &Disk,
        pool: &BufferPool,
        changes: &Arc<Changes>,
    ) -> Result<Self> {
        Ok(Self {
            disk: disk.clone(),
            buffers: queue.buffers(pool)?,
            waiting: KVec::new(),
            changes: changes.clone(),
            held_back: KVec::new(),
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
        &mut self,
        queue: &Queue<Op>,
        to: ReplyTo,
        task: Task,
        data: Buffer,
    ) -> Progress {
        let io = match task {
            Task::Read(bytes) => Io::read(bytes.start, data),
            Task::Flush => Io::flush(),
            Task::Write { offset, is_fua } => {
                if !self.changes.begin(offset..offset + data.len() as u64)? {
                    return self.hold_back(queue, (to, task, data));
                }
                let io = Io::write(offset, data).fua(is_fua);
                return self.change(queue, Op::Write(to, offset), io, offset);
            }
            Task::Discard(ranges) => return self.discard(queue, to, ranges),
        };
        self.disk
            .post(queue, Op::Disk(to), io)
            .map_err(Error::from)?;
        Ok(None)
    }

    /// Discards the next range, if there is one.
    pub(crate) fn discard(
        &mut self,
        queue: &Queue<Op>,
        to: ReplyTo,
        ranges: KVec<Range<u64>>,
    ) -> Progress {
        let Some(&Range { start, end }) = ranges.last() else {
            return Ok(Some(Reply::default()));
        };
        let mut rest = KBox::new((to, ranges), GFP_KERNEL).map_err(Error::from)?;
        if !self.changes.begin(start..end)? {
            let task = Task::Discard(mem::take(&mut rest.1));
            return self.hold_back(queue, (to, task, Buffer::default()));
        }
        rest.1.pop();
        self.change(
            queue,
            Op::Discard(rest, start),
            Io::discard(start, end - start),
            start,
        )
    }

    /// Posts a change that has begun at `offset`.
    #[inline]
    fn change(&self, queue: &Queue<Op>, op: Op, io: Io, offset: u64) -> Progress {
        let posted = self.disk.post(queue, op, io).map_err(Error::from);
        posted.inspect_err(|_| self.changed(offset))?;
        Ok(None)
    }

    /// Call when the disk is done with a write or a discard, whatever the outcome.
    pub(crate) fn changed(&self, offset: u64) {
        self.changes.end(offset);
    }

    #[cold]
    fn hold_back(&mut self, queue: &Queue<Op>, command: (ReplyTo, Task, Buffer)) -> Progress {
        if self.held_back.is_empty() {
            queue.set_timer(OVERLAP_DELAY);
        }
        self.held_back
            .push(command, GFP_KERNEL)
            .map_err(Error::from)?;
        Ok(None)
    }

    /// The commands that are to be started again, now that the timer has fired.
    pub(crate) fn take_held_back(&mut self) -> KVec<(ReplyTo, Task, Buffer)> {
        mem::take(&mut self.held_back)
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
