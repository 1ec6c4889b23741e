// SPDX-License-Identifier: GPL-2.0

//! The client's wire code on the host, against messages written out word by word.

#![allow(dead_code)]

#[path = "../../../frwr/wire.rs"]
mod wire;

use wire::{
    nfs::{self, Cursor},
    rpc,
    rpcrdma::{self, Body, Chunk, Reply, Segment},
    xdr::{Decoder, Encoder},
    Result,
    WireError::*,
};

const SEGMENTS: [Segment; 2] = [
    Segment {
        handle: 0xa,
        length: 100,
        offset: 1 << 32,
    },
    Segment {
        handle: 0xb,
        length: 50,
        offset: 8,
    },
];

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn call(chunk: Option<Chunk>) -> Vec<u8> {
    let mut buffer = [0; 128];
    let mut out = Encoder::new(&mut buffer);
    let offer = chunk.map(|chunk| (chunk, &SEGMENTS[..]));
    rpcrdma::encode_call(&mut out, 7, 8, offer, &bytes(&[7, 9])).unwrap();
    out.written().to_vec()
}

/// The bytes that a reply placed in the offered chunk.
fn placed(chunk: Chunk, words: &[u32]) -> Result<usize> {
    match Reply::decode(&bytes(words))?.body(Some((chunk, &SEGMENTS)))? {
        Body::Inline { placed: len, .. } | Body::InReplyChunk { len } => Ok(len),
    }
}

fn write_reply(first: u32, second: u32) -> [u32; 17] {
    [
        7, 1, 8, 0, 0, 1, 2, 0xa, first, 1, 0, 0xb, second, 0, 8, 0, 0,
    ]
}

fn listing(words: &[u32]) -> Result<(Vec<u8>, bool)> {
    let mut names = Vec::new();
    let next = nfs::decode_readdir(Decoder::new(&bytes(words)), Cursor::default(), |name| {
        names.extend(name);
        Ok(())
    })?;
    Ok((names, next.is_some()))
}

#[test]
fn each_chunk_goes_in_its_own_list() {
    let (a, b) = ([0xa, 100, 1, 0], [0xb, 50, 0, 8]);
    let message = |lists: &[&[u32]]| bytes(&[&[7, 1, 8, 0], &lists.concat()[..], &[7, 9]].concat());
    assert_eq!(call(None), message(&[&[0, 0, 0]]));
    assert_eq!(
        call(Some(Chunk::Read)),
        message(&[&[1, 8], &a, &[1, 8], &b, &[0, 0, 0]])
    );
    assert_eq!(
        call(Some(Chunk::Write)),
        message(&[&[0, 1, 2], &a, &b, &[0, 0]])
    );
    assert_eq!(call(Some(Chunk::Reply)), message(&[&[0, 0, 1, 2], &a, &b]));
}

#[test]
fn a_credential_carries_up_to_16_groups() {
    let header = |groups: &[u32]| {
        let mut buffer = [0; rpc::MAX_CALL_HEADER];
        let mut out = Encoder::new(&mut buffer);
        let header = rpc::CallHeader {
            xid: 7,
            program: 8,
            version: 3,
            procedure: 1,
            credential: rpc::Credential::new(10, 11, groups)?,
        };
        header.encode(&mut out).map(|()| out.written().to_vec())
    };
    let words = [7, 0, 2, 8, 3, 1, 1, 28, 0, 0, 10, 11, 2, 12, 13, 0, 0];
    assert_eq!(header(&[12, 13]), Ok(bytes(&words)));
    assert_eq!(header(&[1; 16]).map(|bytes| bytes.len()), Ok(124));
    assert_eq!(header(&[1; 17]), Err(TooLong));
}

#[test]
fn a_call_that_does_not_fit_is_refused() {
    let result = rpcrdma::encode_call(&mut Encoder::new(&mut [0; 31]), 7, 8, None, &[0; 4]);
    assert_eq!(result, Err(TooLong));
}

#[test]
fn a_reply_stays_within_what_was_offered() {
    assert_eq!(placed(Chunk::Write, &write_reply(100, 50)), Ok(150));
    assert_eq!(placed(Chunk::Write, &write_reply(3, 0)), Ok(3));
    for (first, second) in [(101, 0), (100, 51), (u32::MAX, 0), (99, 1)] {
        assert_eq!(
            placed(Chunk::Write, &write_reply(first, second)),
            Err(Malformed)
        );
    }
    // The version, the type, a Read list, the count, a handle, an offset, and further chunks.
    for index in [1, 3, 4, 6, 7, 9, 15, 16] {
        let mut reply = write_reply(100, 50);
        reply[index] += 1;
        assert_eq!(placed(Chunk::Write, &reply), Err(Malformed), "word {index}");
    }
    assert_eq!(placed(Chunk::Reply, &write_reply(100, 50)), Err(Malformed));
    assert_eq!(
        placed(Chunk::Reply, &[7, 1, 8, 1, 0, 0, 1, 1, 0xa, 60, 1, 0]),
        Ok(60)
    );
}

#[test]
fn every_truncation_is_malformed() {
    let reply = write_reply(100, 50);
    for len in 0..reply.len() {
        assert_eq!(placed(Chunk::Write, &reply[..len]), Err(Malformed));
    }
}

#[test]
fn errors_keep_their_cause() {
    assert_eq!(
        placed(Chunk::Write, &[7, 1, 8, 4, 1, 2, 2]),
        Err(Unsupported)
    );
    assert_eq!(placed(Chunk::Write, &[7, 1, 8, 4, 2]), Err(BadChunk));
    let status = |words: &[u32]| {
        rpc::results(&bytes(words), 7)
            .and_then(nfs::check_status)
            .err()
    };
    assert_eq!(status(&[7, 1, 0, 0, 0, 0, 0]), None);
    assert_eq!(status(&[7, 1, 0, 0, 0, 0, 28]), Some(Nfs(28)));
    assert_eq!(status(&[7, 1, 0, 0, 0, 2, 4, 4]), Some(Unsupported));
    assert_eq!(status(&[7, 1, 0, 0, 0, 4]), Some(ServerFault));
    assert_eq!(status(&[7, 1, 1, 1, 5]), Some(Denied));
    assert_eq!(status(&[6, 1, 0, 0, 0, 0, 0]), Some(Malformed));
    assert_eq!(status(&[7, 1, 0, 0, u32::MAX, 0, 0]), Some(Malformed));
}

#[test]
fn private_data_sets_the_inline_size() {
    let ours = rpcrdma::private_data(4096);
    assert_eq!(ours, [0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 3]);
    assert_eq!(
        rpcrdma::peer_inline(&[0, 0xf6, 0xab, 0x0e, 0x18, 1, 0, 3, 7, 0]),
        8192
    );
    assert_eq!(rpcrdma::peer_inline(&ours[..7]), 1024);
    assert_eq!(
        rpcrdma::peer_inline(&[0xf6, 0xab, 0x0e, 0x18, 2, 0, 3, 7]),
        1024
    );
}

#[test]
fn counts_must_agree_and_make_progress() {
    let read = |words: &[u32], placed| nfs::decode_read(Decoder::new(&bytes(words)), 8, placed);
    assert_eq!(read(&[0, 5, 1, 5], 5), Ok((5, true)));
    assert_eq!(read(&[0, 5, 0, 5], 8), Ok((5, false)));
    assert_eq!(read(&[0, 5, 1, 5], 4), Err(Malformed));
    assert_eq!(read(&[0, 5, 1, 4], 5), Err(Malformed));
    assert_eq!(read(&[0, 9, 1, 9], 9), Err(Malformed));
    assert_eq!(read(&[0, 0, 0, 0], 0), Err(Malformed));
    let write = |count| nfs::decode_write(Decoder::new(&bytes(&[0, 0, count, 0, 0, 3])), 8);
    assert_eq!(
        [0, 1, 8, 9].map(write),
        [Err(Malformed), Ok((1, 3)), Ok((8, 3)), Err(Malformed)]
    );
}

#[test]
fn a_listing_has_legal_names_and_an_end() {
    let entry = |name: &[u8; 4], cookie, eof| {
        listing(&[
            0,
            0,
            0,
            1,
            0,
            1,
            2,
            u32::from_be_bytes(*name),
            0,
            cookie,
            0,
            eof,
        ])
    };
    assert_eq!(entry(b"ab\0\0", 5, 1), Ok((b"ab".to_vec(), false)));
    assert_eq!(entry(b"ab\0\0", 5, 0), Ok((b"ab".to_vec(), true)));
    assert_eq!(entry(b"ab\0\0", 0, 0), Err(Malformed));
    assert_eq!(entry(b"a/\0\0", 5, 1), Err(Malformed));
    assert_eq!(entry(b"a\0\0\0", 5, 1), Err(Malformed));
}
