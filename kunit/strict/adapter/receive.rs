// SPDX-License-Identifier: GPL-2.0

//! Receives, on a QP's own queue or on a shared one.

use kernel::prelude::*;

use super::{
    qp::{Entry, WorkQueue},
    request::{Sge, SgeList},
    State,
};
use crate::{bindings::IB_QPS_RESET, Rule};

/// A receive holds its slot until its completion has been polled, on whichever CQ.
pub(crate) struct Srq {
    pub(crate) pd: usize,
    pub(crate) queue: WorkQueue<()>,
}

/// A receive that a message has taken.
pub(super) struct Receive {
    pub(super) entry: Entry<()>,
    pub(super) sges: SgeList,
    /// The PD of its keys, which with an SRQ need not be the QP's.
    pub(super) pd: usize,
}

fn push(queue: &mut WorkQueue<()>, id: u64, sges: &[Sge]) -> Result<(), Rule> {
    if sges.len() > queue.max_sges as usize {
        return Err(Rule::SgeCount);
    } else if queue.is_full() {
        return Err(Rule::ReceiveQueueFull);
    }
    queue.push(id, (), sges).map_err(|_| Rule::ReceiveQueueFull)
}

impl State {
    pub(crate) fn post_receive(&mut self, number: u32, id: u64, sges: &[Sge]) -> Result {
        let qp = self.qps.get(number).ok_or(EINVAL)?;
        let pushed = match qp.attributes.srq {
            Some(_) => Err(Rule::ReceiveBesideSrq),
            None if qp.state == IB_QPS_RESET => Err(Rule::QpState),
            None => push(&mut qp.receive, id, sges),
        };
        if qp.has_failed() {
            self.flush(number);
        }
        pushed.map_err(|rule| self.refuse(rule))
    }

    pub(crate) fn post_shared_receive(&mut self, srq: u32, id: u64, sges: &[Sge]) -> Result {
        let pushed = push(&mut self.srqs.get(srq).ok_or(EINVAL)?.queue, id, sges);
        pushed.map_err(|rule| self.refuse(rule))
    }

    fn receive_queue(&mut self, qp: u32) -> Option<(&mut WorkQueue<()>, usize)> {
        let qp = self.qps.get(qp)?;
        match qp.attributes.srq {
            None => Some((&mut qp.receive, qp.attributes.pd)),
            Some(srq) => self.srqs.get(srq).map(|srq| (&mut srq.queue, srq.pd)),
        }
    }

    pub(super) fn has_receive(&mut self, qp: u32) -> bool {
        self.receive_queue(qp)
            .is_some_and(|(queue, _)| queue.peek().is_some())
    }

    pub(super) fn take_receive(&mut self, qp: u32) -> Option<Receive> {
        let (queue, pd) = self.receive_queue(qp)?;
        let (entry, sges) = queue.pop()?;
        Some(Receive { entry, sges, pd })
    }

    /// Frees the slots of receives whose completions have left a CQ.
    pub(super) fn retire_receives(&mut self, qp: u32, count: u64) {
        if let Some((queue, _)) = self.receive_queue(qp) {
            queue.retired += count;
        }
    }
}
