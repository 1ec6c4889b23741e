// SPDX-License-Identifier: GPL-2.0

//! Creating and destroying SRQs.

use kernel::error::from_result;
use rdma_rw_rs::prelude::*;

use super::adapter;
use crate::{
    adapter::{qp::WorkQueue, receive::Srq},
    bindings::{self, ib_srq, ib_udata},
    Fault,
};

#[repr(C)]
struct DriverSrq {
    ib: ib_srq,
    handle: u32,
}

/// # Safety
///
/// `srq` must be an SRQ of a strict device.
pub(super) unsafe fn handle(srq: *mut ib_srq) -> u32 {
    // SAFETY: ib_core allocated it with the size of a `DriverSrq`.
    unsafe { (*srq.cast::<DriverSrq>()).handle }
}

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_srq = size_of::<DriverSrq>();
    ops.create_srq = Some(create_srq);
    ops.query_srq = Some(query_srq);
    ops.destroy_srq = Some(destroy_srq);
}

/// It grants exactly what was asked for.
///
/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn create_srq(
    ib: *mut ib_srq,
    init: *mut bindings::ib_srq_init_attr,
    _udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, pd, init) = unsafe { (adapter((*ib).device), (*ib).pd as usize, &*init) };
    let (profile, asked) = (&adapter.profile, &init.attr);
    from_result(|| {
        if profile.max_srq_wr == 0 || init.srq_type != bindings::IB_SRQT_BASIC {
            return Err(EOPNOTSUPP);
        } else if !(1..=profile.max_srq_wr).contains(&asked.max_wr)
            || asked.max_sge > profile.max_recv_sge
        {
            return Err(EINVAL);
        }
        adapter.lock().risk(Fault::Allocation)?;
        let queue = WorkQueue::new(asked.max_wr, asked.max_sge)?;
        let srq = KBox::new(Srq { pd, queue }, GFP_KERNEL)?;
        let inserted = adapter.lock().srqs.insert(srq);
        let handle = inserted.map_err(|_| ENOMEM)?;
        // SAFETY: It is a `DriverSrq`, which only this call knows yet.
        unsafe { (*ib.cast::<DriverSrq>()).handle = handle };
        Ok(0)
    })
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn query_srq(ib: *mut ib_srq, attr: *mut bindings::ib_srq_attr) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, handle) = unsafe { (adapter((*ib).device), handle(ib)) };
    let mut state = adapter.lock();
    let Some(srq) = state.srqs.get(handle) else {
        return EINVAL.to_errno();
    };
    let sizes = bindings::ib_srq_attr {
        max_wr: srq.queue.depth,
        max_sge: srq.queue.max_sges,
        srq_limit: 0,
    };
    // SAFETY: By the callbacks' contract.
    unsafe { attr.write(sizes) };
    0
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn destroy_srq(ib: *mut ib_srq, _udata: *mut ib_udata) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, handle) = unsafe { (adapter((*ib).device), handle(ib)) };
    // Freeing can sleep, so it waits until the lock is released.
    let _removed = adapter.lock().srqs.remove(handle);
    0
}
