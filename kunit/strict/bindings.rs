// SPDX-License-Identifier: GPL-2.0

//! The library's bindings, and the strict device's shims.

#![allow(
    clippy::all,
    clippy::ptr_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    non_camel_case_types,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub(crate) use rdma_rw_rs::sys::bindings::*;
#[cfg(linux_7_2)]
pub(crate) type rcu_gp_seq = rcu_gp_oldstate;

include!(concat!(env!("RDMA_RW_RS_OBJ"), "/rdma_strict_shims.rs"));
