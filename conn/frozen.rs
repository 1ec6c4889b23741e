// SPDX-License-Identifier: GPL-2.0

//! Bytes that nobody can change, so that many operations can send them at once.

use super::{buffer::Buffer, failure::Failure};
use crate::prelude::*;
use core::{mem, ops::Range};
use kernel::sync::{Arc, UniqueArc};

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

impl Buffer {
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
