// SPDX-License-Identifier: GPL-2.0

//! The CQ verbs.

use kernel::{error::from_result, prelude::*};

use super::{adapter, QpPointer, PORT};
use crate::{
    adapter::{
        cq::{Completion, Cq, Extra},
        port::GSI_QP_NUMBER,
        MAX_CQES,
    },
    bindings::{self, ib_cq},
    Fault,
};

#[repr(C)]
struct DriverCq {
    ib: ib_cq,
    handle: u32,
}

/// # Safety
///
/// `cq` must be a CQ of a strict device.
pub(super) unsafe fn handle(cq: *mut ib_cq) -> u32 {
    // SAFETY: ib_core allocated it with the size of a `DriverCq`.
    unsafe { (*cq.cast::<DriverCq>()).handle }
}

/// # Invariants
///
/// The CQ is alive: `destroy_cq` drops this before ib_core frees it.
pub(crate) struct CqPointer(*mut ib_cq);

// SAFETY: A completion handler may be called on any CPU.
unsafe impl Send for CqPointer {}

impl CqPointer {
    /// The adapter's lock is held, which ib_core's handlers allow: they only schedule polling.
    pub(crate) fn interrupt(&self) {
        // SAFETY: The CQ is alive, by the invariant, and the handler takes its context.
        unsafe {
            if let Some(handler) = (*self.0).comp_handler {
                handler(self.0, (*self.0).cq_context);
            }
        }
    }

    pub(crate) fn is_polled_by_caller(&self) -> bool {
        // SAFETY: The CQ is alive, by the invariant.
        unsafe { bindings::strict_is_cq_worker(self.0) }
    }
}

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_cq = size_of::<DriverCq>();
    ops.create_cq = Some(create_cq);
    ops.destroy_cq = Some(destroy_cq);
    ops.poll_cq = Some(poll_cq);
    ops.req_notify_cq = Some(req_notify_cq);
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn create_cq(
    ib: *mut ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    _bundle: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, attr) = unsafe { (adapter((*ib).device), &*attr) };
    from_result(|| {
        if attr.flags != 0 || !(1..=MAX_CQES).contains(&attr.cqe) {
            return Err(EINVAL);
        }
        adapter.lock().risk(Fault::Allocation)?;
        // INVARIANT: It is either dropped in this call or put in the table.
        let cq = KBox::new(Cq::new(CqPointer(ib), attr.cqe)?, GFP_KERNEL)?;
        let inserted = adapter.lock().cqs.insert(cq);
        // SAFETY: It is a `DriverCq`, which only this call knows yet.
        let driver = unsafe { &mut *ib.cast::<DriverCq>() };
        driver.handle = inserted.map_err(|_| ENOMEM)?;
        driver.ib.cqe = attr.cqe as c_int;
        Ok(0)
    })
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn destroy_cq(ib: *mut ib_cq, _udata: *mut bindings::ib_udata) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, cq) = unsafe { (adapter((*ib).device), handle(ib)) };
    // Freeing can sleep, so it waits until the lock is released.
    let _removed = adapter.lock().cqs.remove(cq);
    0
}

fn describe(completion: &Completion, qp: QpPointer) -> bindings::ib_wc {
    // SAFETY: An `ib_wc` is integers and a raw pointer.
    let mut wc: bindings::ib_wc = unsafe { core::mem::zeroed() };
    wc.__bindgen_anon_1.bindgen_union_field = completion.id;
    wc.qp = qp.as_raw();
    match completion.outcome {
        Ok(success) => {
            wc.opcode = success.opcode;
            wc.byte_len = success.length;
            let (flags, word) = match success.extra {
                Extra::None => (0, 0),
                Extra::Invalidated(key) => (bindings::IB_WC_WITH_INVALIDATE, key),
                Extra::Immediate(data) => (bindings::IB_WC_WITH_IMM, data),
                Extra::Header { ipv4 } => {
                    (wc.src_qp, wc.port_num) = (GSI_QP_NUMBER, PORT);
                    wc.network_hdr_type = match ipv4 {
                        true => bindings::RDMA_NETWORK_IPV4 as u8,
                        false => bindings::RDMA_NETWORK_IPV6 as u8,
                    };
                    (
                        bindings::IB_WC_GRH | bindings::IB_WC_WITH_NETWORK_HDR_TYPE,
                        0,
                    )
                }
            };
            (wc.wc_flags, wc.ex.bindgen_union_field) = (flags as c_int, word);
        }
        // The verbs leave these undefined after an error, so they are made useless.
        Err(status) => (wc.status, wc.opcode, wc.byte_len) = (status, 0x7f, u32::MAX),
    }
    wc
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn poll_cq(ib: *mut ib_cq, room: c_int, wcs: *mut bindings::ib_wc) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, cq) = unsafe { (adapter((*ib).device), handle(ib)) };
    let mut state = adapter.lock();
    for polled in 0..room {
        let Some((completion, qp)) = state.poll(cq) else {
            return polled;
        };
        // SAFETY: The array has `room` entries.
        unsafe { wcs.add(polled as usize).write(describe(&completion, qp)) };
    }
    room.max(0)
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn req_notify_cq(ib: *mut ib_cq, flags: bindings::ib_cq_notify_flags) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, cq) = unsafe { (adapter((*ib).device), handle(ib)) };
    let missed = adapter.lock().arm(cq);
    (missed && flags & bindings::IB_CQ_REPORT_MISSED_EVENTS != 0).into()
}
