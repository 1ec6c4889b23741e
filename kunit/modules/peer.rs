// SPDX-License-Identifier: GPL-2.0

//! An NFS/RDMA server that answers READs wrongly, for `scripts/tests/support/stress/scripted.py`.
//!
//! Every name is a file of [`BLOCKS`] blocks, each filled with its number, and only those bytes
//! may be written. The name says what is wrong with the reply to the READ of block 0.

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

const GETATTR: u32 = 1;
const LOOKUP: u32 = 3;
const READ: u32 = 6;
const WRITE: u32 = 7;
const CREATE: u32 = 8;
const READDIR: u32 = 16;
const FSINFO: u32 = 19;
const COMMIT: u32 = 21;

static STOPPING: Atomic<i32> = Atomic::new(0);

struct Peer(Arc<Completion>);

impl kernel::Module for Peer {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let listener = Listener::bind(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), PORT))?;
        let stopped = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let signal = stopped.clone();
        workqueue::system_long().try_spawn(GFP_KERNEL, move || {
            let (mut server, mut config) = (Server::default(), Config::default());
            (config.send_queue, config.receives) = (16, 9);
            config.registration_mrs = 0..=0;
            while let Ok(connection) = patiently(|| listener.next(POLL)) {
                let _ = connection
                    .connect(&config)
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

/// A call with no chunk, or with one of a single segment.
struct Call(Message);

impl Call {
    fn word(&self, index: usize) -> u32 {
        let bytes = self.0.get(4 * index..).and_then(|rest| rest.first_chunk());
        bytes.map_or(0, |&bytes| u32::from_be_bytes(bytes))
    }

    /// A word of the RPC message.
    fn rpc(&self, index: usize) -> u32 {
        let start = match [4, 5, 6].map(|list| self.word(list)) {
            [0, 0, 0] => 7,
            [0, 0, _] => 12,
            _ => 13,
        };
        self.word(start + index)
    }

    /// A word after the file handle, which is one word long.
    fn argument(&self, index: usize) -> u32 {
        self.rpc(17 + index)
    }

    /// The Read or Write chunk.
    fn chunk(&self) -> Region {
        let start = if self.word(4) == 0 { 7 } else { 6 };
        Region {
            key: self.word(start),
            len: self.word(start + 1),
            addr: u64::from(self.word(start + 2)) << 32 | u64::from(self.word(start + 3)),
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
    /// A bit for each block that has been written rightly since the last CREATE.
    written: u32,
}

impl Server {
    fn serve(&mut self, connection: &Connection) -> Result {
        loop {
            let call = Call(patiently(|| connection.receive(POLL))?);
            let mut attributes = [0; 21];
            let results: &[u32] = match call.rpc(5) {
                GETATTR => {
                    (attributes[0], attributes[6]) = (1, BLOCKS * BLOCK);
                    &attributes
                }
                LOOKUP => {
                    self.fault = call.argument(1).to_be_bytes();
                    &[4, 0]
                }
                READ => {
                    self.read(connection, &call)?;
                    continue;
                }
                WRITE => {
                    self.write(connection, &call)?;
                    &[0, 0, BLOCK, 0, 0, 0]
                }
                CREATE => {
                    self.written = 0;
                    &[]
                }
                READDIR => &[
                    0,
                    0,
                    0,
                    1,
                    0,
                    1,
                    4,
                    u32::from_be_bytes(*b"good"),
                    0,
                    1,
                    0,
                    1,
                ],
                FSINFO => &[0, BLOCK, BLOCK, 1, BLOCK],
                // Another verifier than that of the WRITEs tells the client that data is missing.
                COMMIT => &[0, 0, 0, (self.written != (1 << BLOCKS) - 1).into()],
                _ => &[],
            };
            let header = [call.word(0), 1, CREDITS, 0, 0, 0, 0];
            send(connection, &[&header, &call.success(), results], None)?;
        }
    }

    fn write(&mut self, connection: &Connection, call: &Call) -> Result {
        let block = call.argument(1) / BLOCK % BLOCKS;
        let data = connection.read(call.chunk(), TIMEOUT)?.wait(TIMEOUT)?;
        let right = data.chunks().flatten().all(|&byte| byte == block as u8);
        self.written = (self.written & !(1 << block)) | (u32::from(right) << block);
        Ok(())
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
        let (mut claimed, mut excess) = (count, 0);
        match &fault {
            b"hang" => return Err(ECONNABORTED),
            b"deaf" => {
                self.fault = *b"mute";
                return Err(ECONNABORTED);
            }
            b"mute" => return Ok(()),
            b"erro" => return send(connection, &[&[xid, 1, credits, 4, 2]], None),
            b"trun" => return send(connection, &[&[xid, 1, credits, 0, 0, 1]], None),
            b"empt" => return send(connection, &[], None),
            b"xid-" => xid ^= 0x8000_0000,
            b"zero" => credits = 0,
            b"huge" => credits = u32::MAX,
            b"over" => excess = 4,
            b"long" => claimed += 4,
            b"shor" => (count, claimed) = (7, 7),
            b"dupl" | b"keep" => invalidate = None,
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
        let ends = offset + count == BLOCKS * BLOCK;
        let results = [0, claimed + excess, ends.into(), claimed + excess];
        let reply = [&header[..], &call.success(), &results];
        send(connection, &reply, invalidate)?;
        match &fault {
            b"dupl" => send(connection, &reply, None),
            // After "late" the key is invalid. After "cros" it may still be valid.
            b"late" | b"cros" => {
                let rubbish = Buffer::from_slice(&[0xff; 100])?;
                connection.write(rubbish, chunk, TIMEOUT)?.wait(TIMEOUT)?;
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
