// SPDX-License-Identifier: GPL-2.0

//! RPC-over-RDMA version 1 (RFC 8166) and its connection private data (RFC 8797).

use super::{
    xdr::{require, Decoder, Encoder},
    Result, WireError,
};

const VERSION: u32 = 1;
const RDMA_MSG: u32 = 0;
const RDMA_NOMSG: u32 = 1;
const RDMA_ERROR: u32 = 4;
const ERR_VERS: u32 = 1;
const ERR_CHUNK: u32 = 2;

/// The longest Send that every peer takes, and the unit of the sizes in private data.
pub(crate) const DEFAULT_INLINE: usize = 1024;
/// The format identifier and version that begin private data.
const PRIVATE_PREFIX: [u8; 5] = [0xf6, 0xab, 0x0e, 0x18, 1];
const ACCEPTS_REMOTE_INVALIDATION: u8 = 1;

/// Private data that offers remote invalidation, and Sends of `inline` bytes in each direction.
pub(crate) fn private_data(inline: usize) -> [u8; 8] {
    let size = u8::try_from((inline / DEFAULT_INLINE).saturating_sub(1)).unwrap_or(u8::MAX);
    let [a, b, c, d, version] = PRIVATE_PREFIX;
    [a, b, c, d, version, ACCEPTS_REMOTE_INVALIDATION, size, size]
}

/// The longest Send that a peer with this private data takes.
pub(crate) fn peer_inline(private_data: &[u8]) -> usize {
    // The message may follow bytes that belong to the transport.
    let mut messages = private_data
        .windows(8)
        .filter(|bytes| bytes.starts_with(&PRIVATE_PREFIX));
    let receive_size = messages.next().and_then(|bytes| bytes.last());
    (usize::from(receive_size.copied().unwrap_or(0)) + 1) * DEFAULT_INLINE
}

/// Registered memory, as the peer addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) handle: u32,
    pub(crate) length: u32,
    pub(crate) offset: u64,
}

impl Segment {
    fn encode(&self, out: &mut Encoder<'_>) -> Result {
        out.words(&[self.handle, self.length])?;
        out.u64(self.offset)
    }
}

/// What the server is to do with a call's segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chunk {
    /// Read the bytes that belong at the end of the call.
    Read,
    /// Write the bytes of the one result that may be placed directly.
    Write,
    /// Write the whole reply.
    Reply,
}

/// The segments that go with a call. The procedures in use need at most one chunk.
pub(crate) type Offer<'a> = Option<(Chunk, &'a [Segment])>;

/// Encodes the Send that carries the RPC message `call`.
pub(crate) fn encode_call(
    out: &mut Encoder<'_>,
    xid: u32,
    credits: u32,
    offer: Offer<'_>,
    call: &[u8],
) -> Result {
    out.words(&[xid, VERSION, credits, RDMA_MSG])?;
    if let Some((Chunk::Read, segments)) = offer {
        for segment in segments {
            out.words(&[1])?;
            out.length(call.len())?;
            segment.encode(out)?;
        }
    }
    out.words(&[0])?;
    if let Some((Chunk::Write, segments)) = offer {
        encode_chunk(out, segments)?;
    }
    out.words(&[0])?;
    match offer {
        Some((Chunk::Reply, segments)) => encode_chunk(out, segments)?,
        _ => out.words(&[0])?,
    }
    out.raw(call)
}

fn encode_chunk(out: &mut Encoder<'_>, segments: &[Segment]) -> Result {
    out.words(&[1])?;
    out.length(segments.len())?;
    segments.iter().try_for_each(|segment| segment.encode(out))
}

/// A received message, of which only the fixed fields have been read.
pub(crate) struct Reply<'a> {
    pub(crate) xid: u32,
    pub(crate) credits: u32,
    version: u32,
    kind: u32,
    rest: Decoder<'a>,
}

/// Where the server put its answer.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// The RPC message is inline, and `placed` bytes begin the Write chunk.
    Inline { message: &'a [u8], placed: usize },
    /// The RPC message is the first `len` bytes of the Reply chunk.
    InReplyChunk { len: usize },
}

impl<'a> Reply<'a> {
    pub(crate) fn decode(message: &'a [u8]) -> Result<Self> {
        let mut rest = Decoder::new(message);
        Ok(Self {
            xid: rest.u32()?,
            version: rest.u32()?,
            credits: rest.u32()?,
            kind: rest.u32()?,
            rest,
        })
    }

    /// Reads the rest, holding it against what call [`Self::xid`] offered.
    pub(crate) fn body(self, offer: Offer<'_>) -> Result<Body<'a>> {
        let mut rest = self.rest;
        if self.kind == RDMA_ERROR {
            return Err(match rest.u32()? {
                ERR_VERS => WireError::Unsupported,
                ERR_CHUNK => WireError::BadChunk,
                _ => WireError::Malformed,
            });
        }
        // A reply has no Read list.
        require(self.version == VERSION && !rest.bool()?)?;
        let placed = decode_chunk(&mut rest, offer, Chunk::Write)?;
        if placed.is_some() {
            require(!rest.bool()?)?;
        }
        match (self.kind, decode_chunk(&mut rest, offer, Chunk::Reply)?) {
            (RDMA_MSG, None | Some(0)) => Ok(Body::Inline {
                message: rest.rest(),
                placed: placed.unwrap_or(0),
            }),
            (RDMA_NOMSG, Some(len)) => Ok(Body::InReplyChunk { len }),
            _ => Err(WireError::Malformed),
        }
    }
}

/// Reads an optional chunk and returns the bytes written to it, which must have no holes.
fn decode_chunk(rest: &mut Decoder<'_>, offer: Offer<'_>, chunk: Chunk) -> Result<Option<usize>> {
    if !rest.bool()? {
        return Ok(None);
    }
    let (_, offered) = offer
        .filter(|(offered, _)| *offered == chunk)
        .ok_or(WireError::Malformed)?;
    let count = rest.u32()? as usize;
    let mut written = 0usize;
    let mut ended = false;
    for segment in offered.get(..count).ok_or(WireError::Malformed)? {
        let (handle, length, offset) = (rest.u32()?, rest.u32()?, rest.u64()?);
        if length > 0 {
            require((handle, offset) == (segment.handle, segment.offset))?;
            require(!ended && length <= segment.length)?;
        }
        ended |= length < segment.length;
        written = written
            .checked_add(length as usize)
            .ok_or(WireError::Malformed)?;
    }
    Ok(Some(written))
}
