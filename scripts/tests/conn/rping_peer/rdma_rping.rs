// SPDX-License-Identifier: GPL-2.0

//! Either end of librdmacm's rping, in safe Rust. It runs while the module loads.
//!
//! In each round the client names a source, which the server READs, and then a sink, to which the
//! server WRITEs the same text. The server answers each with a message that only says "go on".

#![forbid(unsafe_code)]

use core::net::SocketAddr;
use kernel::time::Delta;
use rdma_rw_rs::{
    conn::{Access, Buffer, Config, Connection, Listener, Region},
    prelude::*,
};

module! {
    type: Rping,
    name: "rdma_rping",
    description: "A peer for rping, to test rdma_rw_rs",
    license: "GPL v2",
    params: {
        serve: u8 { default: 0, description: "Whether to be the server", },
        host: u8 { default: 1, description: "The server's address in 192.0.2.0/24", },
        port: u16 { default: 7174, description: "The server's port", },
        rounds: u8 { default: 1, description: "The number of pings", },
        size: u16 { default: 64, description: "The bytes in a ping", },
    },
}

const TIMEOUT: Delta = Delta::from_secs(120);

/// Every message is one of these, in network byte order.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    addr: u64,
    key: u32,
    len: u32,
}

fn send(connection: &Connection, regions: &[Region]) -> Result {
    let mut message = match *regions {
        [] => Descriptor::default(),
        [Region { addr, key, len }] => Descriptor {
            addr: addr.to_be(),
            key: key.to_be(),
            len: len.to_be(),
        },
        _ => return Err(E2BIG),
    };
    connection.send(message.as_mut_bytes(), TIMEOUT)
}

fn receive(connection: &Connection) -> Result<Region> {
    let message = Descriptor::read_from_bytes(&connection.receive(TIMEOUT)?).map_err(|_| EPROTO)?;
    Ok(Region {
        addr: u64::from_be(message.addr),
        key: u32::from_be(message.key),
        len: u32::from_be(message.len),
    })
}

fn answer(client: &Connection) -> Result {
    let text = client.read(receive(client)?, TIMEOUT)?.wait(TIMEOUT)?;
    send(client, &[])?;
    let written = client.write(text, receive(client)?, TIMEOUT)?;
    written.wait(TIMEOUT)?;
    send(client, &[])
}

/// Letters that differ from round to round. rping's server writes back up to the NUL.
fn text(round: u8, size: usize) -> impl Iterator<Item = u8> {
    let letters = (b'a'..=b'z').cycle().skip(round.into());
    Iterator::chain(letters.take(size.saturating_sub(1)), [0])
}

/// Exposes `buffer` until the server says "go on".
fn lend(server: &Connection, buffer: Buffer, access: Access) -> Result<Buffer> {
    let registration = server.register(buffer, access, TIMEOUT)?;
    send(server, registration.regions())?;
    receive(server)?;
    Ok(registration.invalidate().wait(TIMEOUT)?)
}

fn ping(server: &Connection, round: u8, size: usize) -> Result {
    let mut source = Buffer::new(size)?;
    for (byte, letter) in source.chunks_mut().flatten().zip(text(round, size)) {
        *byte = letter;
    }
    lend(server, source, Access::Read)?;
    let sink = lend(server, Buffer::new(size)?, Access::Write)?;
    if !sink.chunks().flatten().copied().eq(text(round, size)) {
        return Err(EBADMSG);
    }
    Ok(())
}

struct Rping;

impl kernel::Module for Rping {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        use module_parameters::{host, port, rounds, serve, size};

        let address = SocketAddr::from(([192, 0, 2, host.value()], port.value()));
        let (config, mut pings) = (Config::default(), 0..rounds.value());
        if serve.value() == 0 {
            let server = Connection::connect(address, &config, TIMEOUT)?;
            pings.try_for_each(|round| ping(&server, round, usize::from(size.value())))?;
        } else {
            let listener = Listener::bind(address)?;
            let client = listener.accept(&config, TIMEOUT)?;
            pings.try_for_each(|_| answer(&client))?;
            client.wait_closed(TIMEOUT)?;
        }
        Ok(Self)
    }
}
