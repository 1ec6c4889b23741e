// SPDX-License-Identifier: GPL-2.0

//! A protocol that only reports its callbacks, so that a test can drive a queue from its thread.

use crate::rig::{buffer, LONG};
use core::net::{IpAddr, SocketAddr};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_condvar, new_mutex, Arc, CondVar, CondVarTimeoutResult, Mutex},
    time::msecs_to_jiffies,
};
use rdma_fixture::ensure_eq;
use rdma_rw_rs::conn::{
    Access, Batch, Buffer, Client, Config, Connection, Ending, Endpoint, Listener, Protocol, Queue,
    Received, Registration,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    Established,
    Received { immediate: Option<u32> },
    Done(u32, Result),
    Ready,
    Timer,
    Closed(Error),
    Dropped,
}

pub(crate) struct Record {
    pub(crate) call: Call,
    /// Private data, or a message.
    pub(crate) bytes: KVec<u8>,
    /// A payload, or an operation's buffer.
    pub(crate) buffer: Buffer,
}

#[pin_data]
pub(crate) struct Log {
    #[pin]
    records: Mutex<KVec<Record>>,
    #[pin]
    added: CondVar,
}

impl Log {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let records = KVec::with_capacity(32, GFP_KERNEL)?;
        let init = pin_init!(Self {
            records <- new_mutex!(records),
            added <- new_condvar!(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// A record that is lost fails the test that waits for it.
    fn add(&self, call: Call, data: &[u8], buffer: Buffer) {
        let mut bytes = KVec::new();
        if bytes.extend_from_slice(data, GFP_KERNEL).is_ok() {
            let _ = self.records.lock().push(
                Record {
                    call,
                    bytes,
                    buffer,
                },
                GFP_KERNEL,
            );
            self.added.notify_all();
        }
    }

    pub(crate) fn try_next(&self) -> Option<Record> {
        self.records.lock().remove(0).ok()
    }

    pub(crate) fn next(&self) -> Result<Record> {
        let (mut records, patience) = (self.records.lock(), LONG.as_millis() as u32);
        while records.is_empty() {
            let woken = self
                .added
                .wait_interruptible_timeout(&mut records, msecs_to_jiffies(patience));
            if !matches!(woken, CondVarTimeoutResult::Woken { .. }) {
                return Err(ETIMEDOUT);
            }
        }
        Ok(records.remove(0)?)
    }

    pub(crate) fn expect(&self, call: Call) -> Result<Record> {
        let record = self.next().inspect_err(|_| pr_err!("no {call:?}\n"))?;
        ensure_eq!(record.call, call);
        Ok(record)
    }

    /// Checks, without waiting, that the protocol has had its last call and is gone.
    pub(crate) fn is_over(&self, error: Error) -> Result {
        let calls = [(); 3].map(|()| self.try_next().map(|record| record.call));
        ensure_eq!(
            calls,
            [Some(Call::Closed(error)), Some(Call::Dropped), None]
        );
        Ok(())
    }
}

pub(crate) struct Recorder(pub(crate) Arc<Log>);

impl Protocol for Recorder {
    type Op = u32;

    fn established(&mut self, _: &Queue<u32>, private_data: &[u8]) {
        self.0
            .add(Call::Established, private_data, Buffer::default());
    }

    fn received(&mut self, _: &Queue<u32>, mut message: Received<'_>) {
        // The message says what becomes of the receive's pages.
        let payload = match &*message {
            b"keep" => None,
            b"swap" => buffer(&[PAGE_SIZE], 9)
                .and_then(|spare| message.swap_payload(spare))
                .ok(),
            b"hole" => buffer(&[1, 1], 9)
                .and_then(|spare| message.swap_payload(spare))
                .ok(),
            _ => message.take_payload().ok(),
        };
        let immediate = message.immediate();
        self.0.add(
            Call::Received { immediate },
            &message,
            payload.unwrap_or_default(),
        );
    }

    fn done(&mut self, _: &Queue<u32>, op: u32, buffer: Buffer, status: Result) {
        self.0.add(Call::Done(op, status), &[], buffer);
    }

    fn ready(&mut self, _: &Queue<u32>) {
        self.0.add(Call::Ready, &[], Buffer::default());
    }

    fn timer(&mut self, _: &Queue<u32>) {
        self.0.add(Call::Timer, &[], Buffer::default());
    }

    fn closed(&mut self, _: &Queue<u32>, ending: &Ending) {
        self.0.add(
            Call::Closed(ending.error),
            ending.private_data(),
            Buffer::default(),
        );
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.0.add(Call::Dropped, &[], Buffer::default());
    }
}

pub(crate) fn connect(to: SocketAddr, config: &Config<'_>) -> Result<(Client<u32>, Arc<Log>)> {
    let log = Log::new()?;
    Ok((
        Endpoint::resolve(to, LONG)?.attach(config, Recorder(log.clone()))?,
        log,
    ))
}

/// A client with callbacks, and a peer that blocks. The client has sent its first message.
pub(crate) struct Mixed {
    pub(crate) client: Client<u32>,
    pub(crate) log: Arc<Log>,
    pub(crate) peer: Connection,
}

impl Mixed {
    pub(crate) fn new(address: IpAddr, config: &Config<'_>) -> Result<Self> {
        let listener = Listener::bind(SocketAddr::new(address, 0))?;
        let (client, log) = connect(listener.address(), config)?;
        let peer = listener.accept(config, LONG)?;
        log.expect(Call::Established)?;
        client.post(Batch::new(0).send(b"hello"))?;
        log.expect(Call::Done(0, Ok(())))?;
        peer.receive(LONG)?;
        Ok(Self { client, log, peer })
    }

    /// Has the peer register `buffer`, and returns once its keys are valid.
    pub(crate) fn expose(&self, buffer: Buffer, access: Access) -> Result<Registration> {
        let registration = self.peer.register(buffer, access, LONG)?;
        self.peer.send(b"keys", LONG)?;
        self.peer.flush(LONG)?;
        self.log.expect(Call::Received { immediate: None })?;
        Ok(registration)
    }
}
