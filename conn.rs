// SPDX-License-Identifier: GPL-2.0

//! Reliable connections, with messages, READ, WRITE and registration, for safe Rust.
//!
//! Starting an operation moves its [`Buffer`] into the connection. Only proof that access has
//! ended moves it out again: a successful completion, an invalidation, or the destruction of the
//! QP. A handle is merely a claim on the outcome, so it may be dropped, forgotten or timed out.
//!
//! Any failed operation ends its connection, as does the peer or the removal of the device.
//! Teardown then runs by itself, and hands every buffer back to its handle.
//!
//! Methods sleep unless they say otherwise; no destructor does. A signal ends a wait with `EINTR`.
//! An operation that does not start fails with:
//!
//! | Error | Cause |
//! |---|---|
//! | `EAGAIN` | Later: the send queue or the pool stayed full until the time-out |
//! | `E2BIG` | Never: it would not fit even the empty queue or the full-grown pool |
//! | `EMSGSIZE` | It is longer than the [`Config`] or the [`Region`] allows |
//! | `EINVAL` | The buffer is empty |
//! | `ENOTCONN` | The connection has ended; [`Connection::error`] says why |
//!
//! # Examples
//!
//! ```
//! use kernel::time::Delta;
//! use rdma_rw_rs::{
//!     conn::{Access, Buffer, Connection},
//!     prelude::*,
//! };
//!
//! /// Lets the peer fill a page.
//! fn fetch(connection: &Connection, timeout: Delta) -> Result<Buffer> {
//!     let registration = connection.register(Buffer::new(4096)?, Access::Write, timeout)?;
//!     for region in registration.regions() {
//!         let mut request = [region.addr, region.key.into()].map(u64::to_be);
//!         connection.send(request.as_mut_bytes(), timeout)?;
//!     }
//!     let _done = connection.receive(timeout)?;
//!     Ok(registration.invalidate().wait(timeout)?)
//! }
//! ```

mod buffer;
mod chain;
mod config;
mod deadline;
mod endpoint;
mod engine;
mod exposure;
mod growth;
mod handles;
mod listener;
mod mapping;
mod queues;
mod receives;
mod runtime;
mod shared;
mod slots;
mod tag;
mod transfer;

pub use crate::verbs::Direction;
pub use buffer::Buffer;
pub use config::{Config, Cost, Limits};
pub use endpoint::{Connecting, Endpoint};
pub use handles::{Access, Failure, Pending, Region, Registration, WaitError};
pub use listener::Listener;
pub use receives::Message;
pub(crate) use runtime::Runtime;

use crate::prelude::*;
use core::net::SocketAddr;
use deadline::Deadline;
use engine::Engine;
use kernel::time::Delta;

/// A connection's counters.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// The size that the pool for READs and WRITEs has grown to.
    pub transfer_mrs: u32,
    /// The size that the pool for registrations has grown to.
    pub registration_mrs: u32,
    /// REG_MRs posted for registrations.
    pub registered: u64,
    /// LOCAL_INVs posted for registrations.
    pub invalidated_locally: u64,
    /// Keys that the peer invalidated.
    pub invalidated_by_peer: u64,
}

/// A connection with its own PD, CQ, QP and pools. Many threads may use it at once.
///
/// Dropping it ends it, and cuts off what is in flight. On iWARP, the side that called must send
/// the first message.
pub struct Connection {
    owner: endpoint::Owner,
    limits: Limits,
    peer: shared::Offer,
    max_transfer: usize,
}

impl Connection {
    /// Connects to `peer`. To fit `config` to the device first, use [`Endpoint`].
    pub fn connect(peer: SocketAddr, config: &Config<'_>, timeout: Delta) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let connecting = Endpoint::resolve(peer, timeout)?.connect(config)?;
        connecting.established(deadline.left())
    }

    /// What the device allows. Does not sleep.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// What the peer sent while connecting, perhaps padded with zeroes. Does not sleep.
    pub fn private_data(&self) -> &[u8] {
        self.peer.private_data()
    }

    /// Posts a copy of `message`, behind the REG_MRs of any new registrations.
    ///
    /// This waits only for room in the send queue; [`Self::flush`] waits for the message.
    pub fn send(&self, message: &[u8], timeout: Delta) -> Result {
        self.start(timeout, |engine| engine.send(message, None))
    }

    /// Like [`Self::send`], and invalidates one of the peer's keys as the message arrives.
    pub fn send_and_invalidate(&self, message: &[u8], key: u32, timeout: Delta) -> Result {
        self.start(timeout, |engine| engine.send(message, Some(key)))
    }

    /// Waits for the next message, or fails with `ETIMEDOUT`.
    ///
    /// Messages that arrived before the connection ended still come out, and then `ENOTCONN`.
    pub fn receive(&self, timeout: Delta) -> Result<Message> {
        let deadline = Deadline::after(timeout);
        self.owner.shared.until(deadline, Engine::receive)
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
        mut buffer: Buffer,
        direction: Direction,
        region: Region,
        timeout: Delta,
    ) -> Result<Pending, Failure> {
        match self.start(timeout, |engine| {
            engine.transfer(&mut buffer, direction, region)
        }) {
            Ok(slot) => Ok(Pending::new(&self.owner.shared, slot)),
            Err(error) => Err(Failure { error, buffer }),
        }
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
        match self.start(timeout, |engine| engine.register(&mut buffer, access)) {
            Ok((slot, regions)) => {
                let claim = Pending::new(&self.owner.shared, slot);
                Ok(Registration::new(claim, regions))
            }
            Err(error) => Err(Failure { error, buffer }),
        }
    }

    fn start<T>(
        &self,
        timeout: Delta,
        step: impl FnMut(&mut Engine) -> Result<Option<T>>,
    ) -> Result<T> {
        match self.owner.shared.until(Deadline::after(timeout), step) {
            Err(ETIMEDOUT) => Err(EAGAIN),
            result => result,
        }
    }

    /// Waits until no message or transfer is in flight. Fails with `ENOTCONN` if one was cut off.
    pub fn flush(&self, timeout: Delta) -> Result {
        let deadline = Deadline::after(timeout);
        self.owner.shared.until(deadline, |engine| engine.flush())
    }

    /// Starts to end the connection, with `ESHUTDOWN` as its error. Does not sleep.
    pub fn disconnect(&self) {
        self.owner.shared.close(ESHUTDOWN);
    }

    /// Waits until the connection has ended and holds nothing of the device's.
    pub fn wait_closed(&self, timeout: Delta) -> Result {
        self.owner.shared.wait_torn_down(Deadline::after(timeout))
    }

    /// Why the connection has ended or is ending; `None` while it works. Does not sleep.
    pub fn error(&self) -> Option<Error> {
        self.owner.shared.error()
    }

    /// The counters so far.
    pub fn usage(&self) -> Usage {
        let usage = self.owner.shared.with_engine(|engine| engine.usage());
        usage.unwrap_or_default()
    }
}
