// SPDX-License-Identifier: GPL-2.0

//! A client and a server in safe Rust. The server READs the client's text, and WRITEs it back in
//! capitals. Both run while the module loads.

#![forbid(unsafe_code)]

use core::net::SocketAddr;
use kernel::time::Delta;
use rdma_rw_rs::{
    conn::{Access, Buffer, Config, Connection, Endpoint, Listener, Region},
    prelude::*,
};

module! {
    type: Upper,
    name: "rdma_upper",
    description: "Sample client and server for rdma_rw_rs",
    license: "GPL v2",
}

/// The addresses of rxe0 and siw0 under `scripts/vm`, with any free port.
const ADDRESSES: [&str; 2] = ["192.0.2.1:0", "[2001:db8::2]:0"];
const TEXT: &[u8] = b"moved by the server";
const TIMEOUT: Delta = Delta::from_secs(30);

/// A region in a message. Both ends are on one machine, so the byte order does not matter.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    addr: u64,
    key: u32,
    len: u32,
}

fn serve(connection: &Connection) -> Result {
    let request = connection.receive(TIMEOUT)?;
    let descriptors = <[Descriptor; 2]>::read_from_bytes(&request).map_err(|_| EPROTO)?;
    let [source, sink] = descriptors.map(|Descriptor { addr, key, len }| Region { addr, key, len });

    let mut text = connection.read(source, TIMEOUT)?.wait(TIMEOUT)?;
    text.chunks_mut().for_each(<[u8]>::make_ascii_uppercase);
    let written = connection.write(text, sink, TIMEOUT)?;
    // The message arrives after the data, and spares the client one invalidation.
    connection.send_and_invalidate(b"done", sink.key, TIMEOUT)?;
    written.wait(TIMEOUT)?;
    connection.flush(TIMEOUT)
}

fn run(address: SocketAddr) -> Result {
    let config = Config::default();
    let listener = Listener::bind(address)?;
    let calling = Endpoint::resolve(listener.address(), TIMEOUT)?.connect(&config)?;
    let server = listener.accept(&config, TIMEOUT)?;
    let client = calling.established(TIMEOUT)?;

    // From here on the client cannot touch either buffer. Each is short enough for one region.
    let source = client.register(Buffer::from_slice(TEXT)?, Access::Read, TIMEOUT)?;
    let sink = client.register(Buffer::new(TEXT.len())?, Access::Write, TIMEOUT)?;
    let mut request = [source.regions()[0], sink.regions()[0]]
        .map(|Region { addr, key, len }| Descriptor { addr, key, len });
    client.send(request.as_mut_bytes(), TIMEOUT)?;

    serve(&server)?;

    client.receive(TIMEOUT)?;
    // Dropping a registration invalidates it too, but does not give the buffer back.
    drop(source);
    let mut answer = [0; TEXT.len()];
    sink.invalidate().wait(TIMEOUT)?.copy_to(0, &mut answer)?;
    pr_info!("{}\n", core::str::from_utf8(&answer)?);
    Ok(())
}

struct Upper;

impl kernel::Module for Upper {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        for address in ADDRESSES {
            run(address.parse().map_err(|_| EINVAL)?)?;
        }
        Ok(Self)
    }
}
