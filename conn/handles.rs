// SPDX-License-Identifier: GPL-2.0

//! Claims on a buffer that the connection holds.

use super::{
    batch::Region,
    buffer::{Buffer, Failure},
    engine::{Ended, Holder, Outcome},
    inner::Inner,
};
use crate::prelude::*;
use kernel::{fmt, sync::Arc, time::Delta};

/// Why [`Pending::wait`] has no success to report. `?` keeps only the error.
#[derive(Debug)]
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
    inner: Arc<Inner>,
    index: usize,
    /// False once the outcome was taken, or left to a callback.
    has_claim: bool,
}

impl Pending {
    pub(crate) fn new(inner: &Arc<Inner>, index: usize) -> Self {
        Self {
            inner: inner.clone(),
            index,
            has_claim: true,
        }
    }

    /// Waits until neither the device nor the peer can reach the buffer, and returns it.
    pub fn wait(mut self, timeout: Delta) -> Result<Buffer, WaitError> {
        let Outcome { buffer, status } = match self.inner.outcome(self.index, timeout) {
            Ok(outcome) => outcome,
            Err(error) => return Err(WaitError::Unfinished(error, self)),
        };
        self.has_claim = false;
        match status {
            Ok(()) => Ok(buffer),
            Err(error) => Err(WaitError::Failed(Failure { error, buffer })),
        }
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.has_claim {
            self.inner.disown(self.index);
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
    pub(crate) fn new(inner: &Arc<Inner>, (index, regions): (usize, KVec<Region>)) -> Self {
        Self {
            claim: Pending::new(inner, index),
            regions,
        }
    }

    /// What the peer must be told: one region for each MR, in the order of the buffer's bytes.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// Invalidates the keys that the peer has not. Sleeps, but never waits for the send queue.
    pub fn invalidate(self) -> Pending {
        self.claim.inner.engine().invalidate(self.claim.index);
        self.claim
    }

    /// Gives the buffer back once the connection has ended, and until then this registration. It
    /// always has by [`Protocol::closed`](crate::conn::Protocol::closed), and by the return of
    /// [`Connection::wait_closed`](crate::conn::Connection::wait_closed). Sleeps, but never waits.
    ///
    /// With [`Access::Write`](crate::conn::Access::Write), the peer may have written any part.
    pub fn reclaim(mut self) -> Result<Buffer, Self> {
        match self.claim.inner.outcome(self.claim.index, Delta::ZERO) {
            Ok(outcome) => {
                self.claim.has_claim = false;
                Ok(outcome.buffer)
            }
            Err(_) => Err(self),
        }
    }

    /// Like [`Self::invalidate`], for a callback of the connection `inner`.
    pub(crate) fn pass_to(&mut self, inner: &Arc<Inner>, holder: Holder) -> Result {
        if !Arc::ptr_eq(inner, &self.claim.inner) {
            return Err(EINVAL);
        }
        let mut engine = inner.engine();
        // Teardown may have made its last call.
        if engine.ended != Ended::NotYet {
            return Err(ENOTCONN);
        }
        self.claim.has_claim = false;
        engine.pass_to(self.claim.index, holder);
        engine.invalidate(self.claim.index);
        Ok(())
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Registration")
            .field("regions", &self.regions())
            .finish_non_exhaustive()
    }
}
