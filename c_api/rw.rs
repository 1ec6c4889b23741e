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
    rw::{Bvecs, Provision, RawCtx, Request, SgList},
    verbs::{Device, Direction, Qp},
};
use core::ptr::{self, NonNull};
use kernel::prelude::*;

#[inline(always)]
fn request(dir: dma_data_direction, remote_addr: u64, rkey: u32) -> Result<Request> {
    Ok(Request::new(Direction::from_raw(dir)?, remote_addr, rkey))
}

#[inline(always)]
fn count_or_errno(result: Result<u32>) -> c_int {
    // A count is at most three for each page of `MAX_BYTES`, or for each of `MAX_ENTRIES`.
    result.map_or_else(Error::to_errno, |wrs| wrs as c_int)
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
    // SAFETY: The caller promises what each call needs.
    unsafe {
        if sg_cnt != 1 {
            return init_in_full(
                ctx,
                qp,
                port_num,
                sg,
                sg_cnt,
                sg_offset,
                remote_addr,
                rkey,
                dir,
            );
        }
        let range = || SgList::from_raw(sg, sg_cnt).ok()?.only_range();
        if let (true, Ok(request)) = (sg_offset == 0, request(dir, remote_addr, rkey)) {
            if let Some(result) =
                RawCtx::from_raw(ctx).try_single(Qp::from_raw(qp), port_num, request, range)
            {
                return count_or_errno(result);
            }
        }
        init_in_full(
            ctx,
            qp,
            port_num,
            sg,
            sg_cnt,
            sg_offset,
            remote_addr,
            rkey,
            dir,
        )
    }
}

/// Apart, and with the same signature, so that the short cut needs no stack frame for it.
///
/// # Safety
///
/// As for [`rs_rdma_rw_ctx_init`].
#[inline(never)]
unsafe extern "C" fn init_in_full(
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
    // SAFETY: The caller promises what each call needs.
    count_or_errno(unsafe {
        let (ctx, qp) = (RawCtx::from_raw(ctx), Qp::from_raw(qp));
        let refuse = |error| ctx.refuse(error);
        request(dir, remote_addr, rkey)
            .map_err(refuse)
            .and_then(|request| {
                let list = SgList::from_raw(sg, sg_cnt).map_err(refuse)?;
                ctx.init_sg(qp, port_num, list, sg_offset, request)
            })
    })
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
    // SAFETY: The caller promises what each call needs.
    unsafe {
        if nr_bvec != 1 {
            return init_bvec_in_full(
                ctx,
                qp,
                port_num,
                bvecs,
                nr_bvec,
                iter,
                remote_addr,
                rkey,
                dir,
            );
        }
        let range = || Bvecs::from_raw(bvecs, nr_bvec, iter).ok()?.only_range();
        if let (true, Ok(request)) = (
            iter.bi_idx == 0 && iter.bi_offset == 0,
            request(dir, remote_addr, rkey),
        ) {
            if let Some(result) =
                RawCtx::from_raw(ctx).try_single(Qp::from_raw(qp), port_num, request, range)
            {
                return count_or_errno(result);
            }
        }
        init_bvec_in_full(
            ctx,
            qp,
            port_num,
            bvecs,
            nr_bvec,
            iter,
            remote_addr,
            rkey,
            dir,
        )
    }
}

/// Apart, and with the same signature, so that the short cut needs no stack frame for it.
///
/// # Safety
///
/// As for [`rs_rdma_rw_ctx_init_bvec`].
#[inline(never)]
unsafe extern "C" fn init_bvec_in_full(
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
    // SAFETY: The caller promises what each call needs.
    count_or_errno(unsafe {
        let (ctx, qp) = (RawCtx::from_raw(ctx), Qp::from_raw(qp));
        let refuse = |error| ctx.refuse(error);
        request(dir, remote_addr, rkey)
            .map_err(refuse)
            .and_then(|request| {
                let bvecs = Bvecs::from_raw(bvecs, nr_bvec, iter).map_err(refuse)?;
                ctx.init_bvec(qp, port_num, bvecs, request)
            })
    })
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
    // SAFETY: The caller promises what each call needs.
    count_or_errno(unsafe {
        let (ctx, qp) = (RawCtx::from_raw(ctx), Qp::from_raw(qp));
        let arguments = || -> Result<_> {
            let protection = (prot_sg_cnt != 0).then(|| SgList::from_raw(prot_sg, prot_sg_cnt));
            Ok((
                SgList::from_raw(sg, sg_cnt)?,
                protection.transpose()?,
                sig_attrs.as_ref().ok_or(EINVAL)?,
                request(dir, remote_addr, rkey)?,
            ))
        };
        match arguments() {
            Ok((data, protection, attributes, request)) => {
                ctx.init_signature(qp, port_num, data, protection, attributes, request)
            }
            Err(error) => Err(ctx.refuse(error)),
        }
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
    // SAFETY: The caller promises what each call needs.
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
    // SAFETY: The caller promises what each call needs.
    count_or_errno(unsafe { RawCtx::post(ctx.cast(), Qp::from_raw(qp), cqe, chain_wr) }.map(|()| 0))
}

/// # Safety
///
/// As for [`RawCtx::from_raw`], [`Qp::from_raw`] and [`RawCtx::destroy`].
#[inline(always)]
unsafe fn destroy(ctx: *mut rdma_rw_ctx, qp: *mut ib_qp) {
    // SAFETY: The caller promises what each call needs.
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
    // SAFETY: The same requirements.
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
    // SAFETY: The same requirements.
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
    // SAFETY: The same requirements.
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
    // SAFETY: The same requirements.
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
    // SAFETY: The same requirements.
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
    // SAFETY: The same requirements.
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
