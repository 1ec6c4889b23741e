// SPDX-License-Identifier: GPL-2.0

//! Random bytes, which the kernel crate does not offer to safe code.

use kernel::{bindings, error::to_result, prelude::*};

/// Random bytes, for a name that a peer must not take for an earlier one.
///
/// Early in a boot it waits until the kernel's generator is seeded.
pub fn nonce<const LEN: usize>() -> Result<[u8; LEN]> {
    // SAFETY: No requirements.
    to_result(unsafe { bindings::wait_for_random_bytes() }).map_err(|_| EINTR)?;
    let mut bytes = [0; LEN];
    // SAFETY: The array is valid for writes of its length.
    unsafe { bindings::get_random_bytes(bytes.as_mut_ptr().cast(), LEN) };
    Ok(bytes)
}
