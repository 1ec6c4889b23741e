// SPDX-License-Identifier: GPL-2.0

//! What an operator sees: counters, the list of connections, tracepoints and messages.

pub(crate) mod connections;
mod counters;
pub(crate) mod devices;
pub(crate) mod failures;
pub(crate) mod files;
mod name;
pub(crate) mod pools;
pub(crate) mod stats;
pub(crate) mod trace;
