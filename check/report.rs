// SPDX-License-Identifier: GPL-2.0

//! What a command tells user space: lines of a name, a space and a value.

use kernel::{
    alloc::AllocError,
    fmt::{self, Write},
    str::{CString, Formatter},
};
use rdma_rw_rs::prelude::*;

/// Why a check did not pass.
pub(crate) enum Failure {
    /// A call failed at the step that is named, which reads like "posting".
    Call(&'static str, Error),
    /// The device or the library did something wrong, which the text describes.
    Wrong(CString),
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub(crate) fn wrong(text: fmt::Arguments<'_>) -> Self {
        CString::try_from_fmt(text).map_or_else(Self::from, Self::Wrong)
    }

    /// For `map_err`.
    pub(crate) fn at(step: &'static str) -> impl Fn(Error) -> Self {
        move |error| Self::Call(step, error)
    }
}

/// What has no step of its own is the making of memory and lists.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Call("preparing", error)
    }
}

impl From<AllocError> for Failure {
    fn from(error: AllocError) -> Self {
        Error::from(error).into()
    }
}

pub(crate) struct Report<'a>(Formatter<'a>);

impl<'a> Report<'a> {
    pub(crate) fn new(buffer: &'a mut [u8]) -> Self {
        Self(Formatter::new(buffer))
    }

    pub(crate) fn line(&mut self, line: fmt::Arguments<'_>) -> Result {
        writeln!(self.0, "{line}").map_err(|_| EOVERFLOW)
    }

    /// Adds the result. A signal is no result: the command fails, and is repeated if the process
    /// goes on.
    pub(crate) fn conclude(&mut self, outcome: Outcome) -> Result {
        match outcome {
            Ok(()) => self.line(fmt!("result passed")),
            Err(Failure::Call(_, ERESTARTSYS | EINTR)) => Err(ERESTARTSYS),
            Err(Failure::Call(step, error)) => {
                let errno = error.to_errno().unsigned_abs();
                self.line(fmt!("result failed\nstep {step}\nerrno {errno}"))
            }
            Err(Failure::Wrong(text)) => self.line(fmt!("result failed\nwrong {}", &*text)),
        }
    }
}
