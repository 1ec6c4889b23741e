// SPDX-License-Identifier: GPL-2.0

//! An NFS/RDMA server that answers READs wrongly, for `scripts/tests/frwr-peer`.
//!
//! Every name is a file of [`BLOCKS`] blocks, each filled with its number. The name says what is
//! wrong with the reply to the READ of block 0.

use core::net::{Ipv4Addr, SocketAddr};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Completion,
    },
    time::Delta,
    workqueue,
};
use rdma_rw_rs::conn::{Buffer, Config, Connection, Listener, Message, Region};

module! {
    type: Peer,
    name: "rdma_frwr_peer",
    description: "Misbehaving server for the tests of rdma_frwr",
    license: "GPL v2",
}

const PORT: u16 = 20050;
const BLOCK: u32 = 1000;
const BLOCKS: u32 = 4;
const CREDITS: u32 = 2;
const POLL: Delta = Delta::from_millis(100);
const TIMEOUT: Delta = Delta::from_secs(60);

static STOPPING: Atomic<i32> = Atomic::new(0);

struct Peer(Arc<Completion>);

impl kernel::Module for Peer {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let listener = Listener::bind(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), PORT))?;
        let stopped = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let signal = stopped.clone();
        workqueue::system_long().try_spawn(GFP_KERNEL, move || {
            let mut server = Server::default();
            while let Ok(connection) = patiently(|| listener.next(POLL)) {
                let _ = connection
                    .connect(&Config::default())
                    .and_then(|connecting| server.serve(&connecting.established(TIMEOUT)?));
            }
            drop(listener);
            signal.complete_all();
        })?;
        Ok(Self(stopped))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        STOPPING.store(1, Relaxed);
        self.0.wait_for_completion();
        // SAFETY: The queue is the system's. This waits until the closure has left the module.
        unsafe { kernel::bindings::__flush_workqueue(kernel::bindings::system_long_wq) };
    }
}

fn patiently<T>(wait: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match wait() {
            Err(ETIMEDOUT) if STOPPING.load(Relaxed) == 0 => {}
            result => return result,
        }
    }
}

/// A call with no chunk, or with a Write chunk of one segment.
struct Call(Message);

impl Call {
    fn word(&self, index: usize) -> u32 {
        let bytes = self.0.get(4 * index..).and_then(|rest| rest.first_chunk());
        bytes.map_or(0, |&bytes| u32::from_be_bytes(bytes))
    }

    /// A word of the RPC message.
    fn rpc(&self, index: usize) -> u32 {
        self.word(index + if self.word(5) == 0 { 7 } else { 13 })
    }

    /// A word after the file handle, which is one word long.
    fn argument(&self, index: usize) -> u32 {
        self.rpc(17 + index)
    }

    fn chunk(&self) -> Region {
        Region {
            key: self.word(7),
            len: self.word(8),
            addr: u64::from(self.word(9)) << 32 | u64::from(self.word(10)),
        }
    }

    /// The beginning of a successful RPC reply, up to the NFS status.
    fn success(&self) -> [u32; 7] {
        [self.word(0), 1, 0, 0, 0, 0, 0]
    }
}

fn send(connection: &Connection, parts: &[&[u32]], invalidate: Option<u32>) -> Result {
    let mut bytes = KVec::new();
    for word in parts.iter().copied().flatten() {
        bytes.extend_from_slice(&word.to_be_bytes(), GFP_KERNEL)?;
    }
    match invalidate {
        Some(key) => connection.send_and_invalidate(&bytes, key, TIMEOUT),
        None => connection.send(&bytes, TIMEOUT),
    }
}

#[derive(Default)]
struct Server {
    /// The first four letters of the name that was looked up last.
    fault: [u8; 4],
}

impl Server {
    fn serve(&mut self, connection: &Connection) -> Result {
        loop {
            let call = Call(patiently(|| connection.receive(POLL))?);
            let mut attributes = [0; 21];
            let results: &[u32] = match call.rpc(5) {
                1 => {
                    (attributes[0], attributes[6]) = (1, BLOCKS * BLOCK);
                    &attributes
                }
                3 => {
                    self.fault = call.argument(1).to_be_bytes();
                    &[4, 0]
                }
                6 => {
                    self.read(connection, &call)?;
                    continue;
                }
                _ => &[0, BLOCK, BLOCK, 1, BLOCK],
            };
            let header = [call.word(0), 1, CREDITS, 0, 0, 0, 0];
            send(connection, &[&header, &call.success(), results], None)?;
        }
    }

    fn read(&mut self, connection: &Connection, call: &Call) -> Result {
        let (offset, chunk) = (call.argument(1), call.chunk());
        let fault = if offset == 0 {
            core::mem::take(&mut self.fault)
        } else {
            [0; 4]
        };
        let (mut xid, mut credits, mut invalidate) = (call.word(0), CREDITS, Some(chunk.key));
        let mut count = chunk.len.min(BLOCK - offset % BLOCK);
        let mut claimed = count;
        match &fault {
            b"hang" => return Err(ECONNABORTED),
            b"deaf" => {
                self.fault = *b"mute";
                return Err(ECONNABORTED);
            }
            b"mute" => return Ok(()),
            b"erro" => return send(connection, &[&[xid, 1, credits, 4, 2]], None),
            b"trun" => return send(connection, &[&[xid, 1, credits, 0, 0, 1]], None),
            b"xid-" => xid ^= 0x8000_0000,
            b"zero" => credits = 0,
            b"long" => claimed += 4,
            b"shor" => (count, claimed) = (7, 7),
            b"keep" => invalidate = None,
            b"cros" => invalidate = Some(Call(connection.receive(TIMEOUT)?).chunk().key),
            _ => {}
        }
        let mut data = Buffer::new(count as usize)?;
        data.chunks_mut()
            .for_each(|bytes| bytes.fill((offset / BLOCK) as u8));
        connection.write(data, chunk, TIMEOUT)?.wait(TIMEOUT)?;
        let (high, low) = ((chunk.addr >> 32) as u32, chunk.addr as u32);
        let header = [
            xid, 1, credits, 0, 0, 1, 1, chunk.key, claimed, high, low, 0, 0,
        ];
        let results = [
            0,
            claimed,
            (offset + count == BLOCKS * BLOCK).into(),
            claimed,
        ];
        send(
            connection,
            &[&header, &call.success(), &results],
            invalidate,
        )?;
        if &fault == b"cros" {
            // The key of the call that was answered may still be valid.
            connection
                .write(Buffer::new(count as usize)?, chunk, TIMEOUT)?
                .wait(TIMEOUT)?;
        }
        Ok(())
    }
}
