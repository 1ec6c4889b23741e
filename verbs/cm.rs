// SPDX-License-Identifier: GPL-2.0

//! Identifiers of the RDMA connection manager, for reliable connections.

use super::{Device, Port};
use crate::{
    bindings::{self, rdma_cm_event, rdma_cm_id},
    prelude::*,
};
use core::{mem::ManuallyDrop, net::SocketAddr, ptr, slice};
use kernel::{
    error::{from_err_ptr, to_result},
    sync::Arc,
};

/// What one side of a connection proposes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms<'a> {
    pub(crate) private_data: &'a [u8],
    /// The most READs at a time that this side answers, and that it issues.
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
}

impl Terms<'_> {
    /// Points to the private data.
    fn to_raw(self) -> Result<bindings::rdma_conn_param> {
        Ok(bindings::rdma_conn_param {
            private_data: match self.private_data {
                [] => ptr::null(),
                bytes => bytes.as_ptr().cast(),
            },
            private_data_len: self.private_data.len().try_into()?,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: 1,
            retry_count: 7,
            // Without limit: a slow receiver holds the sender up, and ends nothing.
            rnr_retry_count: 7,
            srq: 0,
            qp_num: 0,
            qkey: 0,
        })
    }

    /// # Safety
    ///
    /// `event` must be a connection request or an established connection that is being handled.
    unsafe fn from_event(event: &rdma_cm_event) -> Terms<'_> {
        // SAFETY: Such an event has `conn`, whose private data lives as long as it does.
        let (conn, private_data) = unsafe {
            let conn = event.param.conn.as_ref();
            let bytes = conn.private_data.cast::<u8>();
            let len = conn.private_data_len.into();
            let data = (!bytes.is_null()).then(|| slice::from_raw_parts(bytes, len));
            (conn, data.unwrap_or_default())
        };
        Terms {
            private_data,
            responder_resources: conn.responder_resources,
            initiator_depth: conn.initiator_depth,
        }
    }
}

pub(crate) enum CmEvent<'a> {
    AddressResolved,
    RouteResolved,
    /// A peer has called a listener. The call is rejected unless it is adopted.
    Request(Call<'a>, Terms<'a>),
    Established(Terms<'a>),
    /// The identifier is of no further use. On `ENODEV`, a device's removal is waiting for it.
    Ended(Error),
}

/// Receives an identifier's events, one at a time.
pub(crate) trait CmHandler: Send + Sync + Sized {
    /// May sleep, but not wait for a call on the identifier, nor drop it or one that it adopts.
    fn on_event(this: &Arc<Self>, event: CmEvent<'_>);
}

/// The new identifier of a connection request.
pub(crate) struct Call<'a> {
    raw: *mut rdma_cm_id,
    adopted: &'a mut bool,
}

impl Call<'_> {
    pub(crate) fn adopt<H: CmHandler>(self, handler: Arc<H>) -> CmId<H> {
        *self.adopted = true;
        // SAFETY: The request's handler may set these, since no other event can run meanwhile.
        unsafe {
            (*self.raw).context = Arc::as_ptr(&handler).cast_mut().cast();
            (*self.raw).event_handler = Some(dispatch::<H>);
        }
        // INVARIANT: `dispatch` will now leave the identifier to us.
        CmId {
            raw: self.raw,
            _handler: handler,
        }
    }
}

/// # Safety
///
/// Only the connection manager may call this, for a [`CmId<H>`] or a request to one.
unsafe extern "C" fn dispatch<H: CmHandler>(id: *mut rdma_cm_id, raw: *mut rdma_cm_event) -> c_int {
    // SAFETY: The `CmId` keeps its handler until no event can run, and the event is ours to read.
    let (handler, raw) = unsafe {
        let handler = Arc::<H>::from_raw((*id).context.cast_const().cast());
        (ManuallyDrop::new(handler), &*raw)
    };
    let failure = |usual| CmEvent::Ended(to_result(raw.status).err().unwrap_or(usual));
    let event = match raw.event {
        bindings::RDMA_CM_EVENT_CONNECT_REQUEST => {
            let mut adopted = false;
            let call = Call {
                raw: id,
                adopted: &mut adopted,
            };
            // SAFETY: The event is a connection request.
            let terms = unsafe { Terms::from_event(raw) };
            H::on_event(&handler, CmEvent::Request(call, terms));
            // An error makes the connection manager reject the call and destroy `id`.
            return if adopted { 0 } else { ECONNREFUSED.to_errno() };
        }
        bindings::RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
        bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
        bindings::RDMA_CM_EVENT_ESTABLISHED => {
            // SAFETY: The event is an established connection.
            CmEvent::Established(unsafe { Terms::from_event(raw) })
        }
        bindings::RDMA_CM_EVENT_REJECTED => CmEvent::Ended(ECONNREFUSED),
        bindings::RDMA_CM_EVENT_DISCONNECTED => CmEvent::Ended(ECONNRESET),
        bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::Ended(ENODEV),
        bindings::RDMA_CM_EVENT_ADDR_CHANGE => CmEvent::Ended(EADDRNOTAVAIL),
        bindings::RDMA_CM_EVENT_CONNECT_ERROR => failure(ECONNABORTED),
        bindings::RDMA_CM_EVENT_ADDR_ERROR
        | bindings::RDMA_CM_EVENT_ROUTE_ERROR
        | bindings::RDMA_CM_EVENT_UNREACHABLE => failure(EHOSTUNREACH),
        _ => return 0,
    };
    H::on_event(&handler, event);
    0
}

/// A `struct rdma_cm_id`. It keeps its device registered. Every method, and dropping, may sleep.
///
/// # Invariants
///
/// `raw` is ours to destroy, its context is `_handler`, and its events go to [`dispatch`].
pub(crate) struct CmId<H: CmHandler> {
    raw: *mut rdma_cm_id,
    _handler: Arc<H>,
}

// SAFETY: The connection manager does its own locking, and the handler is `Send` and `Sync`.
unsafe impl<H: CmHandler> Send for CmId<H> {}
// SAFETY: As for `Send`.
unsafe impl<H: CmHandler> Sync for CmId<H> {}

impl<H: CmHandler> CmId<H> {
    /// In the caller's network namespace.
    pub(crate) fn new(handler: Arc<H>) -> Result<Self> {
        let context = Arc::as_ptr(&handler).cast_mut().cast();
        // SAFETY: The context is what `dispatch` expects, and outlives the identifier.
        let raw = unsafe { bindings::rs_shim_rdma_create_id(Some(dispatch::<H>), context) };
        // INVARIANT: Just created so.
        Ok(Self {
            raw: from_err_ptr(raw)?,
            _handler: handler,
        })
    }

    pub(crate) fn as_raw(&self) -> *mut rdma_cm_id {
        self.raw
    }

    /// The port and its number, once an address is resolved or a call adopted.
    pub(crate) fn port(&self) -> Result<(Port<'_>, u32)> {
        // SAFETY: The identifier is valid, and the fields are constant once they are set.
        let (device, number) = unsafe { ((*self.raw).device, (*self.raw).port_num) };
        if device.is_null() {
            return Err(ENODEV);
        }
        // SAFETY: Removing a device waits until its identifiers are destroyed.
        let device = unsafe { Device::from_raw(device) };
        Ok((device.port(number)?, number))
    }

    pub(crate) fn resolve_address(&self, peer: SocketAddr, timeout_ms: u32) -> Result {
        let peer = RawAddress::new(peer);
        let (source, timeout) = (ptr::null_mut(), timeout_ms as c_ulong);
        // SAFETY: The identifier and the address are valid.
        to_result(unsafe {
            bindings::rdma_resolve_addr(self.raw, source, (&raw const peer).cast(), timeout)
        })
    }

    pub(crate) fn resolve_route(&self, timeout_ms: u32) -> Result {
        // SAFETY: The identifier is valid.
        to_result(unsafe { bindings::rdma_resolve_route(self.raw, timeout_ms as c_ulong) })
    }

    /// Returns the port number, which the connection manager chooses if that of `local` is zero.
    pub(crate) fn listen(&self, local: SocketAddr, backlog: u16) -> Result<u16> {
        let mut local = RawAddress::new(local);
        // SAFETY: The identifier and the address are valid. A bound address no longer changes,
        // and its storage is larger than a `RawAddress`.
        unsafe {
            to_result(bindings::rdma_bind_addr(self.raw, (&raw mut local).cast()))?;
            to_result(bindings::rdma_listen(self.raw, backlog.into()))?;
            let bound = (&raw const (*self.raw).route.addr.src_addr).cast::<RawAddress>();
            Ok(u16::from_be_bytes((*bound).port))
        }
    }

    pub(crate) fn connect(&self, terms: Terms<'_>) -> Result {
        // SAFETY: The identifier is valid, and the private data outlives the call.
        to_result(unsafe { bindings::rdma_connect(self.raw, &mut terms.to_raw()?) })
    }

    pub(crate) fn accept(&self, terms: Terms<'_>) -> Result {
        let mut terms = terms.to_raw()?;
        // SAFETY: As for `connect`. Accepting outside the handler needs the handler's lock.
        to_result(unsafe {
            bindings::rdma_lock_handler(self.raw);
            let status = bindings::rdma_accept(self.raw, &mut terms);
            bindings::rdma_unlock_handler(self.raw);
            status
        })
    }

    /// Does nothing if there is no connection.
    pub(crate) fn disconnect(&self) {
        // SAFETY: The identifier is valid.
        unsafe { bindings::rdma_disconnect(self.raw) };
    }
}

impl<H: CmHandler> Drop for CmId<H> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. No event runs after this, so the handler may go.
        unsafe { bindings::rdma_destroy_id(self.raw) };
    }
}

/// A `struct sockaddr_in6`, or a `struct sockaddr_in` with its address in `flow_or_ipv4`.
#[repr(C)]
struct RawAddress {
    family: u16,
    port: [u8; 2],
    flow_or_ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl RawAddress {
    fn new(address: SocketAddr) -> Self {
        let (family, flow_or_ipv4, ipv6, scope) = match address {
            SocketAddr::V4(v4) => (bindings::AF_INET, v4.ip().octets(), [0; 16], 0),
            SocketAddr::V6(v6) => {
                let flow = v6.flowinfo().to_be_bytes();
                (bindings::AF_INET6, flow, v6.ip().octets(), v6.scope_id())
            }
        };
        Self {
            family: family as u16,
            port: address.port().to_be_bytes(),
            flow_or_ipv4,
            ipv6,
            scope,
        }
    }
}
