// SPDX-License-Identifier: GPL-2.0

//! What a protocol is to hear of, and in which order.

use super::{
    operation::{Operations, Outcome},
    receive::{ReceiveBuffer, Received},
    Engine, Peer,
};
use crate::{conn::status::Ending, prelude::*};
use core::mem;

/// Where a protocol stands that was refused for want of room.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RoomWait {
    NotWanted,
    Wanted,
    /// The protocol has yet to hear of it.
    Found,
}

/// A call of [`Protocol`](crate::conn::Protocol), with a number in place of an operation.
pub(crate) enum Event<'a> {
    Established(&'a [u8]),
    Received(Received<'a>),
    Done(usize, Outcome),
    Ready,
    Timer,
    Closed(&'a Ending),
}

/// How many outcomes and messages waited for their callbacks at some moment, and still do.
#[derive(Clone, Copy)]
pub(crate) struct EventCount {
    outcomes: usize,
    messages: usize,
}

/// The events that one thread delivers in a row: only those that waited when it began. So no kind
/// of event holds off another, nor the thread's other work, however fast new ones come.
pub(crate) struct Round {
    left: EventCount,
    had_ready: bool,
    had_timer: bool,
    /// The ring's spare buffer, and then the one with the message that is being delivered.
    buffer: Option<KBox<ReceiveBuffer>>,
}

impl Engine {
    /// Has [`Event::Ready`] follow once there is more room, and returns the error until then.
    pub(crate) fn want_room(&mut self) -> Error {
        if self.room == RoomWait::NotWanted {
            self.room = RoomWait::Wanted;
        }
        EAGAIN
    }

    /// A message can overtake the news that the connection is established, and then waits for it.
    pub(crate) fn waiting_events(&self) -> EventCount {
        let is_connected = self.peer != Peer::NotConnected;
        EventCount {
            outcomes: self.operations.outcomes_for_callback,
            messages: if is_connected {
                self.receives.unread
            } else {
                0
            },
        }
    }

    /// Whether a new round would have something to deliver, on a connection that works.
    pub(crate) fn has_event(&self) -> bool {
        let EventCount { outcomes, messages } = self.waiting_events();
        let is_due = self.room == RoomWait::Found || self.ahead_of_timer.is_some();
        outcomes > 0 || messages > 0 || is_due
    }

    pub(crate) fn begin_round(&mut self) -> Round {
        let left = self.waiting_events();
        Round {
            left,
            had_ready: false,
            had_timer: false,
            // Without messages the ring is left alone, since it may still be made or replaced.
            buffer: self.receives.spare.take_if(|_| left.messages > 0),
        }
    }

    pub(crate) fn end_round(&mut self, round: Round) {
        if round.buffer.is_some() {
            self.receives.spare = round.buffer;
        }
    }

    /// Outcomes come before messages, since they make the room that answering a message takes.
    pub(crate) fn next_event<'a>(&mut self, round: &'a mut Round) -> Option<Event<'a>> {
        // What came in time goes before the timer, since it may set the timer again.
        let is_next = |ahead: &mut EventCount| ahead.outcomes + ahead.messages == 0;
        if !round.had_timer && self.ahead_of_timer.take_if(is_next).is_some() {
            round.had_timer = true;
            if self.fault.is_none() {
                return Some(Event::Timer);
            }
        }
        if round.left.outcomes > 0 {
            round.left.outcomes -= 1;
            if let Some(ahead) = &mut self.ahead_of_timer {
                ahead.outcomes = ahead.outcomes.saturating_sub(1);
            }
            let (number, outcome) = self.vacating(Operations::collect_for_callback)?;
            return Some(Event::Done(number, outcome));
        }
        if !round.had_ready && self.room == RoomWait::Found {
            (round.had_ready, self.room) = (true, RoomWait::NotWanted);
            if self.fault.is_none() {
                return Some(Event::Ready);
            }
        }
        if round.left.messages == 0 || self.has_hung_up {
            return None;
        }
        round.left.messages -= 1;
        if let Some(ahead) = &mut self.ahead_of_timer {
            ahead.messages = ahead.messages.saturating_sub(1);
        }
        let buffer = round.buffer.as_mut()?;
        mem::swap(buffer, self.receives.oldest()?);
        // This comes before the callback, whose answer may let the peer send again at once.
        // SAFETY: The oldest message was just taken.
        unsafe { self.repost_receive() };
        buffer.open().map(Event::Received)
    }
}
