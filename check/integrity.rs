// SPDX-License-Identifier: GPL-2.0

//! Signature contexts, with T10-PI as nvmet and isert ask for it.

use crate::{
    bed::Bed,
    bindings::{self, ib_mr_status, rdma_rw_ctx},
    loopback::{
        api::Api,
        context::READ,
        memory::{piece, Memory},
        scatterlist::ScatterList,
        t10::{self, BLOCK, TUPLE},
        zeroed::zeroed,
    },
    report::{Failure, Outcome},
    transfer::Expected,
};
use core::ptr;
use kernel::{dma::DataDirection, error::to_result, page::PAGE_SIZE, types::Opaque};
use rdma_rw_rs::prelude::*;

const DATA_PAGES: usize = 4;
const DATA_BYTES: usize = DATA_PAGES * PAGE_SIZE;
const TUPLE_BYTES: usize = DATA_BYTES / BLOCK * TUPLE;
/// In memory the tuples have the page after the data, and on the wire they take as much more.
pub(crate) const PAGES: usize = DATA_PAGES + 1;
const FIRST_REFERENCE: u32 = 0x0012_3400;
const CHECK_EVERY_TAG: u8 = 0xff;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protection {
    /// The tuples are in memory and on the wire.
    Passed,
    /// They are only in memory: the device strips them for a WRITE, and makes them for a READ.
    InMemory,
    /// As the first, but one guard on the wire is wrong. Only for a READ.
    BadGuard,
}

pub(crate) fn memory() -> Result<Memory> {
    Memory::scattered(PAGES)
}

#[inline(never)]
pub(crate) fn run(bed: &Bed<'_>, protection: Protection, direction: DataDirection) -> Outcome {
    let expected = fill(bed, protection, direction)?;
    let mut context = SignatureContext::new(bed, direction)?;
    context.init(protection).map_err(Failure::at("in init"))?;
    bed.count(DATA_BYTES);
    bed.settle(|| {
        context.post().map_err(Failure::at("posting"))?;
        bed.await_completion()
    })?;
    let error = context
        .first_error()
        .map_err(Failure::at("reading the MR's status"))?;
    drop(context);
    bed.await_placement()?;
    bed.holds_no_mr()?;
    match (protection, error) {
        (Protection::BadGuard, Some(bindings::IB_SIG_BAD_GUARD)) => Ok(()),
        (Protection::BadGuard, None) => Err(Failure::wrong(fmt!("a bad guard was not reported"))),
        (_, None) => expected.verify(bed),
        (_, Some(error)) => {
            let tag = match error {
                bindings::IB_SIG_BAD_GUARD => "guard",
                bindings::IB_SIG_BAD_REFTAG => "reference tag",
                _ => "application tag",
            };
            Err(Failure::wrong(fmt!("the device reports a bad {tag}")))
        }
    }
}

/// Puts protected data at the source of the transfer.
fn fill(bed: &Bed<'_>, protection: Protection, direction: DataDirection) -> Result<Expected> {
    let mut expected = Expected::after_filling(bed)?;
    let source = match direction {
        READ => &expected.remote,
        _ => &expected.local,
    };
    let mut data = KVVec::new();
    data.extend_from_slice(source.get(..DATA_BYTES).ok_or(ERANGE)?, GFP_KERNEL)?;
    let (mut with_tuples, tuples) = t10::protect(FIRST_REFERENCE, &data)?;
    if protection == Protection::BadGuard {
        *with_tuples
            .get_mut(3 * (BLOCK + TUPLE) + BLOCK)
            .ok_or(ERANGE)? ^= 1;
    }
    let wire = match protection {
        Protection::InMemory => &data,
        _ => &with_tuples,
    };
    let put = |memory: &mut [u8], offset: usize, bytes: &[u8]| {
        let place = memory.get_mut(offset..offset + bytes.len());
        place
            .map(|place| place.copy_from_slice(bytes))
            .ok_or(ERANGE)
    };
    put(&mut expected.local, 0, &data)?;
    put(&mut expected.local, DATA_BYTES, &tuples)?;
    put(&mut expected.remote, 0, wire)?;
    if direction == READ {
        let window = &bed.window.mapping;
        window.sync_for_cpu();
        window.memory.write(0, wire)?;
        window.sync_for_device();
    } else {
        bed.memory.write(DATA_BYTES, &tuples)?;
    }
    Ok(expected)
}

/// The library's, destroyed when it is dropped.
struct SignatureContext<'a> {
    bed: &'a Bed<'a>,
    direction: DataDirection,
    storage: Pin<KBox<Opaque<rdma_rw_ctx>>>,
    data: ScatterList,
    tuples: ScatterList,
    is_live: bool,
}

impl<'a> SignatureContext<'a> {
    fn new(bed: &'a Bed<'a>, direction: DataDirection) -> Result<Self> {
        let pages: [_; DATA_PAGES] = core::array::from_fn(|page| piece(page, 0, PAGE_SIZE));
        Ok(Self {
            bed,
            direction,
            storage: KBox::pin(Opaque::zeroed(), GFP_KERNEL)?,
            data: bed.memory.scatterlist(&pages)?,
            tuples: bed
                .memory
                .scatterlist(&[piece(DATA_PAGES, 0, TUPLE_BYTES)])?,
            is_live: false,
        })
    }

    fn init(&mut self, protection: Protection) -> Result {
        let on_wire = protection != Protection::InMemory;
        let mut attributes = t10::attrs(FIRST_REFERENCE, true, on_wire, CHECK_EVERY_TAG);
        let Bed { local, window, .. } = self.bed;
        // SAFETY: The storage, the lists and their pages live until the context is destroyed.
        to_result(unsafe {
            (Api::RUST.ctx_signature_init)(
                self.storage.get(),
                local.qp(),
                local.port(),
                self.data.as_raw(),
                self.data.count(),
                self.tuples.as_raw(),
                self.tuples.count(),
                &mut attributes,
                window.address(0),
                window.key(),
                self.direction.into(),
            )
        })?;
        self.is_live = true;
        Ok(())
    }

    fn post(&self) -> Result {
        let (ctx, side, cqe) = (self.storage.get(), self.bed.local, self.bed.cqe());
        // SAFETY: The storage is zeroed or went through init, and no post of it is running.
        to_result(unsafe {
            (Api::RUST.ctx_post)(ctx, side.qp(), side.port(), cqe, ptr::null_mut())
        })
    }

    /// What is wrong with the first bad block, after the completion.
    fn first_error(&self) -> Result<Option<bindings::ib_sig_err_type>> {
        if !self.is_live {
            return Err(EINVAL);
        }
        // SAFETY: In a live signature context, `reg->mr` is its MR.
        let mr = unsafe { (**(*self.storage.get()).__bindgen_anon_1.reg.as_ref()).mr };
        let (mut status, mask) = (zeroed::<ib_mr_status>(), bindings::IB_MR_CHECK_SIG_STATUS);
        // SAFETY: The context holds the MR.
        to_result(unsafe { bindings::ib_check_mr_status(mr, mask, &mut status) })?;
        Ok((status.fail_status & mask != 0).then_some(status.sig_err.err_type))
    }
}

impl Drop for SignatureContext<'_> {
    fn drop(&mut self) {
        if !self.is_live {
            return;
        }
        // SAFETY: These are the arguments of its init call, and `settle` has ended its post.
        unsafe {
            (Api::RUST.ctx_destroy_signature)(
                self.storage.get(),
                self.bed.local.qp(),
                self.bed.local.port(),
                self.data.as_raw(),
                self.data.count(),
                self.tuples.as_raw(),
                self.tuples.count(),
                self.direction.into(),
            )
        }
    }
}
