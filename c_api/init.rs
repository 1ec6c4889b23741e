// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/rw.h>` that initialise a context.

use super::count_or_errno;
use crate::{
    bindings::{
        bio_vec, bvec_iter, dma_data_direction, ib_qp, ib_sig_attrs, rdma_rw_ctx, scatterlist,
    },
    compat::bvec_offset,
    prelude::*,
    rw::{Bvecs, RawCtx, Request, SgList},
    verbs::{Direction, Qp},
};

#[inline(always)]
fn request(dir: dma_data_direction, remote_addr: u64, rkey: u32) -> Option<Request> {
    Some(Request::new(
        Direction::from_raw(dir).ok()?,
        remote_addr,
        rkey,
    ))
}

/// Defines an export that tries a short cut for a list of one entry, before the whole procedure.
///
/// The procedure is a function of its own, so that the short cut does not pay for its stack frame.
/// It has a symbol so that it keeps the export's signature, which makes calling it a jump.
macro_rules! export_with_short_cut {
    (
        $(#[$docs:meta])*
        fn $export:ident($($argument:ident: $type:ty,)*);
        if $is_one_entry:expr => $short_cut:block
        else fn $full:ident $procedure:block
    ) => {
        $(#[$docs])*
        #[no_mangle]
        unsafe extern "C" fn $export($($argument: $type),*) -> c_int {
            if $is_one_entry {
                if let Some(result) = $short_cut {
                    return result;
                }
            }
            // SAFETY: The same requirements, and the short cut has changed nothing.
            unsafe { $full($($argument),*) }
        }

        $(#[$docs])*
        #[no_mangle]
        #[inline(never)]
        unsafe extern "C" fn $full($($argument: $type),*) -> c_int {
            count_or_errno($procedure)
        }
    };
}

export_with_short_cut! {
    /// # Safety
    ///
    /// As for [`RawCtx::from_raw`], [`Qp::from_raw`], [`SgList::from_raw`] and
    /// [`RawCtx::init_sg`].
    fn rs_rdma_rw_ctx_init(
        ctx: *mut rdma_rw_ctx,
        qp: *mut ib_qp,
        port_num: u32,
        sg: *mut scatterlist,
        sg_cnt: u32,
        sg_offset: u32,
        remote_addr: u64,
        rkey: u32,
        dir: dma_data_direction,
    );
    if sg_cnt == 1 => {
        match request(dir, remote_addr, rkey) {
            // SAFETY: The caller promises what each call needs.
            Some(request) if sg_offset == 0 => unsafe {
                RawCtx::from_raw(ctx).try_single(
                    Qp::from_raw(qp),
                    port_num,
                    request,
                    #[inline(always)]
                    || SgList::from_raw(sg, sg_cnt).ok()?.only_range(),
                    count_or_errno,
                )
            },
            _ => None,
        }
    } else fn rs_init_any_sg {
        // SAFETY: The caller promises what each call needs.
        unsafe {
            let ctx = RawCtx::from_raw(ctx);
            match (request(dir, remote_addr, rkey), SgList::from_raw(sg, sg_cnt)) {
                (Some(request), Ok(list)) => {
                    ctx.init_sg(Qp::from_raw(qp), port_num, list, sg_offset, request)
                }
                (None, _) => Err(ctx.refuse(EINVAL)),
                (_, Err(error)) => Err(ctx.refuse(error)),
            }
        }
    }
}

export_with_short_cut! {
    /// # Safety
    ///
    /// As for [`RawCtx::from_raw`], [`Qp::from_raw`], [`Bvecs::from_raw`] and
    /// [`RawCtx::init_bvec`].
    fn rs_rdma_rw_ctx_init_bvec(
        ctx: *mut rdma_rw_ctx,
        qp: *mut ib_qp,
        port_num: u32,
        bvecs: *const bio_vec,
        nr_bvec: u32,
        iter: bvec_iter,
        remote_addr: u64,
        rkey: u32,
        dir: dma_data_direction,
    );
    if nr_bvec == 1 => {
        match request(dir, remote_addr, rkey) {
            // SAFETY: The caller promises what each call needs.
            Some(request) if iter.bi_idx == 0 && bvec_offset(&iter) == 0 => unsafe {
                RawCtx::from_raw(ctx).try_single(
                    Qp::from_raw(qp),
                    port_num,
                    request,
                    #[inline(always)]
                    || Bvecs::from_raw(bvecs, nr_bvec, iter).ok()?.only_range(),
                    count_or_errno,
                )
            },
            _ => None,
        }
    } else fn rs_init_any_bvec {
        // SAFETY: The caller promises what each call needs.
        unsafe {
            let ctx = RawCtx::from_raw(ctx);
            match (request(dir, remote_addr, rkey), Bvecs::from_raw(bvecs, nr_bvec, iter)) {
                (Some(request), Ok(bvecs)) => {
                    ctx.init_bvec(Qp::from_raw(qp), port_num, bvecs, request)
                }
                (None, _) => Err(ctx.refuse(EINVAL)),
                (_, Err(error)) => Err(ctx.refuse(error)),
            }
        }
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
    // SAFETY: The caller promises what each call needs.
    count_or_errno(unsafe {
        let (ctx, qp) = (RawCtx::from_raw(ctx), Qp::from_raw(qp));
        let arguments = || -> Result<_> {
            let protection = (prot_sg_cnt != 0).then(|| SgList::from_raw(prot_sg, prot_sg_cnt));
            Ok((
                SgList::from_raw(sg, sg_cnt)?,
                protection.transpose()?,
                sig_attrs.as_ref().ok_or(EINVAL)?,
                request(dir, remote_addr, rkey).ok_or(EINVAL)?,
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
