// SPDX-License-Identifier: GPL-2.0

//! What the client and the server agree on.
//!
//! The server READs the client's block, adds the request's number to each byte, and WRITEs the
//! result back. Its answer is that number, and invalidates the key that it wrote through.

use core::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use kernel::{prelude::*, time::Delta};
use rdma_rw_rs::conn::Region;

/// Put your server's address here. This one is that of rxe0 under `scripts/vm`.
pub(crate) const SERVER: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 4790));
pub(crate) const BLOCK: usize = 16 << 10;
pub(crate) const TIMEOUT: Delta = Delta::from_secs(30);

/// Seven little-endian words on the wire.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) number: u64,
    pub(crate) source: Region,
    pub(crate) sink: Region,
}

#[allow(dead_code, reason = "each side uses one of the two")]
impl Request {
    pub(crate) fn encode(self) -> [u64; 7] {
        let words = |region: Region| [region.addr, region.key.into(), region.len.into()];
        let ([a, b, c], [d, e, f]) = (words(self.source), words(self.sink));
        [self.number, a, b, c, d, e, f].map(u64::to_le)
    }

    pub(crate) fn decode(message: &[u8]) -> Option<Self> {
        let words = <[u64; 7]>::read_from_bytes(message).ok()?;
        let [number, a, b, c, d, e, f] = words.map(u64::from_le);
        let region = |addr, key: u64, len: u64| {
            let (key, len) = (key.try_into().ok()?, len.try_into().ok()?);
            Some(Region { addr, key, len }).filter(|_| len as usize == BLOCK)
        };
        let (source, sink) = (region(a, b, c)?, region(d, e, f)?);
        Some(Self {
            number,
            source,
            sink,
        })
    }
}
