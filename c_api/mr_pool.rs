// SPDX-License-Identifier: GPL-2.0

//! `<rdma/mr_pool.h>`.

use crate::{
    bindings::{self, ib_mr, ib_mr_type, ib_qp, list_head},
    mr_pool::MrPool,
    observe::connections,
    prelude::*,
    verbs::{MrShape, Qp},
};
use core::ptr::{self, NonNull};
use kernel::error::from_result;

/// # Safety
///
/// `qp` must be a kernel QP, and `list` an initialised list that only pools of that QP use.
#[inline(always)]
unsafe fn pool<'a>(qp: *mut ib_qp, list: *mut list_head) -> MrPool<'a> {
    // SAFETY: The consumer passes a live QP, and a list that only its pools use.
    unsafe { MrPool::from_raw(Qp::from_raw(qp), list) }
}

/// # Safety
///
/// As for [`pool`].
#[no_mangle]
unsafe extern "C" fn rs_ib_mr_pool_init(
    qp: *mut ib_qp,
    list: *mut list_head,
    nr: c_int,
    mr_type: ib_mr_type,
    depth: u32,
    protection_depth: u32,
) -> c_int {
    from_result(|| {
        let shape = match mr_type {
            bindings::IB_MR_TYPE_MEM_REG => MrShape::Pages { depth },
            bindings::IB_MR_TYPE_SG_GAPS => MrShape::Gaps { depth },
            bindings::IB_MR_TYPE_INTEGRITY => MrShape::Integrity {
                depth,
                protection_depth,
            },
            _ => return Err(EINVAL),
        };
        let count = u32::try_from(nr).map_err(|_| EINVAL)?;
        // SAFETY: The consumer passes a live QP, which it does not destroy during the call.
        unsafe { connections::open(Qp::from_raw(qp), None)? };
        // SAFETY: The consumer passes a live QP, and a list that only its pools use.
        unsafe { pool(qp, list) }.grow(count, shape).map(|()| 0)
    })
}

/// # Safety
///
/// As for [`pool`].
#[no_mangle]
unsafe extern "C" fn rs_ib_mr_pool_get(qp: *mut ib_qp, list: *mut list_head) -> *mut ib_mr {
    // SAFETY: The consumer passes a live QP, and a list that only its pools use.
    unsafe { pool(qp, list) }
        .get()
        .map_or(ptr::null_mut(), |lease| lease.into_raw())
}

/// # Safety
///
/// As for [`pool`]. `mr` must be null or out of this pool, and the caller gives it up.
#[no_mangle]
unsafe extern "C" fn rs_ib_mr_pool_put(qp: *mut ib_qp, list: *mut list_head, mr: *mut ib_mr) {
    // SAFETY: The list is this live QP's, and the consumer gives up an MR that came from it.
    unsafe { pool(qp, list).put_all(NonNull::new(mr).into_iter()) }
}

/// # Safety
///
/// As for [`pool`].
#[no_mangle]
unsafe extern "C" fn rs_ib_mr_pool_destroy(qp: *mut ib_qp, list: *mut list_head) {
    // SAFETY: The consumer passes a live QP, and a list that only its pools use.
    unsafe { pool(qp, list) }.destroy()
}

same_signatures! {
    rs_ib_mr_pool_init: ib_mr_pool_init,
    rs_ib_mr_pool_get: ib_mr_pool_get,
    rs_ib_mr_pool_put: ib_mr_pool_put,
    rs_ib_mr_pool_destroy: ib_mr_pool_destroy,
}
