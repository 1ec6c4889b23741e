// SPDX-License-Identifier: GPL-2.0

//! A table whose handles are never reused.

use kernel::prelude::*;

const INDEX_BITS: u32 = 14;
const LAST_GENERATION: u32 = (1 << (24 - INDEX_BITS)) - 1;

struct Slot<T> {
    generation: u32,
    entry: Option<KBox<T>>,
}

/// A handle has 24 bits: a slot's generation, from 1, above its index.
///
/// A slot is retired after its last generation. Nothing here allocates or frees after `new`.
pub(crate) struct Table<T> {
    slots: KVVec<Slot<T>>,
    size: usize,
    /// No slot below this one is free.
    lowest_free: usize,
}

fn index(handle: u32) -> usize {
    (handle % (1 << INDEX_BITS)) as usize
}

fn handle(index: usize, generation: u32) -> u32 {
    (generation << INDEX_BITS) | index as u32
}

impl<T> Table<T> {
    pub(super) fn new(size: u32) -> Result<Self> {
        if size > 1 << INDEX_BITS {
            return Err(EINVAL);
        }
        Ok(Self {
            slots: KVVec::with_capacity(size as usize, GFP_KERNEL)?,
            size: size as usize,
            lowest_free: 0,
        })
    }

    /// Gives the entry back if the table is full.
    pub(crate) fn insert(&mut self, entry: KBox<T>) -> Result<u32, KBox<T>> {
        for index in self.lowest_free..self.size {
            if index == self.slots.len() {
                let unused = Slot {
                    generation: 0,
                    entry: None,
                };
                // The capacity is `size`.
                let _ = self.slots.push_within_capacity(unused);
            }
            let Some(slot) = self.slots.get_mut(index) else {
                break;
            };
            if slot.entry.is_none() && slot.generation < LAST_GENERATION {
                slot.generation += 1;
                slot.entry = Some(entry);
                self.lowest_free = index + 1;
                return Ok(handle(index, slot.generation));
            }
        }
        Err(entry)
    }

    fn slot_mut(&mut self, handle: u32) -> Option<&mut Slot<T>> {
        let slot = self.slots.get_mut(index(handle))?;
        (slot.generation == handle >> INDEX_BITS).then_some(slot)
    }

    pub(crate) fn remove(&mut self, handle: u32) -> Option<KBox<T>> {
        self.lowest_free = self.lowest_free.min(index(handle));
        self.slot_mut(handle)?.entry.take()
    }

    pub(crate) fn get(&mut self, handle: u32) -> Option<&mut T> {
        self.slot_mut(handle)?.entry.as_deref_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|slot| slot.entry.as_deref())
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let slots = self.slots.iter_mut();
        slots.filter_map(|slot| slot.entry.as_deref_mut())
    }

    /// The first handle after `previous`, for a walk that changes more than the table.
    pub(super) fn next(&self, previous: Option<u32>) -> Option<u32> {
        let start = previous.map_or(0, |handle| index(handle) + 1);
        let mut slots = self.slots.iter().enumerate().skip(start);
        let (index, slot) = slots.find(|(_, slot)| slot.entry.is_some())?;
        Some(handle(index, slot.generation))
    }
}
