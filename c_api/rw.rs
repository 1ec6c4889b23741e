// SPDX-License-Identifier: GPL-2.0

//! The rest of `<rdma/rw.h>`: posting, destroying and sizing.
//!
//! A context knows its own kind, memory and direction, so the three destructors are one, and
//! use none of the arguments that repeat them.

use super::count_or_errno;
use crate::{
    bindings::{
        self, bio_vec, dma_data_direction, ib_cqe, ib_device, ib_qp, ib_send_wr, rdma_rw_ctx,
        scatterlist,
    },
    prelude::*,
    rw::{Provision, RawCtx},
    verbs::{Device, Qp},
};
use core::ptr::{self, NonNull};

/// # Safety
///
/// As for [`RawCtx::from_raw`] and [`RawCtx::wrs`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_wrs(
    ctx: *mut rdma_rw_ctx,
    _qp: *mut ib_qp,
    _port_num: u32,
    cqe: *mut ib_cqe,
    chain_wr: *mut ib_send_wr,
) -> *mut ib_send_wr {
    // SAFETY: The consumer passes a context that went through init, with no post running.
    unsafe { RawCtx::from_raw(ctx).wrs(cqe, chain_wr) }.map_or(ptr::null_mut(), NonNull::as_ptr)
}

/// # Safety
///
/// As for [`RawCtx::from_raw`], [`Qp::from_raw`] and [`RawCtx::post`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_post(
    ctx: *mut rdma_rw_ctx,
    qp: *mut ib_qp,
    _port_num: u32,
    cqe: *mut ib_cqe,
    chain_wr: *mut ib_send_wr,
) -> c_int {
    // SAFETY: The consumer passes a context of this QP with no post running, and a valid ending.
    count_or_errno(unsafe { RawCtx::post(ctx.cast(), Qp::from_raw(qp), cqe, chain_wr) }.map(|()| 0))
}

/// # Safety
///
/// As for [`RawCtx::from_raw`], [`Qp::from_raw`] and [`RawCtx::destroy`].
#[inline(always)]
unsafe fn destroy(ctx: *mut rdma_rw_ctx, qp: *mut ib_qp) {
    // SAFETY: The context went through init on this QP, and the device is done with it.
    unsafe { RawCtx::from_raw(ctx).destroy(Qp::from_raw(qp)) }
}

/// # Safety
///
/// As for [`destroy`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_destroy(
    ctx: *mut rdma_rw_ctx,
    qp: *mut ib_qp,
    _port_num: u32,
    _sg: *mut scatterlist,
    _sg_cnt: u32,
    _dir: dma_data_direction,
) {
    // SAFETY: The consumer passes a context of this QP that the device is done with.
    unsafe { destroy(ctx, qp) }
}

/// # Safety
///
/// As for [`destroy`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_destroy_bvec(
    ctx: *mut rdma_rw_ctx,
    qp: *mut ib_qp,
    _port_num: u32,
    _bvecs: *const bio_vec,
    _nr_bvec: u32,
    _dir: dma_data_direction,
) {
    // SAFETY: The consumer passes a context of this QP that the device is done with.
    unsafe { destroy(ctx, qp) }
}

/// # Safety
///
/// As for [`destroy`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_destroy_signature(
    ctx: *mut rdma_rw_ctx,
    qp: *mut ib_qp,
    _port_num: u32,
    _sg: *mut scatterlist,
    _sg_cnt: u32,
    _prot_sg: *mut scatterlist,
    _prot_sg_cnt: u32,
    _dir: dma_data_direction,
) {
    // SAFETY: The consumer passes a context of this QP that the device is done with.
    unsafe { destroy(ctx, qp) }
}

/// Asks `question` about a port; 0 if the device has no such port.
///
/// # Safety
///
/// As for [`Device::from_raw`].
unsafe fn size(
    device: *mut ib_device,
    port: u32,
    question: impl FnOnce(Provision<'_>) -> u32,
) -> u32 {
    // SAFETY: The consumer passes a registered device.
    unsafe { Device::from_raw(device) }
        .port(port)
        .map(Provision::new)
        .map_or(0, question)
}

/// # Safety
///
/// As for [`size`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_mr_factor(
    device: *mut ib_device,
    port_num: u32,
    maxpages: c_uint,
) -> c_uint {
    // SAFETY: The consumer passes a registered device.
    unsafe { size(device, port_num, |provision| provision.mr_factor(maxpages)) }
}

/// # Safety
///
/// As for [`size`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_max_send_wr(
    device: *mut ib_device,
    port_num: u32,
    max_rdma_ctxs: c_uint,
    create_flags: u32,
) -> c_uint {
    let integrity = create_flags & bindings::IB_QP_CREATE_INTEGRITY_EN as u32 != 0;
    // SAFETY: The consumer passes a registered device.
    unsafe {
        size(device, port_num, |provision| {
            provision.integrity(integrity).send_wrs(max_rdma_ctxs)
        })
    }
}

same_signatures! {
    rs_rdma_rw_ctx_wrs: rdma_rw_ctx_wrs,
    rs_rdma_rw_ctx_post: rdma_rw_ctx_post,
    rs_rdma_rw_ctx_destroy: rdma_rw_ctx_destroy,
    rs_rdma_rw_ctx_destroy_bvec: rdma_rw_ctx_destroy_bvec,
    rs_rdma_rw_ctx_destroy_signature: rdma_rw_ctx_destroy_signature,
    rs_rdma_rw_mr_factor: rdma_rw_mr_factor,
    rs_rdma_rw_max_send_wr: rdma_rw_max_send_wr,
}
