// SPDX-License-Identifier: GPL-2.0

//! What a connection tells a protocol, with the protocol's types erased.

use super::{
    buffer::Buffer,
    engine::Engine,
    message::{ReceiveBuffer, Received},
    operations::{Operations, Outcome},
    status::Ending,
};
use crate::{prelude::*, verbs::cq::Arrival};

/// As in [`Protocol`](super::Protocol), with a number in place of an operation.
pub(super) trait Callbacks: Send {
    fn established(&mut self, private_data: &[u8]);
    fn received(&mut self, message: Received<'_>);
    fn done(&mut self, number: usize, buffer: Buffer, status: Result);
    fn ready(&mut self);
    fn timer(&mut self);
    fn closed(&mut self, ending: &Ending);
}

pub(super) enum Event {
    Done(usize, Outcome),
    Ready,
    Timer,
    /// The receive has succeeded with this arrival, and another buffer is posted in its place.
    Message(KBox<ReceiveBuffer>, Arrival),
}

impl Engine {
    /// For the events that a caller can cause. A message always comes with a completion.
    pub(super) fn has_event(&self) -> bool {
        self.operations.has_outcome_for_callback() || self.room_since_refusal == Some(true)
    }

    /// Outcomes come first, since they make the room that answering a message takes.
    pub(super) fn next_event(&mut self) -> Option<Event> {
        self.peer_answers_reads?;
        if let Some((number, outcome)) = self.vacating(Operations::collect_for_callback) {
            return Some(Event::Done(number, outcome));
        }
        if self.room_since_refusal.take_if(|&mut room| room).is_some() && self.fault.is_none() {
            return Some(Event::Ready);
        }
        let Some((buffer, arrival, index)) = self.receives.take_oldest() else {
            // Last, since a message that came in time may be about to set the timer again.
            let is_due = core::mem::take(&mut self.timer_is_due) && self.fault.is_none();
            return is_due.then_some(Event::Timer);
        };
        // Before the callback, whose answer may let the peer send the next message at once.
        self.post_receive(index);
        Some(Event::Message(buffer, arrival))
    }
}

impl Event {
    /// Returns the buffer that must go back to the engine.
    pub(super) fn deliver(self, to: &mut dyn Callbacks) -> Option<KBox<ReceiveBuffer>> {
        match self {
            Self::Done(number, outcome) => to.done(number, outcome.buffer, outcome.status),
            Self::Ready => to.ready(),
            Self::Timer => to.timer(),
            Self::Message(mut buffer, arrival) => {
                // SAFETY: The receive succeeded, and the buffer has been out of the ring since.
                to.received(unsafe { buffer.open(arrival) });
                return Some(buffer);
            }
        }
        None
    }
}
