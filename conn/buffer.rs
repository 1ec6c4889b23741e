// SPDX-License-Identifier: GPL-2.0

//! Memory for bulk data: owned, shared and immutable, or on its way back with an error.

mod chunk;
mod contents;
mod pooled;

pub(crate) use contents::{Contents, Spans};
pub(crate) use pooled::{Home, Idle};

use crate::{bindings, prelude::*};
use chunk::{Chunk, Memory};
use contents::{overlap, EMPTY};
use core::{fmt, mem, ops::Range, ptr::NonNull};
use kernel::{
    page::PAGE_SIZE,
    sync::{Arc, UniqueArc},
};

/// Bytes in pages that need not be adjacent, which no device uses while this value exists.
///
/// A transfer or a registration takes the buffer by value, and gives it back when it is over.
/// The default is empty. Dropping a buffer does not sleep. Whatever would make one longer than
/// [`Self::MAX_LEN`] fails with `E2BIG`, and a method that fails changes nothing.
// It is one pointer, since it moves with every operation and event.
#[derive(Default)]
pub struct Buffer(Option<UniqueArc<Contents>>);

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(contents) = self.0.take() {
            pooled::free_or_return(contents);
        }
    }
}

impl Buffer {
    /// The most bytes in a buffer: 2 GiB, as in the longest RDMA message.
    pub const MAX_LEN: usize = crate::rw::MAX_BYTES as usize;

    /// Allocates `len` zeroes. Sleeps.
    pub fn new(len: usize) -> Result<Self> {
        match len {
            0 => Ok(Self::default()),
            _ => Self::zeroes(len, false),
        }
    }

    /// Like [`Self::new`], and charges the pages, with any that are added later, to the memory
    /// cgroup of the task that allocates them. Sleeps.
    pub fn accounted(len: usize) -> Result<Self> {
        Self::zeroes(len, true)
    }

    fn zeroes(len: usize, accounted: bool) -> Result<Self> {
        let mut buffer = Self(Some(Contents::new(accounted)?));
        buffer.resize(len)?;
        Ok(buffer)
    }

    #[inline]
    pub(crate) fn contents(&self) -> &Contents {
        self.0.as_deref().unwrap_or(&EMPTY)
    }

    fn contents_mut(&mut self) -> Result<&mut Contents> {
        let contents = self.0.take().map_or_else(|| Contents::new(false), Ok)?;
        Ok(self.0.insert(contents))
    }

    /// Allocates a copy of `bytes`. Sleeps.
    pub fn from_slice(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len())?;
        buffer.copy_from(0, bytes)?;
        Ok(buffer)
    }

    /// Makes a buffer of pages that only the caller can reach, such as those that it allocated.
    /// Sleeps.
    ///
    /// Pages of the page cache or of user space do not qualify, even while they are locked or under
    /// writeback: a process or a device can write to them at any time. Copy those.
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
    /// - The code that drops `owner` must stay loaded. It must not sleep or call the library. If
    ///   the buffer goes to a [`Disk`](crate::disk::Disk), it may run in an interrupt handler.
    pub unsafe fn lend(pages: &[bindings::bio_vec], owner: Arc<dyn Send + Sync>) -> Result<Self> {
        let mut buffer = Contents::new(false)?;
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
        Ok(Self(Some(buffer)))
    }

    /// Makes the bytes immutable and shareable, without copying them. Only an empty buffer may need
    /// an allocation for that, and sleep.
    #[inline]
    pub fn freeze(mut self) -> Result<Frozen, Failure> {
        match self.0.take().map_or_else(|| Contents::new(false), Ok) {
            Ok(contents) => Ok(Frozen {
                range: 0..contents.len(),
                contents: Some(contents.into()),
            }),
            Err(error) => Err(Failure {
                error,
                buffer: self,
            }),
        }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.contents().len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.contents().chunks.is_empty()
    }

    /// Cuts the buffer short, or adds zeroes. Sleeps if it grows.
    #[inline]
    pub fn resize(&mut self, len: usize) -> Result {
        let before = self.len();
        if len <= before {
            self.truncate(len);
            return Ok(());
        }
        let contents = self.contents_mut()?;
        contents
            .grow(len - before)
            .inspect_err(|_| contents.truncate(before))
    }

    #[inline]
    pub(crate) fn truncate(&mut self, len: usize) {
        if let Some(contents) = self.0.as_mut().filter(|contents| len < contents.len()) {
            contents.truncate(len);
        }
    }

    /// Moves the pages of `other` to the end, without copying. Sleeps.
    ///
    /// If this buffer ends inside a page, that leaves a hole, which costs one more MR.
    pub fn append(&mut self, other: &mut Self) -> Result {
        match other.0.as_deref_mut() {
            Some(other) => self.contents_mut()?.append(other),
            None => Ok(()),
        }
    }

    /// Moves the bytes from `at` on to a new buffer. Fails with `EINVAL` if there are too few.
    /// Sleeps.
    ///
    /// Only the rest of a page that `at` falls inside is copied, and not even that if it is lent.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        self.check_range(at, 0)?;
        let tail = self.0.as_mut().map(|contents| contents.split_off(at));
        tail.transpose().map(Self)
    }

    /// The bytes, at most a page at a time.
    pub fn chunks(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.contents().chunks.iter().map(Chunk::bytes)
    }

    /// Like [`Self::chunks`], for writing.
    pub fn chunks_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> {
        self.chunk_list().iter_mut().map(Chunk::bytes_mut)
    }

    fn chunk_list(&mut self) -> &mut [Chunk] {
        self.0
            .as_mut()
            .map_or(&mut [], |contents| &mut contents.chunks)
    }

    /// Like [`Self::chunks`], without the first `offset` bytes.
    pub fn chunks_from(&self, offset: usize) -> impl Iterator<Item = &[u8]> {
        self.contents().chunks_in(offset..usize::MAX)
    }

    /// Fills `target` with the bytes from `offset` on. Fails with `EINVAL` if there are too few.
    pub fn copy_to(&self, offset: usize, mut target: &mut [u8]) -> Result {
        for chunk in self
            .contents()
            .chunks_in(self.check_range(offset, target.len())?)
        {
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
            self.contents().chunk_at(offset),
        );
        for chunk in &mut self.chunk_list()[first..] {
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

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.len();
        f.debug_struct("Buffer").field("len", &len).finish()
    }
}

/// A range of a [`Buffer`] that has become immutable. Clones and slices share its pages, and keep
/// all of them allocated. No method sleeps.
///
/// # Invariants
///
/// `range` is within `contents`, which only `thaw` and `drop` take.
#[derive(Clone)]
pub struct Frozen {
    contents: Option<Arc<Contents>>,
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
            contents: self.contents.clone(),
            range: self.range.start + range.start..self.range.start + range.end,
        })
    }

    /// The bytes, at most a page at a time.
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        self.contents().chunks_in(self.range.clone())
    }

    #[inline]
    pub(crate) fn contents(&self) -> &Contents {
        self.contents.as_deref().unwrap_or(&EMPTY)
    }

    /// Which bytes of [`Self::contents`] it has.
    #[inline]
    pub(crate) fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Gives the whole buffer back if this was the last reference to it, and `None` otherwise.
    ///
    /// An operation holds references to its sources until it is over. If every holder calls this,
    /// exactly one gets the buffer.
    pub fn thaw(mut self) -> Option<Buffer> {
        self.let_go()
    }

    #[inline]
    fn let_go(&mut self) -> Option<Buffer> {
        let last = Arc::into_unique_or_drop(self.contents.take()?)?;
        Some(Buffer(Some(Pin::into_inner(last))))
    }
}

impl Drop for Frozen {
    /// The last reference may have to give its buffer back to a pool.
    fn drop(&mut self) {
        drop(self.let_go());
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.len();
        f.debug_struct("Frozen").field("len", &len).finish()
    }
}

/// An operation that was refused or has failed. `?` keeps only the error.
#[derive(Debug)]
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
