// SPDX-License-Identifier: GPL-2.0

//! The engine's steps for messages: the short way of a plain Send, and taking what has arrived.

use super::{operation::Holder, receive::Message, Ended, Engine};
use crate::{
    observe::{connections::During, failures},
    prelude::*,
    verbs::{cq::Tag, wr},
};

impl Engine {
    /// Does what [`Self::submit`] would for a message of `bytes` alone, in a third of the
    /// instructions. `None` leaves it to that: it takes an allocation, a REG_MR, a wait or a refusal.
    #[inline(always)]
    pub(crate) fn send_at_once(&mut self, bytes: &[u8], holder: Holder) -> Option<Result> {
        let is_plain = self.is_open() && self.registrations.unposted == 0 && !bytes.is_empty();
        let qp = self.qp.as_deref();
        let qp = qp.filter(|qp| is_plain && bytes.len() <= qp.max_message)?;
        let send = self.registrations.sends_posted.wrapping_add(1);
        let (index, range) = self.operations.start_message(bytes, send, holder)?;
        self.registrations.sends_posted = send;
        let (sge, cqe) = (qp.domain.pd.sge(range), qp.domain.cq.cqe(Tag::Last, index));
        // SAFETY: The operation keeps the copy until it has completed or, if it is abandoned, until
        // the QP is destroyed.
        Some(match unsafe { wr::post_message(qp.as_qp(), sge, cqe) } {
            Ok(()) => Ok(()),
            Err(error) => {
                failures::in_request(qp.as_qp(), During::Post, error);
                self.refused(index, error, holder)
            }
        })
    }

    /// Whether a message waits. Fails with `ENOTCONN` if none ever will.
    #[inline]
    pub(crate) fn has_message(&self) -> Result<bool> {
        match (self.receives.unread, self.ended) {
            (1.., _) => Ok(true),
            (0, Ended::NotYet) => Ok(false),
            (0, _) => Err(ENOTCONN),
        }
    }

    /// Copies the oldest message into an empty one, and posts its receive again.
    #[inline(always)]
    pub(crate) fn receive(&mut self, message: &mut Message) -> Result {
        let oldest = self.receives.oldest().and_then(|buffer| buffer.open());
        oldest.ok_or(EINVAL)?.copy_to(message)?;
        // SAFETY: The oldest message was just taken.
        unsafe { self.repost_receive() };
        Ok(())
    }

    /// # Safety
    ///
    /// Call once after taking the oldest message from the ring.
    #[inline]
    pub(super) unsafe fn repost_receive(&mut self) {
        let qp = self.qp.as_deref().filter(|_| self.fault.is_none());
        // SAFETY: The ring was filled for this QP, and the caller found its oldest buffer.
        if let Err(error) = unsafe { self.receives.advance(qp) } {
            self.fail(error);
        }
    }
}
