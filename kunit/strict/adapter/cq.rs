// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use kernel::prelude::*;

use super::{
    qp::{Entry, Sequence},
    ring::Ring,
    State,
};
use crate::{
    bindings,
    verbs::{CqPointer, QpPointer},
    Rule,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    Send,
    Receive,
}

/// What came with a message, beside its payload.
#[derive(Clone, Copy)]
pub(crate) enum Extra {
    None,
    Invalidated(u32),
    Immediate(u32),
    /// A datagram's IP header, which is at the start of the receive.
    Header {
        ipv4: bool,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Success {
    pub(crate) opcode: bindings::ib_wc_opcode,
    pub(crate) length: u32,
    pub(crate) extra: Extra,
}

#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) outcome: Result<Success, bindings::ib_wc_status>,
    qp: u32,
    queue: Queue,
    sequence: Sequence,
}

pub(crate) struct Cq {
    ib: CqPointer,
    completions: Ring<Completion>,
    armed: bool,
    /// How often it was armed, which ib_core does after running the handlers.
    armings: u64,
}

impl Cq {
    pub(crate) fn new(ib: CqPointer, size: u32) -> Result<Self> {
        Ok(Self {
            ib,
            completions: Ring::new(size as usize)?,
            armed: false,
            armings: 0,
        })
    }

    fn notify(&mut self) {
        if self.armed && !self.completions.is_empty() {
            self.armed = false;
            self.ib.interrupt();
        }
    }

    /// Drops a QP's completions, and tells how many were of receives.
    pub(super) fn forget(&mut self, qp: u32) -> u64 {
        let is_lost = |it: &&Completion| it.qp == qp && it.queue == Queue::Receive;
        let receives = self.completions.iter().filter(is_lost).count();
        self.completions.retain(|completion| completion.qp != qp);
        receives as u64
    }

    /// `None` while the consumer has an interrupt to handle.
    pub(crate) fn armings(&self) -> Option<u64> {
        self.armed.then_some(self.armings)
    }
}

impl State {
    /// Fails if the CQ overran, which loses the completion.
    pub(super) fn complete<T>(
        &mut self,
        qp: u32,
        queue: Queue,
        entry: &Entry<T>,
        outcome: Result<Success, bindings::ib_wc_status>,
    ) -> Result {
        let owner = self.qps.get(qp).ok_or(ENOENT)?;
        let cq = match queue {
            Queue::Send => owner.attributes.send_cq,
            Queue::Receive => owner.attributes.receive_cq,
        };
        let cq = self.cqs.get(cq).ok_or(ENOENT)?;
        let pushed = cq.completions.push(Completion {
            id: entry.id,
            outcome,
            qp,
            queue,
            sequence: entry.sequence,
        });
        if !self.holds_completions {
            cq.notify();
        }
        pushed.inspect_err(|_| self.record(Rule::CqOverrun))
    }

    /// Takes a completion, which frees the slots of its WR and of all before it.
    pub(crate) fn poll(&mut self, cq: u32) -> Option<(Completion, QpPointer)> {
        if self.holds_completions {
            return None;
        }
        let completion = self.cqs.get(cq)?.completions.pop()?;
        let qp = self.qps.get(completion.qp)?;
        let ib = qp.ib;
        match completion.queue {
            Queue::Send => qp.send.retired = completion.sequence,
            Queue::Receive => self.retire_receives(completion.qp, 1),
        }
        Some((completion, ib))
    }

    /// Whether the caller is a completion handler on ib_core's workqueue.
    pub(crate) fn is_called_by_cq_worker(&self) -> bool {
        self.cqs.iter().any(|cq| cq.ib.is_polled_by_caller())
    }

    /// Asks for an interrupt at the next completion. Tells whether some are already there.
    pub(crate) fn arm(&mut self, cq: u32) -> bool {
        self.cqs.get(cq).is_some_and(|cq| {
            cq.armed = true;
            cq.armings += 1;
            !self.holds_completions && !cq.completions.is_empty()
        })
    }

    pub(crate) fn hold_completions(&mut self, hold: bool) {
        self.holds_completions = hold;
        if !hold {
            self.cqs.iter_mut().for_each(Cq::notify);
        }
    }
}
