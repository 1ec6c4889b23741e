// SPDX-License-Identifier: GPL-2.0

//! An MR's page list.

use core::ops::Range;

use kernel::prelude::*;

use crate::{bus::Bus, Rule};

/// A page, or an entry of an MR that may have gaps.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) address: u64,
    pub(crate) length: u32,
}

/// Bus addresses that make up one run of bytes. It never allocates after `new`.
#[derive(Default)]
pub(crate) struct Extents {
    list: KVec<Extent>,
    depth: usize,
    /// Whether it was offered more than fits, since it was cleared.
    pub(crate) overflowed: bool,
}

impl Extents {
    pub(super) fn new(depth: u32) -> Result<Self> {
        Ok(Self {
            list: KVec::with_capacity(depth as usize, GFP_KERNEL)?,
            depth: depth as usize,
            overflowed: false,
        })
    }

    pub(crate) fn clear(&mut self) {
        self.list.clear();
        self.overflowed = false;
    }

    pub(crate) fn push(&mut self, extent: Extent) -> Result {
        if self.list.len() == self.depth {
            self.overflowed = true;
            return Err(ENOMEM);
        }
        Ok(self.list.push_within_capacity(extent)?)
    }

    /// Takes the contents of a list of the same depth.
    pub(super) fn copy_from(&mut self, other: &Self) {
        self.clear();
        for extent in &other.list {
            // It fits, as it did there.
            let _ = self.push(*extent);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.list.len()
    }

    pub(super) fn swap_bytes(&mut self) {
        for extent in self.list.iter_mut() {
            extent.address = extent.address.swap_bytes();
        }
    }

    pub(crate) fn length(&self) -> u64 {
        self.list
            .iter()
            .map(|extent| u64::from(extent.length))
            .sum()
    }

    /// Calls `access` with the address of each piece of `length` bytes at `offset`.
    fn walk(
        &self,
        mut offset: u64,
        length: usize,
        mut access: impl FnMut(u64, Range<usize>) -> Result<(), Rule>,
    ) -> Result<(), Rule> {
        let mut done = 0;
        for extent in &self.list {
            let available = u64::from(extent.length).saturating_sub(offset) as usize;
            let piece = available.min(length - done);
            if piece > 0 {
                access(extent.address.wrapping_add(offset), done..done + piece)?;
                done += piece;
            }
            if done == length {
                return Ok(());
            }
            offset = offset.saturating_sub(extent.length.into());
        }
        Err(Rule::Bounds)
    }

    pub(super) fn read(&self, bus: &Bus, offset: u64, bytes: &mut [u8]) -> Result<(), Rule> {
        self.walk(offset, bytes.len(), |address, piece| {
            bus.read(address, &mut bytes[piece])
        })
    }

    pub(super) fn write(&self, bus: &Bus, offset: u64, bytes: &[u8]) -> Result<(), Rule> {
        self.walk(offset, bytes.len(), |address, piece| {
            bus.write(address, &bytes[piece])
        })
    }
}

#[derive(Default)]
pub(crate) struct Layout {
    pub(crate) data: Extents,
    pub(crate) metadata: Extents,
    /// For a list of pages, where the MR starts at the offset that its iova has in a page.
    pub(crate) page_size: Option<u32>,
    /// Whether a registration was posted since the list was written.
    pub(crate) posted: bool,
}

impl Layout {
    pub(super) fn new(data_depth: u32, metadata_depth: u32) -> Result<Self> {
        Ok(Self {
            data: Extents::new(data_depth)?,
            metadata: Extents::new(metadata_depth)?,
            page_size: None,
            posted: false,
        })
    }
}
