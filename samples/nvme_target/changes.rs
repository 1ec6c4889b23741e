// SPDX-License-Identifier: GPL-2.0

//! The writes and discards that the disk has, from all queues.
//!
//! A host that gives a connection up repeats its writes on another, while the disk may still have
//! the first attempt. That could land last, on top of newer data. So a change waits for any that it
//! overlaps.

use core::ops::Range;
use kernel::sync::{new_mutex, Mutex};
use rdma_rw_rs::prelude::*;

#[pin_data]
pub(crate) struct Changes {
    /// None is empty, and no two overlap.
    #[pin]
    running: Mutex<KVec<Range<u64>>>,
}

impl Changes {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { running <- new_mutex!(KVec::new()) })
    }

    /// Returns false if the change has to wait.
    pub(crate) fn begin(&self, bytes: Range<u64>) -> Result<bool> {
        let mut running = self.running.lock();
        if running
            .iter()
            .any(|other| other.start < bytes.end && bytes.start < other.end)
        {
            return Ok(false);
        }
        running.push(bytes, GFP_KERNEL)?;
        Ok(true)
    }

    /// Ends the change that starts at `offset`.
    pub(crate) fn end(&self, offset: u64) {
        let mut running = self.running.lock();
        if let Some(at) = running.iter().position(|bytes| bytes.start == offset) {
            let last = running.len() - 1;
            running.swap(at, last);
            running.pop();
        }
    }
}
