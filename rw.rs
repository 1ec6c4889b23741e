// SPDX-License-Identifier: GPL-2.0

//! RDMA READ/WRITE contexts: from a list of local memory and a remote address to a chain of
//! work requests, in the way that the device needs.
//!
//! This is the unsafe core under both the C exports and the safe API. Use it directly if you own
//! your QP: size that with [`Provision`], and make a [`RawCtx`] for each transfer. A context takes
//! one of four strategies:
//!
//! | Strategy | When | Work requests |
//! |---|---|---|
//! | Single | The memory is one range | One READ or WRITE |
//! | Multi | It is several | As many as the QP's SGE limit calls for |
//! | MR | An iWARP READ, `force_mr`, or a READ past `max_sgl_rd` | LOCAL_INV, REG_MR and a READ or WRITE for each MR |
//! | Signature | The caller asks for T10-PI | The same, with one integrity MR |

mod build;
mod context;
mod direct;
mod failure;
mod mapping;
mod merge;
mod plan;
mod policy;
mod sg_table;
mod source;
mod state;

/// The strategies with MRs.
mod mr {
    pub(super) mod registered;
    pub(super) mod signature;
    mod step;
}

/// What a QP needs in order to carry contexts.
mod qp {
    pub(super) mod consumer;
    pub(super) mod create;
    pub(super) mod provision;
}

/// For devices whose DMA is bounced or not coherent.
mod sync {
    pub(super) mod relay;
    pub(super) mod synced;
}

pub(crate) use crate::mr_pool::keys::Posting;
pub use context::RawCtx;
pub use plan::Remote;
pub(crate) use policy::{Policy, WRS_PER_MR};
pub use policy::{MAX_BYTES, MAX_ENTRIES};
pub use qp::provision::{ib_core_forces_mr, Provision};
pub(crate) use qp::{consumer::Consumer, create::NewQp, provision::learn_force_mr};
pub use source::{Bvecs, SgList};
pub(crate) use sync::relay::Relays;
