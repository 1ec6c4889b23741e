// SPDX-License-Identifier: GPL-2.0

//! One RPC-over-RDMA connection: sending a call, and matching a reply to it.

use crate::{
    wire::{
        rpc,
        rpcrdma::{self, Body, Chunk, Offer},
        xdr::Encoder,
        WireError,
    },
    Memory, Plan,
};
use core::net::SocketAddr;
use kernel::time::Delta;
use rdma_rw_rs::{
    conn::{Connection, Endpoint, Message},
    prelude::*,
};

/// The longest Send in either direction, if the server agrees.
const INLINE: usize = 4096;

pub(crate) struct Settings {
    pub(crate) server: SocketAddr,
    pub(crate) credential: rpc::Credential,
    pub(crate) requests: u32,
    pub(crate) mr_depth: u32,
    /// How long the server may be silent or away.
    pub(crate) timeout: Delta,
    /// Sets this client's XIDs and temporary files apart from those of others.
    pub(crate) nonce: u64,
}

/// The part of a file that a call is about. The transport only hands it back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) len: usize,
}

pub(crate) enum Stage {
    Queued,
    Sent,
    /// `message` is the inline part of the reply, and `placed` bytes begin the chunk.
    Answered {
        message: KVec<u8>,
        placed: usize,
    },
    Refused(WireError),
}

pub(crate) struct Call {
    pub(crate) xid: u32,
    pub(crate) message: KVec<u8>,
    pub(crate) chunk: Option<Chunk>,
    pub(crate) memory: Memory,
    pub(crate) extent: Extent,
    pub(crate) stage: Stage,
    /// Its time grows with the file.
    pub(crate) is_commit: bool,
}

impl Call {
    fn offer(&self) -> Offer<'_> {
        self.chunk.map(|chunk| (chunk, self.memory.segments()))
    }

    pub(crate) fn is_sent(&self) -> bool {
        matches!(self.stage, Stage::Sent)
    }
}

/// What a message from the server answered.
pub(crate) enum Answer {
    Call,
    Probe,
}

pub(crate) struct Link {
    pub(crate) connection: Connection,
    pub(crate) plan: Plan,
    credits: u32,
    pub(crate) has_replied: bool,
    /// The XID of the probe that is in flight.
    probe: Option<u32>,
    /// As long as the longest Send that the server takes.
    outgoing: KVec<u8>,
}

impl Link {
    pub(crate) fn connect(settings: &Settings, timeout: Delta) -> Result<Self> {
        let endpoint = Endpoint::resolve(settings.server, timeout)?;
        let plan = Plan::new(endpoint.limits(), settings.requests, settings.mr_depth)?;
        let private_data = rpcrdma::private_data(INLINE);
        let mut config = plan.config();
        config.max_message = INLINE;
        config.private_data = &private_data;
        let connection = endpoint.connect(&config)?.established(timeout)?;
        let inline = rpcrdma::peer_inline(connection.private_data()).min(INLINE);
        Ok(Self {
            connection,
            plan,
            // All that a client may assume before the first reply.
            credits: 1,
            has_replied: false,
            probe: None,
            outgoing: KVec::from_elem(0, inline, GFP_KERNEL_ACCOUNT)?,
        })
    }

    /// Whether the server takes another message, beside `calls` in flight.
    pub(crate) fn has_credit(&self, calls: u32) -> bool {
        calls + u32::from(self.probe.is_some()) < self.credits
    }

    pub(crate) fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    pub(crate) fn send(&mut self, call: &mut Call, timeout: Delta) -> Result {
        if let Some(chunk) = call.chunk {
            call.memory.expose(&self.connection, chunk, timeout)?;
        }
        self.post(call.xid, call.offer(), &call.message, timeout)?;
        call.stage = Stage::Sent;
        Ok(())
    }

    /// Sends a call whose reply matters only as a sign of life.
    pub(crate) fn probe(&mut self, xid: u32, message: &[u8], timeout: Delta) -> Result {
        self.post(xid, None, message, timeout)?;
        self.probe = Some(xid);
        Ok(())
    }

    fn post(&mut self, xid: u32, offer: Offer<'_>, message: &[u8], timeout: Delta) -> Result {
        let mut out = Encoder::new(&mut self.outgoing);
        rpcrdma::encode_call(&mut out, xid, self.plan.credits(), offer, message)?;
        self.connection.send(out.written(), timeout)
    }

    pub(crate) fn accept(&mut self, received: &Message, calls: &mut [Call]) -> Result<Answer> {
        let reply = rpcrdma::Reply::decode(received)?;
        self.credits = reply.credits.min(self.plan.credits()).max(1);
        self.has_replied = true;
        if self.probe == Some(reply.xid) && received.invalidated().is_none() {
            self.probe = None;
            return Ok(Answer::Probe);
        }
        let mut sent = calls.iter_mut().filter(|call| call.is_sent());
        let call = sent.find(|call| call.xid == reply.xid).ok_or(EPROTO)?;
        // A reply may invalidate only a key of its own call.
        if let Some(key) = received.invalidated() {
            if !call.memory.segments().iter().any(|s| s.handle == key) {
                return Err(EPROTO);
            }
        }
        let mut inline = KVec::new();
        call.stage = match reply.body(call.offer()) {
            Ok(Body::Inline { message, placed }) if !message.is_empty() => {
                inline.extend_from_slice(message, GFP_KERNEL_ACCOUNT)?;
                Stage::Answered {
                    message: inline,
                    placed,
                }
            }
            Ok(Body::InReplyChunk { len }) => Stage::Answered {
                message: inline,
                placed: len,
            },
            Ok(Body::Inline { .. }) | Err(WireError::Malformed) => return Err(EPROTO),
            Err(refusal) => Stage::Refused(refusal),
        };
        call.memory.retire();
        Ok(Answer::Call)
    }
}
