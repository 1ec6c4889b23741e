// SPDX-License-Identifier: GPL-2.0

//! A queue of a fixed size.

use kernel::prelude::*;

pub(super) struct Ring<T> {
    /// Grows to `size` within its capacity, so that a large idle ring costs no time.
    slots: KVVec<T>,
    size: usize,
    head: usize,
    len: usize,
}

impl<T: Copy> Ring<T> {
    pub(super) fn new(size: usize) -> Result<Self> {
        Ok(Self {
            slots: KVVec::with_capacity(size, GFP_KERNEL)?,
            size,
            head: 0,
            len: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn clear(&mut self) {
        (self.head, self.len) = (0, 0);
    }

    /// The slot that is `distance` behind the head.
    fn slot(&self, distance: usize) -> usize {
        (self.head + distance).checked_rem(self.size).unwrap_or(0)
    }

    pub(super) fn push(&mut self, item: T) -> Result {
        if self.len == self.size {
            return Err(ENOSPC);
        }
        let tail = self.slot(self.len);
        match self.slots.get_mut(tail) {
            Some(slot) => *slot = item,
            None => self.slots.push_within_capacity(item)?,
        }
        self.len += 1;
        Ok(())
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        let item = self.slots.get(self.head).copied();
        self.head = self.slot(1);
        item
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|position| self.slots.get(self.slot(position)))
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for _ in 0..self.len {
            if let Some(item) = self.pop().filter(&keep) {
                // The pop made room.
                let _ = self.push(item);
            }
        }
    }
}
