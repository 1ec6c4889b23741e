// SPDX-License-Identifier: GPL-2.0

//! RPC-over-RDMA: calls in flight within the server's credits, sent again after a lost connection.
//!
//! A signal (`EINTR`) leaves every call as it was. Any other error discards them all.

use crate::{
    link::{Call, Extent, Link, Settings, Stage},
    patience::Patience,
    wire::{
        self, nfs, rpc,
        rpcrdma::{self, Chunk},
        xdr::{Decoder, Encoder},
    },
    Memory, Plan,
};
use core::mem;
use kernel::time::{delay::fsleep, Delta};
use rdma_rw_rs::{conn::Buffer, prelude::*};

/// Before a new connection, and before a call that the server has put off is made again.
const PAUSE: Delta = Delta::from_millis(200);
/// The replies after which the window grows by one.
const WINDOW_STEP: u32 = 256;
/// How long a new connection has for its first reply; it doubles whenever that was too short.
///
/// siw overlooks a message that arrives while it is still accepting, until another follows. The
/// one credit allows no other, so only a new connection helps.
const FIRST_REPLY: Delta = Delta::from_secs(2);

/// Totals over all connections.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Statistics {
    connections: u64,
    calls: u64,
    most_in_flight: u64,
    most_mrs: u64,
    registered: u64,
    invalidated_locally: u64,
    invalidated_by_server: u64,
}

impl Statistics {
    fn add(&mut self, link: &Link) {
        let usage = link.connection.usage();
        self.most_mrs = self.most_mrs.max(usage.registration_mrs.into());
        self.registered += usage.registered;
        self.invalidated_locally += usage.invalidated_locally;
        self.invalidated_by_server += usage.invalidated_by_peer;
    }
}

pub(crate) struct Reply {
    xid: u32,
    message: KVec<u8>,
    pub(crate) extent: Extent,
    /// The call's buffer, which the server can no longer reach.
    pub(crate) buffer: Buffer,
    /// The bytes that the server says it wrote to a Write chunk.
    pub(crate) placed: usize,
}

impl Reply {
    /// The results of the procedure, if it succeeded.
    pub(crate) fn results(&self) -> wire::Result<Decoder<'_>> {
        results(&self.message, self.xid)
    }
}

fn results(message: &[u8], xid: u32) -> wire::Result<Decoder<'_>> {
    nfs::check_status(rpc::results(message, xid)?)
}

fn pause() -> Result {
    fsleep(PAUSE);
    if current!().signal_pending() {
        return Err(EINTR);
    }
    Ok(())
}

pub(crate) struct Transport {
    settings: Settings,
    link: Option<Link>,
    /// That of the first connection.
    plan: Plan,
    /// Oldest first.
    calls: KVec<Call>,
    xid: u32,
    first_reply: Delta,
    /// The most calls with chunks in flight. A server may grant more credits than it has MRs for,
    /// and then closes the connection; so each loss halves this.
    window: u32,
    replies: u32,
    statistics: Statistics,
}

impl Transport {
    pub(crate) fn connect(settings: Settings) -> Result<Self> {
        let link = Link::connect(&settings, settings.timeout)?;
        Ok(Self {
            plan: link.plan,
            window: link.plan.requests,
            replies: 0,
            link: Some(link),
            calls: KVec::new(),
            xid: settings.nonce as u32,
            first_reply: FIRST_REPLY,
            statistics: Statistics {
                connections: 1,
                ..Statistics::default()
            },
            settings,
        })
    }

    pub(crate) fn max_payload(&self) -> usize {
        self.plan.payload()
    }

    /// Changes whenever the server may have restarted.
    pub(crate) fn connections(&self) -> u64 {
        self.statistics.connections
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.calls.len() >= self.plan.requests as usize
    }

    pub(crate) fn statistics(&self) -> Statistics {
        let mut totals = self.statistics;
        if let Some(link) = &self.link {
            totals.add(link);
        }
        totals
    }

    /// Queues a call, and sends it if there is a credit.
    pub(crate) fn submit(
        &mut self,
        handle: &nfs::Handle,
        arguments: nfs::Call<'_>,
        bulk: Option<(Chunk, Buffer)>,
        extent: Extent,
    ) -> Result {
        let header = self.next_header(arguments.program(), arguments.procedure());
        let mut message = KVec::from_elem(0, rpcrdma::DEFAULT_INLINE, GFP_KERNEL_ACCOUNT)?;
        let mut out = Encoder::new(&mut message);
        header.encode(&mut out)?;
        arguments.encode(handle, &mut out)?;
        let len = out.written().len();
        message.truncate(len);

        let (chunk, buffer) = bulk.unzip();
        let call = Call {
            xid: self.xid,
            message,
            chunk,
            memory: Memory::Private(buffer.unwrap_or_default()),
            extent,
            stage: Stage::Queued,
            is_commit: matches!(arguments, nfs::Call::Commit),
        };
        self.calls.push(call, GFP_KERNEL_ACCOUNT)?;
        self.statistics.calls += 1;
        // The call stays queued after a failure, which `next_reply` then meets and deals with.
        let _ = self.send_queued(Delta::ZERO);
        Ok(())
    }

    /// Waits for the reply to the oldest call.
    pub(crate) fn next_reply(&mut self) -> Result<Reply> {
        self.finish_oldest().inspect_err(|&error| {
            if error != EINTR {
                self.calls.clear();
                self.disconnect();
            }
        })
    }

    /// Makes one call and waits for it, ignoring the replies to earlier ones.
    pub(crate) fn call(
        &mut self,
        handle: &nfs::Handle,
        arguments: nfs::Call<'_>,
        bulk: Option<(Chunk, Buffer)>,
    ) -> Result<Reply> {
        while !self.is_idle() {
            self.next_reply()?;
        }
        self.submit(handle, arguments, bulk, Extent::default())?;
        self.next_reply()
    }

    /// Like [`Self::call`], but gives the earlier calls up and does not wait to send this one.
    pub(crate) fn call_urgently(
        &mut self,
        handle: &nfs::Handle,
        arguments: nfs::Call<'_>,
    ) -> Result<Reply> {
        self.calls.retain(|call| call.is_sent());
        self.submit(handle, arguments, None, Extent::default())?;
        while self.calls.len() > 1 {
            self.next_reply()?;
        }
        self.next_reply()
    }

    fn next_header(&mut self, program: u32, procedure: u32) -> rpc::CallHeader {
        self.xid = self.xid.wrapping_add(1);
        rpc::CallHeader {
            xid: self.xid,
            program,
            version: nfs::VERSION,
            procedure,
            credential: self.settings.credential,
        }
    }

    fn finish_oldest(&mut self) -> Result<Reply> {
        let timeout = self.settings.timeout;
        let mut patience = Patience::new(timeout);
        loop {
            let call = self.calls.first_mut().ok_or(EINVAL)?;
            match &mut call.stage {
                Stage::Queued | Stage::Sent => {
                    let left = patience.left(call.is_commit)?;
                    self.advance(&mut patience, left)?;
                }
                Stage::Refused(refusal) => return Err((*refusal).into()),
                Stage::Answered { message, placed } => {
                    let buffer = call.memory.reclaim(timeout)?;
                    if message.is_empty() {
                        message.resize(*placed, 0, GFP_KERNEL_ACCOUNT)?;
                        buffer.copy_to(0, message)?;
                    }
                    if matches!(results(message, call.xid), Err(nfs::JUKEBOX)) {
                        pause()?;
                        // Under its old XID, the server might answer from its reply cache.
                        self.xid = self.xid.wrapping_add(1);
                        Encoder::new(&mut call.message).words(&[self.xid])?;
                        (call.xid, call.stage) = (self.xid, Stage::Queued);
                        patience = Patience::new(timeout);
                        continue;
                    }
                    let reply = Reply {
                        xid: call.xid,
                        message: mem::take(message),
                        extent: call.extent,
                        buffer: mem::take(buffer),
                        placed: *placed,
                    };
                    self.calls.remove(0)?;
                    self.replies = (self.replies + 1) % WINDOW_STEP;
                    self.window = self.window.saturating_add((self.replies == 0).into());
                    return Ok(reply);
                }
            }
        }
    }

    /// Takes one step towards a reply: an exchange with the server, or an attempt to reconnect.
    fn advance(&mut self, patience: &mut Patience, left: Delta) -> Result {
        if self.link.is_none() {
            return self.reconnect(left);
        }
        let mut sent = self.send_queued(left);
        let until_probe = patience.until_probe();
        if until_probe <= Delta::ZERO {
            sent = sent.and_then(|()| self.probe(left));
        }
        let link = self.link.as_mut().ok_or(ENOTCONN)?;
        let on_probation = !link.has_replied && self.first_reply < left;
        let wait = if on_probation {
            self.first_reply
        } else if until_probe > Delta::ZERO {
            until_probe.min(left)
        } else {
            left
        };
        let error = match sent.and_then(|()| link.connection.receive(wait)) {
            Ok(message) => {
                patience.note_answer(link.accept(&message, &mut self.calls)?);
                return Ok(());
            }
            Err(error) => error,
        };
        match (link.connection.error(), error) {
            (Some(EPROTO), _) => return Err(EPROTO),
            (Some(_), _) => {
                patience.note_drop();
                if self.in_flight() > 1 {
                    self.window = self.in_flight() / 2;
                }
            }
            (None, ETIMEDOUT) if on_probation => self.first_reply *= 2,
            (None, ETIMEDOUT | EAGAIN) => return Ok(()),
            (None, _) => return Err(error),
        }
        self.disconnect();
        Ok(())
    }

    fn in_flight(&self) -> u32 {
        self.calls.iter().filter(|call| call.is_sent()).count() as u32
    }

    fn send_queued(&mut self, timeout: Delta) -> Result {
        let mut in_flight = self.in_flight();
        let link = self.link.as_mut().ok_or(ENOTCONN)?;
        for call in self.calls.iter_mut() {
            let may_go = call.chunk.is_none() || in_flight < self.window;
            if !(matches!(call.stage, Stage::Queued) && may_go && link.has_credit(in_flight)) {
                continue;
            }
            // The MRs of a call in flight come back only once its reply has been read.
            let wait = if in_flight == 0 { timeout } else { Delta::ZERO };
            match link.send(call, wait) {
                Err(EAGAIN) if in_flight > 0 => break,
                result => result?,
            }
            in_flight += 1;
            self.statistics.most_in_flight = self.statistics.most_in_flight.max(in_flight.into());
        }
        Ok(())
    }

    /// Asks for a sign of life, if the server's credits allow it.
    fn probe(&mut self, timeout: Delta) -> Result {
        let (header, in_flight) = (self.next_header(nfs::PROGRAM, nfs::NULL), self.in_flight());
        let link = self.link.as_mut().ok_or(ENOTCONN)?;
        if link.is_probing() || !link.has_credit(in_flight) {
            return Ok(());
        }
        let mut message = [0; rpc::MAX_CALL_HEADER];
        let mut out = Encoder::new(&mut message);
        header.encode(&mut out)?;
        link.probe(header.xid, out.written(), timeout)
    }

    fn disconnect(&mut self) {
        if let Some(link) = self.link.take() {
            self.statistics.add(&link);
        }
    }

    fn reconnect(&mut self, timeout: Delta) -> Result {
        for call in self.calls.iter_mut() {
            call.memory.reclaim(timeout)?;
            if call.is_sent() {
                call.stage = Stage::Queued;
            }
        }
        pause()?;
        match Link::connect(&self.settings, timeout) {
            Ok(link) => self.link = Some(link),
            Err(_) if current!().signal_pending() => return Err(EINTR),
            // The server or the device may come back in time.
            Err(_) => return Ok(()),
        }
        self.statistics.connections += 1;
        // The first call may only have been slow, so the one credit goes to one that is not.
        if self.first_reply > FIRST_REPLY {
            // The next step meets a failure again, and deals with it.
            let _ = self.probe(timeout);
        }
        Ok(())
    }
}
