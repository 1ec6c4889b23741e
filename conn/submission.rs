// SPDX-License-Identifier: GPL-2.0

//! What one post is to do: a transfer, a message, or one and then the other.

use super::{
    buffer::Buffer, frozen::Frozen, limits::Cost, queues::Queues, region::Region, transfer::Layout,
};
use crate::{
    bindings::{self, ib_wr_opcode},
    prelude::*,
    verbs::{driver::Transport, Direction},
};

#[derive(Default)]
pub(super) struct Submission<'a> {
    pub(super) transfer: Option<(Direction, &'a [Region])>,
    /// The transfer's memory is one of these two. The buffer is taken once the operation starts.
    pub(super) buffer: Buffer,
    pub(super) sources: &'a [Frozen],
    pub(super) message: Option<&'a [u8]>,
    pub(super) payload: &'a [Frozen],
    pub(super) invalidate: Option<u32>,
    pub(super) immediate: Option<u32>,
}

fn total_len(parts: &[Frozen]) -> usize {
    parts
        .iter()
        .fold(0, |sum, part| sum.saturating_add(part.len()))
}

impl Submission<'_> {
    /// Cuts the transfer's memory up for its regions, as [`Layout::cut`] does.
    #[inline(always)]
    pub(super) fn cut(&self, queues: &Queues, layout: &mut Layout) -> Result<Cost> {
        let (direction, regions) = self.transfer.ok_or(EINVAL)?;
        match self.sources {
            [] => layout.cut(queues, self.buffer.chunks(), regions, direction),
            sources => layout.cut(
                queues,
                sources.iter().flat_map(Frozen::chunks),
                regions,
                direction,
            ),
        }
    }

    pub(super) fn payload_chunks(&self) -> impl Iterator<Item = &[u8]> {
        self.payload.iter().flat_map(Frozen::chunks)
    }

    /// Checks all that does not depend on the connection's state. Returns the opcode that ends the
    /// chain, with its key or immediate data, unless the transfer ends it.
    #[inline(always)]
    pub(super) fn check(&self, queues: &Queues) -> Result<Option<(ib_wr_opcode, u32)>> {
        if self
            .message
            .is_some_and(|bytes| bytes.len() > queues.max_message)
            || self.buffer.len().max(total_len(self.sources)) > queues.max_transfer
        {
            return Err(EMSGSIZE);
        }
        let has_payload = !self.payload.is_empty();
        if has_payload
            && self
                .payload_chunks()
                .nth(queues.limits.payload_pages as usize)
                .is_some()
        {
            return Err(E2BIG);
        }
        let sends = self.message.is_some() || has_payload;
        Ok(match (self.invalidate, self.immediate, self.transfer) {
            (Some(_), Some(_), _) => return Err(EINVAL),
            (Some(key), None, _) => {
                queues.limits.require_fast_registration()?;
                Some((bindings::IB_WR_SEND_WITH_INV, key))
            }
            (None, Some(_), _) if queues.limits.transport == Transport::Iwarp => {
                return Err(EOPNOTSUPP)
            }
            (None, Some(data), Some((Direction::Write, _))) if !sends => {
                Some((bindings::IB_WR_RDMA_WRITE_WITH_IMM, data.to_be()))
            }
            (None, Some(data), _) => Some((bindings::IB_WR_SEND_WITH_IMM, data.to_be())),
            (None, None, _) if sends => Some((bindings::IB_WR_SEND, 0)),
            (None, None, Some(_)) => None,
            (None, None, None) => return Err(EINVAL),
        })
    }
}
