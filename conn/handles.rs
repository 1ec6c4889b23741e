// SPDX-License-Identifier: GPL-2.0

//! Claims on a buffer that the connection holds.

use super::{deadline::Deadline, shared::Shared, Buffer};
use crate::prelude::*;
use kernel::{sync::Arc, time::Delta};

/// Memory that one side has registered, as the other addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The address of the first byte.
    pub addr: u64,
    /// The rkey.
    pub key: u32,
    /// The number of bytes.
    pub len: u32,
}

/// What a registration lets the peer do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// READ the buffer, but not WRITE it.
    Read,
    /// WRITE the buffer, but not READ it.
    Write,
}

/// An operation that was refused or has failed. `?` keeps only the error.
#[non_exhaustive]
pub struct Failure {
    /// The operation's first real error; `ECONNRESET` if it was only cut off.
    pub error: Error,
    /// The buffer, which may be partly written. It is empty only if the device would not
    /// destroy the QP, so that the pages had to be leaked.
    pub buffer: Buffer,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// Why [`Pending::wait`] has no success to report. `?` keeps only the error.
pub enum WaitError {
    /// The time ran out (`ETIMEDOUT`) or a signal came (`EINTR`). The operation goes on.
    Unfinished(Error, Pending),
    /// The operation failed, and the connection has ended.
    Failed(Failure),
}

impl From<WaitError> for Error {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::Unfinished(error, _) => error,
            WaitError::Failed(failure) => failure.error,
        }
    }
}

/// A READ, a WRITE or an invalidation that is under way.
///
/// Dropping it does not sleep: the connection frees the buffer once the operation is over.
#[must_use = "only waiting tells whether the operation worked"]
pub struct Pending {
    shared: Arc<Shared>,
    /// `None` once the outcome was taken.
    slot: Option<usize>,
}

impl Pending {
    pub(super) fn new(shared: &Arc<Shared>, slot: usize) -> Self {
        Self {
            shared: shared.clone(),
            slot: Some(slot),
        }
    }

    /// Waits until neither the device nor the peer can reach the buffer, and returns it.
    pub fn wait(mut self, timeout: Delta) -> Result<Buffer, WaitError> {
        let outcome = self.shared.until(Deadline::after(timeout), |engine| {
            Ok(engine.slots.collect(self.slot.ok_or(EINVAL)?))
        });
        let (buffer, error) = match outcome {
            Ok(outcome) => outcome,
            Err(error) => return Err(WaitError::Unfinished(error, self)),
        };
        self.slot = None;
        match error {
            None => Ok(buffer),
            Some(error) => Err(WaitError::Failed(Failure { error, buffer })),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            self.shared.disown(slot);
        }
    }
}

/// A buffer that the peer may reach, from the connection's next message on.
///
/// Dropping it does not sleep: the connection invalidates the keys, and then frees the buffer.
#[must_use = "dropping a registration invalidates it"]
pub struct Registration {
    claim: Pending,
    regions: KVec<Region>,
}

impl Registration {
    pub(super) fn new(claim: Pending, regions: KVec<Region>) -> Self {
        Self { claim, regions }
    }

    /// What the peer must be told: one region for each MR, in the order of the buffer's bytes.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// Invalidates the keys that the peer has not. Sleeps, but never waits for the send queue.
    pub fn invalidate(self) -> Pending {
        let Pending { shared, slot } = &self.claim;
        shared.with_engine(|engine| slot.map(|slot| engine.invalidate(slot)));
        self.claim
    }
}
