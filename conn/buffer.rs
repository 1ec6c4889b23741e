// SPDX-License-Identifier: GPL-2.0

//! Memory for bulk data.

use crate::prelude::*;
use kernel::page::PAGE_SIZE;

/// The first `len` bytes of a page. kmalloc aligns a block of this size to it.
struct Chunk {
    page: KBox<[u8; PAGE_SIZE]>,
    len: usize,
}

impl Chunk {
    fn bytes(&self) -> &[u8] {
        self.page.get(..self.len).unwrap_or_default()
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        self.page.get_mut(..self.len).unwrap_or_default()
    }
}

/// Bytes in separate pages, which no device can reach while this value exists.
///
/// A transfer or a registration takes the buffer by value, and gives it back when it is over.
/// The default is empty. Dropping a buffer does not sleep.
#[derive(Default)]
pub struct Buffer {
    /// None is empty.
    chunks: KVec<Chunk>,
    len: usize,
    accounted: bool,
}

impl Buffer {
    /// Allocates `len` zeroes. Sleeps.
    pub fn new(len: usize) -> Result<Self> {
        let mut buffer = Self::default();
        buffer.resize(len)?;
        Ok(buffer)
    }

    /// Like [`Self::new`], and charges the pages, with any that are added later, to the memory
    /// cgroup of the task that allocates them. Sleeps.
    pub fn accounted(len: usize) -> Result<Self> {
        let mut buffer = Self {
            accounted: true,
            ..Self::default()
        };
        buffer.resize(len)?;
        Ok(buffer)
    }

    /// Allocates a copy of `bytes`. Sleeps.
    pub fn from_slice(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len())?;
        buffer.copy_from(0, bytes)?;
        Ok(buffer)
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Cuts the buffer short, or adds zeroes. On failure it is unchanged. Sleeps if it grows.
    pub fn resize(&mut self, len: usize) -> Result {
        let before = self.len;
        let grown = self.grow(len);
        self.truncate(if grown.is_ok() { len } else { before });
        grown
    }

    fn grow(&mut self, len: usize) -> Result {
        let pages = len.saturating_sub(self.len).div_ceil(PAGE_SIZE);
        let flags = if self.accounted {
            GFP_KERNEL_ACCOUNT
        } else {
            GFP_KERNEL
        };
        self.chunks.reserve(pages, flags | __GFP_NOWARN)?;
        while self.len < len {
            if let Some(last) = self.chunks.last_mut().filter(|last| last.len < PAGE_SIZE) {
                last.page[last.len..].fill(0);
                self.len += PAGE_SIZE - last.len;
                last.len = PAGE_SIZE;
            } else {
                let (page, len) = (KBox::zeroed(flags)?, PAGE_SIZE);
                self.chunks.push(Chunk { page, len }, GFP_KERNEL)?;
                self.len += len;
            }
        }
        Ok(())
    }

    fn truncate(&mut self, len: usize) {
        while let Some(last) = self.chunks.last_mut().filter(|_| self.len > len) {
            let cut = last.len.min(self.len - len);
            last.len -= cut;
            self.len -= cut;
            if last.len == 0 {
                self.chunks.pop();
            }
        }
    }

    /// Moves the pages of `other` to the end, without copying. Sleeps.
    ///
    /// If this buffer ends inside a page, that leaves a hole, which costs one more MR.
    pub fn append(&mut self, other: &mut Self) -> Result {
        self.chunks.reserve(other.chunks.len(), GFP_KERNEL)?;
        self.len += core::mem::take(&mut other.len);
        for chunk in other.chunks.drain_all() {
            self.chunks.push_within_capacity(chunk)?;
        }
        Ok(())
    }

    /// The bytes, at most a page at a time.
    pub fn chunks(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.chunks.iter().map(Chunk::bytes)
    }

    /// Like [`Self::chunks`], for writing.
    pub fn chunks_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> {
        self.chunks.iter_mut().map(Chunk::bytes_mut)
    }

    /// Like [`Self::chunks`], without the first `offset` bytes.
    pub fn chunks_from(&self, mut offset: usize) -> impl Iterator<Item = &[u8]> {
        self.chunks().filter_map(move |chunk| {
            let start = skip(&mut offset, chunk.len());
            chunk.get(start..).filter(|rest| !rest.is_empty())
        })
    }

    /// Fills `target` with the bytes from `offset` on. Fails with `EINVAL` if there are too few.
    pub fn copy_to(&self, offset: usize, mut target: &mut [u8]) -> Result {
        self.check_range(offset, target.len())?;
        for chunk in self.chunks_from(offset) {
            let now;
            (now, target) = target.split_at_mut(chunk.len().min(target.len()));
            now.copy_from_slice(&chunk[..now.len()]);
        }
        Ok(())
    }

    /// Overwrites the bytes from `offset` on. Fails with `EINVAL` if there are too few.
    pub fn copy_from(&mut self, mut offset: usize, mut source: &[u8]) -> Result {
        self.check_range(offset, source.len())?;
        for chunk in self.chunks_mut() {
            let start = skip(&mut offset, chunk.len());
            let now;
            (now, source) = source.split_at(source.len().min(chunk.len() - start));
            chunk[start..][..now.len()].copy_from_slice(now);
        }
        Ok(())
    }

    fn check_range(&self, offset: usize, len: usize) -> Result {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(()),
            _ => Err(EINVAL),
        }
    }
}

/// Takes up to `len` off `offset`, and returns how much that was.
fn skip(offset: &mut usize, len: usize) -> usize {
    let skipped = len.min(*offset);
    *offset -= skipped;
    skipped
}
