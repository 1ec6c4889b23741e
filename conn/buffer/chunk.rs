// SPDX-License-Identifier: GPL-2.0

//! The pieces that a buffer is made of.

use crate::prelude::*;
use core::{ops::Range, ptr::NonNull};
use kernel::{alloc::Flags, page::PAGE_SIZE, sync::Arc};

pub(super) enum Memory {
    /// kmalloc aligns a block of this size to it. siw copies such memory where it would hand a
    /// page of the page allocator to TCP, which could then read it after the completion.
    Owned(KBox<[u8; PAGE_SIZE]>),
    /// With the lender's `owner`.
    Lent(NonNull<u8>, Arc<dyn Send + Sync>),
}

/// Some bytes of one page.
///
/// # Invariants
///
/// `len` is not zero. Lent memory has that many bytes, which only this chunk names.
pub(super) struct Chunk {
    pub(super) memory: Memory,
    /// Where it is in its buffer.
    pub(super) start: u32,
    pub(super) len: u32,
}

// SAFETY: A chunk is the only user of its bytes, like a box.
unsafe impl Send for Chunk {}
// SAFETY: A shared reference only reads the bytes.
unsafe impl Sync for Chunk {}

impl Chunk {
    #[inline]
    pub(super) fn range(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }

    pub(super) fn bytes(&self) -> &[u8] {
        let len = self.len as usize;
        match &self.memory {
            Memory::Owned(page) => page.get(..len).unwrap_or_default(),
            // SAFETY: By the type invariant, and `Buffer::lend` requires that nothing else writes.
            Memory::Lent(first, _) => unsafe {
                NonNull::slice_from_raw_parts(*first, len).as_ref()
            },
        }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.len as usize;
        match &mut self.memory {
            Memory::Owned(page) => page.get_mut(..len).unwrap_or_default(),
            // SAFETY: By the type invariant, and `Buffer::lend` requires that nothing else reads.
            Memory::Lent(first, _) => unsafe {
                NonNull::slice_from_raw_parts(*first, len).as_mut()
            },
        }
    }

    /// Memory with the bytes from `at` on, which this chunk must then give up.
    pub(super) fn tail(&self, at: usize, flags: Flags) -> Result<Memory> {
        let bytes = self.bytes().get(at..).ok_or(EINVAL)?;
        Ok(match &self.memory {
            Memory::Owned(_) => {
                let mut page: KBox<[u8; PAGE_SIZE]> = KBox::zeroed(flags)?;
                page[..bytes.len()].copy_from_slice(bytes);
                Memory::Owned(page)
            }
            // SAFETY: `at` is within the chunk, as checked above.
            Memory::Lent(first, owner) => Memory::Lent(unsafe { first.add(at) }, owner.clone()),
        })
    }
}
