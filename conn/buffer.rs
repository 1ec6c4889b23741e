// SPDX-License-Identifier: GPL-2.0

//! Memory for bulk data: owned, shared and immutable, or on its way back with an error.

use crate::{bindings, prelude::*, sys::alloc::Table};
use core::{mem, ops::Range, ptr::NonNull};
use kernel::{
    alloc::Flags,
    page::PAGE_SIZE,
    sync::{Arc, UniqueArc},
};

enum Memory {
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
struct Chunk {
    memory: Memory,
    /// Where it is in its buffer.
    start: u32,
    len: u32,
}

// SAFETY: A chunk is the only user of its bytes, like a box.
unsafe impl Send for Chunk {}
// SAFETY: A shared reference only reads the bytes.
unsafe impl Sync for Chunk {}

impl Chunk {
    fn range(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }

    fn bytes(&self) -> &[u8] {
        let len = self.len as usize;
        match &self.memory {
            Memory::Owned(page) => page.get(..len).unwrap_or_default(),
            // SAFETY: By the type invariant, and `Buffer::lend` requires that nothing else writes.
            Memory::Lent(first, _) => unsafe {
                NonNull::slice_from_raw_parts(*first, len).as_ref()
            },
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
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
    fn tail(&self, at: usize, flags: Flags) -> Result<Memory> {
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

/// Bytes in separate pages, which no device can reach while this value exists.
///
/// A transfer or a registration takes the buffer by value, and gives it back when it is over.
/// The default is empty. Dropping a buffer does not sleep. Whatever would make one longer than
/// [`Self::MAX_LEN`] fails with `E2BIG`, and a method that fails changes nothing.
///
/// # Invariants
///
/// Each chunk starts where the one before it ends, the first at zero.
#[derive(Default)]
pub struct Buffer {
    chunks: Table<Chunk>,
    accounted: bool,
}

impl Buffer {
    /// The most bytes in a buffer: 2 GiB, as in the longest RDMA message.
    pub const MAX_LEN: usize = crate::rw::MAX_BYTES as usize;

    /// Allocates `len` zeroes. Sleeps.
    pub fn new(len: usize) -> Result<Self> {
        Self::zeroes(len, false)
    }

    /// Like [`Self::new`], and charges the pages, with any that are added later, to the memory
    /// cgroup of the task that allocates them. Sleeps.
    pub fn accounted(len: usize) -> Result<Self> {
        Self::zeroes(len, true)
    }

    fn zeroes(len: usize, accounted: bool) -> Result<Self> {
        let chunks = Table::new();
        let mut buffer = Self { chunks, accounted };
        buffer.resize(len)?;
        Ok(buffer)
    }

    /// Allocates a copy of `bytes`. Sleeps.
    pub fn from_slice(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len())?;
        buffer.copy_from(0, bytes)?;
        Ok(buffer)
    }

    /// Makes a buffer of pages that the caller has, such as the page cache's. Sleeps.
    ///
    /// The pages are released when the library drops its last reference to `owner`. That is once
    /// every part of the buffer has been dropped, by safe code or by a connection, and no device
    /// can reach it. siw may have left a source's pages with TCP, which holds its own references
    /// and sends what they contain by then.
    ///
    /// Fails with `EOPNOTSUPP` for high or PCI peer-to-peer memory.
    ///
    /// # Safety
    ///
    /// Until the pages are released:
    ///
    /// - The ranges must be initialised memory that stays allocated, and must not overlap.
    /// - Nothing else may write to them, nor read them unless the buffer is only ever read.
    /// - The code that drops `owner` must stay loaded. It must not sleep or call the library.
    pub unsafe fn lend(pages: &[bindings::bio_vec], owner: Arc<dyn Send + Sync>) -> Result<Self> {
        let mut buffer = Self::default();
        for range in pages.iter().filter(|range| range.bv_len > 0) {
            buffer.check_growth(range.bv_len as usize)?;
            // SAFETY: The caller vouches for the page.
            let first = unsafe { bindings::rs_shim_bvec_virt(range) };
            let mut next = NonNull::new(first.cast::<u8>()).ok_or(EOPNOTSUPP)?;
            let mut left = range.bv_len as usize;
            while left > 0 {
                let len = left.min(PAGE_SIZE - next.addr().get() % PAGE_SIZE);
                buffer.push(Memory::Lent(next, owner.clone()), len)?;
                // SAFETY: This stays within the range, or at its end.
                next = unsafe { next.add(len) };
                left -= len;
            }
        }
        Ok(buffer)
    }

    /// Makes the bytes immutable and shareable, without copying them. Sleeps.
    pub fn freeze(self) -> Result<Frozen, Failure> {
        match UniqueArc::new_uninit(self.flags()) {
            Ok(place) => Ok(Frozen {
                range: 0..self.len(),
                buffer: place.write(self).into(),
            }),
            Err(error) => Err(Failure {
                error: error.into(),
                buffer: self,
            }),
        }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.chunks.last().map_or(0, |last| last.range().end)
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Cuts the buffer short, or adds zeroes. Sleeps if it grows.
    pub fn resize(&mut self, len: usize) -> Result {
        let before = self.len();
        if len <= before {
            self.truncate(len);
            return Ok(());
        }
        self.grow(len - before)
            .inspect_err(|_| self.truncate(before))
    }

    fn flags(&self) -> Flags {
        if self.accounted {
            GFP_KERNEL_ACCOUNT
        } else {
            GFP_KERNEL
        }
    }

    fn check_growth(&self, more: usize) -> Result {
        (more <= Self::MAX_LEN - self.len())
            .then_some(())
            .ok_or(E2BIG)
    }

    /// The length must have passed [`Self::check_growth`].
    fn push(&mut self, memory: Memory, len: usize) -> Result {
        // INVARIANT: It starts where the last one ends.
        let (start, len) = (self.len() as u32, len as u32);
        Ok(self
            .chunks
            .push(Chunk { memory, start, len }, self.flags())?)
    }

    fn grow(&mut self, mut more: usize) -> Result {
        self.check_growth(more)?;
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
            let len = more.min(PAGE_SIZE);
            self.push(Memory::Owned(KBox::zeroed(self.flags())?), len)?;
            more -= len;
        }
        Ok(())
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        let index = self.chunk_at(len);
        if let Some(chunk) = self.chunks.get_mut(index) {
            chunk.len = len as u32 - chunk.start;
            let kept = index + usize::from(chunk.len > 0);
            self.chunks.truncate(kept);
        }
    }

    /// The index of the chunk that has the byte at `offset`, or else the number of chunks.
    fn chunk_at(&self, offset: usize) -> usize {
        // No chunk is longer than a page, so without holes this is the one.
        let earliest = (offset / PAGE_SIZE).min(self.chunks.len());
        let is_before = |chunk: &Chunk| chunk.range().end <= offset;
        match &self.chunks[earliest..] {
            [first, ..] if !is_before(first) => earliest,
            rest => earliest + rest.partition_point(is_before),
        }
    }

    /// Moves the pages of `other` to the end, without copying. Sleeps.
    ///
    /// If this buffer ends inside a page, that leaves a hole, which costs one more MR.
    pub fn append(&mut self, other: &mut Self) -> Result {
        self.check_growth(other.len())?;
        self.chunks.reserve(other.chunks.len(), self.flags())?;
        other
            .chunks
            .drain_all()
            .try_for_each(|chunk| self.push(chunk.memory, chunk.len as usize))
    }

    /// Moves the bytes from `at` on to a new buffer. Fails with `EINVAL` if there are too few.
    /// Sleeps.
    ///
    /// Only the rest of a page that `at` falls inside is copied, and not even that if it is lent.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        self.check_range(at, 0)?;
        let mut tail = Self::zeroes(0, self.accounted)?;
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

    /// The bytes, at most a page at a time.
    pub fn chunks(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.chunks.iter().map(Chunk::bytes)
    }

    /// Like [`Self::chunks`], for writing.
    pub fn chunks_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> {
        self.chunks.iter_mut().map(Chunk::bytes_mut)
    }

    /// Like [`Self::chunks`], without the first `offset` bytes.
    pub fn chunks_from(&self, offset: usize) -> impl Iterator<Item = &[u8]> {
        self.chunks_in(offset..usize::MAX)
    }

    /// Yields nothing that is empty.
    fn chunks_in(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let chunks = self.chunks[self.chunk_at(range.start)..].iter();
        chunks.map_while(move |chunk| chunk.bytes().get(overlap(chunk, &range)?))
    }

    /// Fills `target` with the bytes from `offset` on. Fails with `EINVAL` if there are too few.
    pub fn copy_to(&self, offset: usize, mut target: &mut [u8]) -> Result {
        for chunk in self.chunks_in(self.check_range(offset, target.len())?) {
            let now;
            (now, target) = mem::take(&mut target).split_at_mut(chunk.len());
            now.copy_from_slice(chunk);
        }
        Ok(())
    }

    /// Overwrites the bytes from `offset` on. Fails with `EINVAL` if there are too few.
    pub fn copy_from(&mut self, offset: usize, mut source: &[u8]) -> Result {
        let (range, first) = (
            self.check_range(offset, source.len())?,
            self.chunk_at(offset),
        );
        for chunk in &mut self.chunks[first..] {
            let Some(part) = overlap(chunk, &range) else {
                break;
            };
            let now;
            (now, source) = source.split_at(part.len());
            chunk.bytes_mut()[part].copy_from_slice(now);
        }
        Ok(())
    }

    fn check_range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len() => Ok(offset..end),
            _ => Err(EINVAL),
        }
    }
}

/// Which of the chunk's bytes are in `range` of its buffer, if any.
fn overlap(chunk: &Chunk, range: &Range<usize>) -> Option<Range<usize>> {
    let own = chunk.range();
    let (start, end) = (own.start.max(range.start), own.end.min(range.end));
    (start < end).then(|| start - own.start..end - own.start)
}

/// A range of a [`Buffer`] that has become immutable. Clones and slices share its pages, and keep
/// all of them allocated. No method sleeps.
///
/// # Invariants
///
/// `range` is within `buffer`.
#[derive(Clone)]
pub struct Frozen {
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Frozen {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Shares some of the bytes. Fails with `EINVAL` if `range` is not within them.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len() {
            return Err(EINVAL);
        }
        Ok(Self {
            buffer: self.buffer.clone(),
            range: self.range.start + range.start..self.range.start + range.end,
        })
    }

    /// The bytes, at most a page at a time.
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        self.buffer.chunks_in(self.range.clone())
    }

    /// Gives the whole buffer back if this was the last reference to it, and `None` otherwise.
    ///
    /// An operation holds references to its sources until it is over. If every holder calls this,
    /// exactly one gets the buffer.
    pub fn thaw(self) -> Option<Buffer> {
        Arc::into_unique_or_drop(self.buffer).map(|mut last| mem::take(&mut *last))
    }
}

/// An operation that was refused or has failed. `?` keeps only the error.
#[non_exhaustive]
pub struct Failure {
    /// The operation's first real error; `ECONNRESET` if it was only cut off.
    pub error: Error,
    /// The buffer, which may be partly written. It is empty only if the device would not
    /// destroy the QP, so that the pages had to be leaked.
    pub buffer: Buffer,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}
