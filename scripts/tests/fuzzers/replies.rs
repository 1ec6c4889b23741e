// SPDX-License-Identifier: GPL-2.0

//! Whatever a server sends, the parsers neither panic nor accept more than was offered.

use crate::{
    wire::{
        nfs::{self, Call, Cursor, Handle},
        rpc,
        rpcrdma::{self, Body, Chunk, Offer, Reply, Segment},
        xdr::{Decoder, Encoder},
        Result,
    },
    Input,
};

const XID: u32 = 7;
const SEGMENTS: [Segment; 2] = [segment(1, 8), segment(2, 4096)];
const OFFERED: usize = 4104;

const fn segment(handle: u32, length: u32) -> Segment {
    Segment {
        handle,
        length,
        offset: 0,
    }
}

/// A right reply for `chunk`, with up to three words changed, dropped or added; or any bytes.
fn message(input: &mut Input<'_>, chunk: Option<Chunk>, results: &[u32]) -> Vec<u8> {
    if input.one_in(8) {
        return input.rest().to_vec();
    }
    let header: &[u32] = match chunk {
        Some(Chunk::Write) => &[0, 0, 1, 2, 1, 8, 0, 0, 2, 4, 0, 0, 0, 0],
        Some(Chunk::Reply) => &[1, 0, 0, 1, 2, 1, 8, 0, 0, 2, 400, 0, 0],
        _ => &[0, 0, 0, 0],
    };
    let mut words = [&[XID, 1, 8], header, &[XID, 1, 0, 0, 0, 0, 0], results].concat();
    for _ in 0..input.below(4) {
        let place = input.below(words.len());
        match input.below(4) {
            0 => drop(words.remove(place)),
            1 => words.insert(place, input.word()),
            _ => words[place] = input.word(),
        }
    }
    let mut bytes: Vec<u8> = words.into_iter().flat_map(u32::to_be_bytes).collect();
    if input.one_in(8) {
        bytes.truncate(input.byte().into());
    }
    bytes
}

type Check = fn(Decoder<'_>, usize) -> Result;

/// The results of each procedure, and what must hold of whatever is made of them.
const PROCEDURES: [(&[u32], Check); 7] = [
    (&[1; 21], |results, _| {
        nfs::decode_getattr(results).map(drop)
    }),
    (&[0, 0, 0, 1], |results, _| {
        nfs::decode_commit(results).map(drop)
    }),
    (&[8, 1, 2], |results, _| {
        let handle = nfs::decode_lookup(results)?;
        let mut room = [0; 4 + nfs::MAX_HANDLE];
        assert_eq!(
            Call::GetAttr.encode(&handle, &mut Encoder::new(&mut room)),
            Ok(())
        );
        Ok(())
    }),
    (&[0, 9, 0, 0, 9], |results, _| {
        let (read, write) = nfs::decode_fsinfo(results)?;
        assert!(read > 0 && write > 0);
        Ok(())
    }),
    (&[0, 10, 0, 10], |results, placed| {
        let (count, ended) = nfs::decode_read(results, 100, placed)?;
        assert!(count <= placed.min(100) && (count > 0 || ended));
        Ok(())
    }),
    (&[0, 0, 100, 0, 0, 1], |results, _| {
        assert!((1..=100).contains(&nfs::decode_write(results, 100)?.0));
        Ok(())
    }),
    (
        &[0, 0, 0, 1, 0, 1, 3, 0x61626300, 0, 1, 0, 0],
        |results, _| {
            let next = nfs::decode_readdir(results, Cursor::default(), |name| {
                assert!(!name.is_empty() && name.iter().all(|byte| !b"/\0".contains(byte)));
                Ok(())
            })?;
            assert_ne!(next, Some(Cursor::default()));
            Ok(())
        },
    ),
];

fn parse(bytes: &[u8], offer: Offer<'_>, check: Check) -> Result {
    let room = |wanted| offer.map_or(0, |(chunk, _)| OFFERED * usize::from(chunk == wanted));
    match Reply::decode(bytes)?.body(offer)? {
        Body::InReplyChunk { len } => {
            assert!(room(Chunk::Reply) > 0 && len <= OFFERED);
            Ok(())
        }
        Body::Inline { message, placed } => {
            assert!(placed <= room(Chunk::Write) && bytes.ends_with(message));
            check(nfs::check_status(rpc::results(message, XID)?)?, placed)
        }
    }
}

/// A call fits its buffer or is refused, whatever the server made its handle and its limit.
fn encode(bytes: &[u8], offer: Offer<'_>) -> Result {
    assert!((1024..=256 * 1024).contains(&rpcrdma::peer_inline(bytes)));
    let (mut call, mut room) = ([0; 200], vec![0; bytes.len()]);
    let mut call = Encoder::new(&mut call);
    let handle = Handle::new(&bytes[..bytes.len() / 2])?;
    Call::Lookup { name: bytes }.encode(&handle, &mut call)?;
    rpcrdma::encode_call(&mut Encoder::new(&mut room), XID, 1, offer, call.written())
}

pub(crate) fn fuzz(input: &mut Input<'_>) -> bool {
    let chunk = input.pick(&[
        None,
        Some(Chunk::Read),
        Some(Chunk::Write),
        Some(Chunk::Reply),
    ]);
    let offer = chunk.map(|chunk| (chunk, &SEGMENTS[..]));
    let (results, check) = input.pick(&PROCEDURES);
    let bytes = message(input, chunk, results);
    let _ = encode(&bytes, offer);
    parse(&bytes, offer, check).is_ok()
}
