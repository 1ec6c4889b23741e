// SPDX-License-Identifier: GPL-2.0

//! Just enough of rdma_cm to connect a port to itself, and to nothing else.
//!
//! Any host can reach a listener. So this one admits a single request, which must carry a random
//! token that only the connecting side knows.

use core::{
    net::{IpAddr, SocketAddr},
    ptr::{self, NonNull},
    slice,
};

use kernel::{
    error::{from_err_ptr, to_result},
    new_mutex,
    sync::{Arc, Mutex},
};
use rdma_rw_rs::{conn::nonce, prelude::*};

use super::{limit, signal::Signal, zeroed::zeroed};
use crate::{
    bindings::{self, rdma_cm_event, rdma_cm_event_type as EventType, rdma_cm_id},
    OWNER,
};

const RESOLVE_TIMEOUT_MS: c_ulong = 10_000;
const BACKLOG: c_int = 16;
const READ_DEPTH: u32 = 16;

type Token = [u8; 16];

/// A `struct sockaddr_in6`, or a `struct sockaddr_in` with its address in `flow_or_ipv4`.
#[repr(C)]
#[derive(Default)]
struct RawAddress {
    family: u16,
    port: [u8; 2],
    flow_or_ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl From<SocketAddr> for RawAddress {
    fn from(address: SocketAddr) -> Self {
        let mut raw = Self {
            port: address.port().to_be_bytes(),
            ..Self::default()
        };
        match address.ip() {
            IpAddr::V4(ip) => {
                (raw.family, raw.flow_or_ipv4) = (bindings::AF_INET as u16, ip.octets())
            }
            IpAddr::V6(ip) => (raw.family, raw.ipv6) = (bindings::AF_INET6 as u16, ip.octets()),
        }
        if let SocketAddr::V6(address) = address {
            raw.scope = address.scope_id();
        }
        raw
    }
}

/// What has happened to an id, and to the one that it admitted.
#[derive(Default)]
struct History {
    /// A bit for each kind of event that was a step towards a connection.
    steps: u32,
    /// Why there will be no further step.
    end: Option<Error>,
    /// The address of the admitted request's id, until an [`Id`] owns that.
    request: Option<usize>,
    strangers: u32,
}

impl History {
    fn has(&self, step: EventType) -> bool {
        self.steps & (1 << step) != 0
    }
}

#[pin_data]
struct Events {
    token: Token,
    #[pin]
    changed: Signal,
    #[pin]
    history: Mutex<History>,
}

/// # Invariants
///
/// It owns `raw`, whose context is `events`.
pub(crate) struct Id {
    raw: *mut rdma_cm_id,
    events: Arc<Events>,
}

/// # Safety
///
/// `request` must be a connection request that is being handled.
unsafe fn carries(request: &rdma_cm_event, token: &Token) -> bool {
    // SAFETY: The request of a reliable connection has this member.
    let conn = unsafe { request.param.conn.as_ref() };
    let (data, len) = (conn.private_data.cast::<u8>(), conn.private_data_len.into());
    // SAFETY: Private data lives as long as its event is being handled.
    !data.is_null() && unsafe { slice::from_raw_parts(data, len) }.starts_with(token)
}

/// # Safety
///
/// Only for rdma_cm, with an id whose context is an [`Events`].
unsafe extern "C" fn handle(id: *mut rdma_cm_id, event: *mut rdma_cm_event) -> c_int {
    // SAFETY: Both are valid, and the context lives until the id is destroyed.
    let (events, event) = unsafe { (&*(*id).context.cast::<Events>(), &*event) };
    let mut history = events.history.lock();
    let end = match event.event {
        bindings::RDMA_CM_EVENT_CONNECT_REQUEST => {
            // SAFETY: This is its handler.
            if history.has(event.event) || !unsafe { carries(event, &events.token) } {
                history.strangers = history.strangers.saturating_add(1);
                // rdma_cm then rejects the request, and destroys its id.
                return ECONNREFUSED.to_errno();
            }
            history.request = Some(id as usize);
            None
        }
        bindings::RDMA_CM_EVENT_ADDR_RESOLVED
        | bindings::RDMA_CM_EVENT_ROUTE_RESOLVED
        | bindings::RDMA_CM_EVENT_ESTABLISHED => None,
        bindings::RDMA_CM_EVENT_ADDR_ERROR
        | bindings::RDMA_CM_EVENT_ROUTE_ERROR
        | bindings::RDMA_CM_EVENT_UNREACHABLE => Some(EHOSTUNREACH),
        bindings::RDMA_CM_EVENT_REJECTED => Some(ECONNREFUSED),
        bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => Some(ENODEV),
        _ => Some(to_result(event.status).err().unwrap_or(ECONNABORTED)),
    };
    match end {
        None => history.steps |= 1 << event.event,
        Some(_) => history.end = history.end.or(end),
    }
    drop(history);
    events.changed.raise();
    0
}

impl Id {
    /// Binds a new id to a local address. Fails with `ENODEV` unless an RDMA port has that.
    pub(crate) fn bind(address: SocketAddr) -> Result<Self> {
        let events = try_pin_init!(Events {
            token: nonce()?,
            changed <- Signal::new(),
            history <- new_mutex!(History::default()),
        });
        let events = Arc::pin_init(events, GFP_KERNEL)?;
        // SAFETY: Only a task itself changes its namespaces.
        let net = NonNull::new(unsafe { bindings::rs_shim_current_net() }).ok_or(ESRCH)?;
        // SAFETY: The task keeps the namespace. The context outlives the id, and is what the
        // handler expects.
        let raw = from_err_ptr(unsafe {
            bindings::__rdma_create_kernel_id(
                net.as_ptr(),
                Some(handle),
                Arc::as_ptr(&events).cast_mut().cast(),
                bindings::RDMA_PS_TCP,
                bindings::IB_QPT_RC,
                OWNER.as_char_ptr(),
            )
        })?;
        // INVARIANT: It was just created so.
        let id = Self { raw, events };
        let mut address = RawAddress::from(address);
        // SAFETY: The id is alive, and the address is as long as its family says.
        to_result(unsafe { bindings::rdma_bind_addr(id.raw, (&raw mut address).cast()) })?;
        // A wildcard or a loopback address binds to no device, and would listen on all.
        id.device()?;
        Ok(id)
    }

    pub(crate) fn as_raw(&self) -> *mut rdma_cm_id {
        self.raw
    }

    pub(crate) fn device(&self) -> Result<*mut bindings::ib_device> {
        // SAFETY: The id is alive, by the invariant.
        let device = unsafe { (*self.raw).device };
        (!device.is_null()).then_some(device).ok_or(ENODEV)
    }

    pub(crate) fn port(&self) -> u32 {
        // SAFETY: The id is alive, by the invariant.
        unsafe { (*self.raw).port_num }
    }

    /// How many requests its listener rejected.
    pub(crate) fn strangers(&self) -> u32 {
        self.events.history.lock().strangers
    }

    fn await_step(&self, step: EventType) -> Result {
        loop {
            let history = self.events.history.lock();
            if history.has(step) {
                return Ok(());
            }
            history.end.map_or(Ok(()), Err)?;
            drop(history);
            self.events.changed.wait()?;
        }
    }

    /// Listens on a free port of `address`, and returns the address with that port.
    pub(crate) fn listen(mut address: SocketAddr) -> Result<(Self, SocketAddr)> {
        address.set_port(0);
        let id = Self::bind(address)?;
        // SAFETY: The id is alive.
        to_result(unsafe { bindings::rdma_listen(id.raw, BACKLOG) })?;
        // SAFETY: The id is alive, and its address has room for any family.
        let bound = unsafe { &*(&raw const (*id.raw).route.addr.src_addr).cast::<RawAddress>() };
        address.set_port(u16::from_be_bytes(bound.port));
        Ok((id, address))
    }

    /// A new id with a route to this listener, which has `address`.
    pub(crate) fn resolve(&self, address: SocketAddr) -> Result<Self> {
        let mut source = address;
        source.set_port(0);
        let id = Self::bind(source)?;
        let (mut from, to) = (RawAddress::from(source), RawAddress::from(address));
        let (from, to) = (ptr::from_mut(&mut from).cast(), ptr::from_ref(&to).cast());
        // SAFETY: The id is alive, and each address is as long as its family says.
        to_result(unsafe { bindings::rdma_resolve_addr(id.raw, from, to, RESOLVE_TIMEOUT_MS) })?;
        id.await_step(bindings::RDMA_CM_EVENT_ADDR_RESOLVED)?;
        // SAFETY: The id is alive.
        to_result(unsafe { bindings::rdma_resolve_route(id.raw, RESOLVE_TIMEOUT_MS) })?;
        id.await_step(bindings::RDMA_CM_EVENT_ROUTE_RESOLVED)?;
        (id.device()? == self.device()?).then_some(id).ok_or(EXDEV)
    }

    /// Connects to `listener`, which then stops listening. Returns the passive side's id.
    pub(crate) fn connect(&self, listener: Self) -> Result<Self> {
        let mut parameters = bindings::rdma_conn_param {
            private_data: listener.events.token.as_ptr().cast(),
            private_data_len: size_of::<Token>() as u8,
            ..self.parameters()?
        };
        // SAFETY: The id is alive, and the token outlives the call.
        to_result(unsafe { bindings::rdma_connect(self.raw, &mut parameters) })?;
        // If the request never arrives, this side may know why.
        listener
            .await_step(bindings::RDMA_CM_EVENT_CONNECT_REQUEST)
            .map_err(|error| match error {
                ETIMEDOUT => self.events.history.lock().end.unwrap_or(error),
                _ => error,
            })?;
        let request = listener.events.history.lock().request.take();
        // INVARIANT: A request's id is the consumer's to destroy, and has the listener's context.
        let passive = Self {
            raw: request.ok_or(EINVAL)? as *mut rdma_cm_id,
            events: listener.events.clone(),
        };
        (passive.device()? == self.device()?)
            .then_some(passive)
            .ok_or(EXDEV)
    }

    /// Accepts the request of `active`, and waits until both sides know.
    pub(crate) fn accept(&self, active: &Self) -> Result {
        let mut parameters = self.parameters()?;
        // SAFETY: The id is alive, and this is not its handler.
        unsafe { bindings::rdma_lock_handler(self.raw) };
        // SAFETY: The id is alive and locked, and the parameters point to nothing.
        let status = unsafe { bindings::rdma_accept(self.raw, &mut parameters) };
        // SAFETY: It was locked above.
        unsafe { bindings::rdma_unlock_handler(self.raw) };
        to_result(status)?;
        active.await_step(bindings::RDMA_CM_EVENT_ESTABLISHED)?;
        self.await_step(bindings::RDMA_CM_EVENT_ESTABLISHED)
    }

    fn parameters(&self) -> Result<bindings::rdma_conn_param> {
        let device = self.device()?;
        // SAFETY: The id keeps its device, whose attributes are constant.
        let limits = unsafe { &(*device).attrs };
        let depth = limit(limits.max_qp_rd_atom).min(limit(limits.max_qp_init_rd_atom));
        let depth = depth.min(READ_DEPTH) as u8;
        Ok(bindings::rdma_conn_param {
            responder_resources: depth,
            initiator_depth: depth,
            retry_count: 7,
            rnr_retry_count: 7,
            ..zeroed()
        })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: The id is owned, by the invariant, and this is not its handler.
        unsafe { bindings::rdma_destroy_id(self.raw) };
        // A listener may have admitted its request after the wait for that had ended.
        let request = self.events.history.lock().request.take();
        if let Some(request) = request {
            // SAFETY: No `Id` owns it, and this is not its handler.
            unsafe { bindings::rdma_destroy_id(request as *mut rdma_cm_id) };
        }
    }
}
