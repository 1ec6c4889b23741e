// SPDX-License-Identifier: GPL-2.0

//! The table of operations, which owns their memory for as long as the device may reach it.
//!
//! A handle is only an index into this table, so forgetting it releases nothing.

use super::{exposure::Exposure, mapping::MappedMessage, transfer::Transfer, Buffer};
use crate::{prelude::*, verbs::cq::FLUSHED};
use core::mem;

pub(super) enum Work {
    Send {
        _message: MappedMessage,
        /// The slots whose REG_MRs went ahead of it.
        carried: KVec<usize>,
    },
    Transfer(Transfer),
    Exposure(Exposure),
}

/// # Invariants
///
/// While `work` is there the device may reach `buffer`, which is then neither used nor moved out.
#[derive(Default)]
struct Slot {
    work: Option<Work>,
    buffer: Buffer,
    /// The send queue entries that it holds.
    wrs: u32,
    /// The first real error, or failing that the flush.
    error: Option<Error>,
    holder: Holder,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Holder {
    #[default]
    Nobody,
    Handle,
    DroppedHandle,
}

#[derive(Default)]
pub(super) struct Slots {
    slots: KVec<Slot>,
    free: KVec<usize>,
    /// The send queue entries that messages and transfers may take, and how many they have.
    pub(super) queue_size: u32,
    queue_used: u32,
    /// Unfinished operations whose handle was dropped.
    orphans: usize,
    /// Whether something was released that another thread may be waiting for.
    pub(super) released: bool,
}

impl Slots {
    pub(super) fn new(count: usize, queue_size: u32) -> Result<Self> {
        let mut table = Self {
            slots: KVec::with_capacity(count, GFP_KERNEL | __GFP_NOWARN)?,
            free: KVec::with_capacity(count, GFP_KERNEL)?,
            queue_size,
            ..Self::default()
        };
        for index in 0..count {
            table.slots.push_within_capacity(Slot::default())?;
            table.free.push_within_capacity(index)?;
        }
        Ok(table)
    }

    /// A free slot, if there are also `wrs` free entries in the send queue.
    pub(super) fn vacancy(&self, wrs: u32) -> Option<Vacancy> {
        let index = *self.free.last()?;
        (wrs <= self.queue_size - self.queue_used).then_some(Vacancy { index, wrs })
    }

    /// Stores work before it is posted, in the latest vacancy. A buffer comes with a handle.
    pub(super) fn insert(&mut self, vacancy: Vacancy, work: Work, buffer: Option<Buffer>) -> usize {
        let Vacancy { index, wrs } = vacancy;
        self.free.pop();
        self.queue_used += wrs;
        self.slots[index] = Slot {
            work: Some(work),
            holder: buffer.as_ref().map_or(Holder::Nobody, |_| Holder::Handle),
            buffer: buffer.unwrap_or_default(),
            wrs,
            error: None,
        };
        index
    }

    pub(super) fn work(&mut self, index: usize) -> Option<&mut Work> {
        self.slots.get_mut(index)?.work.as_mut()
    }

    pub(super) fn exposure(&mut self, index: usize) -> Option<&mut Exposure> {
        match self.work(index)? {
            Work::Exposure(exposure) => Some(exposure),
            _ => None,
        }
    }

    pub(super) fn all_work(&mut self) -> impl Iterator<Item = &mut Work> {
        self.slots.iter_mut().filter_map(|slot| slot.work.as_mut())
    }

    pub(super) fn is_queue_empty(&self) -> bool {
        self.queue_used == 0
    }

    pub(super) fn has_orphans(&self) -> bool {
        self.orphans > 0
    }

    /// Quarantines the operation: from now on only [`Self::fail_all`] ends it.
    pub(super) fn fail(&mut self, index: usize, error: Error) {
        if let Some(slot) = self.slots.get_mut(index) {
            if slot.work.is_some() && matches!(slot.error, None | Some(FLUSHED)) {
                slot.error = Some(error);
            }
        }
    }

    /// Ends an operation, unless it has failed.
    ///
    /// # Safety
    ///
    /// The device must be done with it, and none of its keys may be valid.
    pub(super) unsafe fn succeed(&mut self, index: usize) {
        if self
            .slots
            .get(index)
            .is_some_and(|slot| slot.work.is_some() && slot.error.is_none())
        {
            self.end(index);
        }
    }

    /// Ends every operation that is left. Returns whether a message or a transfer was among them.
    ///
    /// # Safety
    ///
    /// Unless `leak` is set, the QP must be destroyed.
    pub(super) unsafe fn fail_all(&mut self, leak: bool) -> bool {
        let unfinished = !self.is_queue_empty();
        for index in 0..self.slots.len() {
            self.fail(index, FLUSHED);
            let slot = &mut self.slots[index];
            if slot.work.is_some() {
                if leak {
                    mem::forget((slot.work.take(), mem::take(&mut slot.buffer)));
                }
                self.end(index);
            }
        }
        unfinished
    }

    fn end(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        slot.work = None;
        self.queue_used -= mem::take(&mut slot.wrs);
        self.released = true;
        match slot.holder {
            Holder::Handle => return,
            Holder::DroppedHandle => self.orphans -= 1,
            Holder::Nobody => {}
        }
        self.vacate(index);
    }

    /// The outcome for the slot's handle, once the operation has ended.
    pub(super) fn collect(&mut self, index: usize) -> Option<(Buffer, Option<Error>)> {
        if self.slots.get(index)?.work.is_some() {
            return None;
        }
        let slot = self.vacate(index);
        Some((slot.buffer, slot.error))
    }

    /// Takes note that the slot's handle is gone.
    pub(super) fn disown(&mut self, index: usize) {
        if self.collect(index).is_none() {
            self.slots[index].holder = Holder::DroppedHandle;
            self.orphans += 1;
        }
    }

    fn vacate(&mut self, index: usize) -> Slot {
        self.released = true;
        // There is room for every slot.
        let _ = self.free.push_within_capacity(index);
        mem::take(&mut self.slots[index])
    }
}

/// Room in a [`Slots`] that has not changed since.
pub(super) struct Vacancy {
    index: usize,
    wrs: u32,
}
