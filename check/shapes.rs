// SPDX-License-Identifier: GPL-2.0

//! The lists that consumers pass, and the ways in which they post them.

use crate::loopback::memory::{piece, Memory, Piece};
use kernel::{
    page::PAGE_SIZE,
    sizes::{SZ_128K, SZ_1M, SZ_4K},
};
use rdma_rw_rs::prelude::*;

/// With its spare page, a run is the largest allocation that the kernel does not call costly.
const RUN_PAGES: usize = 7;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) name: &'static str,
    /// The local memory: runs, and adjacent pages in each.
    memory: (usize, usize),
    entries: usize,
    entry: fn(usize) -> Piece,
    /// The bytes at the list's start that take no part.
    pub(crate) skip: usize,
    /// Where in the window the transfer starts.
    pub(crate) remote_offset: usize,
    /// Among how many contexts the entries are divided. All are live at once.
    pub(crate) contexts: usize,
    /// Whether they are posted as one chain, which for a WRITE ends in a Send.
    pub(crate) is_chained: bool,
}

const fn pages(name: &'static str, count: usize) -> Shape {
    Shape {
        name,
        memory: (count, 1),
        entries: count,
        entry: |index| piece(index, 0, PAGE_SIZE),
        skip: 0,
        remote_offset: 0,
        contexts: 1,
        is_chained: false,
    }
}

/// The shapes that ib_core is given too. Each entry starts a page, none but the last ends before
/// its page does, and the iterator covers them all. They fit the window, and so one MR.
/// `docs/differences.md` has the lists that ib_core refuses, corrupts or crashes on.
pub(crate) const ORDINARY: [Shape; 2] = [
    Shape {
        entry: |_| piece(0, 0, SZ_4K),
        ..pages("4 KiB", 1)
    },
    pages("128 KiB", SZ_128K.div_ceil(PAGE_SIZE)),
];

/// The shapes for the library alone.
pub(crate) const OTHERS: [Shape; 9] = [
    pages("longest list", SZ_1M.div_ceil(PAGE_SIZE)),
    // Pages that the allocator happened to give in order.
    Shape {
        memory: (3, RUN_PAGES),
        ..pages("adjacent pages", 3 * RUN_PAGES)
    },
    // Large folios.
    Shape {
        memory: (3, RUN_PAGES),
        entry: |index| piece(index * RUN_PAGES, 0, RUN_PAGES * PAGE_SIZE),
        ..pages("long entries", 3)
    },
    // What is left after iSER's immediate data, or after an NFS call's first segment.
    Shape {
        skip: PAGE_SIZE + 1000,
        remote_offset: 24,
        ..pages("offset", 8)
    },
    // An NFS read or write at any place in a file.
    Shape {
        entry: |index| match index {
            0 => piece(0, PAGE_SIZE - 301, 301),
            5 => piece(5, 0, 77),
            _ => piece(index, 0, PAGE_SIZE),
        },
        remote_offset: PAGE_SIZE - 3,
        ..pages("partial pages", 6)
    },
    Shape {
        entry: |_| piece(0, 4095, 1),
        remote_offset: 1,
        ..pages("one byte", 1)
    },
    // Where a transfer needs MRs, each of these takes its own.
    Shape {
        entry: |index| piece(index, 64 + 101 * index, 2000 - 97 * index),
        ..pages("gaps", 6)
    },
    // A command with several remote segments, and its response.
    Shape {
        contexts: 3,
        is_chained: true,
        ..pages("chained contexts", 15)
    },
    // More at once than a pool's reserve of 8 MRs, with more entries than mlx5's `max_sgl_rd`.
    Shape {
        contexts: 12,
        ..pages("growth", 48)
    },
];

impl Shape {
    pub(crate) fn memory(&self) -> Result<Memory> {
        Memory::new(self.memory.0, self.memory.1)
    }

    /// The entries, and the pages of a window for them. A context has one remote key, so entries
    /// that would not fit into an MR of `mr_pages` are left out.
    pub(crate) fn fit(&self, mr_pages: usize) -> Result<(KVec<Piece>, usize)> {
        let window_pages = |pieces: &[Piece]| {
            let bytes: usize = pieces.iter().map(|piece| piece.len).sum();
            (self.remote_offset + bytes.saturating_sub(self.skip)).div_ceil(PAGE_SIZE)
        };
        let mut pieces = KVec::with_capacity(self.entries, GFP_KERNEL)?;
        for index in 0..self.entries {
            pieces.push((self.entry)(index), GFP_KERNEL)?;
        }
        while window_pages(&pieces) > mr_pages {
            let left = pieces.len().checked_sub(self.contexts).ok_or(EMSGSIZE)?;
            pieces.truncate(left);
        }
        let pages = window_pages(&pieces);
        Ok((pieces, pages))
    }
}
