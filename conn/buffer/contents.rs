// SPDX-License-Identifier: GPL-2.0

//! The list of chunks that a buffer owns, or that frozen ranges share.

use super::{
    chunk::{Chunk, Memory},
    pooled::Pooled,
};
use crate::{prelude::*, rw::MAX_BYTES, sys::alloc::Table};
use core::{iter, ops::Range, ptr};
use kernel::{
    alloc::Flags,
    page::PAGE_SIZE,
    sync::{Arc, UniqueArc},
};

/// # Invariants
///
/// Each chunk starts where the one before it ends, the first at zero. With `pooled`, the chunks are
/// the start of its memory, a page each, and no other list has any of that.
pub(crate) struct Contents {
    pub(super) chunks: Table<Chunk>,
    accounted: bool,
    pub(super) pooled: Option<Arc<Pooled>>,
}

pub(super) static EMPTY: Contents = Contents::empty(false);

impl Contents {
    const fn empty(accounted: bool) -> Self {
        Self {
            chunks: Table::new(),
            accounted,
            pooled: None,
        }
    }

    pub(super) fn new(accounted: bool) -> Result<UniqueArc<Self>> {
        let this = Self::empty(accounted);
        let flags = this.flags();
        Ok(UniqueArc::new(this, flags)?)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.chunks.last().map_or(0, |last| last.range().end)
    }

    fn flags(&self) -> Flags {
        if self.accounted {
            GFP_KERNEL_ACCOUNT
        } else {
            GFP_KERNEL
        }
    }

    pub(super) fn check_growth(&self, more: usize) -> Result {
        (more <= MAX_BYTES as usize - self.len())
            .then_some(())
            .ok_or(E2BIG)
    }

    /// The length must have passed [`Self::check_growth`].
    pub(super) fn push(&mut self, memory: Memory, len: usize) -> Result {
        // INVARIANT: It starts where the last one ends.
        let (start, len) = (self.len() as u32, len as u32);
        Ok(self
            .chunks
            .push(Chunk { memory, start, len }, self.flags())?)
    }

    pub(super) fn grow(&mut self, mut more: usize) -> Result {
        self.check_growth(more)?;
        if self.pooled.is_some() {
            more -= self.grow_in_place(more);
        }
        if let Some(Chunk {
            memory: Memory::Owned(page),
            len,
            ..
        }) = self.chunks.last_mut()
        {
            let added = more.min(PAGE_SIZE - *len as usize);
            page[*len as usize..][..added].fill(0);
            *len += added as u32;
            more -= added;
        }
        self.chunks
            .reserve(more.div_ceil(PAGE_SIZE), self.flags())?;
        while more > 0 {
            // INVARIANT: It outgrows the pool's memory.
            self.pooled = None;
            let len = more.min(PAGE_SIZE);
            self.push(Memory::Owned(KBox::zeroed(self.flags())?), len)?;
            more -= len;
        }
        Ok(())
    }

    pub(super) fn truncate(&mut self, len: usize) {
        let index = self.chunk_at(len);
        if let Some(chunk) = self.chunks.get_mut(index) {
            chunk.len = len as u32 - chunk.start;
            let kept = index + usize::from(chunk.len > 0);
            self.chunks.truncate(kept);
        }
    }

    /// The index of the chunk that has the byte at `offset`, or else the number of chunks.
    pub(super) fn chunk_at(&self, offset: usize) -> usize {
        // No chunk is longer than a page, so without holes this is the one.
        let earliest = (offset / PAGE_SIZE).min(self.chunks.len());
        let is_before = |chunk: &Chunk| chunk.range().end <= offset;
        match &self.chunks[earliest..] {
            [first, ..] if !is_before(first) => earliest,
            rest => earliest + rest.partition_point(is_before),
        }
    }

    pub(super) fn append(&mut self, other: &mut Self) -> Result {
        self.check_growth(other.len())?;
        self.chunks.reserve(other.chunks.len(), self.flags())?;
        // INVARIANT: Their chunks keep a pool's memory by themselves.
        (self.pooled, other.pooled) = (None, None);
        other
            .chunks
            .drain_all()
            .try_for_each(|chunk| self.push(chunk.memory, chunk.len as usize))
    }

    /// `at` must not be past the end.
    pub(super) fn split_off(&mut self, at: usize) -> Result<UniqueArc<Self>> {
        let mut tail = Self::new(self.accounted)?;
        let mut first_whole = self.chunk_at(at);
        tail.chunks
            .reserve(self.chunks.len() - first_whole, self.flags())?;
        if let Some(chunk) = self
            .chunks
            .get(first_whole)
            .filter(|chunk| chunk.range().start < at)
        {
            let memory = chunk.tail(at - chunk.range().start, self.flags())?;
            tail.push(memory, chunk.range().end - at)?;
            first_whole += 1;
        }
        // Nothing fails from here on, since `tail` has room.
        // INVARIANT: The chunks keep a pool's memory by themselves.
        self.pooled = None;
        let kept = tail.chunks.len();
        while self.chunks.len() > first_whole {
            let mut chunk = self.chunks.pop().ok_or(EINVAL)?;
            chunk.start -= at as u32;
            tail.chunks.push_within_capacity(chunk)?;
        }
        // INVARIANT: This puts them in order again.
        tail.chunks[kept..].reverse();
        self.truncate(at);
        Ok(tail)
    }

    /// Yields nothing that is empty.
    pub(super) fn chunks_in(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let chunks = self.chunks[self.chunk_at(range.start)..].iter();
        chunks.map_while(move |chunk| chunk.bytes().get(overlap(chunk, &range)?))
    }

    /// The bytes of `range`, in pieces that are physically contiguous and not empty.
    #[inline]
    pub(crate) fn spans(&self, mut range: Range<usize>) -> impl Spans + '_ {
        iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            let span = match &self.pooled {
                Some(pooled) => pooled.span(&range)?,
                None => ptr::from_ref(self.chunks_in(range.clone()).next()?),
            };
            range.start += span.len();
            Some(span)
        })
    }
}

/// Pieces of memory in the kernel's linear map, for a device.
pub(crate) trait Spans: Iterator<Item = *const [u8]> {}

impl<T: Iterator<Item = *const [u8]>> Spans for T {}

/// Which of the chunk's bytes are in `range` of its buffer, if any.
pub(super) fn overlap(chunk: &Chunk, range: &Range<usize>) -> Option<Range<usize>> {
    let own = chunk.range();
    let (start, end) = (own.start.max(range.start), own.end.min(range.end));
    (start < end).then(|| start - own.start..end - own.start)
}
