// SPDX-License-Identifier: GPL-2.0

//! QPs with what the fixture's lack: an SRQ, inline data, and a record of their events.

use core::ptr;

use kernel::{
    error::{from_err_ptr, to_result},
    io::poll::read_poll_timeout,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma_fixture::{zeroed, Done, Side};
use rdma_rw_rs::sys::bindings::{self, ib_event_type as Event, ib_qp_attr, ib_recv_wr};

use crate::{
    bed::Bed,
    wr::{Span, Wr},
};

type Events = Mutex<KVec<Event>>;

/// Has `post` post a receive whose SGEs are `spans`, and which completes on a CQ of `side`.
fn post_receive(
    side: &Side,
    spans: &[Span],
    post: impl FnOnce(&bindings::ib_device_ops, &ib_recv_wr, &mut *const ib_recv_wr) -> Option<c_int>,
) -> Result<Arc<Done>> {
    let (done, mut sges) = (side.done()?, KVec::new());
    for span in spans {
        sges.push(span.sge(), GFP_KERNEL)?;
    }
    let mut wr = ib_recv_wr {
        sg_list: sges.as_mut_ptr(),
        num_sge: sges.len().try_into()?,
        ..zeroed()
    };
    wr.__bindgen_anon_1.bindgen_union_field = done.cqe() as u64;
    // SAFETY: The side keeps its device, whose operations are constant.
    let ops = unsafe { &(*side.device()).ops };
    to_result(post(ops, &wr, &mut ptr::null()).ok_or(EOPNOTSUPP)?).map(|()| done)
}

/// An SRQ in the PD of a bed's peer.
///
/// # Invariants
///
/// It owns `raw`.
pub(crate) struct Srq<'a> {
    raw: *mut bindings::ib_srq,
    side: &'a Side,
}

impl<'a> Srq<'a> {
    pub(crate) fn new(bed: &Bed<'a>, max_wr: u32, max_sge: u32) -> Result<Self> {
        let side = &bed.pair.peer;
        // SAFETY: Zero is a value of every field, and makes it a basic SRQ.
        let mut init: bindings::ib_srq_init_attr = unsafe { core::mem::zeroed() };
        (init.attr.max_wr, init.attr.max_sge) = (max_wr, max_sge);
        // SAFETY: The side keeps its PD.
        let raw = from_err_ptr(unsafe {
            bindings::ib_create_srq_user(side.pd(), &mut init, ptr::null_mut(), ptr::null_mut())
        })?;
        // INVARIANT: It was just created.
        Ok(Self { raw, side })
    }

    pub(crate) fn receive(&self, spans: &[Span]) -> Result<Arc<Done>> {
        post_receive(self.side, spans, |ops, wr, bad| {
            // SAFETY: The SRQ is alive, and a bed's device writes only mapped memory.
            Some(unsafe { ops.post_srq_recv?(self.raw, wr, bad) })
        })
    }
}

impl Drop for Srq<'_> {
    fn drop(&mut self) {
        // SAFETY: It is owned, by the invariant.
        let status = unsafe { bindings::ib_destroy_srq_user(self.raw, ptr::null_mut()) };
        kernel::warn_on!(status != 0);
    }
}

/// What a pair of extra QPs is created with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras<'a> {
    pub(crate) max_inline_data: u32,
    /// For the peer's QP.
    pub(crate) srq: Option<&'a Srq<'a>>,
}

/// A further QP on the PD and the CQ of one of a bed's sides.
///
/// # Invariants
///
/// It owns `raw`, whose context is `events`.
pub(crate) struct Qp<'a> {
    raw: *mut bindings::ib_qp,
    side: &'a Side,
    events: Pin<KBox<Events>>,
}

/// # Safety
///
/// Only for the device, with the context of a [`Qp`].
unsafe extern "C" fn record(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: The event is valid, and so is the context until the QP is destroyed.
    let (event, events) = unsafe { ((*event).event, &*context.cast::<Events>()) };
    kernel::warn_on!(events.lock().push(event, GFP_KERNEL).is_err());
}

impl<'a> Qp<'a> {
    fn new(side: &'a Side, extras: Extras<'a>) -> Result<Self> {
        let events = KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        // SAFETY: The side keeps its QP.
        let cq = unsafe { (*side.qp()).send_cq };
        let mut init = bindings::ib_qp_init_attr {
            event_handler: Some(record),
            qp_context: ptr::from_ref::<Events>(&events).cast_mut().cast(),
            send_cq: cq,
            recv_cq: cq,
            srq: extras.srq.map_or(ptr::null_mut(), |srq| srq.raw),
            qp_type: bindings::IB_QPT_RC,
            ..zeroed()
        };
        (init.cap.max_send_wr, init.cap.max_send_sge) = (4, 1);
        (init.cap.max_recv_wr, init.cap.max_recv_sge) = (4, 1);
        init.cap.max_inline_data = extras.max_inline_data;
        let caller = c"rdma_strict_tests".as_char_ptr();
        // SAFETY: The PD, the CQ, the SRQ and the context outlive the QP.
        let raw = unsafe { bindings::ib_create_qp_kernel(side.pd(), &mut init, caller) };
        let raw = from_err_ptr(raw)?;
        // INVARIANT: It was just created so.
        let qp = Self { raw, side, events };
        qp.move_to(bindings::IB_QPS_INIT).map(|()| qp)
    }

    /// The local QP and the peer's, in the state INIT.
    pub(crate) fn unconnected(bed: &Bed<'a>, extras: Extras<'a>) -> Result<(Self, Self)> {
        let local = Self::new(
            &bed.pair.local,
            Extras {
                srq: None,
                ..extras
            },
        )?;
        Ok((local, Self::new(&bed.pair.peer, extras)?))
    }

    /// The same, ready to send. They have no READ resources, and no retries.
    pub(crate) fn connected(bed: &Bed<'a>, extras: Extras<'a>) -> Result<(Self, Self)> {
        let (local, peer) = Self::unconnected(bed, extras)?;
        for (qp, other) in [(&local, &peer), (&peer, &local)] {
            qp.receive_from(other)?;
            qp.move_to(bindings::IB_QPS_RTS)?;
        }
        Ok((local, peer))
    }

    /// `mask` must name no path.
    fn modify(&self, mut attr: ib_qp_attr, mask: bindings::ib_qp_attr_mask) -> Result {
        // SAFETY: The QP is alive, and only the paths hold pointers.
        to_result(unsafe { bindings::ib_modify_qp(self.raw, &mut attr, mask as c_int) })
    }

    pub(crate) fn move_to(&self, qp_state: bindings::ib_qp_state) -> Result {
        self.modify(
            ib_qp_attr {
                qp_state,
                ..zeroed()
            },
            bindings::IB_QP_STATE,
        )
    }

    pub(crate) fn set_timeout(&self, timeout: u8) -> Result {
        self.modify(
            ib_qp_attr {
                timeout,
                ..zeroed()
            },
            bindings::IB_QP_TIMEOUT,
        )
    }

    /// Moves it to RTR.
    pub(crate) fn receive_from(&self, other: &Self) -> Result {
        let attr = ib_qp_attr {
            qp_state: bindings::IB_QPS_RTR,
            // SAFETY: That QP is alive.
            dest_qp_num: unsafe { (*other.raw).qp_num },
            ..zeroed()
        };
        self.modify(attr, bindings::IB_QP_STATE | bindings::IB_QP_DEST_QPN)
    }

    /// Posts a SEND, a WRITE or a READ with one SGE. Every WR is signalled.
    pub(crate) fn post(&self, wr: Wr<'_>) -> Result<Arc<Done>> {
        let (done, mut sge) = (self.side.done()?, wr.local.sge());
        let mut raw = bindings::ib_rdma_wr {
            wr: zeroed(),
            remote_addr: wr.remote.address,
            rkey: wr.remote.key,
        };
        (raw.wr.opcode, raw.wr.send_flags) = (wr.opcode, wr.flags);
        (raw.wr.sg_list, raw.wr.num_sge) = (&raw mut sge, 1);
        raw.wr.__bindgen_anon_1.bindgen_union_field = done.cqe() as u64;
        // SAFETY: The side keeps its device, whose operations are constant.
        let post = unsafe { (*self.side.device()).ops.post_send }.ok_or(EOPNOTSUPP)?;
        // SAFETY: The QP is alive. A bed's device copies the WR, and writes only mapped memory.
        to_result(unsafe { post(self.raw, (&raw const raw).cast(), &mut ptr::null()) })?;
        Ok(done)
    }

    pub(crate) fn receive(&self, span: Span) -> Result<Arc<Done>> {
        post_receive(self.side, &[span], |ops, wr, bad| {
            // SAFETY: The QP is alive, and a bed's device writes only mapped memory.
            Some(unsafe { ops.post_recv?(self.raw, wr, bad) })
        })
    }

    pub(crate) fn drain(&self) {
        // SAFETY: The QP is alive, and this is no completion handler.
        unsafe { bindings::ib_drain_qp(self.raw) }
    }

    /// Waits until it has had as many events as are `expected`, and tells whether it had those.
    pub(crate) fn saw(&self, expected: &[Event]) -> Result<bool> {
        let count = || Ok(self.events.lock().len());
        let (pause, limit) = (Delta::from_millis(10), Delta::from_secs(60));
        read_poll_timeout(count, |&count| count >= expected.len(), pause, limit)?;
        Ok(**self.events.lock() == *expected)
    }
}

impl Drop for Qp<'_> {
    fn drop(&mut self) {
        // SAFETY: It is owned, by the invariant.
        let status = unsafe { bindings::ib_destroy_qp_user(self.raw, ptr::null_mut()) };
        kernel::warn_on!(status != 0);
    }
}
