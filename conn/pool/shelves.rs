// SPDX-License-Identifier: GPL-2.0

//! One connection's idle buffers, by their sizes.

use crate::{conn::buffer::Idle, prelude::*};
use kernel::{page::PAGE_SIZE, sizes::SZ_8M};

/// The largest buffer. Each size is twice the one before, from a page on.
pub(super) const MAX_CAPACITY: usize = SZ_8M;
const SIZES: usize = (MAX_CAPACITY / PAGE_SIZE).ilog2() as usize + 1;

#[derive(Default)]
struct Shelf {
    /// The one that came back last is used first.
    buffers: KVec<Idle>,
    /// The fewest that there have been in this period. So many were not needed.
    surplus: usize,
}

impl Shelf {
    #[inline]
    fn take(&mut self) -> Option<Idle> {
        let buffer = self.buffers.pop()?;
        self.surplus = self.surplus.min(self.buffers.len());
        Some(buffer)
    }
}

/// No method sleeps.
#[derive(Default)]
pub(super) struct Shelves([Shelf; SIZES]);

impl Shelves {
    #[inline]
    fn shelf(&mut self, capacity: usize) -> Option<&mut Shelf> {
        self.0
            .get_mut((capacity / PAGE_SIZE).trailing_zeros() as usize)
    }

    #[inline]
    pub(super) fn take(&mut self, capacity: usize) -> Option<Idle> {
        self.shelf(capacity)?.take()
    }

    /// Gives the buffer back if there is no memory to list it in.
    #[inline]
    pub(super) fn put(&mut self, buffer: Idle) -> Result<(), Idle> {
        let Some(Shelf { buffers, .. }) = self.shelf(buffer.capacity()) else {
            return Err(buffer);
        };
        let _ = buffers.reserve(1, GFP_NOWAIT | __GFP_NOWARN);
        buffers.push_within_capacity(buffer).map_err(|full| full.0)
    }

    pub(super) fn take_largest(&mut self) -> Option<Idle> {
        self.0.iter_mut().rev().find_map(Shelf::take)
    }

    /// One of those that were not needed in this period.
    pub(super) fn take_surplus(&mut self) -> Option<Idle> {
        let shelf = self.0.iter_mut().find(|shelf| shelf.surplus > 0)?;
        shelf.surplus -= 1;
        shelf.buffers.pop()
    }

    /// Returns whether there is any buffer.
    pub(super) fn begin_period(&mut self) -> bool {
        for shelf in &mut self.0 {
            shelf.surplus = shelf.buffers.len();
        }
        self.0.iter().any(|shelf| shelf.surplus > 0)
    }
}
