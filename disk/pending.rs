// SPDX-License-Identifier: GPL-2.0

//! Requests that a thread waits for.

use super::{
    bio::{LastBio, Receiver},
    device::Disk,
    io::Io,
};
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    conn::{Buffer, Deadline, Failure, Frozen},
    prelude::*,
    sys::alloc::NoIo,
};
use core::{fmt, mem};
use kernel::{
    sync::{new_condvar, Arc, CondVar},
    time::Delta,
};

/// # Invariants
///
/// Until there is a `status` the disk may reach the memory, which is then neither used nor moved out.
#[derive(Default)]
struct State {
    status: Option<Result>,
    buffer: Buffer,
    in_use: Option<(Disk, Option<Frozen>)>,
}

/// What a handle shares with its bio.
#[pin_data]
struct Request {
    #[pin]
    state: SpinLockIrq<State>,
    #[pin]
    completed: CondVar,
}

impl Receiver for Arc<Request> {
    fn complete(self, status: Result) {
        // These go first, so that whoever sees the outcome can thaw the source.
        let in_use = self.state.lock().in_use.take();
        drop(in_use);
        self.state.lock().status = Some(status);
        self.completed.notify_all();
    }
}

impl Disk {
    /// Starts a request. Sleeps, also while the disk's queue is full.
    pub fn start(&self, io: Io) -> Result<Pending, Failure> {
        let _no_io = NoIo::enter();
        let init = pin_init!(Request {
            state <- new_spinlock_irq!(State::default()),
            completed <- new_condvar!(),
        });
        let allocate = |spans| Ok((spans, Arc::pin_init(init, GFP_KERNEL)?));
        let (spans, request) = match self.check(&io).and_then(allocate) {
            Ok(ready) => ready,
            Err(error) => {
                let buffer = io.buffer;
                return Err(Failure { error, buffer });
            }
        };
        // SAFETY: It was checked. The request takes the disk and the memory, and is the receiver.
        let bio = unsafe { LastBio::of(self, &io, spans) };
        *request.state.lock() = State {
            status: None,
            buffer: io.buffer,
            in_use: Some((self.clone(), io.source)),
        };
        bio.submit(request.clone());
        Ok(Pending(request))
    }
}

/// A request that is under way.
///
/// Dropping it does not sleep: the buffer is freed once the request is over.
#[must_use = "only waiting tells whether the request worked"]
pub struct Pending(Arc<Request>);

impl Pending {
    /// Waits until the disk is done with the buffer, and returns it.
    pub fn wait(self, timeout: Delta) -> Result<Buffer, WaitError> {
        let (deadline, mut state) = (Deadline::after(timeout), self.0.state.lock());
        let status = loop {
            if let Some(status) = state.status {
                break status;
            }
            if let Err(error) = deadline.wait(&self.0.completed, &mut state) {
                drop(state);
                return Err(WaitError::Unfinished(error, self));
            }
        };
        let buffer = mem::take(&mut state.buffer);
        match status {
            Ok(()) => Ok(buffer),
            Err(error) => Err(WaitError::Failed(Failure { error, buffer })),
        }
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.0.state.lock().status;
        f.debug_struct("Pending").field("status", &status).finish()
    }
}

/// Why [`Pending::wait`] has no success to report. `?` keeps only the error.
#[derive(Debug)]
pub enum WaitError {
    /// The time ran out (`ETIMEDOUT`) or a signal came (`EINTR`). The request goes on.
    Unfinished(Error, Pending),
    /// The disk failed the request, which may have moved some of its bytes.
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
