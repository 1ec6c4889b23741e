// SPDX-License-Identifier: GPL-2.0

//! A queue pair and its two work queues.

use kernel::prelude::*;

use super::{
    events::Pending,
    request::{Request, Sge, SgeList},
    retry::{Retries, Stall},
    ring::Ring,
};
use crate::{bindings, verbs::QpPointer};

/// A WR's place in its queue, counted from 1.
pub(super) type Sequence = u64;

#[derive(Clone, Copy)]
pub(super) struct Entry<T> {
    pub(super) id: u64,
    pub(super) sequence: Sequence,
    pub(super) request: T,
    sges: usize,
}

/// A WR holds its slot until the consumer has polled its completion, or that of a later WR.
pub(crate) struct WorkQueue<T> {
    pub(crate) depth: u32,
    pub(crate) max_sges: u32,
    waiting: Ring<Entry<T>>,
    sges: Ring<Sge>,
    posted: Sequence,
    pub(super) retired: Sequence,
}

impl<T: Copy> WorkQueue<T> {
    pub(crate) fn new(depth: u32, max_sges: u32) -> Result<Self> {
        Ok(Self {
            depth,
            max_sges,
            waiting: Ring::new(depth as usize)?,
            sges: Ring::new((depth as usize).saturating_mul(max_sges as usize))?,
            posted: 0,
            retired: 0,
        })
    }

    pub(super) fn is_full(&self) -> bool {
        self.posted - self.retired >= u64::from(self.depth)
    }

    /// Needs a queue that is not full, and at most `max_sges` SGEs.
    pub(super) fn push(&mut self, id: u64, request: T, sges: &[Sge]) -> Result {
        self.posted += 1;
        self.waiting.push(Entry {
            id,
            sequence: self.posted,
            request,
            sges: sges.len(),
        })?;
        sges.iter().try_for_each(|sge| self.sges.push(*sge))
    }

    pub(super) fn peek(&self) -> Option<&T> {
        self.waiting.iter().next().map(|entry| &entry.request)
    }

    pub(super) fn pop(&mut self) -> Option<(Entry<T>, SgeList)> {
        let entry = self.waiting.pop()?;
        let sges = (0..entry.sges).filter_map(|_| self.sges.pop()).collect();
        Some((entry, sges))
    }

    pub(super) fn waiting_keys(&self) -> impl Iterator<Item = u32> + '_ {
        self.sges.iter().map(|sge| sge.key)
    }
}

/// What a QP is created with.
#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub(crate) pd: usize,
    pub(crate) signals_all: bool,
    pub(crate) integrity: bool,
    pub(crate) is_gsi: bool,
    pub(crate) send_cq: u32,
    pub(crate) receive_cq: u32,
    pub(crate) srq: Option<u32>,
    pub(crate) max_inline_data: u32,
}

pub(crate) struct Qp {
    pub(crate) ib: QpPointer,
    pub(crate) attributes: Attributes,
    pub(crate) state: bindings::ib_qp_state,
    pub(crate) send: WorkQueue<Request>,
    pub(crate) receive: WorkQueue<()>,
    pub(crate) peer: Option<u32>,
    pub(crate) initiator_depth: u32,
    pub(crate) responder_resources: u32,
    pub(crate) retries: Retries,
    /// Those that the iWARP CM holds, and an event while it is reported.
    pub(crate) references: u32,
    /// The inline data of the waiting WRs.
    pub(super) inline: Ring<u8>,
    pub(super) stall: Option<Stall>,
    pub(super) events: Pending,
    /// Whether a request of the peer's has arrived.
    pub(super) was_reached: bool,
    /// The last fenced WR that executed.
    pub(super) fence: Sequence,
}

impl Qp {
    pub(crate) fn new(
        ib: QpPointer,
        attributes: Attributes,
        send: WorkQueue<Request>,
        receive: WorkQueue<()>,
    ) -> Result<Self> {
        let inline = (send.depth as usize).saturating_mul(attributes.max_inline_data as usize);
        Ok(Self {
            ib,
            attributes,
            state: bindings::IB_QPS_RESET,
            send,
            receive,
            peer: None,
            initiator_depth: 0,
            responder_resources: 0,
            retries: Retries::default(),
            references: 0,
            inline: Ring::new(inline)?,
            stall: None,
            events: Pending::default(),
            was_reached: false,
            fence: 0,
        })
    }

    pub(super) fn take_inline(&mut self, bytes: &mut [u8]) {
        bytes.fill_with(|| self.inline.pop().unwrap_or(0));
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.state == bindings::IB_QPS_ERR
    }

    pub(crate) fn is_connected_to(&self, peer: u32) -> bool {
        matches!(self.state, bindings::IB_QPS_RTR | bindings::IB_QPS_RTS) && self.peer == Some(peer)
    }
}
