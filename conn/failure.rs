// SPDX-License-Identifier: GPL-2.0

//! An error that brings a buffer back.

use super::buffer::Buffer;
use crate::prelude::*;

/// An operation that was refused or has failed. `?` keeps only the error.
#[non_exhaustive]
pub struct Failure {
    /// The operation's first real error; `ECONNRESET` if it was only cut off.
    pub error: Error,
    /// The buffer, which may be partly written. It is empty only if the device would not
    /// destroy the QP, so that the pages had to be leaked.
    pub buffer: Buffer,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}
