// SPDX-License-Identifier: GPL-2.0

//! One queue of a controller, which is one connection.
//!
//! A command arrives in `received`. If its data is at the host, a READ fetches that. If it needs the
//! disk, a request goes there. Each of those ends in `done`, which takes the command a step further.

use crate::{
    admin::Controller,
    attachment::Host,
    command::{Command, Data, Op, Status, FABRICS},
    connect::{Connect, QueueShape, NO_RESOURCES},
    disk::{self, DiskQueue, Progress},
    io::Task,
    namespace::Storage,
    outbox::{Outbox, Reply},
    subsystem::Subsystem,
};
use core::mem;
use kernel::{sync::Arc, time::Delta};
use rdma_rw_rs::{
    conn::{Buffer, Protocol, Queue, Received, Region, Request},
    prelude::*,
};

/// How long a new connection has for its Connect command.
const CONNECT_TIMEOUT: Delta = Delta::from_secs(60);

pub(crate) struct Session {
    subsystem: Arc<Subsystem>,
    id: u16,
    outbox: Outbox,
    is_connected: bool,
    /// `Some` for an admin queue.
    controller: Option<KBox<Controller>>,
    /// `Some` for an I/O queue of a disk, once it is connected.
    disk: Option<DiskQueue>,
    /// `Some` for an I/O queue until its host is seen to have the namespace.
    new_host: Option<KBox<Host>>,
    /// A page that a write to RAM replaced, for the next capsule's data to land in.
    spare: Buffer,
}

impl Session {
    /// Accepts a request for a queue, or rejects it with a status of the RDMA transport's.
    pub(crate) fn answer(request: Request<'_>, subsystem: &Arc<Subsystem>) -> Result {
        let shape = match QueueShape::of_request(request.private_data()) {
            Ok(shape) => shape,
            Err(status) => return request.reject(&[0, 0, status, 0]),
        };
        let controller = match (shape.id == 0).then(|| Controller::new(subsystem)) {
            Some(Some(controller)) => Some(KBox::new(controller, GFP_KERNEL)?),
            Some(None) => return request.reject(&[0, 0, NO_RESOURCES, 0]),
            None => None,
        };
        let session = Self {
            subsystem: subsystem.clone(),
            id: shape.id,
            outbox: Outbox::new(shape),
            is_connected: false,
            controller,
            disk: None,
            new_host: None,
            spare: Buffer::default(),
        };
        let mut acceptance = [0; 32];
        let config = shape.config(request.limits(), &mut acceptance);
        request.accept(&config, session).map(drop)
    }

    /// Finds a new command's data, or memory for it.
    fn begin(
        &mut self,
        queue: &Queue<Op>,
        command: &Command,
        capsule: &mut Received<'_>,
    ) -> Progress {
        match (command.data()?, &mut self.disk) {
            (Data::InCapsule { offset, len }, disk) => {
                Status::SglOffset.unless(offset.saturating_add(len) <= capsule.payload_len())?;
                let spare = match disk {
                    Some(disk) => disk.spare(),
                    None => mem::take(&mut self.spare),
                };
                let mut data = capsule.swap_payload(spare)?;
                data.resize(offset + len)?;
                if offset > 0 {
                    // A disk needs it at the start of a page. Linux's hosts put it there.
                    let bytes = data.chunks_from(offset).next().unwrap_or_default();
                    data = Buffer::from_slice(bytes)?;
                }
                self.execute(queue, command, len, data)
            }
            (Data::AtHost { region, .. }, Some(disk)) if region.len > 0 => {
                match disk.admit(command, region)? {
                    Some(buffer) => self.fill(queue, command, region, buffer),
                    None => Ok(None),
                }
            }
            (Data::AtHost { region, .. }, _) => {
                let len = if command.brings_data() { region.len } else { 0 };
                self.fill(queue, command, region, Buffer::new(len as usize)?)
            }
        }
    }

    /// Goes on with a command whose data is at the host, or is to go there.
    fn fill(
        &mut self,
        queue: &Queue<Op>,
        command: &Command,
        at: Region,
        buffer: Buffer,
    ) -> Progress {
        if command.brings_data() && at.len > 0 {
            self.outbox.fetch(queue, command, at, buffer);
            return Ok(None);
        }
        self.execute(queue, command, at.len as usize, buffer)
    }

    /// `len` is that of the command's data. `data` is what it brought, or a sink for the disk.
    fn execute(
        &mut self,
        queue: &Queue<Op>,
        command: &Command,
        len: usize,
        data: Buffer,
    ) -> Progress {
        if command.opcode() == (FABRICS, 1) {
            return self.connect(queue, command, &data).map(Some);
        }
        Status::Sequence.unless(self.is_connected)?;
        if let Some(controller) = &mut self.controller {
            let (result, data) = controller.execute(queue, command, len)?;
            return Reply::new(result, data).map(Some);
        }
        let namespace = &self.subsystem.namespace;
        let task = Task::of(command, len, &data, namespace)?;
        if let Some(disk) = &mut self.disk {
            return disk.start(queue, command.reply_to(), task, data);
        }

        self.new_host.take_if(|host| namespace.is_attached(host));
        let (Storage::Ram(ram, _), None) = (&namespace.storage, &self.new_host) else {
            return Err(Status::InvalidNamespace);
        };
        match task {
            Task::Read(bytes) => {
                let parts = ram.read(bytes.start as usize..bytes.end as usize)?;
                return Ok(Some(Reply::of_parts(parts)));
            }
            Task::Write { offset, .. } => {
                self.spare = ram.write(offset as usize, data)?.unwrap_or_default();
            }
            Task::Flush | Task::Discard(_) => (),
        }
        Ok(Some(Reply::default()))
    }

    #[cold]
    fn connect(
        &mut self,
        queue: &Queue<Op>,
        command: &Command,
        data: &Buffer,
    ) -> Result<Reply, Status> {
        Status::Sequence.unless(!self.is_connected)?;
        let connect = Connect::check(command, data, self.id, &self.subsystem)?;
        let (host, mut id) = (&connect.host, connect.controller);
        if let Some(controller) = &mut self.controller {
            controller.host = (!connect.is_discovery).then_some(*host);
            controller.keep_alive_ms = connect.keep_alive_ms;
            controller.keep_alive(queue);
            id = controller.id;
        } else {
            let new_host = KBox::new(Host::new(*host, queue.path()), GFP_KERNEL);
            self.new_host = Some(new_host.map_err(Error::from)?);
            let disk = match &self.subsystem.namespace.storage {
                Storage::Disk(disk, pool, changes) => {
                    Some(DiskQueue::new(queue, disk, pool, changes)?)
                }
                Storage::Ram(..) => None,
            };
            self.subsystem.add_io_queue(id, host, self.id, queue)?;
            self.disk = disk;
            queue.set_timer(None);
        }
        self.is_connected = true;
        Reply::new(id.into(), Buffer::default())
    }

    /// Answers a command, unless it is still under way.
    fn settle(&mut self, queue: &Queue<Op>, command: &Command, progress: Progress) {
        if let Some(outcome) = progress.transpose() {
            self.outbox.answer(queue, command.reply_to(), outcome);
        }
    }
}

impl Protocol for Session {
    type Op = Op;

    fn established(&mut self, queue: &Queue<Op>, _private_data: &[u8]) {
        queue.set_timer(CONNECT_TIMEOUT);
    }

    fn received(&mut self, queue: &Queue<Op>, mut capsule: Received<'_>) {
        // Without a whole command there is no ID to answer to, and the depth bounds our memory.
        let (Ok(bytes), true) = ((*capsule).try_into(), self.outbox.expect_answer()) else {
            return queue.disconnect();
        };
        let command = Command(bytes);
        let admin = self.controller.as_mut();
        if !admin.is_some_and(|admin| admin.keep_request(command)) {
            let progress = self.begin(queue, &command, &mut capsule);
            self.settle(queue, &command, progress);
        }
        let admin = self.controller.as_mut();
        if let Some((request, event)) = admin.and_then(|admin| admin.notice.take()) {
            let reply = Reply::new(event, Buffer::default());
            self.outbox.answer(queue, request.reply_to(), reply);
        }
    }

    fn done(&mut self, queue: &Queue<Op>, op: Op, data: Buffer, status: Result) {
        if let (Op::Write(_, offset) | Op::Discard(_, offset), Some(disk)) = (&op, &self.disk) {
            disk.changed(*offset);
        }
        match (op, status, &mut self.disk) {
            (Op::Fetch(command), Ok(()), _) => {
                let progress = self.execute(queue, &command, data.len(), data);
                self.settle(queue, &command, progress);
            }
            // That has ended the connection, so nobody is left to tell.
            (Op::Fetch(_), Err(_), _) => (),
            (Op::Disk(to) | Op::Write(to, _), ..) => {
                self.outbox
                    .answer(queue, to, disk::reply(to.is_read, data, status))
            }
            (Op::Discard(rest, _), Ok(()), Some(disk)) => {
                let (to, ranges) = KBox::into_inner(rest);
                if let Some(outcome) = disk.discard(queue, to, ranges).transpose() {
                    self.outbox.answer(queue, to, outcome);
                }
            }
            (Op::Discard(rest, _), ..) => {
                self.outbox
                    .answer(queue, rest.0, disk::reply(false, data, status))
            }
        }
    }

    /// The send queue or the pool has room.
    fn ready(&mut self, queue: &Queue<Op>) {
        self.outbox.resume(queue);
        while let Some((command, at, buffer)) = self.disk.as_mut().and_then(DiskQueue::resume) {
            let progress = match buffer {
                Ok(buffer) => self.fill(queue, &command, at, buffer),
                Err(error) => Err(error.into()),
            };
            self.settle(queue, &command, progress);
        }
    }

    fn timer(&mut self, queue: &Queue<Op>) {
        let Some(disk) = &mut self.disk else {
            // The host has not connected or kept its controller alive. Dropping that ends its I/O
            // queues.
            return queue.disconnect();
        };
        for (to, task, data) in disk.take_held_back() {
            if let Some(outcome) = disk.start(queue, to, task, data).transpose() {
                self.outbox.answer(queue, to, outcome);
            }
        }
    }
}
