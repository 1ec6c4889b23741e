// SPDX-License-Identifier: GPL-2.0

//! A reference to an `iw_cm_id`, and the events that are reported to it.

use core::ptr;

use kernel::{error::to_result, prelude::*};

use crate::bindings::{self, __kernel_sockaddr_storage as Address, iw_cm_id};

/// What one side proposes.
#[derive(Clone, Copy)]
pub(super) struct Offer<'a> {
    pub(super) initiator_depth: u32,
    pub(super) responder_resources: u32,
    pub(super) data: &'a [u8],
}

impl Offer<'_> {
    pub(super) fn without_data(self) -> Offer<'static> {
        Offer { data: &[], ..self }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Event<'a> {
    /// To a listener: the active side, and the token of its request.
    Request(&'a Id, usize, Offer<'a>),
    Accepted(Offer<'a>),
    Refused(Error, &'a [u8]),
    Established(Offer<'a>),
    Closed,
}

/// # Invariants
///
/// It holds a reference to the id.
#[derive(PartialEq)]
pub(super) struct Id(*mut iw_cm_id);

// SAFETY: Any thread may report events and drop the reference.
unsafe impl Send for Id {}

/// The family and the port, and then the host, of an IPv4 or IPv6 address.
fn split(address: &Address) -> (&[u8], &[u8]) {
    // SAFETY: A socket address is bytes, and those of an id start out zeroed.
    let bytes = unsafe { &*ptr::from_ref(address).cast::<[u8; size_of::<Address>()]>() };
    let is_ipv4 = u32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) == bindings::AF_INET;
    (&bytes[..4], &bytes[if is_ipv4 { 4..8 } else { 8..24 }])
}

impl Id {
    /// # Safety
    ///
    /// `id` must be alive.
    pub(super) unsafe fn new(id: *mut iw_cm_id) -> Self {
        // SAFETY: By this function's contract.
        unsafe { (*id).add_ref.map(|add_ref| add_ref(id)) };
        // INVARIANT: The iWARP CM always sets `add_ref`.
        Self(id)
    }

    fn addresses(&self) -> (Address, Address) {
        // SAFETY: The id is alive, by the invariant.
        unsafe { ((*self.0).m_local_addr, (*self.0).m_remote_addr) }
    }

    pub(super) fn token(&self) -> usize {
        // SAFETY: The id is alive, by the invariant.
        unsafe { (*self.0).provider_data as usize }
    }

    pub(super) fn listens_for(&self, active: &Self) -> bool {
        let (bound, wanted) = (self.addresses().0, active.addresses().1);
        let ((port, host), (wanted_port, wanted_host)) = (split(&bound), split(&wanted));
        port == wanted_port && (host == wanted_host || host.iter().all(|&byte| byte == 0))
    }

    /// Fails if a listener's backlog is full, or if private data cannot be copied.
    pub(super) fn report(&self, event: Event<'_>) -> Result {
        // SAFETY: Zero is a value of every field.
        let mut raw: bindings::iw_cm_event = unsafe { core::mem::zeroed() };
        (raw.local_addr, raw.remote_addr) = self.addresses();
        let mut offer = Offer {
            initiator_depth: 0,
            responder_resources: 0,
            data: &[],
        };
        raw.event = match event {
            Event::Request(active, token, theirs) => {
                (raw.remote_addr, raw.local_addr) = active.addresses();
                raw.provider_data = token as *mut c_void;
                offer = theirs;
                bindings::IW_CM_EVENT_CONNECT_REQUEST
            }
            Event::Accepted(theirs) => {
                offer = theirs;
                bindings::IW_CM_EVENT_CONNECT_REPLY
            }
            Event::Refused(error, data) => {
                (raw.status, offer.data) = (error.to_errno(), data);
                bindings::IW_CM_EVENT_CONNECT_REPLY
            }
            Event::Established(theirs) => {
                offer = theirs.without_data();
                bindings::IW_CM_EVENT_ESTABLISHED
            }
            Event::Closed => bindings::IW_CM_EVENT_CLOSE,
        };
        raw.ord = offer.initiator_depth.try_into()?;
        raw.ird = offer.responder_resources.try_into()?;
        raw.private_data_len = offer.data.len().try_into()?;
        if !offer.data.is_empty() {
            raw.private_data = offer.data.as_ptr().cast_mut().cast();
        }
        // SAFETY: The id is alive. The handler copies the event and its private data.
        to_result(unsafe { (*self.0).event_handler.ok_or(EINVAL)?(self.0, &mut raw) })
    }

    /// For an event without private data, which the iWARP CM has set room aside for.
    pub(super) fn notify(&self, event: Event<'_>) {
        kernel::warn_on!(self.report(event).is_err());
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: This is the reference of the invariant.
        unsafe { (*self.0).rem_ref.map(|rem_ref| rem_ref(self.0)) };
    }
}
