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
//! | `ENOTCONN` | The connection has ended or is closing; [`Connection::error`] says why |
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

mod batch;
mod buffer;
mod config;
mod engine;
mod handles;
mod inner;
mod pool;
mod route;
mod runtime;
mod status;
mod wait;

mod cm {
    pub(super) mod acceptor;
    pub(super) mod call;
    pub(super) mod dialer;
    pub(super) mod endpoint;
}
mod blocking {
    pub(super) mod connection;
    pub(super) mod listener;
}
mod callback {
    mod attach;
    pub(super) mod client;
    pub(super) mod queue;
    pub(super) mod server;
}

pub use crate::{
    sys::{net::Namespace, random::nonce},
    verbs::{driver::Transport, Direction},
};
pub use batch::{Access, Batch, Region};
pub use blocking::{
    connection::{Connecting, Connection},
    listener::Listener,
};
pub use buffer::{Buffer, Failure, Frozen};
pub use callback::{
    client::Client,
    queue::{Protocol, Queue, Refused},
    server::{Request, Server},
};
pub use cm::endpoint::Endpoint;
pub use config::{BadConfig, Config, Limits};
pub use engine::{Cost, Message, Received, Usage};
pub use handles::{Pending, Registration, WaitError};
pub use pool::{BufferCache, BufferPool};
pub use route::Path;
pub(crate) use runtime::Runtime;
pub use status::Ending;
pub(crate) use {
    buffer::Spans,
    inner::{Errand, Errands},
    wait::Deadline,
};
