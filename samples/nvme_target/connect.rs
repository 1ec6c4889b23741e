// SPDX-License-Identifier: GPL-2.0

//! The two steps by which a host gets a queue: its connection request, and its Connect command.

use crate::{
    command::{number, Command, Status, IN_CAPSULE, MAX_DATA},
    name::{Nqn, DISCOVERY_NQN},
    subsystem::{Subsystem, MAX_DEPTH, MAX_IO_QUEUES},
};
use rdma_rw_rs::{
    conn::{Buffer, Config, Limits},
    prelude::*,
};

/// The transport's status for a request that finds no free controller.
pub(crate) const NO_RESOURCES: u8 = 6;

/// What a connection request asks for. Queue 0 is an admin queue.
#[derive(Clone, Copy)]
pub(crate) struct QueueShape {
    pub(crate) id: u16,
    pub(crate) depth: u16,
}

impl QueueShape {
    /// Fails with a status of the RDMA transport's.
    pub(crate) fn of_request(private_data: &[u8]) -> Result<Self, u8> {
        let [format, id, _, last] = [0, 2, 4, 6].map(|at| number(private_data, at, 2) as u16);
        match private_data.len() {
            ..8 => Err(1),
            _ if format != 0 => Err(2),
            _ if id > MAX_IO_QUEUES => Err(3),
            _ if !(1..MAX_DEPTH).contains(&last) => Err(4),
            _ => Ok(Self {
                id,
                depth: last + 1,
            }),
        }
    }

    /// `acceptance` becomes its private data.
    pub(crate) fn config<'a>(self, limits: &Limits, acceptance: &'a mut [u8; 32]) -> Config<'a> {
        acceptance[2..4].copy_from_slice(&self.depth.to_le_bytes());
        let (mut config, depth) = (Config::default(), u32::from(self.depth));
        config.private_data = acceptance;
        config.receives = depth;
        config.send_queue = (2 * depth + 128).min(limits.send_queue);
        (config.max_message, config.max_payload) = (Command::LEN, IN_CAPSULE.min(limits.payload));
        config.max_transfer = MAX_DATA;
        (config.transfer_mrs, config.registration_mrs) = (1..=depth.max(16), 0..=0);
        config.completion_vector = u32::from(self.id).checked_rem(limits.completion_vectors);
        config
    }
}

/// A Connect command from a host that may use the subsystem.
pub(crate) struct Connect {
    pub(crate) host: Nqn,
    /// That of an I/O queue.
    pub(crate) controller: u16,
    pub(crate) is_discovery: bool,
    pub(crate) keep_alive_ms: u32,
}

impl Connect {
    pub(crate) fn check(
        command: &Command,
        data: &Buffer,
        queue_id: u16,
        subsystem: &Subsystem,
    ) -> Result<Self, Status> {
        Status::ConnectFormat.unless(command.field(40, 2) == 0)?;
        Status::SglLength.unless(data.len() == 1024)?;
        Status::ConnectParameter.unless(command.field(42, 2) == queue_id.into())?;
        let (mut controller, mut field) = ([0; 2], [0; 256]);
        data.copy_to(16, &mut controller)?;
        let controller = u16::from_le_bytes(controller);
        Status::ConnectParameter.unless(queue_id != 0 || controller == 0xffff)?;

        data.copy_to(256, &mut field)?;
        let target = Nqn::from_field(&field);
        let is_discovery = queue_id == 0 && target.bytes() == DISCOVERY_NQN;
        Status::ConnectParameter.unless(is_discovery || target == subsystem.nqn)?;

        data.copy_to(512, &mut field)?;
        let host = Nqn::from_field(&field);
        if !subsystem.access.allows(&host) {
            if subsystem.is_first_refusal() {
                pr_notice!("rejecting \"{}\", which is not in \"hosts\"\n", host.text());
            }
            return Err(Status::ConnectHost);
        }
        Ok(Self {
            host,
            controller,
            is_discovery,
            keep_alive_ms: command.field(48, 4) as u32,
        })
    }
}
