// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `events.h`. All are safe in any context.
//!
//! Hot paths ask [`enabled`] first, and work out an event's fields only then.

use super::stats::Strategy;
use crate::{
    bindings,
    prelude::*,
    verbs::{Direction, Mr, Qp},
};

/// Whether any event is on. While none is, this is one no-op.
#[inline(always)]
pub(crate) fn enabled() -> bool {
    // SAFETY: C defines the key.
    unsafe { kernel::static_branch_unlikely!(bindings::rs_tracing, bindings::rs_tracing, on) }
}

/// Names a context by its place, which is hashed and never read.
#[derive(Clone, Copy)]
pub(crate) struct ContextId(*const c_void);

impl ContextId {
    pub(crate) fn at<T>(place: *const T) -> Self {
        Self(place.cast())
    }

    pub(crate) fn init(self, qp: &Qp, how: (Strategy, Direction), bytes: u32, wrs: u32) {
        let (strategy, read) = (how.0.name().as_char_ptr(), how.1 == Direction::Read);
        // SAFETY: The QP is valid, and the name is a C string.
        unsafe { bindings::rs_trace_init(self.0, qp.as_raw(), strategy, read, bytes, wrs) }
    }

    pub(super) fn error(self, qp: &Qp, during: &CStr, error: Error) {
        if enabled() {
            let (during, error) = (during.as_char_ptr(), error.to_errno());
            // SAFETY: The QP is valid, and `during` is a C string.
            unsafe { bindings::rs_trace_error(self.0, qp.as_raw(), during, error) }
        }
    }

    pub(crate) fn post(self, wrs: u32, linked: bool) {
        // SAFETY: No pointer is followed.
        unsafe { bindings::rs_trace_post(self.0, wrs, linked) }
    }

    pub(crate) fn destroy(self) {
        // SAFETY: No pointer is followed.
        unsafe { bindings::rs_trace_destroy(self.0) }
    }
}

/// What ends a registration.
#[derive(Clone, Copy)]
pub(crate) enum Invalidation {
    Local,
    WithRead,
    ByPeer,
}

pub(crate) fn register(mr: &Mr, access: u32) {
    if enabled() {
        // SAFETY: The MR is valid.
        unsafe { bindings::rs_trace_register(mr.as_raw(), access) }
    }
}

pub(crate) fn invalidate(mr: &Mr, how: Invalidation) {
    if enabled() {
        let by = match how {
            Invalidation::Local => c"local",
            Invalidation::WithRead => c"read",
            Invalidation::ByPeer => c"peer",
        };
        // SAFETY: The MR is valid, and `by` is a C string.
        unsafe { bindings::rs_trace_invalidate(mr.as_raw(), by.as_char_ptr()) }
    }
}
