// SPDX-License-Identifier: GPL-2.0

//! A transfer and its reply, as one operation.

use super::{buffer::Buffer, frozen::Frozen, region::Region, submission::Submission};
use crate::verbs::Direction;

/// A transfer, a message, or one and then the other: one doorbell and one completion.
///
/// `op` is the protocol's own, and comes back in [`Protocol::done`](super::Protocol::done). A
/// transfer fills its regions in turn, so the last ones may be left partly or wholly unused. A
/// message arrives after the bytes of the WRITE before it, and leaves after the READ before it
/// has finished.
#[must_use = "a batch does nothing until it is posted"]
pub struct Batch<'a, Op> {
    pub(super) op: Op,
    pub(super) submission: Submission<'a>,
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
    /// [`Limits::payload_pages`](super::Limits::payload_pages) pages.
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
