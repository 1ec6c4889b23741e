// SPDX-License-Identifier: GPL-2.0

//! What one post is to do, and how the two sides name registered memory.

use super::buffer::{Buffer, Frozen};
use crate::verbs::Direction;
use kernel::fmt;

/// Memory that one side has registered, as the other addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The address of the first byte.
    pub addr: u64,
    /// The rkey.
    pub key: u32,
    /// The number of bytes.
    pub len: u32,
}

/// What a registration lets the peer do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// READ the buffer, but not WRITE it.
    Read,
    /// WRITE the buffer, but not READ it.
    Write,
}

/// A [`Batch`] without its `op`.
#[derive(Default)]
pub(crate) struct Submission<'a> {
    pub(crate) transfer: Option<(Direction, &'a [Region])>,
    /// The transfer's memory is one of these two. The buffer is taken once the operation starts.
    pub(crate) buffer: Buffer,
    pub(crate) sources: &'a [Frozen],
    pub(crate) message: Option<&'a [u8]>,
    pub(crate) payload: &'a [Frozen],
    pub(crate) invalidate: Option<u32>,
    pub(crate) immediate: Option<u32>,
}

impl<'a> Submission<'a> {
    /// Its bytes, if it is a message that has nothing else.
    pub(crate) fn plain_message(&self) -> Option<&'a [u8]> {
        let has_more = self.transfer.is_some() || !self.payload.is_empty();
        let has_word = self.invalidate.is_some() || self.immediate.is_some();
        self.message.filter(|_| !has_more && !has_word)
    }
}

/// A transfer, a message, or one and then the other: one doorbell and one completion.
///
/// `op` is the protocol's own, and comes back in [`Protocol::done`](crate::conn::Protocol::done). A
/// transfer fills its regions in turn, so the last ones may be left partly or wholly unused. A
/// message arrives after the bytes of the WRITE before it, and leaves after the READ before it
/// has finished.
#[must_use = "a batch does nothing until it is posted"]
pub struct Batch<'a, Op> {
    pub(crate) op: Op,
    pub(crate) submission: Submission<'a>,
}

impl<'a, Op> Batch<'a, Op> {
    /// A batch without a transfer.
    pub fn new(op: Op) -> Self {
        Self {
            op,
            submission: Submission::default(),
        }
    }

    /// A batch that fills `sink` from `regions`.
    pub fn read(op: Op, sink: Buffer, regions: &'a [Region]) -> Self {
        let mut batch = Self::new(op);
        batch.submission.transfer = Some((Direction::Read, regions));
        batch.submission.buffer = sink;
        batch
    }

    /// A batch that WRITEs `sources`, one after the other, to `regions`. Nothing is copied.
    pub fn write(op: Op, sources: &'a [Frozen], regions: &'a [Region]) -> Self {
        let mut batch = Self::new(op);
        batch.submission.transfer = Some((Direction::Write, regions));
        batch.submission.sources = sources;
        batch
    }

    /// Sends a copy of `bytes`, behind the REG_MRs of any new registrations.
    pub fn send(mut self, bytes: &'a [u8]) -> Self {
        self.submission.message = Some(bytes);
        self
    }

    /// Ends the message with `payload`, which is not copied. It may lie in up to
    /// [`Limits::payload_pages`](crate::conn::Limits::payload_pages) pages.
    pub fn payload(mut self, payload: &'a [Frozen]) -> Self {
        self.submission.payload = payload;
        self
    }

    /// Has the message invalidate one of the peer's keys, if there is one.
    pub fn invalidate(mut self, key: impl Into<Option<u32>>) -> Self {
        self.submission.invalidate = key.into();
        self
    }

    /// Adds immediate data to the message, or to a WRITE that has none. Either takes one of the
    /// peer's receives. iWARP has no such thing, and it does not go with [`Self::invalidate`].
    pub fn immediate(mut self, data: u32) -> Self {
        self.submission.immediate = Some(data);
        self
    }
}

impl<Op: fmt::Debug> fmt::Debug for Batch<'_, Op> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Batch")
            .field("op", &self.op)
            .field("transfer", &self.submission.transfer)
            .field("message_len", &self.submission.message.map(<[u8]>::len))
            .finish_non_exhaustive()
    }
}
