// SPDX-License-Identifier: GPL-2.0

//! The table of operations, which owns their memory for as long as the device may reach it, and
//! counts the send queue entries and the MRs that they hold.
//!
//! A handle is only an index into this table, so forgetting it releases nothing.

use super::{
    keys::Keys,
    qp::OwnedQp,
    transfer::{Transfer, TransferLayout},
};
use crate::{
    conn::{
        batch::Submission,
        buffer::{Buffer, Frozen},
    },
    prelude::*,
    sys::{alloc::Table, sleeper::Sleeper},
    verbs::{
        cq::FLUSHED,
        mapped::{MappedPages, MessageBuffer},
        wr::WrChain,
        Direction,
    },
};
use core::mem;

/// All that the device uses for one operation. The allocations are kept for the next.
///
/// # Invariants
///
/// The device outlives the value, which is dropped only while it is idle: after [`Self::unmap`], or
/// before its first use.
#[derive(Default)]
pub(crate) struct Resources {
    pub(crate) transfer: Transfer,
    /// The MRs that were set aside for the transfer.
    pub(crate) transfer_mrs: u32,
    pub(crate) keys: Keys,
    /// A registration's buffer, or a Send's payload.
    pub(crate) pages: MappedPages,
    /// Counts a connection's Sends from one.
    pub(crate) send: Option<u64>,
    message: Option<MessageBuffer>,
    /// A transfer's sources, a payload, or the bytes of a registration.
    sources: Table<Frozen>,
}

impl Resources {
    /// Builds the transfer, holds on to the sources, and gathers the message into `chain`. Returns
    /// the send queue entries of the transfer. Even a failure must be undone.
    ///
    /// # Safety
    ///
    /// The resources must be idle, `qp` the connection's, and `layout` cut from `submission` if that
    /// has a transfer. Its buffer must go into the operation, or this be undone.
    #[inline(always)]
    pub(crate) unsafe fn build(
        &mut self,
        qp: &OwnedQp,
        submission: &Submission<'_>,
        layout: &TransferLayout,
        chain: &mut WrChain,
    ) -> Result<u32> {
        let wrs = match submission.transfer {
            // SAFETY: The transfer is idle. `sources` or the operation will keep its memory.
            Some((direction, _)) => unsafe { self.transfer.init(qp, layout, direction)? },
            None => 0,
        };
        for source in Iterator::chain(submission.sources.iter(), submission.payload) {
            self.hold(source)?;
        }
        let (pd, device, direction) = (&qp.domain.pd, qp.as_qp().device(), Direction::Write);
        if let Some(bytes @ [_, ..]) = submission.message {
            let message = match &mut self.message {
                Some(message) if message.capacity() >= bytes.len() => message,
                place => {
                    let len = bytes.len().next_power_of_two();
                    // SAFETY: By the type invariant, the device outlives it.
                    place.insert(unsafe { MessageBuffer::new(device, len, direction)? })
                }
            };
            // SAFETY: The resources are idle, so the buffer is not posted.
            chain.gather(pd.sge(unsafe { message.write(bytes) }))?;
        }
        if submission.payload.iter().any(|part| !part.is_empty()) {
            for part in submission.payload {
                part.contents().use_on(&qp.domain.kept.0);
            }
            let chunks = || submission.payload.iter().flat_map(Frozen::chunks);
            let count = chunks().count();
            // SAFETY: The device outlives the mapping, and `sources` keeps the payload as it is.
            unsafe { self.pages.map(device, count, chunks(), direction)? };
            for range in self.pages.ranges() {
                chain.gather(pd.sge(range))?;
            }
        }
        Ok(wrs)
    }

    /// Keeps `source` allocated and immutable until the operation has ended.
    #[inline]
    pub(crate) fn hold(&mut self, source: &Frozen) -> Result {
        Ok(self.sources.push(source.clone(), GFP_KERNEL)?)
    }

    /// # Safety
    ///
    /// `qp` must be the connection's. The operation must be unposted or over, with no access
    /// through its keys under way, or else the QP drained for good. Call at most once for it.
    #[inline(always)]
    pub(crate) unsafe fn release_mrs(&mut self, qp: &OwnedQp) {
        // SAFETY: The transfer is unposted or over, or the QP is drained, as the caller promises.
        unsafe { self.transfer.release_mrs(qp) };
        // SAFETY: No access is under way or the MRs will only be freed, as the caller promises.
        unsafe { self.keys.release() };
    }

    /// Leaves the resources idle.
    ///
    /// # Safety
    ///
    /// The MRs must be released, and the device unable to reach the operation's memory.
    #[inline(always)]
    unsafe fn unmap(&mut self) {
        // SAFETY: By the type invariant the device is alive, and it is done with the transfer.
        unsafe { self.transfer.unmap() };
        self.pages.unmap();
        if !self.sources.is_empty() {
            self.sources.clear();
        }
        (self.send, self.transfer_mrs) = (None, 0);
    }

    /// # Safety
    ///
    /// `qp` must be the connection's, and nothing posted since the resources were last idle.
    pub(crate) unsafe fn undo(&mut self, qp: &OwnedQp) {
        // SAFETY: The operation is unposted.
        unsafe { self.release_mrs(qp) };
        // SAFETY: The MRs were just released, and the device has never heard of the memory.
        unsafe { self.unmap() };
    }
}

/// Who gets an operation's outcome.
#[derive(Clone, Copy, Default)]
pub(crate) enum Holder {
    #[default]
    Nobody,
    Handle,
    /// A protocol's callback, which knows the operation by this number.
    Callback(usize),
}

/// # Invariants
///
/// While it is `running` the device may reach `buffer`, which is then neither used nor moved out.
/// Otherwise `resources` are idle.
#[derive(Default)]
struct Operation {
    resources: Resources,
    running: bool,
    /// While it is a Send of copied bytes and nothing else, and has not failed.
    is_plain_message: bool,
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

pub(crate) struct Outcome {
    pub(crate) buffer: Buffer,
    pub(crate) status: Result,
}

/// A place is allocated when it is first needed, and the one that was freed last is used first.
#[derive(Default)]
pub(crate) struct Operations {
    table: Table<KBox<Operation>>,
    capacity: usize,
    free: Option<usize>,
    /// The oldest and the newest operation that has ended and waits for its callback.
    for_callbacks: Option<(usize, usize)>,
    /// The length of that list.
    pub(crate) outcomes_for_callback: usize,
    /// The send queue entries that messages and transfers may take, and how many they have.
    pub(crate) queue_size: u32,
    queue_used: u32,
}

impl Operations {
    pub(crate) fn new(capacity: usize, queue_size: u32) -> Self {
        Self {
            capacity,
            queue_size,
            ..Self::default()
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.free.is_none() && self.table.len() == self.capacity
    }

    /// Whether there is a free place, and `wrs` free entries in the send queue.
    #[inline(always)]
    pub(crate) fn has_room(&self, wrs: u32) -> bool {
        !self.is_full() && wrs <= self.queue_size - self.queue_used
    }

    pub(crate) fn is_queue_empty(&self) -> bool {
        self.queue_used == 0
    }

    /// The idle resources of the place that [`Self::start`] will take. There must be room.
    #[inline(always)]
    pub(crate) fn vacancy(&mut self) -> Result<&mut Resources> {
        if self.free.is_none() {
            self.add_place()?;
        }
        Ok(&mut self.table[self.free.ok_or(EINVAL)?].resources)
    }

    #[cold]
    fn add_place(&mut self) -> Result {
        let mut operation = KBox::new(Operation::default(), GFP_KERNEL)?;
        operation.waiter = Some(KBox::pin_init(Sleeper::new(), GFP_KERNEL)?);
        self.table.push(operation, GFP_KERNEL)?;
        self.free = Some(self.table.len() - 1);
        Ok(())
    }

    /// Fills the [`Self::vacancy`], before anything is posted for it. There must be room for `wrs`.
    #[inline(always)]
    pub(crate) fn start(&mut self, buffer: &mut Buffer, wrs: u32, holder: Holder) -> Result<usize> {
        let index = self.free.ok_or(EINVAL)?;
        let operation = &mut *self.table[index];
        self.free = operation.next.take();
        self.queue_used += wrs;
        // A free place has an empty one.
        mem::swap(&mut operation.buffer, buffer);
        (operation.running, operation.wrs, operation.holder) = (true, wrs, holder);
        Ok(index)
    }

    /// Starts a Send of `bytes` alone, with the number `send`, if there is room and the next place
    /// has mapped memory for them already. Returns its index, and the DMA range of the copy.
    #[inline(always)]
    pub(crate) fn start_message(
        &mut self,
        bytes: &[u8],
        send: u64,
        holder: Holder,
    ) -> Option<(usize, (u64, u32))> {
        let index = self.free.filter(|_| self.queue_used < self.queue_size)?;
        let operation = &mut **self.table.get_mut(index)?;
        let message = operation.resources.message.as_mut();
        let message = message.filter(|message| bytes.len() <= message.capacity())?;
        // SAFETY: The resources of a free place are idle, so the buffer is not posted.
        let range = unsafe { message.write(bytes) };
        self.free = operation.next.take();
        self.queue_used += 1;
        (operation.running, operation.is_plain_message) = (true, true);
        (operation.wrs, operation.holder, operation.resources.send) = (1, holder, Some(send));
        Some((index, range))
    }

    /// Ends the operation if it is from [`Self::start_message`], and returns the Send's number.
    ///
    /// # Safety
    ///
    /// The operation's last request must have succeeded.
    #[inline(always)]
    pub(crate) unsafe fn end_message(&mut self, index: usize) -> Option<u64> {
        let operation = self.table.get_mut(index);
        let operation = &mut **operation.filter(|operation| operation.is_plain_message)?;
        // INVARIANT: It has nothing to release or to unmap.
        (operation.running, operation.is_plain_message, operation.wrs) = (false, false, 0);
        self.queue_used -= 1;
        let send = operation.resources.send.take();
        match operation.holder {
            Holder::Nobody => operation.next = self.free.replace(index),
            _ => self.hand_over(index),
        }
        send
    }

    /// Whether any operation was ever prepared.
    pub(crate) fn was_used(&self) -> bool {
        !self.table.is_empty()
    }

    /// The resources of an operation that is running, and has not failed.
    pub(crate) fn resources(&mut self, index: usize) -> Option<&mut Resources> {
        let operation = self.table.get_mut(index)?;
        let is_sound = operation.running && operation.error.is_none();
        is_sound.then_some(&mut operation.resources)
    }

    pub(crate) fn running(&mut self) -> impl Iterator<Item = &mut Resources> {
        let running = self.table.iter_mut().filter(|operation| operation.running);
        running.map(|operation| &mut operation.resources)
    }

    pub(crate) fn waiter(&self, index: usize) -> Option<&Sleeper> {
        self.table[index].waiter.as_deref()
    }

    /// Quarantines the operation: from now on only [`Self::end_all`] ends it.
    pub(crate) fn fail(&mut self, index: usize, error: Error) {
        if let Some(operation) = self.table.get_mut(index) {
            if operation.running && matches!(operation.error, None | Some(FLUSHED)) {
                (operation.error, operation.is_plain_message) = (Some(error), false);
            }
        }
    }

    /// Ends an operation that is running.
    ///
    /// # Safety
    ///
    /// Its MRs must be released, and the device unable to reach its memory.
    #[inline(always)]
    pub(crate) unsafe fn end(&mut self, index: usize) {
        let operation = &mut *self.table[index];
        // SAFETY: The device is done with it, as the caller promises.
        unsafe { operation.resources.unmap() };
        operation.running = false;
        self.queue_used -= mem::take(&mut operation.wrs);
        self.hand_over(index);
    }

    /// Fails every operation that is left.
    ///
    /// # Safety
    ///
    /// The MRs must be released. Unless `leak` is set, the QP must be destroyed.
    pub(crate) unsafe fn end_all(&mut self, leak: bool) {
        for index in 0..self.table.len() {
            self.fail(index, FLUSHED);
            let operation = &mut *self.table[index];
            if operation.running {
                if leak {
                    mem::forget(mem::take(&mut operation.resources));
                    mem::forget(mem::take(&mut operation.buffer));
                }
                // SAFETY: The QP is destroyed, or the operation has no memory left.
                unsafe { self.end(index) };
            }
            let operation = &mut *self.table[index];
            (operation.resources, operation.waiter) = (Resources::default(), None);
        }
    }

    /// Changes who gets the outcome, which may be there already.
    pub(crate) fn pass_to(&mut self, index: usize, holder: Holder) {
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

    pub(crate) fn has_ended(&self, index: usize) -> bool {
        !self.table[index].running
    }

    /// The oldest outcome that waits for a callback, with the number that this knows it by.
    pub(crate) fn collect_for_callback(&mut self) -> Option<(usize, Outcome)> {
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
    pub(crate) fn vacate(&mut self, index: usize) -> Outcome {
        let operation = &mut *self.table[index];
        operation.next = self.free.replace(index);
        Outcome {
            buffer: mem::take(&mut operation.buffer),
            status: operation.error.take().map_or(Ok(()), Err),
        }
    }
}
