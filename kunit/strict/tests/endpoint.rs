// SPDX-License-Identifier: GPL-2.0

//! One side of a connection request, on the iWARP CM itself.

use core::ptr;

use kernel::{
    error::{from_err_ptr, to_result},
    io::poll::read_poll_timeout,
    new_mutex,
    prelude::*,
    sync::Mutex,
    time::Delta,
};
use rdma_fixture::Side;
use rdma_rw_rs::sys::bindings::{self, iw_cm_event, iw_cm_id};

/// The answer to a connect call: its status, and the first byte of its private data.
pub(crate) type Reply = (Result, Option<u8>);

#[derive(Clone, Copy, Default)]
struct Seen {
    reply: Option<Reply>,
    /// The address of the id that a request came with.
    request: Option<usize>,
}

/// # Invariants
///
/// It owns `id`, whose context is `seen`, and the id of the request in `seen`.
pub(crate) struct Endpoint<'a> {
    id: *mut iw_cm_id,
    side: &'a Side,
    seen: Pin<KBox<Mutex<Seen>>>,
}

/// # Safety
///
/// Only for the iWARP CM, with an id of an [`Endpoint`].
unsafe extern "C" fn handle(id: *mut iw_cm_id, event: *mut iw_cm_event) -> c_int {
    // SAFETY: Both are valid, and so is the context until the id is destroyed.
    let (seen, event) = unsafe { (&*(*id).context.cast::<Mutex<Seen>>(), &*event) };
    if event.event == bindings::IW_CM_EVENT_CONNECT_REQUEST {
        seen.lock().request = Some(id as usize);
    } else {
        // SAFETY: There is at least one byte.
        let data = (event.private_data_len > 0).then(|| unsafe { *event.private_data.cast() });
        seen.lock().reply = Some((to_result(event.status), data));
    }
    0
}

impl<'a> Endpoint<'a> {
    /// Both of its addresses are `port` of the IPv4 wildcard.
    pub(crate) fn new(side: &'a Side, port: u16) -> Result<Self> {
        let seen = KBox::pin_init(new_mutex!(Seen::default()), GFP_KERNEL)?;
        let context = ptr::from_ref(&*seen).cast_mut().cast();
        let address = [bindings::AF_INET as u16, port.to_be()];
        // SAFETY: The device and the context outlive the id, whose addresses are the consumer's
        // to set and start with a family and a port.
        unsafe {
            let id = bindings::iw_create_cm_id(side.device(), Some(handle), context);
            let id = from_err_ptr(id)?;
            (&raw mut (*id).local_addr)
                .cast::<[u16; 2]>()
                .write(address);
            (&raw mut (*id).remote_addr)
                .cast::<[u16; 2]>()
                .write(address);
            // INVARIANT: It was just created so.
            Ok(Self { id, side, seen })
        }
    }

    fn wait<T>(&self, pick: impl Fn(Seen) -> Option<T>) -> Result<T> {
        let poll = || Ok(pick(*self.seen.lock()));
        let (pause, limit) = (Delta::from_millis(10), Delta::from_secs(60));
        read_poll_timeout(poll, Option::is_some, pause, limit)?.ok_or(EINVAL)
    }

    pub(crate) fn listen(&self) -> Result {
        // SAFETY: The id is alive, by the invariant.
        to_result(unsafe { bindings::iw_cm_listen(self.id, 1) })
    }

    pub(crate) fn connect(&self) -> Result {
        // SAFETY: The id and the QP are alive, and there is no private data.
        to_result(unsafe {
            let mut parameters = bindings::iw_cm_conn_param {
                private_data: ptr::null(),
                private_data_len: 0,
                ord: 1,
                ird: 1,
                qpn: (*self.side.qp()).qp_num,
            };
            bindings::iw_cm_connect(self.id, &mut parameters)
        })
    }

    pub(crate) fn reply(&self) -> Result<Reply> {
        self.wait(|seen| seen.reply)
    }

    /// Waits for a request, and rejects it with one byte of private data.
    pub(crate) fn reject(&self, data: u8) -> Result {
        let request = self.wait(|seen| seen.request)? as *mut iw_cm_id;
        // SAFETY: The id is alive, by the invariant, and the data is one byte.
        to_result(unsafe { bindings::iw_cm_reject(request, ptr::from_ref(&data).cast(), 1) })
    }
}

impl Drop for Endpoint<'_> {
    fn drop(&mut self) {
        // SAFETY: Both are owned, by the invariant. No request comes once the first is gone.
        unsafe {
            bindings::iw_destroy_cm_id(self.id);
            let request = self.seen.lock().request;
            if let Some(request) = request {
                bindings::iw_destroy_cm_id(request as *mut iw_cm_id);
            }
        }
    }
}
