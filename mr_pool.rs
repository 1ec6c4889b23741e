// SPDX-License-Identifier: GPL-2.0

//! A pool of memory regions that belongs to a queue pair.
//!
//! ib_core can fill a QP's pools when it creates the QP, and always empties them when it destroys
//! it. So a pool here has no state of its own: free MRs are on the caller's list, under the QP's
//! `mr_lock`, and the QP's `mrs_used` counts the rest.
//!
//! MRs are handed out in turn. A key has only eight bits that vary, so always reusing the MR
//! that came back last would repeat a key after 256 uses, whatever the pool's size.
//!
//! [`MrPool`] has an example. [`MappedList`] loads memory into a leased MR.

mod budget;
mod growth;
pub(crate) mod keys;
mod loader;
mod pool;
mod queue;
pub(crate) mod registry;

pub(crate) use growth::PoolLimits;
pub(crate) use loader::Capacity;
pub use loader::{Loaded, MappedList};
pub(crate) use pool::MrLeases;
pub use pool::{MrLease, MrPool};
