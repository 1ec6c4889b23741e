// SPDX-License-Identifier: GPL-2.0

//! The Get Log Page command. The target keeps no record of errors, health or firmware, so it refuses
//! those pages.

use crate::{
    attachment::{Host, Notice},
    command::{Command, Status},
    identify::put_text,
    name::Nqn,
    subsystem::Subsystem,
};
use rdma_rw_rs::{
    conn::{Buffer, Path, Transport},
    prelude::*,
};

const DISCOVERY: u64 = 0x70;
/// The size of the discovery log's header, and of each record.
const RECORD: usize = 1024;

/// The whole of page `id`. `host` is `None` for a discovery controller.
pub(crate) fn page(
    subsystem: &Subsystem,
    host: Option<Nqn>,
    notice: &mut Notice,
    path: &Path,
    id: u64,
) -> Result<Buffer, Status> {
    match id {
        Notice::LOG_PAGE => Ok(changed_namespaces(subsystem, host, notice, path)?),
        DISCOVERY => Ok(discovery(subsystem, path)?),
        _ => Err(Status::InvalidLogPage),
    }
}

/// The `len` bytes of `page` that the command asks for.
pub(crate) fn part(mut page: Buffer, command: &Command, len: usize) -> Result<Buffer, Status> {
    Status::SglLength.unless((command.field(42, 4) + 1) * 4 == len as u64)?;
    let offset = usize::try_from(command.field(48, 8)).unwrap_or(usize::MAX);
    Status::InvalidField.unless(offset <= page.len())?;
    let mut data = page.split_off(offset)?;
    data.resize(len)?;
    Ok(data)
}

/// A host that asks after the event has acted on the empty list, so it may have the namespace.
fn changed_namespaces(
    subsystem: &Subsystem,
    host: Option<Nqn>,
    notice: &mut Notice,
    path: &Path,
) -> Result<Buffer> {
    let mut log = Buffer::new(4096)?;
    let host = host.filter(|_| notice.was_sent);
    if let Some((nqn, attached)) = host.zip(subsystem.namespace.attached()) {
        attached.add(Host::new(nqn, path))?;
        notice.generation = attached.generation();
        log.copy_from(0, &[1])?;
    }
    Ok(log)
}

/// A record for each of the subsystem's addresses. Of a wildcard, only the address that the host has
/// just reached is known.
fn discovery(subsystem: &Subsystem, path: &Path) -> Result<Buffer> {
    let others = subsystem.access.addresses.iter();
    let others = others.filter(|&&other| other != path.local && !other.ip().is_unspecified());
    let provider = match path.transport {
        Transport::InfiniBand => 2,
        Transport::Iwarp => 5,
        _ => 4,
    };
    // The provider of any other address is "not specified".
    let reached = [(&path.local, provider)].into_iter();
    let records = Iterator::chain(reached, others.map(|other| (other, 1)));

    let mut log = Buffer::new(RECORD)?;
    for (number, (address, provider)) in (1u16..).zip(records) {
        let (at, family) = (log.len(), if address.is_ipv4() { 1 } else { 2 });
        log.resize(at + RECORD)?;
        log.copy_from(8, &number.to_le_bytes())?;
        // RDMA, a subsystem, a port, any controller, and the size of its admin queue.
        let port = subsystem
            .access
            .addresses
            .iter()
            .position(|it| it == address);
        let [low, high] = (port.unwrap_or(0) as u16 + 1).to_le_bytes();
        log.copy_from(at, &[1, family, 2, 0, low, high, 0xff, 0xff, 32])?;
        put_text::<32>(&mut log, at + 32, address.port())?;
        log.copy_from(at + 256, subsystem.nqn.bytes())?;
        put_text::<256>(&mut log, at + 512, address.ip())?;
        log.copy_from(at + 768, &[1, provider, 1])?;
    }
    Ok(log)
}
