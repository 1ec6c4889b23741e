// SPDX-License-Identifier: GPL-2.0

//! Identifiers of the RDMA connection manager, for reliable connections.

mod event;

pub(crate) use event::{CmEvent, Terms};

use super::{Device, Port};
use crate::{
    bindings::{self, rdma_cm_event, rdma_cm_id},
    prelude::*,
    sys::net::{Namespace, RawAddress},
};
use core::{net::SocketAddr, ptr};
use kernel::{
    error::{from_err_ptr, to_result},
    sync::{Arc, ArcBorrow},
};

/// Receives an identifier's events, one at a time.
///
/// The methods may sleep, but not wait for another thread's call on the identifier, nor drop it or
/// one that they adopt.
pub(crate) trait CmHandler: Send + Sync + Sized + 'static {
    fn on_event(this: ArcBorrow<'_, Self>, event: CmEvent<'_>);

    /// A peer wants to connect to a listener. The request is rejected unless it is adopted.
    fn on_request(_this: ArcBorrow<'_, Self>, _request: NewId<'_>, _terms: Terms<'_>) {}
}

/// Who uses an identifier.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CmCaller {
    Thread,
    /// In [`CmHandler::on_request`] for its own request.
    Handler,
}

/// The identifier that comes with a connection request.
pub(crate) struct NewId<'a> {
    raw: *mut rdma_cm_id,
    adopted: &'a mut bool,
}

impl NewId<'_> {
    pub(crate) fn adopt<H: CmHandler>(self, handler: Arc<H>) -> CmId {
        *self.adopted = true;
        // SAFETY: The request's handler may set it, since no other event can run meanwhile.
        unsafe { (*self.raw).context = Arc::as_ptr(&handler).cast_mut().cast() };
        // SAFETY: The same holds for this field.
        unsafe { (*self.raw).event_handler = Some(dispatch::<H>) };
        // INVARIANT: `dispatch` will now leave the identifier to us.
        CmId {
            raw: self.raw,
            _handler: handler,
        }
    }
}

/// # Safety
///
/// Only the connection manager may call this, for a [`CmId`] whose handler is an `H`, or for a
/// request to one.
unsafe extern "C" fn dispatch<H: CmHandler>(id: *mut rdma_cm_id, raw: *mut rdma_cm_event) -> c_int {
    // SAFETY: The `CmId` keeps its context, which is an `H`, until no event can run.
    let handler = unsafe { ArcBorrow::<H>::from_raw((*id).context.cast()) };
    // SAFETY: The event is ours to read during this call.
    let raw = unsafe { &*raw };
    if raw.event == bindings::RDMA_CM_EVENT_CONNECT_REQUEST {
        let mut adopted = false;
        let request = NewId {
            raw: id,
            adopted: &mut adopted,
        };
        // SAFETY: The event is being handled, and all identifiers here are for reliable connections.
        H::on_request(handler, request, unsafe { Terms::from_event(raw) });
        // An error makes the connection manager reject the request and destroy `id`.
        return if adopted { 0 } else { ECONNREFUSED.to_errno() };
    }
    // SAFETY: The event is being handled, and all identifiers here are for reliable connections.
    if let Some(event) = unsafe { CmEvent::from_raw(raw) } {
        H::on_event(handler, event);
    }
    0
}

/// A `struct rdma_cm_id`. It keeps its device registered. Every method, and dropping, may sleep.
///
/// # Invariants
///
/// `raw` is ours to destroy, its context is `_handler`, and its events go to [`dispatch`] for the
/// type of that.
pub(crate) struct CmId {
    raw: *mut rdma_cm_id,
    _handler: Arc<dyn Send + Sync>,
}

// SAFETY: The connection manager does its own locking, and the handler is `Send` and `Sync`.
unsafe impl Send for CmId {}
// SAFETY: The connection manager does its own locking.
unsafe impl Sync for CmId {}

impl CmId {
    pub(crate) fn new<H: CmHandler>(namespace: &Namespace, handler: Arc<H>) -> Result<Self> {
        let (net, context) = (namespace.as_raw(), Arc::as_ptr(&handler).cast_mut().cast());
        // SAFETY: The context is what `dispatch` expects, and outlives the identifier.
        let raw = unsafe { bindings::rs_shim_rdma_create_id(net, Some(dispatch::<H>), context) };
        // INVARIANT: Just created so.
        Ok(Self {
            raw: from_err_ptr(raw)?,
            _handler: handler,
        })
    }

    pub(crate) fn as_raw(&self) -> *mut rdma_cm_id {
        self.raw
    }

    /// The port and its number, once an address is resolved or a request adopted.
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

    /// The local and the peer's address. Not while connecting, when iWARP writes them again.
    pub(crate) fn addresses(&self) -> (SocketAddr, SocketAddr) {
        // SAFETY: The identifier is valid.
        let both = unsafe { &raw const (*self.raw).route.addr };
        // SAFETY: Each storage is larger than a `RawAddress`.
        let local = unsafe { *(&raw const (*both).src_addr).cast::<RawAddress>() };
        // SAFETY: Each storage is larger than a `RawAddress`.
        let peer = unsafe { *(&raw const (*both).dst_addr).cast::<RawAddress>() };
        (local.into(), peer.into())
    }

    /// Whether packets for the peer go to this side's own address. Call when [`Self::addresses`]
    /// may be, once the route is resolved or a request adopted.
    pub(crate) fn is_loopback(&self) -> bool {
        let (local, peer) = self.addresses();
        // SAFETY: The identifier is valid, and its route is constant once it is set.
        let paths = unsafe { (*self.raw).route.num_pri_alt_paths };
        if paths != 1 || local.ip() != peer.ip() {
            return paths == 0 && local.ip() == peer.ip();
        }
        // On InfiniBand and RoCE a request only claims its IP address. Packets follow the path.
        // SAFETY: The identifier is valid, and its route is constant once it is set.
        let path = unsafe { (*self.raw).route.path_rec };
        // SAFETY: The route has that one record.
        let gids = unsafe { [&raw const (*path).sgid, &raw const (*path).dgid] };
        // SAFETY: A GID is 16 bytes.
        let [source, destination] = gids.map(|gid| unsafe { gid.cast::<[u8; 16]>().read() });
        // SAFETY: The record is valid.
        let slid = unsafe { bindings::rs_shim_sa_path_get_slid(path) };
        // SAFETY: The record is valid.
        source == destination && slid == unsafe { bindings::rs_shim_sa_path_get_dlid(path) }
    }

    pub(crate) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout_ms: u32,
    ) -> Result {
        let (mut source, peer) = (source.map(RawAddress::from), RawAddress::from(peer));
        let source = source.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        let (peer, timeout) = (ptr::from_ref(&peer), timeout_ms as c_ulong);
        // SAFETY: The identifier and the addresses are valid.
        to_result(unsafe {
            bindings::rdma_resolve_addr(self.raw, source.cast(), peer.cast(), timeout)
        })
    }

    pub(crate) fn resolve_route(&self, timeout_ms: u32) -> Result {
        // SAFETY: The identifier is valid.
        to_result(unsafe { bindings::rdma_resolve_route(self.raw, timeout_ms as c_ulong) })
    }

    /// Listens for the family of `local` alone. Returns the port number, which the connection
    /// manager chooses if that of `local` is zero.
    pub(crate) fn listen(&self, local: SocketAddr, backlog: u16) -> Result<u16> {
        if local.ip().is_unspecified() {
            // SAFETY: The identifier is valid.
            to_result(unsafe { bindings::rdma_set_afonly(self.raw, 1) })?;
        }
        let mut local = RawAddress::from(local);
        // SAFETY: The identifier and the address are valid.
        to_result(unsafe { bindings::rdma_bind_addr(self.raw, (&raw mut local).cast()) })?;
        // SAFETY: The identifier is valid.
        to_result(unsafe { bindings::rdma_listen(self.raw, backlog.into()) })?;
        Ok(self.addresses().0.port())
    }

    pub(crate) fn connect(&self, terms: Terms<'_>) -> Result {
        // SAFETY: The identifier is valid, and the private data outlives the call.
        to_result(unsafe { bindings::rdma_connect(self.raw, &mut terms.to_raw()?) })
    }

    pub(crate) fn accept(&self, terms: Terms<'_>, caller: CmCaller) -> Result {
        let mut terms = terms.to_raw()?;
        // SAFETY: The identifier is valid, and the private data outlives the call.
        self.as_handler(caller, || unsafe {
            bindings::rdma_accept(self.raw, &mut terms)
        })
    }

    pub(crate) fn reject(&self, private_data: &[u8], caller: CmCaller) -> Result {
        let (data, len) = event::raw_private_data(private_data)?;
        let reason = event::BY_CONSUMER as u8;
        // SAFETY: The identifier is valid, and the private data outlives the call.
        self.as_handler(caller, || unsafe {
            bindings::rdma_reject(self.raw, data, len, reason)
        })
    }

    /// Answering a request outside its handler takes the handler's lock.
    fn as_handler(&self, caller: CmCaller, answer: impl FnOnce() -> c_int) -> Result {
        if caller == CmCaller::Handler {
            return to_result(answer());
        }
        // SAFETY: The identifier is valid.
        unsafe { bindings::rdma_lock_handler(self.raw) };
        let status = answer();
        // SAFETY: Locked above.
        unsafe { bindings::rdma_unlock_handler(self.raw) };
        to_result(status)
    }

    /// Does nothing if there is no connection.
    pub(crate) fn disconnect(&self) {
        // SAFETY: The identifier is valid.
        unsafe { bindings::rdma_disconnect(self.raw) };
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: By the type invariant. No event runs after this, so the handler may go.
        unsafe { bindings::rdma_destroy_id(self.raw) };
    }
}
