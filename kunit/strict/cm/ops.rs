// SPDX-License-Identifier: GPL-2.0

//! The operations that the iWARP CM calls.

use core::ptr;

use kernel::{error::from_result, prelude::*};

use super::{End, Id, Offer};
use crate::{
    bindings::{self, ib_qp, iw_cm_conn_param, iw_cm_id},
    verbs::adapter,
};

pub(crate) fn install(ib: &mut bindings::ib_device) {
    ib.iw_driver_flags = bindings::IW_F_NO_PORT_MAP;
    ib.ops.iw_get_qp = Some(get_qp);
    ib.ops.iw_add_ref = Some(add_ref);
    ib.ops.iw_rem_ref = Some(rem_ref);
    ib.ops.iw_create_listen = Some(create_listen);
    ib.ops.iw_destroy_listen = Some(destroy_listen);
    ib.ops.iw_connect = Some(connect);
    ib.ops.iw_accept = Some(accept);
    ib.ops.iw_reject = Some(reject);
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn get_qp(ib: *mut bindings::ib_device, number: c_int) -> *mut ib_qp {
    // SAFETY: By the callbacks' contract.
    let adapter = unsafe { adapter(ib) };
    let mut state = adapter.lock();
    let qp = state.qps.get(number as u32);
    qp.map_or(ptr::null_mut(), |qp| qp.ib.as_raw())
}

/// # Safety
///
/// `ib` must be a QP of a strict device.
unsafe fn count_references(ib: *mut ib_qp, change: i32) {
    // SAFETY: By this function's contract.
    let (adapter, number) = unsafe { (adapter((*ib).device), (*ib).qp_num) };
    let mut state = adapter.lock();
    if let Some(qp) = state.qps.get(number) {
        qp.references = qp.references.saturating_add_signed(change);
    }
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn add_ref(ib: *mut ib_qp) {
    // SAFETY: By the callbacks' contract.
    unsafe { count_references(ib, 1) }
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn rem_ref(ib: *mut ib_qp) {
    // SAFETY: By the callbacks' contract.
    unsafe { count_references(ib, -1) }
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn create_listen(id: *mut iw_cm_id, _backlog: c_int) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, id) = unsafe { (adapter((*id).device), Id::new(id)) };
    from_result(|| adapter.cm.lock().listen(id).map(|()| 0))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn destroy_listen(id: *mut iw_cm_id) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, id) = unsafe { (adapter((*id).device), Id::new(id)) };
    adapter.cm.lock().stop_listening(&id);
    0
}

/// # Safety
///
/// `data` must be null or have `length` bytes for `'a`.
unsafe fn private_data<'a>(data: *const c_void, length: usize) -> &'a [u8] {
    match data.is_null() {
        true => &[],
        // SAFETY: By this function's contract.
        false => unsafe { core::slice::from_raw_parts(data.cast(), length) },
    }
}

/// # Safety
///
/// `id` must be alive, and `param` and its private data valid for `'a`.
unsafe fn decode<'a>(id: *mut iw_cm_id, param: *const iw_cm_conn_param) -> (End, Offer<'a>) {
    // SAFETY: By this function's contract.
    let (id, param) = unsafe { (Id::new(id), &*param) };
    let offer = Offer {
        initiator_depth: param.ord,
        responder_resources: param.ird,
        // SAFETY: By this function's contract.
        data: unsafe { private_data(param.private_data, param.private_data_len.into()) },
    };
    (End { id, qp: param.qpn }, offer)
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn connect(id: *mut iw_cm_id, param: *mut iw_cm_conn_param) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, (end, offer)) = unsafe { (adapter((*id).device), decode(id, param)) };
    from_result(|| adapter.cm.lock().connect(adapter, end, offer).map(|()| 0))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn accept(id: *mut iw_cm_id, param: *mut iw_cm_conn_param) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, (end, offer)) = unsafe { (adapter((*id).device), decode(id, param)) };
    from_result(|| adapter.cm.lock().accept(&adapter, end, offer).map(|()| 0))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn reject(id: *mut iw_cm_id, data: *const c_void, length: u8) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, id, data) = unsafe {
        (
            adapter((*id).device),
            Id::new(id),
            private_data(data, length.into()),
        )
    };
    from_result(|| adapter.cm.lock().reject(&id, data).map(|()| 0))
}
