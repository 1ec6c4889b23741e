// SPDX-License-Identifier: GPL-2.0

//! Reliable connections, with messages, READ, WRITE and registration, for safe Rust.
//!
//! Starting an operation moves its [`Buffer`] into the connection. Only proof that access has
//! ended moves it out again: a successful completion, an invalidation that nothing can still be
//! copying behind, or the destruction of the QP. A handle is merely a claim on the outcome, so it
//! may be dropped, forgotten or timed out.
//!
//! Any failed operation ends its connection, as does the peer or the removal of the device.
//! Teardown then runs by itself, and hands every buffer back.
//!
//! It has two interfaces. A [`Connection`] is for a thread that waits for each step. A
//! [`Protocol`] gets callbacks and posts to a [`Queue`], in a [`Server`] or a [`Client`].
//!
//! Methods sleep unless they say otherwise; no destructor does. A signal ends a wait with `EINTR`.
//! An operation that does not start fails with:
//!
//! | Error | Cause |
//! |---|---|
//! | `EAGAIN` | Retry later: the send queue or the pool stayed full until the time-out |
//! | `E2BIG` | Never: it would not fit even the empty queue or the full-grown pool |
//! | `EMSGSIZE` | It is longer than the [`Config`] or the [`Region`] allows |
//! | `EINVAL` | The buffer is empty |
//! | `EOPNOTSUPP` | The device or the peer lacks what it needs |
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

mod acceptor;
mod batch;
mod buffer;
mod chain;
mod config;
mod connection;
mod deadline;
mod endpoint;
mod engine;
mod events;
mod failure;
mod frozen;
mod growth;
mod handles;
mod limits;
mod link;
mod listener;
mod mapping;
mod message;
mod nonce;
mod operations;
mod post;
mod protocol;
mod queue;
mod queues;
mod quiescence;
mod receives;
mod region;
mod registration;
mod registry;
mod runtime;
mod server;
mod status;
mod submission;
mod tag;
mod transfer;
mod waiters;
mod work;
mod worker;

pub use crate::{
    sys::net::Namespace,
    verbs::{driver::Transport, Direction},
};
pub use batch::Batch;
pub use buffer::Buffer;
pub use config::Config;
pub use connection::{Connecting, Connection};
pub use endpoint::{Endpoint, Path};
pub use engine::Usage;
pub use failure::Failure;
pub use frozen::Frozen;
pub use handles::{Pending, Registration, WaitError};
pub use limits::{Cost, Limits};
pub use listener::Listener;
pub use message::{Message, Received};
pub use nonce::nonce;
pub use protocol::{Client, Protocol};
pub use queue::{Queue, Refused};
pub use region::{Access, Region};
pub(crate) use runtime::Runtime;
pub use server::{Request, Server};
pub use status::Ending;
