// SPDX-License-Identifier: GPL-2.0

//! Executes send queues, in order and one whole WR at a time.

use kernel::prelude::*;

use super::{
    copy::{End, Failure, Outcome},
    cq::{Extra, Queue, Success},
    keys::{self, LOCAL_READ, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE},
    qp::{Entry, Sequence},
    receive::Receive,
    request::{total_length, Operation, Remote, Request, Sge},
    State,
};
use crate::{bindings, bus::Bus, Fault, Rule, Timing};

/// The WR that is executing.
#[derive(Clone, Copy)]
struct Job<'a> {
    bus: &'a Bus,
    qp: u32,
    pd: usize,
    sequence: Sequence,
    sges: &'a [Sge],
    length: u32,
    /// Whether its payload is in `State::message`, and not behind SGEs.
    inline: bool,
}

impl Job<'_> {
    fn local(&self, access: u32) -> End<'_> {
        End {
            sges: self.sges,
            pd: self.pd,
            access,
            status: bindings::IB_WC_LOC_PROT_ERR,
        }
    }

    fn range(&self, remote: Remote) -> [Sge; 1] {
        [Sge {
            address: remote.address,
            length: self.length,
            key: remote.key,
        }]
    }
}

/// The QP at the other end.
struct Peer {
    qp: u32,
    pd: usize,
    serves_reads: bool,
}

impl Peer {
    fn end<'a>(&self, sges: &'a [Sge], access: u32) -> End<'a> {
        End {
            sges,
            pd: self.pd,
            access,
            status: bindings::IB_WC_REM_ACCESS_ERR,
        }
    }
}

impl State {
    pub(crate) fn run_all(&mut self, bus: &Bus) {
        let mut cursor = None;
        while let Some(qp) = self.qps.next(cursor) {
            self.run(bus, qp);
            cursor = Some(qp);
        }
    }

    pub(super) fn run(&mut self, bus: &Bus, qp: u32) {
        // A pause is of the consumers' work, and leaves their connections manageable.
        let pauses = self.timing == Timing::Paused && self.port.gsi != Some(qp);
        while !pauses && self.step(bus, qp).is_some() {}
    }

    /// Executes and completes the next WR, if there is one.
    fn step(&mut self, bus: &Bus, number: u32) -> Option<()> {
        let operation = self.qps.get(number)?.send.peek()?.operation;
        let is_read = matches!(operation, Operation::Read { .. });
        if (is_read && self.timing == Timing::ReadsPaused) || self.retries_later(number, &operation)
        {
            return None;
        }
        let qp = self.qps.get(number)?;
        let (entry, sges) = qp.send.pop()?;
        let inline = entry.request.inline;
        qp.take_inline(&mut self.message[..inline as usize]);
        if entry.request.fenced {
            qp.fence = entry.sequence;
        }
        let signalled = entry.request.signalled || qp.attributes.signals_all;
        let peer = qp.peer;
        let job = Job {
            bus,
            qp: number,
            pd: qp.attributes.pd,
            sequence: entry.sequence,
            sges: &sges,
            // Posting checked that it fits.
            length: total_length(&sges) as u32 + inline,
            inline: inline > 0,
        };
        self.keys.release(&operation);

        if let Err(failure) = self.execute(job, &operation) {
            self.report(number, peer, &entry, failure);
            return None;
        }
        if operation.needs_peer() {
            self.counts.sges += sges.len() as u64;
            self.counts.bytes += u64::from(job.length);
        }
        let success = Ok(Success {
            opcode: operation.completion_opcode(),
            length: job.length,
            extra: Extra::None,
        });
        if signalled && self.complete(number, Queue::Send, &entry, success).is_err() {
            self.raise(number, bindings::IB_EVENT_QP_FATAL);
            self.fail(number);
        }
        Some(())
    }

    fn report(&mut self, qp: u32, peer: Option<u32>, entry: &Entry<Request>, failure: Failure) {
        if let Some(rule) = failure.rule {
            self.record(rule);
        }
        // The QP fails whether or not the CQ has room.
        let _ = self.complete(qp, Queue::Send, entry, Err(failure.status));
        let peer = peer.filter(|_| failure.is_remote());
        // A responder learns of the fault from its receive, if the request took one.
        if let Some(peer) = peer.filter(|_| !entry.request.operation.takes_receive()) {
            match failure.status {
                bindings::IB_WC_REM_ACCESS_ERR => {
                    self.raise(peer, bindings::IB_EVENT_QP_ACCESS_ERR)
                }
                _ => self.raise(peer, bindings::IB_EVENT_QP_REQ_ERR),
            }
        }
        self.fail(qp);
        if let Some(peer) = peer {
            self.fail(peer);
        }
    }

    fn execute(&mut self, job: Job<'_>, operation: &Operation) -> Outcome {
        if self.port.gsi != Some(job.qp) {
            self.risk(Fault::Execution)
                .map_err(|_| Failure::blameless(bindings::IB_WC_GENERAL_ERR))?;
        }
        match *operation {
            Operation::Send(extra) => self.send(job, extra),
            Operation::Datagram(to) => self.send_datagram(job.bus, job.qp, job.sges, &to),
            Operation::Write { to, immediate } => self.write(job, to, immediate),
            Operation::Read { from, invalidate } => self.read(job, from, invalidate),
            Operation::Register(registration) => {
                let registered = self.keys.register(&registration, job.pd);
                registered.map_err(|rule| Failure::new(bindings::IB_WC_MW_BIND_ERR, rule))?;
                self.counts.registrations += 1;
                Ok(())
            }
            Operation::Invalidate(key) => {
                let invalidated = self.invalidate(job, key);
                invalidated.map_err(|rule| Failure::new(bindings::IB_WC_MW_BIND_ERR, rule))
            }
        }
    }

    fn peer(&mut self, number: u32) -> Outcome<Peer> {
        let mut find = || {
            let qp = self.qps.get(number)?;
            let (peer_number, initiates_reads) = (qp.peer?, qp.initiator_depth > 0);
            let peer = self.qps.get(peer_number)?;
            if !self.port.is_up || !peer.is_connected_to(number) {
                return None;
            }
            let found = Peer {
                qp: peer_number,
                pd: peer.attributes.pd,
                serves_reads: initiates_reads && peer.responder_resources > 0,
            };
            let is_first = !core::mem::replace(&mut peer.was_reached, true);
            if is_first && peer.state == bindings::IB_QPS_RTR {
                self.raise(peer_number, bindings::IB_EVENT_COMM_EST);
            }
            Some(found)
        };
        find().ok_or(Failure::blameless(bindings::IB_WC_RETRY_EXC_ERR))
    }

    fn write(&mut self, job: Job<'_>, to: Remote, immediate: Option<u32>) -> Outcome {
        let peer = self.peer(job.qp)?;
        let range = job.range(to);
        let to = peer.end(&range, REMOTE_WRITE);
        if let Some(immediate) = immediate {
            self.check(&job.local(LOCAL_READ))?;
            let success = Success {
                opcode: bindings::IB_WC_RECV_RDMA_WITH_IMM,
                length: job.length,
                extra: Extra::Immediate(immediate),
            };
            self.receive(&peer, success, |state, _| state.carry(job, &to))?;
        } else {
            self.carry(job, &to)?;
        }
        self.counts.writes += 1;
        Ok(())
    }

    fn read(&mut self, job: Job<'_>, from: Remote, invalidate: Option<u32>) -> Outcome {
        let peer = self.peer(job.qp)?;
        if !peer.serves_reads {
            return Err(Failure::new(
                bindings::IB_WC_REM_INV_REQ_ERR,
                Rule::ReadDepth,
            ));
        }
        let local = |rule| Failure::new(bindings::IB_WC_LOC_PROT_ERR, rule);
        let sink = job.sges.first().map(|sge| sge.key);
        if invalidate.is_some() && invalidate != sink {
            self.counts.stale_invalidate_rkeys += 1;
            if self.profile.checks_invalidate_rkey || sink.is_none() {
                return Err(local(Rule::ReadInvalidateKey));
            }
        }

        // An iWARP READ response arrives as a write by the peer.
        let access = match self.profile.is_iwarp() {
            true => LOCAL_WRITE | REMOTE_WRITE,
            false => LOCAL_WRITE,
        };
        let range = job.range(from);
        self.transfer(job.bus, &peer.end(&range, REMOTE_READ), &job.local(access))?;

        if let Some(key) = sink.filter(|_| invalidate.is_some()) {
            self.keys.invalidate(key, job.pd).map_err(local)?;
            self.counts.read_invalidations += 1;
        } else if self.profile.is_iwarp() {
            for sge in job.sges {
                self.keys.note_read(sge.key, job.qp, job.sequence);
            }
        }
        self.counts.reads += 1;
        Ok(())
    }

    fn invalidate(&mut self, job: Job<'_>, key: u32) -> Result<(), Rule> {
        if let (Some(read), Some(qp)) = (self.keys.last_read(key, job.qp), self.qps.get(job.qp)) {
            if qp.send.retired < read && qp.fence <= read {
                return Err(Rule::UnfencedInvalidate);
            }
        }
        self.keys.invalidate(key, job.pd)?;
        self.note_local_invalidation(job.bus, keys::handle(key));
        self.counts.local_invalidations += 1;
        Ok(())
    }

    fn send(&mut self, job: Job<'_>, extra: Extra) -> Outcome {
        let peer = self.peer(job.qp)?;
        // A message that the sender cannot read never takes a receive.
        self.check(&job.local(LOCAL_READ))?;
        let success = Success {
            opcode: bindings::IB_WC_RECV,
            length: job.length,
            extra,
        };
        self.receive(&peer, success, |state, receive| {
            state.deliver(job, &peer, receive, extra)
        })?;
        self.counts.sends += 1;
        Ok(())
    }

    /// Takes one of the peer's receives, and completes it with what `deliver` achieved.
    fn receive(
        &mut self,
        peer: &Peer,
        success: Success,
        deliver: impl FnOnce(&mut Self, &Receive) -> Outcome,
    ) -> Outcome {
        let lack = Failure::new(bindings::IB_WC_RNR_RETRY_EXC_ERR, Rule::NoReceive);
        let receive = self.take_receive(peer.qp).ok_or(lack)?;
        let delivered = deliver(self, &receive);
        let outcome = match delivered {
            Ok(()) => Ok(success),
            Err(failure) if !failure.is_remote() => Err(bindings::IB_WC_REM_ABORT_ERR),
            Err(failure) if failure.rule == Some(Rule::ReceiveLength) => {
                Err(bindings::IB_WC_LOC_LEN_ERR)
            }
            Err(_) if success.opcode != bindings::IB_WC_RECV => Err(bindings::IB_WC_LOC_ACCESS_ERR),
            Err(_) => Err(bindings::IB_WC_LOC_PROT_ERR),
        };
        let completed = self.complete(peer.qp, Queue::Receive, &receive.entry, outcome);
        delivered?;
        completed.map_err(|_| Failure::blameless(bindings::IB_WC_REM_OP_ERR))
    }

    fn deliver(&mut self, job: Job<'_>, peer: &Peer, to: &Receive, extra: Extra) -> Outcome {
        if u64::from(job.length) > total_length(&to.sges) {
            let status = bindings::IB_WC_REM_INV_REQ_ERR;
            return Err(Failure::new(status, Rule::ReceiveLength));
        }
        let to = End {
            sges: &to.sges,
            pd: to.pd,
            access: LOCAL_WRITE,
            status: bindings::IB_WC_REM_OP_ERR,
        };
        self.carry(job, &to)?;
        if let Extra::Invalidated(key) = extra {
            let invalidated = self.keys.invalidate(key, peer.pd);
            invalidated.map_err(|rule| Failure::new(bindings::IB_WC_REM_ACCESS_ERR, rule))?;
            self.counts.remote_invalidations += 1;
        }
        Ok(())
    }

    /// Copies the payload of a SEND or a WRITE.
    fn carry(&mut self, job: Job<'_>, to: &End<'_>) -> Outcome {
        match job.inline {
            true => self.scatter(job.bus, job.length as usize, to),
            false => self.transfer(job.bus, &job.local(LOCAL_READ), to),
        }
    }
}
