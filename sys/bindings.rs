// SPDX-License-Identifier: GPL-2.0

//! The kernel's RDMA headers, as bindgen sees them.
//!
//! These follow the kernel that the library was built for, and change when it does.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_debug_implementations,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unknown_lints,
    unnecessary_transmutes,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

// A second copy of a shared type would be a different type to rustc.
pub use kernel::bindings::*;

include!(concat!(env!("RDMA_RW_RS_OBJ"), "/bindings_generated.rs"));
