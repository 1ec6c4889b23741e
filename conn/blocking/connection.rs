// SPDX-License-Identifier: GPL-2.0

//! The blocking interface of a connection.

use crate::{
    conn::{
        batch::{Access, Region, Submission},
        buffer::{Buffer, Failure, Frozen},
        cm::endpoint::Endpoint,
        config::{Config, Limits},
        engine::{Close, Ended, Engine, Exposure, Holder, Message, PoolKind, Usage},
        handles::{Pending, Registration},
        inner::{CloseOnDrop, EngineGuard, Inner},
        route::{Path, Route},
        status::{Ending, Stage},
        wait::Deadline,
    },
    prelude::*,
    verbs::Direction,
};
use core::net::SocketAddr;
use kernel::{fmt, sync::Arc, time::Delta};

impl Endpoint {
    /// Creates the queues and the pools, and then sends the request or accepts the peer's. Sleeps.
    ///
    /// Fails as [`Config::check`] does, and then names the field in the kernel's log.
    pub fn connect(mut self, config: &Config<'_>) -> Result<Connecting> {
        self.start(config, false, |_| Ok(()))?;
        Ok(Connecting(Connection {
            owner: self.owner,
            route: self.route,
            private_data: KVec::new(),
            max_transfer: config.max_transfer,
        }))
    }
}

/// A connection that waits for the peer's answer.
#[derive(Debug)]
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
    route: Route,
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

    pub(crate) fn inner(&self) -> &Arc<Inner> {
        &self.owner.inner
    }

    /// The addresses and the transport. Does not sleep.
    pub fn path(&self) -> &Path {
        &self.route.path
    }

    /// What the device allows. Does not sleep.
    pub fn limits(&self) -> &Limits {
        &self.route.limits
    }

    /// What the peer sent while connecting, perhaps padded with zeroes. Does not sleep.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Posts a copy of `message`, behind the REG_MRs of any new registrations.
    ///
    /// This waits only for room in the send queue; [`Self::flush`] waits for the message.
    pub fn send(&self, message: &[u8], timeout: Delta) -> Result {
        let mut engine = self.inner().engine();
        if engine.lines[PoolKind::Transfers as usize].is_empty() {
            if let Some(sent) = engine.send_at_once(message, Holder::Nobody) {
                return sent;
            }
        }
        self.post_message(engine, message, None, timeout)
    }

    /// Like [`Self::send`], and invalidates one of the peer's keys as the message arrives.
    pub fn send_and_invalidate(&self, message: &[u8], key: u32, timeout: Delta) -> Result {
        self.post_message(self.inner().engine(), message, Some(key), timeout)
    }

    #[inline(never)]
    fn post_message(
        &self,
        engine: EngineGuard<'_>,
        message: &[u8],
        invalidate: Option<u32>,
        timeout: Delta,
    ) -> Result {
        let mut submission = Submission {
            message: Some(message),
            invalidate,
            ..Submission::default()
        };
        let post = |engine: &mut Engine, turn| engine.submit(&mut submission, Holder::Nobody, turn);
        with_room(engine, PoolKind::Transfers, timeout, post).map(drop)
    }

    /// Waits for the next message, or fails with `ETIMEDOUT`.
    ///
    /// Messages that arrived before the connection ended still come out, and then `ENOTCONN`.
    pub fn receive(&self, timeout: Delta) -> Result<Message> {
        let (mut message, mut engine) = (Message::empty(), self.inner().engine());
        let mut received = Ok(());
        if engine.has_message() != Ok(true) {
            received = await_message(&mut engine, Deadline::after(timeout));
        }
        if let Err(error) = received.and_then(|()| engine.receive(&mut message)) {
            // This thread may have had a wake-up that it makes no use of.
            if error != ETIMEDOUT {
                engine.receivers.wake_one();
            }
            return Err(error);
        }
        drop(engine);
        Ok(message)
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
        let started = with_room(self.inner().engine(), PoolKind::Transfers, timeout, post);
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
        let step = |engine: &mut Engine, in_turn| {
            engine.register(Exposure::Owned(&mut buffer, access), in_turn)
        };
        match with_room(
            self.inner().engine(),
            PoolKind::Registrations,
            timeout,
            step,
        ) {
            Ok(started) => Ok(Registration::new(self.inner(), started)),
            Err(error) => Err(Failure { error, buffer }),
        }
    }

    /// Like [`Self::register`] with [`Access::Read`], for bytes that any number of registrations
    /// and connections share. Nothing is copied, and the buffer that comes back is empty.
    pub fn register_frozen(&self, bytes: &Frozen, timeout: Delta) -> Result<Registration> {
        let step = |engine: &mut Engine, in_turn| engine.register(Exposure::Shared(bytes), in_turn);
        let started = with_room(
            self.inner().engine(),
            PoolKind::Registrations,
            timeout,
            step,
        )?;
        Ok(Registration::new(self.inner(), started))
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

    /// Ends the connection once the peer has every message and WRITE that was posted, and waits
    /// for that. Nothing more can be posted meanwhile.
    ///
    /// If their delivery is not certain, this fails with the connection's error: `ETIMEDOUT` if the
    /// time ran out. After `EINTR` the close goes on.
    pub fn close(&self, timeout: Delta) -> Result {
        self.inner().close(timeout);
        // The connection keeps the time-out, and teardown follows it.
        self.wait_closed(Delta::from_nanos(i64::MAX))?;
        let is_delivered = self.inner().engine().close == Close::Delivered;
        is_delivered
            .then_some(())
            .ok_or_else(|| self.error().unwrap_or(ENOTCONN))
    }

    /// Starts to end the connection, with `ESHUTDOWN` as its error. What is in flight may be lost.
    /// Does not sleep.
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

impl fmt::Debug for Connection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Connection")
            .field("path", self.path())
            .field("error", &self.error())
            .finish_non_exhaustive()
    }
}

#[inline(never)]
fn await_message(engine: &mut EngineGuard<'_>, deadline: Deadline) -> Result {
    while !engine.has_message()? {
        engine.wait(|engine| &mut engine.receivers, Some(deadline))?;
    }
    Ok(())
}

/// Repeats `attempt` until it finds room, behind the threads that came earlier. It learns
/// whether it is this thread's turn. Fails with `EAGAIN` when the time is up.
fn with_room<T>(
    mut engine: EngineGuard<'_>,
    pool: PoolKind,
    timeout: Delta,
    mut attempt: impl FnMut(&mut Engine, bool) -> Result<Option<T>>,
) -> Result<T> {
    let line = pool as usize;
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
