// SPDX-License-Identifier: GPL-2.0

//! Checks fast registration on a local device, with both ends of a connection in one thread.
//!
//! The owner registers a buffer and sends its keys. The peer READs it, or WRITEs it, through the
//! library's transfers. After invalidation the peer tries again, and must be refused.

use crate::{
    wire::xdr::{Decoder, Encoder},
    Plan,
};
use core::net::SocketAddr;
use kernel::{page::PAGE_SIZE, time::Delta};
use rdma_rw_rs::{
    conn::{
        Access, Buffer, Config, Connection, Direction, Endpoint, Listener, Pending, Region,
        WaitError,
    },
    prelude::*,
};

const TIMEOUT: Delta = Delta::from_secs(60);
const MR_DEPTH: u32 = 8;
/// The parts of the buffer. It is split at the MR depth, and at the hole after the first part.
const PARTS: [usize; 2] = [10 * PAGE_SIZE + 100, PAGE_SIZE + 1];

/// What the owner's buffer, the peer's data and the peer's late data are made from.
const OWNED: u32 = 1;
const WRITTEN: u32 = 2;
const LATE: u32 = 3;

#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Report {
    bytes_read: u64,
    bytes_written: u64,
    mrs_registered: u64,
    stale_keys_refused: u64,
}

/// Fails with `EBADMSG` on a wrong byte, and with `EKEYEXPIRED` if a stale key works.
// Inlined, this and `connect` would add their connections to the stack frames of their callers.
#[inline(never)]
pub(crate) fn run(address: SocketAddr) -> Result<Report> {
    let listener = Listener::bind(address)?;
    let mut report = Report::default();
    // A refusal ends its connection, so each direction has its own.
    for direction in [Direction::Read, Direction::Write] {
        let (owner, peer) = connect(&listener)?;
        round_trip(&owner, &peer, direction, &mut report)?;
        report.mrs_registered += owner.usage().registered;
    }
    Ok(report)
}

#[inline(never)]
fn connect(listener: &Listener) -> Result<(Connection, Connection)> {
    let endpoint = Endpoint::resolve(listener.address(), TIMEOUT)?;
    let plan = Plan::new(endpoint.limits(), 1, MR_DEPTH)?;
    let owner = endpoint.connect(&plan.config())?;
    let peer = listener.accept(&Config::default(), TIMEOUT)?;
    Ok((owner.established(TIMEOUT)?, peer))
}

fn round_trip(
    owner: &Connection,
    peer: &Connection,
    direction: Direction,
    report: &mut Report,
) -> Result {
    let mut buffer = Buffer::accounted(PARTS[0])?;
    buffer.append(&mut Buffer::accounted(PARTS[1])?)?;
    let access = match direction {
        Direction::Read => Access::Read,
        Direction::Write => Access::Write,
    };
    let registration = owner.register(filled(buffer, OWNED, 0), access, TIMEOUT)?;
    let regions = advertise(owner, peer, registration.regions())?;
    let first = *regions.first().ok_or(EPROTO)?;

    let moved = transfer_all(peer, &regions, direction)?;
    let expected = match direction {
        Direction::Read => {
            verify(&moved, OWNED)?;
            report.bytes_read += moved.len() as u64;
            peer.send(&[], TIMEOUT)?;
            OWNED
        }
        Direction::Write => {
            report.bytes_written += moved.len() as u64;
            peer.send_and_invalidate(&[], first.key, TIMEOUT)?;
            WRITTEN
        }
    };
    owner.receive(TIMEOUT)?;
    let buffer = registration.invalidate().wait(TIMEOUT)?;
    verify(&buffer, expected)?;

    match transfer(peer, first, direction, LATE, 0)?.wait(TIMEOUT) {
        Err(WaitError::Failed(refused)) => verify(&refused.buffer, LATE),
        // On iWARP a WRITE completes once it is sent. The owner then ends the connection.
        Ok(_) if direction == Direction::Write => Ok(()),
        Ok(_) => Err(EBADMSG),
        Err(WaitError::Unfinished(error, _)) => return Err(error),
    }
    .map_err(|_| EKEYEXPIRED)?;
    let closed = owner.wait_closed(TIMEOUT);
    verify(&buffer, expected).map_err(|_| EKEYEXPIRED)?;
    closed?;
    report.stale_keys_refused += 1;
    Ok(())
}

/// Sends the regions, which also registers them, and returns what the peer received.
fn advertise(owner: &Connection, peer: &Connection, regions: &[Region]) -> Result<KVec<Region>> {
    let mut bytes = [0; 256];
    let mut out = Encoder::new(&mut bytes);
    for region in regions {
        out.u64(region.addr)?;
        out.words(&[region.key, region.len])?;
    }
    owner.send(out.written(), TIMEOUT)?;

    let message = peer.receive(TIMEOUT)?;
    let mut list = Decoder::new(&message);
    let mut received = KVec::new();
    while !list.rest().is_empty() {
        let (addr, key, len) = (list.u64()?, list.u32()?, list.u32()?);
        received.push(Region { addr, key, len }, GFP_KERNEL)?;
    }
    Ok(received)
}

/// Has a transfer for every region in flight at once, and returns their buffers as one.
fn transfer_all(peer: &Connection, regions: &[Region], direction: Direction) -> Result<Buffer> {
    let mut transfers = KVec::new();
    let mut offset = 0;
    for &region in regions {
        transfers.push(
            transfer(peer, region, direction, WRITTEN, offset)?,
            GFP_KERNEL,
        )?;
        offset += region.len as usize;
    }
    let mut whole = Buffer::default();
    for transfer in transfers {
        whole.append(&mut transfer.wait(TIMEOUT)?)?;
    }
    Ok(whole)
}

fn transfer(
    peer: &Connection,
    region: Region,
    direction: Direction,
    seed: u32,
    offset: usize,
) -> Result<Pending> {
    let buffer = filled(Buffer::accounted(region.len as usize)?, seed, offset);
    Ok(match direction {
        Direction::Read => peer.read_into(buffer, region, TIMEOUT)?,
        Direction::Write => peer.write(buffer, region, TIMEOUT)?,
    })
}

/// Bytes that depend on their place, so that misplaced ones show.
fn pattern(seed: u32, offset: usize) -> impl Iterator<Item = u8> {
    (offset as u32..)
        .map(move |index| ((index ^ (seed << 20)).wrapping_mul(0x9e37_79b1) >> 24) as u8)
}

fn filled(mut buffer: Buffer, seed: u32, offset: usize) -> Buffer {
    for (byte, value) in buffer.chunks_mut().flatten().zip(pattern(seed, offset)) {
        *byte = value;
    }
    buffer
}

fn verify(buffer: &Buffer, seed: u32) -> Result {
    let expected = pattern(seed, 0).take(buffer.len());
    if !buffer.chunks().flatten().copied().eq(expected) {
        return Err(EBADMSG);
    }
    Ok(())
}
