// SPDX-License-Identifier: GPL-2.0

//! What an operator sees: counters and tracepoints.

pub(crate) mod pools;
pub(crate) mod stats;
pub(crate) mod trace;
