// SPDX-License-Identifier: GPL-2.0

//! The table of operations, which owns their memory for as long as the device may reach it.
//!
//! A handle is only an index into this table, so forgetting it releases nothing.

use super::{buffer::Buffer, queues::Queues, work::Work};
use crate::{
    prelude::*,
    sys::{alloc::Table, sleeper::Sleeper},
    verbs::cq::FLUSHED,
};
use core::mem;

/// Who gets an operation's outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Nobody,
    Handle,
    /// A protocol's callback, which knows the operation by this number.
    Callback(usize),
}

/// # Invariants
///
/// While it is `running` the device may reach `buffer`, which is then neither used nor moved out.
/// Otherwise `work` is idle.
struct Operation {
    /// `None` after teardown.
    work: Option<Work>,
    running: bool,
    buffer: Buffer,
    /// The send queue entries that it holds.
    wrs: u32,
    /// The first real error, or failing that the flush.
    error: Option<Error>,
    holder: Holder,
    /// For the handle. `None` after teardown, since nothing is left to wait for.
    waiter: Option<Pin<KBox<Sleeper>>>,
    /// The next in the list of free places, or in that of outcomes for callbacks.
    next: Option<usize>,
}

pub(super) struct Outcome {
    pub(super) buffer: Buffer,
    pub(super) status: Result,
}

/// A place is allocated when it is first needed, and the one that was freed last is used first.
#[derive(Default)]
pub(super) struct Operations {
    table: Table<KBox<Operation>>,
    capacity: usize,
    free: Option<usize>,
    /// The oldest and the newest operation that has ended and waits for its callback.
    for_callbacks: Option<(usize, usize)>,
    /// The length of that list.
    outcomes_for_callback: usize,
    /// The send queue entries that messages and transfers may take, and how many they have.
    pub(super) queue_size: u32,
    queue_used: u32,
}

impl Operations {
    pub(super) fn new(capacity: usize, queue_size: u32) -> Self {
        Self {
            capacity,
            queue_size,
            ..Self::default()
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.free.is_none() && self.table.len() == self.capacity
    }

    /// Whether there is a free place, and `wrs` free entries in the send queue.
    #[inline]
    pub(super) fn has_room(&self, wrs: u32) -> bool {
        !self.is_full() && wrs <= self.queue_size - self.queue_used
    }

    pub(super) fn is_queue_empty(&self) -> bool {
        self.queue_used == 0
    }

    /// The idle work of the place that [`Self::start`] will take. There must be room.
    #[inline(always)]
    pub(super) fn vacancy(&mut self, queues: &Queues) -> Result<&mut Work> {
        if self.free.is_none() {
            self.add_place(queues)?;
        }
        let place = self.free.and_then(|index| self.table.get_mut(index));
        place
            .and_then(|operation| operation.work.as_mut())
            .ok_or(ENOTCONN)
    }

    #[cold]
    fn add_place(&mut self, queues: &Queues) -> Result {
        let operation = Operation {
            work: Some(Work::new(&queues.domain)),
            running: false,
            buffer: Buffer::default(),
            wrs: 0,
            error: None,
            holder: Holder::Nobody,
            waiter: Some(KBox::pin_init(Sleeper::new(), GFP_KERNEL)?),
            next: None,
        };
        self.table
            .push(KBox::new(operation, GFP_KERNEL)?, GFP_KERNEL)?;
        self.free = Some(self.table.len() - 1);
        Ok(())
    }

    /// Fills the [`Self::vacancy`], before its work is posted. There must be room for `wrs`.
    #[inline(always)]
    pub(super) fn start(&mut self, buffer: &mut Buffer, wrs: u32, holder: Holder) -> Result<usize> {
        let index = self.free.ok_or(EINVAL)?;
        let operation = &mut *self.table[index];
        self.free = operation.next.take();
        self.queue_used += wrs;
        // A free place has an empty one.
        mem::swap(&mut operation.buffer, buffer);
        (operation.running, operation.wrs, operation.holder) = (true, wrs, holder);
        Ok(index)
    }

    /// The work of an operation that is running, and has not failed.
    pub(super) fn work(&mut self, index: usize) -> Option<&mut Work> {
        let operation = self.table.get_mut(index)?;
        let is_sound = operation.running && operation.error.is_none();
        operation.work.as_mut().filter(|_| is_sound)
    }

    pub(super) fn running(&mut self) -> impl Iterator<Item = &mut Work> {
        let running = self.table.iter_mut().filter(|operation| operation.running);
        running.filter_map(|operation| operation.work.as_mut())
    }

    pub(super) fn waiter(&self, index: usize) -> Option<&Sleeper> {
        self.table[index].waiter.as_deref()
    }

    /// Quarantines the operation: from now on only [`Self::end_all`] ends it.
    pub(super) fn fail(&mut self, index: usize, error: Error) {
        if let Some(operation) = self.table.get_mut(index) {
            if operation.running && matches!(operation.error, None | Some(FLUSHED)) {
                operation.error = Some(error);
            }
        }
    }

    /// Ends an operation that is running.
    ///
    /// # Safety
    ///
    /// Its MRs must be released, and the device unable to reach its memory.
    #[inline(always)]
    pub(super) unsafe fn end(&mut self, index: usize) {
        let operation = &mut *self.table[index];
        if let Some(work) = &mut operation.work {
            // SAFETY: The device is done with it, as the caller promises.
            unsafe { work.unmap() };
        }
        operation.running = false;
        self.queue_used -= mem::take(&mut operation.wrs);
        self.hand_over(index);
    }

    /// Fails every operation that is left. Returns whether a message or a transfer was among them.
    ///
    /// # Safety
    ///
    /// The MRs must be released. Unless `leak` is set, the QP must be destroyed.
    pub(super) unsafe fn end_all(&mut self, leak: bool) -> bool {
        let unfinished = !self.is_queue_empty();
        for index in 0..self.table.len() {
            self.fail(index, FLUSHED);
            let operation = &mut *self.table[index];
            if operation.running {
                if leak {
                    mem::forget((operation.work.take(), mem::take(&mut operation.buffer)));
                }
                // SAFETY: The QP is destroyed, or the operation has no memory left.
                unsafe { self.end(index) };
            }
            let operation = &mut *self.table[index];
            (operation.work, operation.waiter) = (None, None);
        }
        unfinished
    }

    /// Changes who gets the outcome, which may be there already.
    pub(super) fn pass_to(&mut self, index: usize, holder: Holder) {
        self.table[index].holder = holder;
        if !self.table[index].running {
            self.hand_over(index);
        }
    }

    #[inline(always)]
    fn hand_over(&mut self, index: usize) {
        match self.table[index].holder {
            Holder::Nobody => drop(self.vacate(index)),
            Holder::Handle => self.waiter(index).map_or((), Sleeper::wake),
            Holder::Callback(_) => {
                let oldest = self.for_callbacks.map_or(index, |(oldest, newest)| {
                    self.table[newest].next = Some(index);
                    oldest
                });
                self.for_callbacks = Some((oldest, index));
                self.outcomes_for_callback += 1;
            }
        }
    }

    pub(super) fn has_ended(&self, index: usize) -> bool {
        !self.table[index].running
    }

    pub(super) fn outcomes_for_callback(&self) -> usize {
        self.outcomes_for_callback
    }

    /// The oldest outcome that waits for a callback, with the number that this knows it by.
    pub(super) fn collect_for_callback(&mut self) -> Option<(usize, Outcome)> {
        let (oldest, newest) = self.for_callbacks?;
        self.for_callbacks = self.table[oldest].next.map(|next| (next, newest));
        self.outcomes_for_callback -= 1;
        match self.table[oldest].holder {
            Holder::Callback(number) => Some((number, self.vacate(oldest))),
            _ => None,
        }
    }

    /// Frees the place of an operation that has ended.
    #[inline(always)]
    pub(super) fn vacate(&mut self, index: usize) -> Outcome {
        let operation = &mut *self.table[index];
        operation.next = self.free.replace(index);
        Outcome {
            buffer: mem::take(&mut operation.buffer),
            status: operation.error.take().map_or(Ok(()), Err),
        }
    }
}
