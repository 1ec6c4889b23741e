// SPDX-License-Identifier: GPL-2.0

//! The engine's steps for ending a connection only once the peer has all that was posted.
//!
//! On InfiniBand and RoCE a completion says that the peer's device has a message. On iWARP it says
//! only that TCP has it, so an empty READ follows, whose answer does.

use super::{Engine, Peer};
use crate::{
    prelude::*,
    verbs::{cq::Tag, driver::Transport, wr},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Close {
    NotAsked,
    /// Messages or transfers are in flight.
    Flushing,
    /// The empty READ is.
    Confirming,
    Delivered,
}

impl Engine {
    /// Refuses further operations, and ends the connection after those that have started. Returns
    /// false if it is ending already.
    pub(crate) fn start_close(&mut self) -> bool {
        if self.close != Close::NotAsked || self.fault.is_some() {
            return false;
        }
        self.close = Close::Flushing;
        self.announce_room(true);
        if self.operations.is_queue_empty() {
            self.confirm_delivery();
        }
        true
    }

    /// Call when the send queue has become empty while flushing.
    #[cold]
    pub(super) fn confirm_delivery(&mut self) {
        // The side that accepted may not be the first to post.
        let can_ask = self.peer == Peer::AnswersReads && self.operations.was_used();
        match self.qp.as_deref().filter(|_| can_ask) {
            Some(qp) if qp.limits.transport == Transport::Iwarp => {
                self.close = Close::Confirming;
                let cqe = qp.domain.cq.cqe(Tag::Confirmation, 0);
                if self.fault.is_none() {
                    wr::post_empty_read(qp.as_qp(), cqe).unwrap_or_else(|error| self.fail(error));
                }
            }
            _ => self.finish_close(),
        }
    }

    pub(super) fn finish_close(&mut self) {
        self.close = Close::Delivered;
        self.fail(ESHUTDOWN);
    }
}
