// SPDX-License-Identifier: GPL-2.0

//! The server of the template. `wire.rs` says what it does.

#![forbid(unsafe_code)]

mod wire;

use rdma_rw_rs::{
    conn::{Batch, Buffer, Config, Protocol, Queue, Received, Server},
    prelude::*,
};
use wire::{Request, BLOCK, SERVER, TIMEOUT};

module! {
    type: Service,
    name: "rdma_template_server",
    description: "Template for a server on rdma_rw_rs",
    license: "GPL v2",
}

enum Op {
    Fetch(Request),
    Answer,
}

struct Session;

fn fetch(queue: &Queue<Op>, message: &[u8]) -> Result {
    let Some(request) = Request::decode(message) else {
        queue.post(Batch::new(Op::Answer).send(b"malformed request"))?;
        // `disconnect` could lose that message.
        queue.close(TIMEOUT);
        return Ok(());
    };
    let sink = Buffer::new(BLOCK)?;
    Ok(queue.post(Batch::read(Op::Fetch(request), sink, &[request.source]))?)
}

fn answer(queue: &Queue<Op>, request: Request, mut block: Buffer) -> Result {
    for byte in block.chunks_mut().flatten() {
        *byte = byte.wrapping_add(request.number as u8);
    }
    let (block, sink, number) = (
        [block.freeze()?],
        [request.sink],
        request.number.to_le_bytes(),
    );
    let batch = Batch::write(Op::Answer, &block, &sink).send(&number);
    Ok(queue.post(batch.invalidate(request.sink.key))?)
}

// After any failure the connection ends, and the client asks again on its next one.
impl Protocol for Session {
    type Op = Op;

    fn received(&mut self, queue: &Queue<Op>, message: Received<'_>) {
        fetch(queue, &message).unwrap_or_else(|_| queue.disconnect());
    }

    fn done(&mut self, queue: &Queue<Op>, op: Op, block: Buffer, status: Result) {
        if let (Op::Fetch(request), Ok(())) = (op, status) {
            answer(queue, request, block).unwrap_or_else(|_| queue.disconnect());
        }
    }
}

/// Unloading drops the server, which ends its connections.
struct Service {
    _server: Server,
}

impl kernel::Module for Service {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let server = Server::start(SERVER, |request| {
            let mut config = Config::default();
            // One for a READ, and one for the last WRITE. So a client that has one request out at
            // a time never meets `EAGAIN`.
            config.transfer_mrs = 2..=2;
            // Nothing authenticates a caller: `request.path()` and `private_data()` are all there is.
            if let Err(error) = request.accept(&config, Session) {
                pr_debug!("cannot accept a connection: {error:?}\n");
            }
        })?;
        server.watch(|error| match error {
            Some(error) => pr_warn!("out of service: {error:?}\n"),
            None => pr_info!("back in service\n"),
        })?;
        Ok(Self { _server: server })
    }
}
