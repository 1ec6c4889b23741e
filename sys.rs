// SPDX-License-Identifier: GPL-2.0

//! What the kernel crate does not yet provide.

pub(crate) mod alloc;
mod at_load;
pub mod bindings;
pub(crate) mod capability;
pub(crate) mod compat;
pub(crate) mod dma;
pub(crate) mod list;
pub(crate) mod module;
pub(crate) mod net;
pub(crate) mod page;
pub(crate) mod random;
pub(crate) mod sg;
pub(crate) mod sleeper;
pub(crate) mod workqueue;

pub(crate) use alloc::block::{Block, BlockCache};
pub(crate) use at_load::AtLoad;

/// Keeps the path that calls it out of the straight line.
#[cold]
#[inline]
pub(crate) fn cold() {}
