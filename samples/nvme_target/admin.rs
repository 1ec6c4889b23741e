// SPDX-License-Identifier: GPL-2.0

//! A controller, as its admin queue shows it.

use crate::{
    attachment::Notice,
    command::{Command, Op, Status, FABRICS},
    identify::{Identity, VERSION},
    logs,
    name::Nqn,
    subsystem::{Subsystem, MAX_DEPTH, MAX_IO_QUEUES},
};
use kernel::{sync::Arc, time::Delta};
use rdma_rw_rs::{
    conn::{Buffer, Queue},
    prelude::*,
};

const EVENT_REQUEST: u8 = 0x0c;

pub(crate) struct Controller {
    subsystem: Arc<Subsystem>,
    pub(crate) id: u16,
    /// `None` for a discovery controller.
    pub(crate) host: Option<Nqn>,
    pub(crate) keep_alive_ms: u32,
    pub(crate) notice: Notice,
    configuration: u32,
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.subsystem.remove_controller(self.id);
    }
}

impl Controller {
    pub(crate) fn new(subsystem: &Arc<Subsystem>) -> Option<Self> {
        Some(Self {
            id: subsystem.add_controller()?,
            subsystem: subsystem.clone(),
            host: None,
            keep_alive_ms: 0,
            notice: Notice::default(),
            configuration: 0,
        })
    }

    /// The connection ends unless the host does something that calls this again in time.
    pub(crate) fn keep_alive(&self, queue: &Queue<Op>) {
        queue.set_timer(
            (self.keep_alive_ms > 0).then(|| Delta::from_millis(self.keep_alive_ms.into())),
        );
    }

    /// Keeps an Asynchronous Event Request until there is an event. Returns whether it did.
    pub(crate) fn keep_request(&mut self, command: Command) -> bool {
        let is_request = command.opcode().0 == EVENT_REQUEST && self.configuration & 1 != 0;
        let keeps = is_request && self.notice.request.is_none();
        if keeps {
            self.notice.request = Some(command);
        }
        keeps
    }

    /// Returns the result and `len` bytes of data, if the command has any.
    pub(crate) fn execute(
        &mut self,
        queue: &Queue<Op>,
        command: &Command,
        len: usize,
    ) -> Result<(u64, Buffer), Status> {
        let (enabled, selector) = (self.configuration & 1, command.field(40, 1));
        let result = match (command.opcode(), selector, command.field(44, 4)) {
            // Property Get: CAP, with a time-out of 7.5 s and the NVM command set; VS; CC; CSTS.
            ((FABRICS, 4), 1, 0x00) => u64::from(MAX_DEPTH - 1) | 1 << 16 | 15 << 24 | 1 << 37,
            ((FABRICS, 4), 0, 0x08) => VERSION.into(),
            ((FABRICS, 4), 0, 0x14) => self.configuration.into(),
            ((FABRICS, 4), 0, 0x1c) => u64::from(enabled) | u64::from(self.is_shut_down()) << 3,
            // Property Set: CC.
            ((FABRICS, 0), 0, 0x14) => {
                self.configuration = command.field(48, 4) as u32;
                let runs = self.configuration & 1 != 0 && !self.is_shut_down();
                self.subsystem.set_host(self.id, self.host.filter(|_| runs));
                if self.is_shut_down() && self.host.is_some() {
                    self.subsystem.namespace.flush()?;
                }
                0
            }
            ((FABRICS, 0 | 4), ..) => return Err(Status::InvalidField),
            ((FABRICS, _), ..) => return Err(Status::InvalidOpcode),
            _ if enabled == 0 => return Err(Status::Sequence),
            ((0x02, _), ..) => {
                let (subsystem, notice) = (&self.subsystem, &mut self.notice);
                let page = logs::page(subsystem, self.host, notice, queue.path(), selector)?;
                return Ok((0, logs::part(page, command, len)?));
            }
            ((0x06, _), ..) => {
                let (subsystem, id, host) = (&*self.subsystem, self.id, self.host.as_ref());
                let identity = Identity {
                    subsystem,
                    id,
                    host,
                    queue,
                };
                return Ok((0, identity.answer(command, len, &mut self.notice)?));
            }
            // Abort, which never succeeds.
            ((0x08, _), ..) => 1,
            // Set and Get Features: the number of queues, and the keep-alive time.
            ((0x09 | 0x0a, _), 0x07, _) => u64::from(MAX_IO_QUEUES - 1) * 0x1_0001,
            ((0x0a, _), 0x0f, _) => self.keep_alive_ms.into(),
            ((0x09, _), 0x0f, millis) => {
                self.keep_alive_ms = millis as u32;
                self.keep_alive(queue);
                0
            }
            // A disk's write cache is always on.
            ((0x0a, _), 0x06, _) if self.subsystem.namespace.disk().is_some() => 1,
            // The one kind of event is always on.
            ((0x09 | 0x0a, _), 0x0b, _) => 1 << 8,
            ((0x09 | 0x0a, _), ..) => return Err(Status::InvalidField),
            ((EVENT_REQUEST, _), ..) => return Err(Status::EventRequestLimit),
            ((0x18, _), ..) => {
                self.keep_alive(queue);
                if let Some(attached) = self.subsystem.namespace.attached() {
                    self.notice.repeat_if_stale(attached);
                }
                0
            }
            _ => return Err(Status::InvalidOpcode),
        };
        Ok((result, Buffer::default()))
    }

    fn is_shut_down(&self) -> bool {
        self.configuration >> 14 & 3 != 0
    }
}
