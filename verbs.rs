// SPDX-License-Identifier: GPL-2.0

//! Thin wrappers of ib_core's objects.
//!
//! C code changes these objects concurrently, so a wrapper reads single fields through a raw
//! pointer and never forms a reference to the whole structure.

mod client;
pub(crate) mod cm;
pub(crate) mod cq;
mod device;
pub(crate) mod driver;
pub(crate) mod kept;
pub(crate) mod mapped;
mod message_limit;
mod mr;
pub(crate) mod pd;
mod qp;
mod shared_cq;
mod weak_qp;
pub(crate) mod wr;

pub use crate::sys::dma::Direction;
pub(crate) use client::{Client, ClientRegistration};
pub use device::{Device, Port};
pub(crate) use message_limit::IbClient;
pub use mr::{Mr, MrShape};
pub use qp::Qp;
pub(crate) use shared_cq::CqShare;
pub(crate) use weak_qp::WeakQp;
