// SPDX-License-Identifier: GPL-2.0

//! The one place that changes an MR's key, and records whether it may be valid.
//!
//! A C consumer may ask for a chain and drop it, or post it many times, and the library cannot
//! tell. So what is recorded must be true whether or not the chain runs:
//!
//! - A key without remote access never leaves the host, so it keeps its value. Invalidating it
//!   before the next use is then right whether or not it was registered.
//! - An iWARP READ gives its key to the peer, so it takes a new one. READ_WITH_INV leaves the
//!   MR free, as it was before, so nothing ever has to name the old key again.
//! - With `force_mr`, iWARP READs share their MRs with WRITEs, which do name the old key. There
//!   a READ takes a new key only when the library posts it, and so knows what ran.

use crate::verbs::Mr;

/// What is known of a chain's fate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Posting {
    /// The consumer may post it, or not.
    Unknown,
    /// It is about to be posted. If that fails, [`refused`] follows or the MRs are only freed.
    Certain,
}

#[inline]
pub(super) fn advance(mr: &Mr) {
    mr.set_key_byte((mr.lkey() as u8).wrapping_add(1));
}

/// Records a registration that stays valid, under a key that no peer is given.
#[inline]
pub(crate) fn for_local_use(mr: &Mr) {
    mr.set_needs_invalidation(true);
}

/// Records a registration that a READ_WITH_INV ends. `shared` says whether WRITEs use the MR too.
#[inline]
pub(crate) fn for_iwarp_read(mr: &Mr, posting: Posting, shared: bool) {
    if posting == Posting::Certain || !(shared || mr.needs_invalidation()) {
        advance(mr);
        mr.set_needs_invalidation(false);
    }
}

/// Records that the device refused a chain before the MR's READ or WRITE, and knows it by `key`.
///
/// Invalidating a free MR does no harm, and leaving one valid does, so the driver's word on
/// how far the chain got decides only the key.
pub(crate) fn refused(mr: &Mr, key: u32) {
    mr.set_key_byte(key as u8);
    mr.set_needs_invalidation(true);
}
