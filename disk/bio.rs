// SPDX-License-Identifier: GPL-2.0

//! From a request to bios, and from their completion to a [`Receiver`].

use super::{
    device::Disk,
    io::{Io, Kind},
};
use crate::{
    bindings::{self, bio, blk_opf_t},
    prelude::*,
};
use core::ptr;
use kernel::{error::to_result, sizes::SZ_1G, types::ForeignOwnable};

const SECTOR_SHIFT: u32 = 9;

/// The two flags keep the write from being throttled as background writeback.
const WRITE: blk_opf_t = bindings::req_op_REQ_OP_WRITE
    | 1 << bindings::req_flag_bits___REQ_SYNC
    | 1 << bindings::req_flag_bits___REQ_IDLE;

/// What learns of a request's end.
pub(super) trait Receiver: ForeignOwnable + Send {
    /// The block layer is done with the memory. Runs in any context, so it must not sleep.
    fn complete(self, status: Result);
}

/// The last bio of a request. It completes only after the others, and with their first error.
///
/// # Invariants
///
/// The bio is ours, and has not been submitted.
#[must_use]
pub(super) struct LastBio(*mut bio);

impl LastBio {
    /// Submits every bio of `io` but the last. Sleeps.
    ///
    /// # Safety
    ///
    /// `io` must have passed the disk's check with `count` spans, and the result must be submitted.
    /// Until its receiver is
    /// completed the disk must stay open, and the memory stay allocated and be neither written nor,
    /// for a read, read.
    #[inline]
    pub(super) unsafe fn of(disk: &Disk, io: &Io, count: usize) -> Self {
        let flags = match io.kind {
            Kind::Read => bindings::req_op_REQ_OP_READ,
            Kind::Write => WRITE | u32::from(io.is_fua) << bindings::req_flag_bits___REQ_FUA,
            Kind::Flush => WRITE | 1 << bindings::req_flag_bits___REQ_PREFLUSH,
            Kind::Discard => bindings::req_op_REQ_OP_DISCARD,
        };
        let (mut spans, end) = (io.spans(), io.offset + io.len);
        let (mut last, mut left, mut offset) = (ptr::null_mut(), count, io.offset);
        loop {
            let vecs = left.min(bindings::BIO_MAX_VECS as usize);
            let (bdev, gfp) = (disk.as_raw(), bindings::RS_GFP_NOIO);
            // SAFETY: The disk is open, and `last` is null or a whole bio, whose memory the caller
            // leaves to the disk. An allocation that may sleep comes from a mempool, and never fails.
            last = unsafe { bindings::blk_next_bio(last, bdev, vecs as c_uint, flags, gfp) };
            for span in spans.by_ref().take(vecs) {
                let (start, len) = (span.cast_mut().cast(), span.len() as c_uint);
                // SAFETY: The bio has room for `vecs` spans, each contiguous in the linear map.
                unsafe { bindings::bio_add_virt_nofail(last, start, len) };
            }
            // SAFETY: The bio is ours until it is submitted.
            let position = unsafe { &mut (*last).bi_iter };
            position.bi_sector = offset >> SECTOR_SHIFT;
            if io.kind == Kind::Discard {
                // A bio's size has 32 bits. Ending at a round offset splits none of the disk's units.
                position.bi_size = (SZ_1G as u64 - offset % SZ_1G as u64).min(end - offset) as u32;
            }
            (left, offset) = (left - vecs, offset + u64::from(position.bi_size));
            if offset == end {
                // INVARIANT: Only the next call of `blk_next_bio()` would have submitted it.
                return Self(last);
            }
        }
    }

    /// The receiver may be completed before this returns. Sleeps.
    #[inline]
    pub(super) fn submit<R: Receiver>(self, receiver: R) {
        // SAFETY: The bio is ours, by the type invariant.
        unsafe { (*self.0).bi_private = receiver.into_foreign() };
        // SAFETY: The bio is ours, and now has what this handler needs.
        unsafe { (*self.0).bi_end_io = Some(end_io::<R>) };
        // SAFETY: The caller of `of` keeps the disk and the memory until the handler has run.
        unsafe { bindings::submit_bio(self.0) };
    }
}

/// # Safety
///
/// Only for the block layer, with a bio that [`LastBio::submit`] gave a receiver of this type.
unsafe extern "C" fn end_io<R: Receiver>(bio: *mut bio) {
    // SAFETY: A bio that has completed is ours again.
    let (receiver, status) = unsafe { ((*bio).bi_private, (*bio).bi_status) };
    // SAFETY: This is the one reference to the bio.
    unsafe { bindings::bio_put(bio) };
    // SAFETY: It takes any status.
    let status = to_result(unsafe { bindings::blk_status_to_errno(status) });
    // SAFETY: The pointer is from `into_foreign`, and a bio completes once.
    unsafe { R::from_foreign(receiver) }.complete(status);
}
