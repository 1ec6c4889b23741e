// SPDX-License-Identifier: GPL-2.0

//! Posting sends, QP states and flushing.

use kernel::prelude::*;

use super::{
    cq::{Extra, Queue},
    events::Pending,
    keys::{self, Region},
    port::MTU,
    qp::Qp,
    request::{total_length, Operation, Request, Sge},
    State,
};
use crate::{
    bindings::{self, IB_QPS_ERR, IB_QPS_INIT, IB_QPS_RESET, IB_QPS_RTR, IB_QPS_RTS, IB_QPS_SQD},
    bus::Bus,
    Fault, Profile, Rule, Timing,
};

fn check_send(profile: &Profile, qp: &Qp, operation: &Operation, sges: &[Sge]) -> Result<(), Rule> {
    if !matches!(qp.state, IB_QPS_RTS | IB_QPS_ERR) {
        return Err(Rule::QpState);
    }
    let extensions = profile.has_fast_registration();
    let (supported, max_sges) = match operation {
        Operation::Datagram(to) if to.path.pd != qp.attributes.pd => return Err(Rule::Domain),
        Operation::Datagram(_) if total_length(sges) > MTU as u64 => return Err(Rule::MessageSize),
        Operation::Datagram(_) => (true, u32::MAX),
        _ if qp.attributes.is_gsi => (false, 0),
        Operation::Send(Extra::Invalidated(_)) => (extensions, u32::MAX),
        // iWARP has no immediate data.
        Operation::Send(Extra::Immediate(_))
        | Operation::Write {
            immediate: Some(_), ..
        } => (!profile.is_iwarp(), u32::MAX),
        Operation::Send(_) | Operation::Write { .. } => (true, u32::MAX),
        Operation::Read { invalidate, .. } => match invalidate {
            None => (true, profile.max_sge_rd),
            Some(_) => (extensions && profile.is_iwarp(), profile.max_sge_rd.min(1)),
        },
        Operation::Register(registration) => {
            let allowed = registration.signature.is_none() || qp.attributes.integrity;
            (extensions && allowed, 0)
        }
        Operation::Invalidate(_) => (extensions, 0),
    };
    if !supported {
        Err(Rule::Opcode)
    } else if sges.len() > max_sges.min(qp.send.max_sges) as usize {
        Err(Rule::SgeCount)
    } else if total_length(sges) > profile.max_message.into() {
        Err(Rule::MessageSize)
    } else if qp.send.is_full() {
        Err(Rule::SendQueueFull)
    } else {
        Ok(())
    }
}

impl State {
    /// Where a post is to put the `length` bytes of a WR with `IB_SEND_INLINE`.
    pub(crate) fn room_for_inline(
        &mut self,
        qp: u32,
        operation: &Operation,
        length: u64,
    ) -> Result<&mut [u8], Rule> {
        let limit = self
            .qps
            .get(qp)
            .map_or(0, |qp| qp.attributes.max_inline_data);
        if limit == 0 || !matches!(operation, Operation::Send(_) | Operation::Write { .. }) {
            return Err(Rule::Opcode);
        }
        let room = self.message.get_mut(..length as usize);
        room.filter(|_| length <= limit.into())
            .ok_or(Rule::InlineLength)
    }

    /// Queues one WR. [`Self::ring_doorbell`] must follow.
    pub(crate) fn post_send(&mut self, qp: u32, id: u64, request: Request, sges: &[Sge]) -> Result {
        if self.port.gsi != Some(qp) {
            self.risk(Fault::Post)?;
        }
        if let Operation::Invalidate(_) = request.operation {
            self.risk(Fault::LocalInvalidation).map_err(|_| EINVAL)?;
        }
        let qp = self.qps.get(qp).ok_or(EINVAL)?;
        if let Err(rule) = check_send(&self.profile, qp, &request.operation, sges) {
            return Err(self.refuse(rule));
        }
        if let Operation::Register(registration) = &request.operation {
            if let Err(rule) = self.keys.hand_over(registration.mr, &self.profile) {
                return Err(self.refuse(rule));
            }
        }
        let inline = &self.message[..request.inline as usize];
        inline.iter().try_for_each(|&byte| qp.inline.push(byte))?;
        qp.send
            .push(id, request, if inline.is_empty() { sges } else { &[] })?;
        self.keys.hold(&request.operation);
        Ok(())
    }

    pub(crate) fn ring_doorbell(&mut self, bus: &Bus, qp: u32) {
        if self.qps.get(qp).is_some_and(|qp| qp.has_failed()) {
            self.flush(qp);
        } else if matches!(self.timing, Timing::Deferred | Timing::ReadsPaused) {
            self.wakes.run = true;
        } else {
            self.run(bus, qp);
        }
    }

    pub(crate) fn move_qp(&mut self, bus: &Bus, number: u32, to: bindings::ib_qp_state) -> Result {
        let qp = self.qps.get(number).ok_or(EINVAL)?;
        match (qp.state, to) {
            (IB_QPS_RESET | IB_QPS_INIT, IB_QPS_INIT)
            | (IB_QPS_INIT, IB_QPS_RTR)
            | (IB_QPS_RTR | IB_QPS_RTS, IB_QPS_RTS) => qp.state = to,
            (_, IB_QPS_ERR) => self.fail(number),
            // This is how the iWARP CM asks for an orderly close.
            (_, IB_QPS_SQD) if self.profile.is_iwarp() => {
                self.run(bus, number);
                self.fail(number);
            }
            // The IB CM cannot know that a QP failed while it was being connected.
            (IB_QPS_ERR, _) => return Err(EINVAL),
            _ => return Err(self.refuse(Rule::QpState)),
        }
        Ok(())
    }

    /// Moves a QP to the error state. On iWARP, the stream ends and takes the peer with it.
    pub(crate) fn fail(&mut self, number: u32) {
        let peer = self.qps.get(number).and_then(|qp| qp.peer);
        self.flush(number);
        if self.profile.is_iwarp() {
            self.wakes.run = true;
            let connected = |qp: &mut Qp| qp.is_connected_to(number);
            if let Some(peer) = peer.filter(|&peer| self.qps.get(peer).is_some_and(connected)) {
                self.flush(peer);
            }
        }
    }

    /// Fails all but the GSI QP.
    pub(crate) fn fail_all(&mut self) {
        let mut cursor = None;
        while let Some(qp) = self.qps.next(cursor) {
            if self.port.gsi != Some(qp) {
                self.fail(qp);
            }
            cursor = Some(qp);
        }
    }

    /// Fails each connected QP as a fault of the adapter would, with an event.
    pub(crate) fn fail_connections(&mut self) {
        let mut cursor = None;
        while let Some(number) = self.qps.next(cursor) {
            let is_connected = |qp: &mut Qp| qp.state == IB_QPS_RTS && qp.peer.is_some();
            if self.qps.get(number).is_some_and(is_connected) {
                self.raise(number, bindings::IB_EVENT_QP_FATAL);
                self.flush(number);
            }
            cursor = Some(number);
        }
        self.wakes.run = true;
    }

    /// Every waiting WR completes, signalled or not. An overrun has nothing left to break.
    /// An SRQ keeps its receives.
    pub(super) fn flush(&mut self, number: u32) {
        let flushed = Err(bindings::IB_WC_WR_FLUSH_ERR);
        if let Some(qp) = self.qps.get(number) {
            qp.inline.clear();
            let had_failed = core::mem::replace(&mut qp.state, IB_QPS_ERR) == IB_QPS_ERR;
            if !had_failed && qp.attributes.srq.is_some() {
                self.raise(number, bindings::IB_EVENT_QP_LAST_WQE_REACHED);
            }
        }
        while let Some((entry, _)) = self.qps.get(number).and_then(|qp| qp.send.pop()) {
            self.keys.release(&entry.request.operation);
            self.counts.flushed += 1;
            let _ = self.complete(number, Queue::Send, &entry, flushed);
        }
        while let Some((entry, _)) = self.qps.get(number).and_then(|qp| qp.receive.pop()) {
            self.counts.flushed += 1;
            let _ = self.complete(number, Queue::Receive, &entry, flushed);
        }
    }

    /// Ends a QP's work without completions, as destroying it does.
    pub(crate) fn abandon(&mut self, number: u32) {
        if let Some(qp) = self.qps.get(number) {
            while let Some((entry, _)) = qp.send.pop() {
                self.keys.release(&entry.request.operation);
            }
            while qp.receive.pop().is_some() {}
        }
        self.fail(number);
        let lost = self.cqs.iter_mut().map(|cq| cq.forget(number)).sum();
        self.retire_receives(number, lost);
        self.port.gsi.take_if(|gsi| *gsi == number);
        if let Some(qp) = self.qps.get(number) {
            qp.events = Pending::default();
            if lost > 0 && qp.attributes.srq.is_some() {
                self.record(Rule::SrqReceiveLost);
            }
        }
    }

    pub(crate) fn free_mr(&mut self, mr: u32) -> Result<KBox<Region>> {
        let mut queued_keys = self.qps.iter().flat_map(|qp| qp.send.waiting_keys());
        let named = queued_keys.any(|key| keys::handle(key) == mr);
        drop(queued_keys);
        if named || self.keys.is_held(mr) {
            return Err(self.refuse(Rule::MrBusy));
        }
        self.keys.regions.remove(mr).ok_or(EINVAL)
    }
}
