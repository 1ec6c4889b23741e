// SPDX-License-Identifier: GPL-2.0

//! The asynchronous events of QPs. As with mlx5, their handlers run on a workqueue.

use super::State;
use crate::{bindings, verbs::QpPointer};

/// The events that a QP's consumer has yet to hear of.
#[derive(Default)]
pub(super) struct Pending(u32);

impl Pending {
    /// The lowest first, which puts the cause of a failure before its last WQE.
    fn take(&mut self) -> Option<bindings::ib_event_type> {
        let event = (self.0 != 0).then(|| self.0.trailing_zeros())?;
        self.0 &= !(1 << event);
        Some(event)
    }
}

/// An event whose QP is not destroyed before [`State::end_event`].
pub(super) struct Event {
    qp: u32,
    ib: QpPointer,
    kind: bindings::ib_event_type,
}

impl Event {
    pub(super) fn report(&self) {
        // SAFETY: The event holds one of the references that `destroy_qp` waits for.
        unsafe { self.ib.report(self.kind) }
    }
}

impl State {
    pub(super) fn raise(&mut self, qp: u32, event: bindings::ib_event_type) {
        if let Some(qp) = self.qps.get(qp) {
            qp.events.0 |= 1 << event;
            self.wakes.events = true;
        }
    }

    pub(super) fn begin_event(&mut self) -> Option<Event> {
        let mut cursor = None;
        loop {
            let number = self.qps.next(cursor)?;
            let qp = self.qps.get(number)?;
            if let Some(kind) = qp.events.take() {
                qp.references += 1;
                self.counts.events += 1;
                return Some(Event {
                    qp: number,
                    ib: qp.ib,
                    kind,
                });
            }
            cursor = Some(number);
        }
    }

    pub(super) fn end_event(&mut self, event: Event) {
        if let Some(qp) = self.qps.get(event.qp) {
            qp.references -= 1;
        }
    }
}
