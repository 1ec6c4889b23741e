// SPDX-License-Identifier: GPL-2.0

//! What one request is to do.

use crate::conn::{Buffer, Frozen, Spans};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Read,
    Write,
    Flush,
    Discard,
}

/// A request for a [`Disk`](super::Disk). Offsets and lengths are in bytes, and cover whole blocks.
///
/// # Invariants
///
/// The memory of a read is `buffer`, and that of a write is `source` if there is one, or else
/// `buffer`. It has `len` bytes. The other kinds have no memory.
#[derive(Debug)]
#[must_use = "a request does nothing until it is started"]
pub struct Io {
    pub(super) kind: Kind,
    pub(super) is_fua: bool,
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) buffer: Buffer,
    pub(super) source: Option<Frozen>,
}

impl Io {
    #[inline]
    fn new(kind: Kind, offset: u64, buffer: Buffer) -> Self {
        Self {
            kind,
            is_fua: false,
            offset,
            len: buffer.len() as u64,
            buffer,
            source: None,
        }
    }

    /// Fills `sink`, which comes back with the outcome.
    #[inline]
    pub fn read(offset: u64, sink: Buffer) -> Self {
        Self::new(Kind::Read, offset, sink)
    }

    /// Writes `source`, which comes back with the outcome.
    #[inline]
    pub fn write(offset: u64, source: Buffer) -> Self {
        Self::new(Kind::Write, offset, source)
    }

    /// Writes bytes that others may send or write meanwhile. The request has dropped its reference to
    /// them by the time of its outcome, whose buffer is empty.
    pub fn write_frozen(offset: u64, source: Frozen) -> Self {
        let mut io = Self::write(offset, Buffer::default());
        (io.len, io.source) = (source.len() as u64, Some(source));
        io
    }

    /// Has a write complete only once its bytes would survive a loss of power: Force Unit Access.
    /// Other requests ignore it.
    #[inline]
    pub fn fua(mut self, is_fua: bool) -> Self {
        self.is_fua = is_fua;
        self
    }

    /// Makes every write that has completed by now survive a loss of power.
    pub fn flush() -> Self {
        Self::new(Kind::Flush, 0, Buffer::default())
    }

    /// Tells the disk that `len` bytes are no longer needed. What they then read as is up to it.
    pub fn discard(offset: u64, len: u64) -> Self {
        let mut io = Self::new(Kind::Discard, offset, Buffer::default());
        io.len = len;
        io
    }

    #[inline]
    pub(super) fn spans(&self) -> impl Spans + '_ {
        let (contents, bytes) = match &self.source {
            Some(source) => (source.contents(), source.range()),
            None => (self.buffer.contents(), 0..self.buffer.len()),
        };
        contents.spans(bytes)
    }
}
