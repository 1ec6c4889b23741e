// SPDX-License-Identifier: GPL-2.0

//! Creating, changing and destroying QPs.

use kernel::{
    error::from_result,
    time::{delay::fsleep, Delta},
};
use rdma_rw_rs::prelude::*;

use super::{adapter, cq, srq};
use crate::{
    adapter::{
        port::GSI_QP_NUMBER,
        qp::{Attributes, Qp, WorkQueue},
        retry::Retries,
        MAX_READ_DEPTH,
    },
    bindings::{self, ib_qp, ib_qp_attr, ib_qp_init_attr, ib_udata},
    Fault, Profile,
};

#[repr(C)]
struct DriverQp {
    ib: ib_qp,
    /// It is also the number of any QP but the GSI QP.
    handle: u32,
}

/// # Safety
///
/// `qp` must be a QP of a strict device.
pub(super) unsafe fn handle(qp: *mut ib_qp) -> u32 {
    // SAFETY: ib_core allocated it with the size of a `DriverQp`.
    unsafe { (*qp.cast::<DriverQp>()).handle }
}

/// The name by which consumers know a QP.
#[derive(Clone, Copy)]
pub(crate) struct QpPointer(*mut ib_qp);

// SAFETY: An event handler may be called on any CPU.
unsafe impl Send for QpPointer {}

impl QpPointer {
    pub(crate) fn as_raw(self) -> *mut ib_qp {
        self.0
    }

    /// Calls the consumer's event handler.
    ///
    /// # Safety
    ///
    /// The QP must be alive.
    pub(crate) unsafe fn report(self, kind: bindings::ib_event_type) {
        // SAFETY: By this function's contract. These fields are constant.
        let (device, handler, context) = unsafe {
            (
                (*self.0).device,
                (*self.0).event_handler,
                (*self.0).qp_context,
            )
        };
        // SAFETY: An `ib_event` is integers and raw pointers.
        let mut event: bindings::ib_event = unsafe { core::mem::zeroed() };
        (event.device, event.event) = (device, kind);
        event.element.bindgen_union_field = self.0 as u64;
        if let Some(handler) = handler {
            // SAFETY: The handler takes an event of its QP, and that QP's context.
            unsafe { handler(&mut event, context) };
        }
    }
}

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_qp = size_of::<DriverQp>();
    ops.create_qp = Some(create_qp);
    ops.modify_qp = Some(modify_qp);
    ops.query_qp = Some(query_qp);
    ops.destroy_qp = Some(destroy_qp);
}

/// The bytes that mlx5 sets aside for each WR of an RC QP.
fn wqe_size(attr: &ib_qp_init_attr) -> u32 {
    // The control segment, and the segments of a registration.
    const OVERHEAD: u32 = 132;
    let payload = u32::max(attr.cap.max_send_sge * 16, attr.cap.max_inline_data + 4);
    let size = (OVERHEAD + payload).next_multiple_of(64);
    size.max(if has_integrity(attr) { 512 } else { 0 })
}

/// The size of WR in which mlx5 counts `max_qp_wr`.
const NOMINAL_WQE_SIZE: u32 = 256;

fn has_integrity(attr: &ib_qp_init_attr) -> bool {
    attr.create_flags & bindings::IB_QP_CREATE_INTEGRITY_EN as u32 != 0
}

fn check(profile: &Profile, attr: &ib_qp_init_attr) -> Result {
    let known_flags = match profile.has_integrity() {
        true => bindings::IB_QP_CREATE_INTEGRITY_EN as u32,
        false => 0,
    };
    let known_type = attr.qp_type == bindings::IB_QPT_RC
        || (attr.qp_type == bindings::IB_QPT_GSI && !profile.is_iwarp());
    let cap = &attr.cap;
    let bytes = |wrs: u32, size: u32| u64::from(wrs) * u64::from(size);
    if !known_type || attr.create_flags & !known_flags != 0 {
        Err(EOPNOTSUPP)
    } else if attr.send_cq.is_null()
        || attr.recv_cq.is_null()
        || cap.max_send_wr.max(cap.max_recv_wr) > profile.max_qp_wr
        || cap.max_send_sge > profile.max_send_sge
        || cap.max_recv_sge > profile.max_recv_sge
        || cap.max_inline_data > profile.max_inline_data
    {
        Err(EINVAL)
    } else if profile.sizes_wqes
        && bytes(cap.max_send_wr, wqe_size(attr)) > bytes(profile.max_qp_wr, NOMINAL_WQE_SIZE)
    {
        Err(ENOMEM)
    } else {
        Ok(())
    }
}

/// It grants exactly what was asked for.
///
/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn create_qp(
    ib: *mut ib_qp,
    attr: *mut ib_qp_init_attr,
    _udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, pd, attr) = unsafe { (adapter((*ib).device), (*ib).pd, &*attr) };
    from_result(|| {
        check(&adapter.profile, attr)?;
        adapter.lock().risk(Fault::Allocation)?;
        // SAFETY: Neither is null, and a QP's CQs are of its own device.
        let (send_cq, receive_cq) = unsafe { (cq::handle(attr.send_cq), cq::handle(attr.recv_cq)) };
        // SAFETY: So is its SRQ.
        let srq = (!attr.srq.is_null()).then(|| unsafe { srq::handle(attr.srq) });
        let is_gsi = attr.qp_type == bindings::IB_QPT_GSI;
        let attributes = Attributes {
            pd: pd as usize,
            signals_all: attr.sq_sig_type == bindings::IB_SIGNAL_ALL_WR,
            integrity: has_integrity(attr),
            is_gsi,
            send_cq,
            receive_cq,
            srq,
            max_inline_data: attr.cap.max_inline_data,
        };
        let send = WorkQueue::new(attr.cap.max_send_wr, attr.cap.max_send_sge)?;
        let receive = match srq {
            None => WorkQueue::new(attr.cap.max_recv_wr, attr.cap.max_recv_sge)?,
            Some(_) => WorkQueue::new(0, 0)?,
        };
        let qp = KBox::new(
            Qp::new(QpPointer(ib), attributes, send, receive)?,
            GFP_KERNEL,
        )?;
        let mut state = adapter.lock();
        let inserted = match is_gsi && state.port.gsi.is_some() {
            true => Err(qp),
            false => state.qps.insert(qp),
        };
        if is_gsi && inserted.is_ok() {
            state.port.gsi = inserted.as_ref().ok().copied();
        }
        // Freeing can sleep, so it waits until the lock is released.
        drop(state);
        // SAFETY: It is a `DriverQp`, which only this call knows yet.
        let driver = unsafe { &mut *ib.cast::<DriverQp>() };
        driver.handle = inserted.map_err(|_| ENOMEM)?;
        driver.ib.qp_num = if is_gsi { GSI_QP_NUMBER } else { driver.handle };
        Ok(0)
    })
}

/// Both ends of a connection are on this device, so the path is ignored.
///
/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn modify_qp(
    ib: *mut ib_qp,
    attr: *mut ib_qp_attr,
    mask: c_int,
    _udata: *mut ib_udata,
) -> c_int {
    macro_rules! given {
        ($bit:ident, $field:ident) => {
            // SAFETY: By the callbacks' contract, the fields that the mask names are initialised.
            (mask as u32 & bindings::$bit != 0).then(|| unsafe { (*attr).$field })
        };
    }
    // SAFETY: By the callbacks' contract.
    let (adapter, number) = unsafe { (adapter((*ib).device), handle(ib)) };
    let to = given!(IB_QP_STATE, qp_state);
    let initiator_depth = given!(IB_QP_MAX_QP_RD_ATOMIC, max_rd_atomic).map(u32::from);
    let responder_resources = given!(IB_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic).map(u32::from);
    if initiator_depth.max(responder_resources) > Some(MAX_READ_DEPTH) {
        return EINVAL.to_errno();
    }
    from_result(|| {
        adapter.update(|state| {
            state.risk(Fault::StateChange)?;
            let from = state.qps.get(number).ok_or(EINVAL)?.state;
            to.map_or(Ok(()), |to| state.move_qp(&adapter.bus, number, to))?;
            let qp = state.qps.get(number).ok_or(EINVAL)?;
            qp.peer = given!(IB_QP_DEST_QPN, dest_qp_num).or(qp.peer);
            qp.initiator_depth = initiator_depth.unwrap_or(qp.initiator_depth);
            qp.responder_resources = responder_resources.unwrap_or(qp.responder_resources);
            let old = qp.retries;
            qp.retries = Retries {
                timeout: given!(IB_QP_TIMEOUT, timeout).or(old.timeout),
                retry_cnt: given!(IB_QP_RETRY_CNT, retry_cnt).unwrap_or(old.retry_cnt),
                rnr_retry: given!(IB_QP_RNR_RETRY, rnr_retry).unwrap_or(old.rnr_retry),
                min_rnr_timer: given!(IB_QP_MIN_RNR_TIMER, min_rnr_timer)
                    .unwrap_or(old.min_rnr_timer),
            };
            // The IB CM has made a connection when the second of its QPs is ready to send.
            let is_ready = (from, qp.state) == (bindings::IB_QPS_RTR, bindings::IB_QPS_RTS);
            let peer = qp.peer.filter(|_| is_ready && state.port.gsi.is_some());
            let peer = peer.and_then(|peer| state.qps.get(peer));
            state.counts.connections +=
                u64::from(peer.is_some_and(|qp| qp.is_connected_to(number)));
            Ok(0)
        })
    })
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn query_qp(
    ib: *mut ib_qp,
    attr: *mut ib_qp_attr,
    _mask: c_int,
    init: *mut ib_qp_init_attr,
) -> c_int {
    // SAFETY: By the callbacks' contract. Zero is a value of every field of both.
    let (adapter, number, attr, init) = unsafe {
        attr.write_bytes(0, 1);
        init.write_bytes(0, 1);
        (adapter((*ib).device), handle(ib), &mut *attr, &mut *init)
    };
    let mut state = adapter.lock();
    let Some(qp) = state.qps.get(number) else {
        return EINVAL.to_errno();
    };
    attr.qp_state = qp.state;
    attr.cur_qp_state = qp.state;
    attr.dest_qp_num = qp.peer.unwrap_or(0);
    attr.max_rd_atomic = qp.initiator_depth as u8;
    attr.max_dest_rd_atomic = qp.responder_resources as u8;
    for cap in [&mut attr.cap, &mut init.cap] {
        (cap.max_send_wr, cap.max_send_sge) = (qp.send.depth, qp.send.max_sges);
        (cap.max_recv_wr, cap.max_recv_sge) = (qp.receive.depth, qp.receive.max_sges);
        cap.max_inline_data = qp.attributes.max_inline_data;
    }
    0
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn destroy_qp(ib: *mut ib_qp, _udata: *mut ib_udata) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, number) = unsafe { (adapter((*ib).device), handle(ib)) };
    adapter.update(|state| state.abandon(number));
    // The iWARP CM lets go when it hears, from the worker, that the connection has ended. An
    // event lets go when its handler returns.
    let in_use = |qp: &mut Qp| qp.references > 0;
    while adapter.lock().qps.get(number).is_some_and(in_use) {
        fsleep(Delta::from_millis(1));
    }
    // Freeing can sleep, so it waits until the lock is released.
    let _removed = adapter.lock().qps.remove(number);
    0
}
