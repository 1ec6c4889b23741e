// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/rw.h>` that initialise a context.
//!
//! Two of them choose between a short cut and the whole procedure. Both ways keep the export's
//! signature, so that passing the call on is a jump. How they are split is what measured best.

use super::count_or_errno;
use crate::{
    bindings::{
        bio_vec, bvec_iter, dma_data_direction, ib_qp, ib_sig_attrs, rdma_rw_ctx, scatterlist,
    },
    rw::{Bvecs, RawCtx, Request, SgList},
    verbs::{Direction, Qp},
};
use kernel::prelude::*;

#[inline(always)]
fn request(dir: dma_data_direction, remote_addr: u64, rkey: u32) -> Result<Request> {
    Ok(Request::new(Direction::from_raw(dir)?, remote_addr, rkey))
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
    // SAFETY: The same requirements.
    unsafe {
        if sg_cnt == 1 {
            init_one_entry(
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
        } else {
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
}

/// # Safety
///
/// As for [`rs_rdma_rw_ctx_init`].
#[inline(never)]
unsafe extern "C" fn init_one_entry(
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

same_signatures! {
    rs_rdma_rw_ctx_init: rdma_rw_ctx_init,
    rs_rdma_rw_ctx_init_bvec: rdma_rw_ctx_init_bvec,
    rs_rdma_rw_ctx_signature_init: rdma_rw_ctx_signature_init,
}
