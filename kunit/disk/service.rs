// SPDX-License-Identifier: GPL-2.0

//! A connection whose protocol keeps what it is told, and a peer for it.

use crate::rig::filled;
use core::{
    mem,
    net::{IpAddr, SocketAddr},
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use rdma_fixture::{conn::LONG, ensure_eq, eventually};
use rdma_rw_rs::conn::{
    Access, Buffer, BufferCache, Client, Config, Connection, Endpoint, Listener, Protocol, Queue,
    Received, Region, Registration,
};
use rdma_strict::{Device, Dma, Profile};

pub(crate) const HEADER: usize = 64;

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) is_established: bool,
    pub(crate) outcomes: KVec<(u32, Buffer, Result)>,
    /// The payloads that have arrived, which change places with buffers of `spares`.
    pub(crate) payloads: KVec<Buffer>,
    pub(crate) spares: Option<BufferCache>,
    pub(crate) readies: u32,
    /// With the number of outcomes that were there by then.
    pub(crate) closed: Option<usize>,
}

struct Recorder(Arc<Mutex<Log>>);

impl Protocol for Recorder {
    type Op = u32;

    fn established(&mut self, _: &Queue<u32>, _: &[u8]) {
        self.0.lock().is_established = true;
    }

    fn received(&mut self, _: &Queue<u32>, mut message: Received<'_>) {
        let log = &mut *self.0.lock();
        let spare = log.spares.as_ref().and_then(|it| it.try_get(PAGE_SIZE));
        if let Ok(payload) = message.swap_payload(spare.unwrap_or_default()) {
            let _ = log.payloads.push(payload, GFP_KERNEL);
        }
    }

    fn done(&mut self, _: &Queue<u32>, op: u32, buffer: Buffer, status: Result) {
        let outcomes = &mut self.0.lock().outcomes;
        let _ = outcomes.push((op, buffer, status), GFP_KERNEL);
    }

    fn ready(&mut self, _: &Queue<u32>) {
        self.0.lock().readies += 1;
    }

    fn closed(&mut self, _: &Queue<u32>, _: &rdma_rw_rs::conn::Ending) {
        let log = &mut *self.0.lock();
        log.closed = Some(log.outcomes.len());
    }
}

/// Small, since every allocation is slow on the debug kernel.
pub(crate) fn config() -> Config<'static> {
    let mut config = Config::default();
    (config.send_queue, config.receives, config.max_message) = (32, 2, HEADER);
    (config.transfer_mrs, config.registration_mrs) = (4..=4, 0..=4);
    config
}

pub(crate) struct Service {
    pub(crate) queue: Client<u32>,
    pub(crate) log: Arc<Mutex<Log>>,
    pub(crate) peer: Connection,
}

impl Service {
    /// `own` is the protocol's configuration. The peer's messages may be as long as its payloads.
    pub(crate) fn new(address: IpAddr, own: &Config<'_>) -> Result<Self> {
        let (listener, mut config) = (Listener::bind(SocketAddr::new(address, 0))?, config());
        config.max_message += own.max_payload;
        let log = Arc::pin_init(new_mutex!(Log::default()), GFP_KERNEL)?;
        let peer = Endpoint::resolve(listener.address(), LONG)?.connect(&config)?;
        let queue = listener.next(LONG)?.attach(own, Recorder(log.clone()))?;
        let peer = peer.established(LONG)?;
        eventually(|| log.lock().is_established)?;
        Ok(Self { queue, log, peer })
    }

    /// Waits for the outcome of `op`, which must be the only one.
    pub(crate) fn outcome(&self, op: u32) -> Result<(Buffer, Result)> {
        eventually(|| !self.log.lock().outcomes.is_empty())?;
        let mut outcomes = mem::take(&mut self.log.lock().outcomes);
        let (found, buffer, status) = outcomes.pop().ok_or(EINVAL)?;
        ensure_eq!((found, outcomes.len()), (op, 0));
        Ok((buffer, status))
    }

    pub(crate) fn success(&self, op: u32) -> Result<Buffer> {
        let (buffer, status) = self.outcome(op)?;
        status.map(|()| buffer)
    }

    /// Has the peer send a message, and returns its payload.
    pub(crate) fn payload_of(&self, message: &[u8]) -> Result<Buffer> {
        self.peer.send(message, LONG)?;
        eventually(|| !self.log.lock().payloads.is_empty())?;
        self.log.lock().payloads.pop().ok_or(EINVAL)
    }

    /// Has the peer register `len` bytes with `seed`, and returns once the key is valid.
    pub(crate) fn expose(
        &self,
        len: usize,
        seed: u8,
        access: Access,
    ) -> Result<(Registration, Region)> {
        let registration = self.peer.register(filled(len, seed)?, access, LONG)?;
        self.payload_of(b"keys")?;
        let region = *registration.regions().first().ok_or(EINVAL)?;
        Ok((registration, region))
    }

    /// Waits until the connection has let go of its device.
    pub(crate) fn stop(self) -> Result {
        self.queue.stop();
        self.peer.disconnect();
        self.peer.wait_closed(LONG)
    }
}

pub(crate) fn strict(profile: &Profile, dma: Dma) -> Result<Device> {
    Device::on_netdev(profile, dma, c"strict-net")
}

/// Removes the device, which must have seen no rule broken, and be left with nothing mapped.
pub(crate) fn remove(device: Device) -> Result {
    let (last, left) = (device.last_violation(), device.remove());
    ensure_eq!(
        [left.violations, left.mappings, left.stray_unmaps, left.qps],
        [0; 4],
        "{last:?}"
    );
    Ok(())
}
