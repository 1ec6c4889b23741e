// SPDX-License-Identifier: GPL-2.0

//! RPC-over-RDMA: calls in flight within the server's credits, sent again after a lost connection.
//!
//! A signal (`EINTR`) leaves every call as it was. Any other error discards them all.

use crate::{
    link::{Call, Extent, Link, Settings, Stage},
    wire::{
        nfs, rpc,
        rpcrdma::{self, Chunk},
        xdr::{Decoder, Encoder},
    },
    Memory, Plan,
};
use core::mem;
use kernel::time::{delay::fsleep, Delta, Instant, Monotonic};
use rdma_rw_rs::{conn::Buffer, prelude::*};

const RECONNECT_PAUSE: Delta = Delta::from_millis(200);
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
    pub(crate) fn results(&self) -> Result<Decoder<'_>> {
        Ok(nfs::check_status(rpc::results(&self.message, self.xid)?)?)
    }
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
    statistics: Statistics,
}

impl Transport {
    pub(crate) fn connect(settings: Settings) -> Result<Self> {
        let link = Link::connect(&settings, settings.timeout)?;
        Ok(Self {
            plan: link.plan,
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
        self.xid = self.xid.wrapping_add(1);
        let header = rpc::CallHeader {
            xid: self.xid,
            program: nfs::PROGRAM,
            version: nfs::VERSION,
            procedure: arguments.procedure(),
            credential: self.settings.credential,
        };
        let mut message = KVec::from_elem(0, rpcrdma::DEFAULT_INLINE, GFP_KERNEL)?;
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
        };
        self.calls.push(call, GFP_KERNEL)?;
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

    fn finish_oldest(&mut self) -> Result<Reply> {
        let start = Instant::<Monotonic>::now();
        let timeout = self.settings.timeout;
        loop {
            let call = self.calls.first_mut().ok_or(EINVAL)?;
            match &mut call.stage {
                Stage::Queued | Stage::Sent => self.advance(timeout - start.elapsed())?,
                Stage::Refused(refusal) => return Err((*refusal).into()),
                Stage::Answered { message, placed } => {
                    let buffer = mem::take(call.memory.reclaim(timeout)?);
                    if message.is_empty() {
                        message.resize(*placed, 0, GFP_KERNEL)?;
                        buffer.copy_to(0, message)?;
                    }
                    let reply = Reply {
                        xid: call.xid,
                        message: mem::take(message),
                        extent: call.extent,
                        buffer,
                        placed: *placed,
                    };
                    self.calls.remove(0)?;
                    return Ok(reply);
                }
            }
        }
    }

    /// Takes one step towards a reply: an exchange with the server, or an attempt to reconnect.
    fn advance(&mut self, timeout: Delta) -> Result {
        if timeout <= Delta::ZERO {
            return Err(ETIMEDOUT);
        }
        if self.link.is_none() {
            return self.reconnect(timeout);
        }
        let sent = self.send_queued(timeout);
        let link = self.link.as_mut().ok_or(ENOTCONN)?;
        let on_probation = !link.has_replied && self.first_reply < timeout;
        let wait = if on_probation {
            self.first_reply
        } else {
            timeout
        };
        let error = match sent.and_then(|()| link.connection.receive(wait)) {
            Ok(message) => return link.accept(&message, &mut self.calls),
            Err(error) => error,
        };
        match link.connection.error() {
            Some(EPROTO) => return Err(EPROTO),
            Some(_) => {}
            None if error == ETIMEDOUT && on_probation => self.first_reply *= 2,
            None if error == EAGAIN => return Err(ETIMEDOUT),
            None => return Err(error),
        }
        self.disconnect();
        Ok(())
    }

    fn send_queued(&mut self, timeout: Delta) -> Result {
        let link = self.link.as_mut().ok_or(ENOTCONN)?;
        let mut in_flight = self.calls.iter().filter(|call| call.is_sent()).count() as u64;
        for call in self.calls.iter_mut() {
            if matches!(call.stage, Stage::Queued) && in_flight < link.credits.into() {
                link.send(call, timeout)?;
                in_flight += 1;
                self.statistics.most_in_flight = self.statistics.most_in_flight.max(in_flight);
            }
        }
        Ok(())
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
        fsleep(RECONNECT_PAUSE);
        match Link::connect(&self.settings, timeout) {
            Ok(link) => {
                self.link = Some(link);
                self.statistics.connections += 1;
                Ok(())
            }
            Err(_) if current!().signal_pending() => Err(EINTR),
            // The server or the device may come back in time.
            Err(_) => Ok(()),
        }
    }
}
