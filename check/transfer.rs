// SPDX-License-Identifier: GPL-2.0

//! One READ or WRITE of a shape, after which every byte of both memories is compared.

use crate::{
    bed::{Bed, Code, MOST_WRS},
    loopback::{
        context::{Call, Context, Form, READ},
        memory::{Memory, Piece},
    },
    report::{Failure, Outcome},
    shapes::Shape,
    stopwatch::Stopwatch,
};
use core::{iter, ptr};
use kernel::dma::DataDirection;
use rdma_rw_rs::{conn::nonce, prelude::*};

/// How a list is passed, and which way its bytes go.
pub(crate) type Way = (Form, DataDirection);

pub(crate) fn names((form, direction): Way) -> (&'static str, &'static str) {
    let form = match form {
        Form::Sg => "scatterlist",
        Form::ChainedSg => "chained scatterlist",
        Form::Bvec => "bvec",
    };
    (form, if direction == READ { "READ" } else { "WRITE" })
}

/// The nanoseconds that a transfer took.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    /// In init, post and destroy, unless the task lost the CPU there.
    pub(crate) cpu: Option<i64>,
    /// In those, and in the wait for the completion.
    pub(crate) total: i64,
}

/// What the local memory and the window must hold after a transfer.
pub(crate) struct Expected {
    pub(crate) local: KVVec<u8>,
    pub(crate) remote: KVVec<u8>,
}

impl Expected {
    /// Fills both with bytes that no earlier transfer had, and expects those for now.
    pub(crate) fn after_filling(bed: &Bed<'_>) -> Result<Self> {
        let (seed, window) = (u64::from_ne_bytes(nonce()?), &bed.window.mapping);
        bed.memory.fill(seed);
        window.sync_for_cpu();
        window.memory.fill(!seed);
        let (local, remote) = (bed.memory.to_vec(), window.memory.to_vec());
        window.sync_for_device();
        Ok(Self {
            local: local?,
            remote: remote?,
        })
    }

    /// Does what the device should.
    fn apply(&mut self, shape: &Shape, pieces: &[Piece], direction: DataDirection) -> Result {
        let (mut skip, mut offset) = (shape.skip, shape.remote_offset);
        for piece in pieces {
            let skipped = skip.min(piece.len);
            let (start, len) = (piece.start() + skipped, piece.len - skipped);
            let local = self.local.get_mut(start..start + len).ok_or(ERANGE)?;
            let remote = self.remote.get_mut(offset..offset + len).ok_or(ERANGE)?;
            match direction {
                READ => local.copy_from_slice(remote),
                _ => remote.copy_from_slice(local),
            }
            (skip, offset) = (skip - skipped, offset + len);
        }
        Ok(())
    }

    pub(crate) fn verify(&self, bed: &Bed<'_>) -> Outcome {
        compare(bed.memory, &self.local, "the local memory")?;
        let window = &bed.window.mapping;
        window.sync_for_cpu();
        let outcome = compare(window.memory, &self.remote, "the peer's memory");
        window.sync_for_device();
        outcome
    }
}

fn compare(memory: &Memory, expected: &[u8], what: &str) -> Outcome {
    let found = memory.to_vec()?;
    if *found == *expected {
        return Ok(());
    }
    let pairs = iter::zip(found.iter(), expected).enumerate();
    let mut wrong = pairs.filter(|(_, (found, expected))| found != expected);
    let (offset, (found, expected)) = wrong.next().ok_or(ERANGE)?;
    let others = wrong.count();
    Err(Failure::wrong(fmt!(
        "byte {offset} of {what} is {found:#04x}, not {expected:#04x}; {others} more are wrong"
    )))
}

/// Whether a transfer is also verified between its completion and its destruction.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// It is, where the library promises a READ's bytes by then.
    Check,
    /// It is not, since that would leave the caches cold for the destruction.
    Timing,
}

#[inline(never)]
pub(crate) fn run(
    bed: &Bed<'_>,
    (shape, pieces): (&Shape, &[Piece]),
    way: Way,
    purpose: Purpose,
) -> Outcome<Cost> {
    let mut expected = Expected::after_filling(bed)?;
    expected.apply(shape, pieces, way.1)?;
    let mut contexts = prepare(bed, shape, pieces, way)?;
    let bytes = contexts.iter().map(|(_, call)| call.size as usize).sum();

    let watch = Stopwatch::start();
    let mut wrs = 0;
    for (context, call) in contexts.iter_mut() {
        wrs = context
            .init(*call)
            .map_err(Failure::at("in init"))?
            .saturating_add(wrs);
    }
    if wrs > MOST_WRS {
        return Err(Failure::wrong(fmt!("init asks for {wrs} work requests")));
    }
    let posted = bed.settle(|| match shape.is_chained {
        true => post_as_one(bed, &contexts, way.1).map(|()| None),
        false => {
            for (context, _) in contexts.iter() {
                context.post(bed.cqe()).map_err(Failure::at("posting"))?;
            }
            let posted = watch.cpu_ns();
            contexts.iter().try_for_each(|_| bed.await_completion())?;
            Ok(posted)
        }
    })?;
    let completed = watch.elapsed_ns();

    bed.count(bytes);
    if purpose == Purpose::Check && bed.code != Code::IbCore && way.1 == READ {
        compare(
            bed.memory,
            &expected.local,
            "the local memory at the completion",
        )?;
    }
    let watch = Stopwatch::start();
    for (context, call) in contexts.iter_mut() {
        context.destroy_as(*call);
    }
    let destroyed = watch.cpu_ns();
    let total = completed + watch.elapsed_ns();

    if way.1 != READ {
        bed.await_placement()?;
    }
    expected.verify(bed)?;
    bed.holds_no_mr()?;
    Ok(Cost {
        cpu: posted
            .zip(destroyed)
            .map(|(posted, destroyed)| posted + destroyed),
        total,
    })
}

/// The shape's contexts, which are not yet live, and the arguments of their init calls.
fn prepare<'a>(
    bed: &Bed<'a>,
    shape: &Shape,
    pieces: &[Piece],
    (form, direction): Way,
) -> Result<KVec<(Context<'a>, Call)>> {
    let bvecs = bed.memory.bvecs(pieces)?;
    let per_context = bvecs.len().checked_div(shape.contexts).unwrap_or(0);
    let (mut skip, mut offset) = (shape.skip as u32, shape.remote_offset);
    let mut contexts = KVec::new();
    for bvecs in bvecs.chunks(per_context.max(1)) {
        let mut call = Call::whole(bvecs, form, direction);
        call.size = call.size.checked_sub(skip).ok_or(ERANGE)?;
        call.offset = core::mem::take(&mut skip);
        // An iterator's offset is into its current entry.
        for bvec in bvecs.iter().filter(|_| form == Form::Bvec) {
            let Some(rest) = call.offset.checked_sub(bvec.bv_len) else {
                break;
            };
            (call.index, call.offset) = (call.index + 1, rest);
        }
        call.port = bed.local.port();
        (call.remote_addr, call.rkey) = (bed.window.address(offset), bed.window.key());
        offset += call.size as usize;
        let context = Context::new(bed.code.api(), bed.local, form, bvecs)?;
        contexts.push((context, call), GFP_KERNEL)?;
    }
    Ok(contexts)
}

/// Posts one chain, as svcrdma does with a call's READs and nvmet with a WRITE and its response.
/// Only within [`Bed::settle`].
fn post_as_one(
    bed: &Bed<'_>,
    contexts: &[(Context<'_>, Call)],
    direction: DataDirection,
) -> Outcome {
    let post_before = |mut next| {
        for (context, _) in contexts.iter().rev() {
            next = context.wrs(bed.cqe(), next).0;
            if next.is_null() {
                return Err(Failure::Call("taking the chain", EINVAL));
            }
        }
        // SAFETY: The contexts are live, and stay so until `settle` has returned.
        unsafe { bed.post(next) }
    };
    match direction {
        READ => post_before(ptr::null_mut()).and_then(|()| bed.await_completion()),
        _ => bed.send(post_before),
    }
}
