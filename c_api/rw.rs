// SPDX-License-Identifier: GPL-2.0

//! `<rdma/rw.h>`.
//!
//! A context knows its own kind, memory and direction, so the three destructors are one, and
//! use none of the arguments that repeat them.

use crate::{
    bindings::{
        self, bio_vec, bvec_iter, dma_data_direction, ib_cqe, ib_device, ib_qp, ib_send_wr,
        ib_sig_attrs, rdma_rw_ctx, scatterlist,
    },
    prelude::*,
    rw::{Bvecs, Provision, RawCtx, Remote, SgList},
    verbs::{Device, Direction, Qp},
};
use core::ptr::{self, NonNull};

fn count_or_errno(result: Result<u32>) -> c_int {
    // A count is at most three for each page of `MAX_BYTES`, or for each of `MAX_ENTRIES`.
    result.map_or_else(Error::to_errno, |wrs| wrs as c_int)
}

fn remote(dir: dma_data_direction, address: u64, rkey: u32) -> Result<Remote> {
    let mut remote = Remote::new(Direction::from_raw(dir)?, address, rkey);
    remote.syncs_at_completion = true;
    Ok(remote)
}

/// # Safety
///
/// As for [`RawCtx::from_raw`], [`Qp::from_raw`], [`SgList::from_raw`] and [`RawCtx::init_sg`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_init(
    ctx: *mut rdma_rw_ctx,
    qp: *mut ib_qp,
    port_num: u32,
    sg: *mut scatterlist,
    sg_cnt: u32,
    sg_offset: u32,
    remote_addr: u64,
    rkey: u32,
    dir: dma_data_direction,
) -> c_int {
    // SAFETY: The consumer passes storage of its own and a live QP.
    let (ctx, qp) = unsafe { (RawCtx::from_raw(ctx), Qp::from_raw(qp)) };
    // SAFETY: The storage is not live, and the consumer leaves it alone during the call.
    let refuse = |error| count_or_errno(unsafe { ctx.refuse(qp, error) });
    let Ok(remote) = remote(dir, remote_addr, rkey) else {
        return refuse(EINVAL);
    };
    // SAFETY: It passes a list that it leaves alone during the call.
    match unsafe { SgList::from_raw(sg, sg_cnt) } {
        // SAFETY: It keeps the storage and the pages until it destroys the context.
        Ok(list) => count_or_errno(unsafe { ctx.init_sg(qp, port_num, list, sg_offset, remote) }),
        Err(error) => refuse(error),
    }
}

/// # Safety
///
/// As for [`RawCtx::from_raw`], [`Qp::from_raw`], [`Bvecs::from_raw`] and [`RawCtx::init_bvec`].
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_init_bvec(
    ctx: *mut rdma_rw_ctx,
    qp: *mut ib_qp,
    port_num: u32,
    bvecs: *const bio_vec,
    nr_bvec: u32,
    iter: bvec_iter,
    remote_addr: u64,
    rkey: u32,
    dir: dma_data_direction,
) -> c_int {
    // SAFETY: The consumer passes storage of its own and a live QP.
    let (ctx, qp) = unsafe { (RawCtx::from_raw(ctx), Qp::from_raw(qp)) };
    // SAFETY: The storage is not live, and the consumer leaves it alone during the call.
    let refuse = |error| count_or_errno(unsafe { ctx.refuse(qp, error) });
    let Ok(remote) = remote(dir, remote_addr, rkey) else {
        return refuse(EINVAL);
    };
    // SAFETY: It passes an array that it leaves alone during the call.
    match unsafe { Bvecs::from_raw(bvecs, nr_bvec, iter) } {
        // SAFETY: It keeps the storage and the pages until it destroys the context.
        Ok(bvecs) => count_or_errno(unsafe { ctx.init_bvec(qp, port_num, bvecs, remote) }),
        Err(error) => refuse(error),
    }
}

/// # Safety
///
/// As for [`rs_rdma_rw_ctx_init`], of both lists. `sig_attrs` must be null or valid.
#[no_mangle]
unsafe extern "C" fn rs_rdma_rw_ctx_signature_init(
    ctx: *mut rdma_rw_ctx,
    qp: *mut ib_qp,
    port_num: u32,
    sg: *mut scatterlist,
    sg_cnt: u32,
    prot_sg: *mut scatterlist,
    prot_sg_cnt: u32,
    sig_attrs: *mut ib_sig_attrs,
    remote_addr: u64,
    rkey: u32,
    dir: dma_data_direction,
) -> c_int {
    // SAFETY: The consumer passes storage of its own and a live QP.
    let (ctx, qp) = unsafe { (RawCtx::from_raw(ctx), Qp::from_raw(qp)) };
    // SAFETY: It passes lists that it leaves alone during the call.
    let list = |head, entries| unsafe { SgList::from_raw(head, entries) };
    let arguments = || -> Result<_> {
        let protection = (prot_sg_cnt != 0).then(|| list(prot_sg, prot_sg_cnt));
        Ok((
            list(sg, sg_cnt)?,
            protection.transpose()?,
            // SAFETY: It is null or valid.
            unsafe { sig_attrs.as_ref() }.ok_or(EINVAL)?,
            remote(dir, remote_addr, rkey)?,
        ))
    };
    count_or_errno(match arguments() {
        // SAFETY: The consumer keeps the storage and the pages until it destroys the context.
        Ok((data, protection, attributes, remote)) => unsafe {
            ctx.init_signature(qp, port_num, data, protection, attributes, remote)
        },
        // SAFETY: The storage is not live, and the consumer leaves it alone during the call.
        Err(error) => unsafe { ctx.refuse(qp, error) },
    })
}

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
#[inline]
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
    rs_rdma_rw_ctx_init: rdma_rw_ctx_init,
    rs_rdma_rw_ctx_init_bvec: rdma_rw_ctx_init_bvec,
    rs_rdma_rw_ctx_signature_init: rdma_rw_ctx_signature_init,
    rs_rdma_rw_ctx_wrs: rdma_rw_ctx_wrs,
    rs_rdma_rw_ctx_post: rdma_rw_ctx_post,
    rs_rdma_rw_ctx_destroy: rdma_rw_ctx_destroy,
    rs_rdma_rw_ctx_destroy_bvec: rdma_rw_ctx_destroy_bvec,
    rs_rdma_rw_ctx_destroy_signature: rdma_rw_ctx_destroy_signature,
    rs_rdma_rw_mr_factor: rdma_rw_mr_factor,
    rs_rdma_rw_max_send_wr: rdma_rw_max_send_wr,
}
