// SPDX-License-Identifier: GPL-2.0

//! The calls that create and destroy a QP. One without contexts goes to ib_core as it is.

use crate::{
    bindings::{self, ib_pd, ib_qp, ib_qp_init_attr, ib_udata, rdma_cm_id},
    mr_pool::registry,
    observe::{connections, failures},
    prelude::*,
    rw::{Consumer, NewQp, Relays},
    sys::net::RawAddress,
    verbs::{pd, CqShare, Device, Qp},
};
use core::{net::SocketAddr, ptr};
use kernel::error::{from_err_ptr, from_result, to_result};

/// `create` and `destroy` are ib_core's.
///
/// # Safety
///
/// `pd` must be a kernel PD, and `attr` valid for a QP in it. `create` must make such a QP.
unsafe fn create_qp(
    pd: *mut ib_pd,
    (port, peer): (u32, Option<SocketAddr>),
    attr: &mut ib_qp_init_attr,
    mut create: impl FnMut(&mut ib_qp_init_attr) -> Result<*mut ib_qp>,
    destroy: impl FnOnce(*mut ib_qp),
) -> Result<*mut ib_qp> {
    // SAFETY: A PD's device is constant, and outlives it.
    let device = unsafe { Device::from_raw((*pd).device) };
    // ib_core warns of a missing port, and goes on.
    if attr.cap.max_rdma_ctxs == 0 || (port == 0 && device.port(0).is_err()) {
        return create(attr);
    }
    // SAFETY: It is a kernel PD, which its owner keeps during the call.
    let consumer = Consumer::named(unsafe { pd::owner(pd) });
    // SAFETY: The attributes are valid for a QP in the PD, and so on its device.
    let new = unsafe { NewQp::new(device.port(port)?, attr, consumer) };
    let (raw, mut room) = new.create(attr, create)?;
    // SAFETY: The QP is new, in a kernel PD, and not destroyed before the borrow's last use.
    let qp = unsafe { Qp::from_raw(raw) };
    // SAFETY: The consumer does not have the QP yet.
    let listed = unsafe { connections::open(qp, peer) };
    // SAFETY: It is the one that `new` created, and the consumer does not have it yet.
    if let Err(error) = listed.and_then(|()| unsafe { new.provide_mrs(qp, &mut room) }) {
        failures::in_create(qp, error);
        connections::close(qp);
        let cq_share = registry::close(qp).or(room.cq_share);
        destroy(raw);
        // SAFETY: The QP is gone, and the PD keeps its device.
        unsafe { release(cq_share) };
        attr.cap = new.asked();
        return Err(error);
    }
    Ok(raw)
}

/// # Safety
///
/// As for [`CqShare::release`].
unsafe fn release(cq_share: Option<CqShare>) {
    if let Some(share) = cq_share {
        // SAFETY: By this function's contract.
        unsafe { share.release() };
    }
}

/// # Safety
///
/// As for `ib_create_qp_kernel()`.
#[no_mangle]
unsafe extern "C" fn rs_ib_create_qp_kernel(
    pd: *mut ib_pd,
    attr: *mut ib_qp_init_attr,
    caller: *const c_char,
) -> *mut ib_qp {
    // SAFETY: The consumer passes attributes that it leaves alone during the call.
    let attr = unsafe { &mut *attr };
    let create = |attr: &mut _| {
        // SAFETY: These are the consumer's arguments, with other sizes.
        from_err_ptr(unsafe { bindings::ib_create_qp_kernel(pd, attr, caller) })
    };
    let destroy = |qp| {
        // SAFETY: It is given the new QP, which nothing else knows.
        unsafe { bindings::ib_destroy_qp_user(qp, ptr::null_mut()) };
    };
    // SAFETY: The consumer passes a kernel PD, and attributes for it.
    unsafe { create_qp(pd, (attr.port_num, None), attr, create, destroy) }
        .unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// As for `rdma_create_qp()`.
#[no_mangle]
unsafe extern "C" fn rs_rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ib_pd,
    attr: *mut ib_qp_init_attr,
) -> c_int {
    // SAFETY: The consumer passes its own id, and attributes that it leaves alone during the call.
    let (port, attr) = unsafe { ((*id).port_num, &mut *attr) };
    // SAFETY: The id is valid, and its storage for an address is larger than a `RawAddress`.
    let peer = unsafe { *(&raw const (*id).route.addr.dst_addr).cast::<RawAddress>() }.ip();
    // SAFETY: These are the consumer's arguments, with other sizes. Success sets the id's QP.
    let create = |attr: &mut _| unsafe {
        to_result(bindings::rdma_create_qp(id, pd, attr)).map(|()| (*id).qp)
    };
    // SAFETY: It is called only if the id has the new QP.
    let destroy = |_| unsafe { bindings::rdma_destroy_qp(id) };
    // SAFETY: The consumer passes a kernel PD, and attributes for it.
    from_result(|| unsafe { create_qp(pd, (port, peer), attr, create, destroy) }.map(|_| 0))
}

/// # Safety
///
/// `qp` must be null or a QP that the caller is about to destroy.
unsafe fn close(qp: *mut ib_qp) -> Option<CqShare> {
    // SAFETY: The QP is valid unless it is null, and both fields are constant.
    if qp.is_null() || unsafe { (*qp).pd.is_null() || !(*qp).uobject.is_null() } {
        return None;
    }
    // SAFETY: It is a kernel QP with a PD.
    let qp = unsafe { Qp::from_raw(qp) };
    Relays::forget(qp);
    connections::close(qp);
    registry::close(qp)
}

/// # Safety
///
/// As for `ib_destroy_qp_user()`.
#[no_mangle]
unsafe extern "C" fn rs_ib_destroy_qp_user(qp: *mut ib_qp, udata: *mut ib_udata) -> c_int {
    // SAFETY: The consumer gives up a QP of its own.
    let (cq_share, status) = unsafe { (close(qp), bindings::ib_destroy_qp_user(qp, udata)) };
    // SAFETY: The QP is gone if that succeeded, and the consumer's PD keeps the device.
    unsafe { release(cq_share.filter(|_| status == 0)) };
    status
}

/// # Safety
///
/// As for `rdma_destroy_qp()`.
#[no_mangle]
unsafe extern "C" fn rs_rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: The consumer gives up its id's QP, which only its own calls change.
    let cq_share = unsafe { close((*id).qp) };
    // SAFETY: This is the consumer's own call.
    unsafe { bindings::rdma_destroy_qp(id) };
    // SAFETY: The QP is gone, and the id keeps the device.
    unsafe { release(cq_share) }
}

same_signatures! {
    rs_ib_create_qp_kernel: ib_create_qp_kernel,
    rs_ib_destroy_qp_user: ib_destroy_qp_user,
    rs_rdma_create_qp: rdma_create_qp,
    rs_rdma_destroy_qp: rdma_destroy_qp,
}
