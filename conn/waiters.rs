// SPDX-License-Identifier: GPL-2.0

//! Threads that wait for one thing each, so that a wake-up reaches no others.

use super::deadline::Deadline;
use crate::prelude::*;
use kernel::sync::{new_condvar, Arc, CondVar, MutexGuard};

/// A wait queue inside the data of a mutex. It is free to wake while nobody waits.
pub(super) struct Waiters {
    queue: Arc<CondVar>,
    count: u32,
}

impl Waiters {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            queue: Arc::pin_init(new_condvar!(), GFP_KERNEL)?,
            count: 0,
        })
    }

    /// Wakes the thread that has waited longest.
    pub(super) fn wake_one(&self) {
        if self.count > 0 {
            self.queue.notify_one();
        }
    }

    pub(super) fn wake_all(&self) {
        if self.count > 0 {
            self.queue.notify_all();
        }
    }

    /// Sleeps once among the waiters that `find` gives, and fails as [`Deadline::wait`] does.
    /// Without a deadline, it ignores signals too.
    pub(super) fn wait<T: Unpin>(
        guard: &mut MutexGuard<'_, T>,
        find: impl Fn(&mut T) -> &mut Self,
        deadline: Option<Deadline>,
    ) -> Result {
        let waiters = find(guard);
        waiters.count += 1;
        let queue = waiters.queue.clone();
        let woken = match deadline {
            Some(deadline) => deadline.wait(&queue, guard),
            None => {
                queue.wait(guard);
                Ok(())
            }
        };
        find(guard).count -= 1;
        woken
    }
}

/// Threads that wait for room, in the order in which they came. Only the first looks for it.
pub(super) struct Line {
    first: Waiters,
    others: Waiters,
    has_first: bool,
    len: u32,
}

impl Line {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            first: Waiters::new()?,
            others: Waiters::new()?,
            has_first: false,
            len: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Has the first thread try again.
    pub(super) fn wake(&self) {
        self.first.wake_one();
    }

    /// Joins the line that `find` gives. At its front, calls `attempt` after each wake-up until
    /// that has a result. If the line is empty, the caller must just have made an attempt itself.
    pub(super) fn join<T: Unpin, R>(
        guard: &mut MutexGuard<'_, T>,
        find: impl Fn(&mut T) -> &mut Self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut T) -> Result<Option<R>>,
    ) -> Result<R> {
        let line = find(guard);
        let mut is_first = line.is_empty();
        line.has_first |= is_first;
        line.len += 1;
        let mut advance = || loop {
            if is_first {
                Waiters::wait(guard, |data| &mut find(data).first, Some(deadline))?;
            } else {
                Waiters::wait(guard, |data| &mut find(data).others, Some(deadline))?;
                is_first = !core::mem::replace(&mut find(guard).has_first, true);
            }
            if is_first {
                if let Some(result) = attempt(guard)? {
                    return Ok(result);
                }
            }
        };
        let result = advance();
        let line = find(guard);
        line.len -= 1;
        line.has_first &= !is_first;
        if !line.has_first {
            line.others.wake_one();
        }
        result
    }
}
