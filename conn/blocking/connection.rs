// SPDX-License-Identifier: GPL-2.0

//! The blocking interface of a connection.

use crate::{
    conn::{
        batch::{Access, Region, Submission},
        buffer::{Buffer, Failure},
        cm::endpoint::{Endpoint, Path},
        config::{Config, Limits},
        engine::{Ended, Engine, Holder, Message, PoolKind, Usage},
        handles::{Pending, Registration},
        inner::{CloseOnDrop, Inner},
        status::{Ending, Stage},
        wait::Deadline,
    },
    prelude::*,
    verbs::Direction,
};
use core::net::SocketAddr;
use kernel::{sync::Arc, time::Delta};

impl Endpoint {
    /// Creates the queues and the pools, and then sends the request or accepts the peer's. Sleeps.
    ///
    /// Fails with `EINVAL` for a `config` that makes no sense, with `E2BIG` for one beyond the
    /// [`Limits`], with `EMSGSIZE` for too much private data, and with `EOPNOTSUPP` for one that
    /// needs MRs which the device does not have.
    pub fn connect(self, config: &Config<'_>) -> Result<Connecting> {
        let (endpoint, ()) = self.start(config, false, |_| Ok(()))?;
        Ok(Connecting(Connection {
            owner: endpoint.owner,
            limits: endpoint.limits,
            path: endpoint.path,
            private_data: KVec::new(),
            max_transfer: config.max_transfer,
        }))
    }
}

/// A connection that waits for the peer's answer.
#[must_use = "dropping this ends the connection"]
pub struct Connecting(Connection);

impl Connecting {
    /// Waits for the answer. Fails with `ECONNREFUSED` if nothing listens, or the peer declines.
    pub fn established(self, timeout: Delta) -> Result<Connection> {
        Ok(self.answer(timeout)?)
    }

    /// Like [`Self::established`], with the private data of a rejection.
    #[allow(clippy::result_large_err, reason = "it holds the private data")]
    pub fn answer(mut self, timeout: Delta) -> Result<Connection, Ending> {
        let (inner, private_data) = (&self.0.owner.inner, &mut self.0.private_data);
        inner.reach(Stage::Established, Deadline::after(timeout))?;
        let peer = inner.status.lock().peer;
        if let Some(peer) = &peer {
            let copied = private_data.extend_from_slice(peer.private_data.bytes(), GFP_KERNEL);
            copied.map_err(|_| inner.status.lock().ending(ENOMEM))?;
        }
        inner.engine().establish();
        Ok(self.0)
    }
}

/// A connection with its own PD, CQ, QP and pools. Many threads may use it at once.
///
/// Dropping it ends it, and cuts off what is in flight. On iWARP, the side that connects must
/// send the first message.
pub struct Connection {
    owner: CloseOnDrop,
    limits: Limits,
    path: Path,
    /// Not inline, since each move of a connection takes its size in stack.
    private_data: KVec<u8>,
    max_transfer: usize,
}

impl Connection {
    /// Connects to `peer`. To fit `config` to the device first, use [`Endpoint`].
    pub fn connect(peer: SocketAddr, config: &Config<'_>, timeout: Delta) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let connecting = Endpoint::resolve(peer, deadline.left())?.connect(config)?;
        connecting.established(deadline.left())
    }

    fn inner(&self) -> &Arc<Inner> {
        &self.owner.inner
    }

    /// The addresses and the transport. Does not sleep.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the device allows. Does not sleep.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// What the peer sent while connecting, perhaps padded with zeroes. Does not sleep.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Posts a copy of `message`, behind the REG_MRs of any new registrations.
    ///
    /// This waits only for room in the send queue; [`Self::flush`] waits for the message.
    pub fn send(&self, message: &[u8], timeout: Delta) -> Result {
        self.post_message(message, None, timeout)
    }

    /// Like [`Self::send`], and invalidates one of the peer's keys as the message arrives.
    pub fn send_and_invalidate(&self, message: &[u8], key: u32, timeout: Delta) -> Result {
        self.post_message(message, Some(key), timeout)
    }

    fn post_message(&self, message: &[u8], invalidate: Option<u32>, timeout: Delta) -> Result {
        let mut submission = Submission {
            message: Some(message),
            invalidate,
            ..Submission::default()
        };
        let post = |engine: &mut Engine, turn| engine.submit(&mut submission, Holder::Nobody, turn);
        self.with_room(PoolKind::Transfers, timeout, post).map(drop)
    }

    /// Repeats `attempt` until it finds room, behind the threads that came earlier. It learns
    /// whether it is this thread's turn. Fails with `EAGAIN` when the time is up.
    fn with_room<T>(
        &self,
        pool: PoolKind,
        timeout: Delta,
        mut attempt: impl FnMut(&mut Engine, bool) -> Result<Option<T>>,
    ) -> Result<T> {
        let (mut engine, line) = (self.inner().engine(), pool as usize);
        let mut is_first = engine.lines[line].is_empty();
        let mut deadline = None;
        let result = loop {
            if let Some(result) = attempt(&mut engine, is_first).transpose() {
                break result;
            }
            deadline.get_or_insert_with(|| Deadline::after(timeout));
            match engine.wait(|engine| engine.lines[line].place(is_first), deadline) {
                Ok(()) => is_first = engine.lines[line].first.count == 0,
                Err(error) => break Err(if error == ETIMEDOUT { EAGAIN } else { error }),
            }
        };
        if deadline.is_some() && engine.lines[line].first.count == 0 {
            engine.lines[line].others.wake_one();
        }
        result
    }

    /// Waits for the next message, or fails with `ETIMEDOUT`.
    ///
    /// Messages that arrived before the connection ended still come out, and then `ENOTCONN`.
    pub fn receive(&self, timeout: Delta) -> Result<Message> {
        let (deadline, mut engine) = (Some(Deadline::after(timeout)), self.inner().engine());
        let error = loop {
            let waited = match engine.receive() {
                Ok(Some(message)) => return Ok(message),
                Ok(None) => engine.wait(|engine| &mut engine.receivers, deadline),
                Err(error) => Err(error),
            };
            if let Err(error) = waited {
                break error;
            }
        };
        // This thread may have had a wake-up that it makes no use of.
        if error != ETIMEDOUT {
            engine.receivers.wake_one();
        }
        Err(error)
    }

    /// Starts to READ all of `region` into a new buffer.
    ///
    /// A region longer than [`Config::max_transfer`] is refused before anything is allocated.
    pub fn read(&self, region: Region, timeout: Delta) -> Result<Pending> {
        if region.len as usize > self.max_transfer {
            return Err(EMSGSIZE);
        }
        Ok(self.read_into(Buffer::new(region.len as usize)?, region, timeout)?)
    }

    /// Starts to fill `buffer` from the beginning of `region`.
    ///
    /// Fails with `EOPNOTSUPP` if the peer answers no READs.
    pub fn read_into(
        &self,
        buffer: Buffer,
        region: Region,
        timeout: Delta,
    ) -> Result<Pending, Failure> {
        self.transfer(buffer, Direction::Read, region, timeout)
    }

    /// Starts to WRITE `buffer` to the beginning of `region`.
    ///
    /// A later message arrives after the data. On iWARP, success says only that it was sent.
    pub fn write(
        &self,
        buffer: Buffer,
        region: Region,
        timeout: Delta,
    ) -> Result<Pending, Failure> {
        self.transfer(buffer, Direction::Write, region, timeout)
    }

    fn transfer(
        &self,
        buffer: Buffer,
        direction: Direction,
        region: Region,
        timeout: Delta,
    ) -> Result<Pending, Failure> {
        let regions = [region];
        let mut submission = Submission {
            transfer: Some((direction, &regions)),
            buffer,
            ..Submission::default()
        };
        let post = |engine: &mut Engine, turn| engine.submit(&mut submission, Holder::Handle, turn);
        let started = self.with_room(PoolKind::Transfers, timeout, post);
        let buffer = submission.buffer;
        let pending = started.map(|index| Pending::new(self.inner(), index));
        pending.map_err(|error| Failure { error, buffer })
    }

    /// Gives `buffer` new keys, which become valid just ahead of the next message that is sent.
    ///
    /// Fails with `EOPNOTSUPP` on a device without fast registration.
    pub fn register(
        &self,
        mut buffer: Buffer,
        access: Access,
        timeout: Delta,
    ) -> Result<Registration, Failure> {
        let step = |engine: &mut Engine, in_turn| engine.register(&mut buffer, access, in_turn);
        match self.with_room(PoolKind::Registrations, timeout, step) {
            Ok(started) => Ok(Registration::new(self.inner(), started)),
            Err(error) => Err(Failure { error, buffer }),
        }
    }

    /// Waits until no message or transfer is in flight. Fails with `ENOTCONN` if one was cut off.
    pub fn flush(&self, timeout: Delta) -> Result {
        let (deadline, mut engine) = (Some(Deadline::after(timeout)), self.inner().engine());
        while !engine.operations.is_queue_empty() {
            engine.wait(|engine| &mut engine.flushers, deadline)?;
        }
        (engine.ended != Ended::CutOff)
            .then_some(())
            .ok_or(ENOTCONN)
    }

    /// Starts to end the connection, with `ESHUTDOWN` as its error. Does not sleep.
    pub fn disconnect(&self) {
        self.inner().hang_up();
    }

    /// Waits until the connection has ended and holds nothing of the device's.
    pub fn wait_closed(&self, timeout: Delta) -> Result {
        self.inner().wait_torn_down(Deadline::after(timeout))
    }

    /// Why the connection has ended or is ending; `None` while it works. Does not sleep.
    pub fn error(&self) -> Option<Error> {
        self.inner().error()
    }

    /// The counters so far.
    pub fn usage(&self) -> Usage {
        self.inner().engine().usage
    }
}
