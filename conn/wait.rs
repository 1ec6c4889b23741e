// SPDX-License-Identifier: GPL-2.0

//! Time-outs, and wait queues whose wake-ups reach only the threads that they concern.

use crate::{bindings, prelude::*};
use kernel::{
    sync::{
        lock::{Backend, Guard},
        new_condvar, Arc, CondVar, CondVarTimeoutResult,
    },
    time::{Delta, Jiffies, NSEC_PER_SEC},
};

const NANOS_PER_JIFFY: u64 = NSEC_PER_SEC as u64 / bindings::HZ as u64;

/// One time-out across several waits. It counts in jiffies, which are what the scheduler takes.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Jiffies,
    timeout: Jiffies,
}

fn now() -> Jiffies {
    // SAFETY: The variable is always there, and is written a word at a time.
    unsafe { (&raw const bindings::jiffies).read_volatile() }
}

impl Deadline {
    pub(crate) fn after(timeout: Delta) -> Self {
        let timeout = match u64::try_from(timeout.as_nanos()) {
            // One more, since the present jiffy may be nearly over.
            Ok(nanos @ 1..) => (nanos.div_ceil(NANOS_PER_JIFFY) + 1).min(i32::MAX as u64),
            _ => 0,
        };
        Self {
            start: now(),
            timeout: timeout as Jiffies,
        }
    }

    pub(crate) fn jiffies_left(self) -> Jiffies {
        self.timeout.saturating_sub(now().wrapping_sub(self.start))
    }

    pub(crate) fn left(self) -> Delta {
        Delta::from_nanos((self.jiffies_left() as u64 * NANOS_PER_JIFFY) as i64)
    }

    /// At most what the kernel takes for a finite time.
    pub(crate) fn millis_left(self) -> u32 {
        self.left().as_millis().min(i32::MAX.into()) as u32
    }

    /// Sleeps once. Fails with `ETIMEDOUT` if no time is left, and with `EINTR` on a signal.
    pub(crate) fn wait<T, B: Backend>(self, on: &CondVar, guard: &mut Guard<'_, T, B>) -> Result {
        match self.jiffies_left() {
            0 => Err(ETIMEDOUT),
            jiffies => match on.wait_interruptible_timeout(guard, jiffies) {
                CondVarTimeoutResult::Signal { .. } => Err(EINTR),
                _ => Ok(()),
            },
        }
    }
}

/// A wait queue inside the data of a mutex. It is free to wake while nobody waits.
pub(crate) struct Waiters {
    pub(crate) queue: Arc<CondVar>,
    /// A thread counts until it has the mutex again.
    pub(crate) count: u32,
}

impl Waiters {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            queue: Arc::pin_init(new_condvar!(), GFP_KERNEL)?,
            count: 0,
        })
    }

    /// Wakes the thread that has waited longest.
    pub(crate) fn wake_one(&self) {
        if self.count > 0 {
            self.queue.notify_one();
        }
    }

    pub(crate) fn wake_all(&self) {
        if self.count > 0 {
            self.queue.notify_all();
        }
    }
}

/// Threads that wait for room, in the order in which they came. Only the first looks for it.
pub(crate) struct FifoWaiters {
    pub(crate) first: Waiters,
    pub(crate) others: Waiters,
}

impl FifoWaiters {
    pub(crate) fn new() -> Result<Self> {
        let (first, others) = (Waiters::new()?, Waiters::new()?);
        Ok(Self { first, others })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.first.count == 0 && self.others.count == 0
    }

    /// Where a thread sleeps.
    pub(crate) fn place(&mut self, is_first: bool) -> &mut Waiters {
        match is_first {
            true => &mut self.first,
            false => &mut self.others,
        }
    }
}
