// SPDX-License-Identifier: GPL-2.0

//! What the two sides of a connection tell each other, and what the connection manager reports.

use crate::{
    bindings::{self, rdma_cm_event, rdma_conn_param},
    prelude::*,
};
use core::{ptr, slice};
use kernel::error::to_result;

pub(super) const BY_CONSUMER: c_int = bindings::IB_CM_REJ_CONSUMER_DEFINED as c_int;

/// What one side of a connection proposes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms<'a> {
    pub(crate) private_data: &'a [u8],
    /// The most READs at a time that this side answers, and that it issues.
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
}

/// Private data as the connection manager takes it.
pub(super) fn raw_private_data(bytes: &[u8]) -> Result<(*const c_void, u8)> {
    let start = match bytes {
        [] => ptr::null(),
        bytes => bytes.as_ptr().cast(),
    };
    Ok((start, bytes.len().try_into()?))
}

impl Terms<'_> {
    /// Points to the private data.
    pub(super) fn to_raw(self) -> Result<rdma_conn_param> {
        let (private_data, private_data_len) = raw_private_data(self.private_data)?;
        Ok(rdma_conn_param {
            private_data,
            private_data_len,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: 1,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            srq: 0,
            qp_num: 0,
            qkey: 0,
        })
    }

    /// # Safety
    ///
    /// `event` must be one of a reliable connection that is being handled.
    pub(super) unsafe fn from_event(event: &rdma_cm_event) -> Terms<'_> {
        // SAFETY: Such an event has `conn`, zeroed where it says nothing.
        let conn = unsafe { event.param.conn.as_ref() };
        let (bytes, len) = (conn.private_data.cast::<u8>(), conn.private_data_len.into());
        // SAFETY: Private data lives as long as its event is being handled.
        let data = (!bytes.is_null()).then(|| unsafe { slice::from_raw_parts(bytes, len) });
        Terms {
            private_data: data.unwrap_or_default(),
            responder_resources: conn.responder_resources,
            initiator_depth: conn.initiator_depth,
            retry_count: conn.retry_count,
            rnr_retry_count: conn.rnr_retry_count,
        }
    }
}

pub(crate) enum CmEvent<'a> {
    AddressResolved,
    RouteResolved,
    Established(Terms<'a>),
    /// The peer declined, with this private data, or nothing listens.
    Rejected(&'a [u8]),
    /// The identifier is of no further use. On `ENODEV`, a device's removal is waiting for it.
    Ended(Error),
}

impl CmEvent<'_> {
    /// `None` for an event of no consequence.
    ///
    /// # Safety
    ///
    /// `raw` must be an event of a reliable connection that is being handled.
    pub(super) unsafe fn from_raw(raw: &rdma_cm_event) -> Option<CmEvent<'_>> {
        // SAFETY: The caller promises that the event is being handled.
        let terms = unsafe { Terms::from_event(raw) };
        let failure = |usual| CmEvent::Ended(to_result(raw.status).err().unwrap_or(usual));
        Some(match raw.event {
            bindings::RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
            bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
            bindings::RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established(terms),
            // iWARP gives an errno, and has no other private data than the peer's own.
            bindings::RDMA_CM_EVENT_REJECTED if raw.status < 0 || raw.status == BY_CONSUMER => {
                CmEvent::Rejected(terms.private_data)
            }
            bindings::RDMA_CM_EVENT_REJECTED => CmEvent::Rejected(&[]),
            bindings::RDMA_CM_EVENT_DISCONNECTED => CmEvent::Ended(ECONNRESET),
            bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::Ended(ENODEV),
            bindings::RDMA_CM_EVENT_ADDR_CHANGE => CmEvent::Ended(EADDRNOTAVAIL),
            bindings::RDMA_CM_EVENT_CONNECT_ERROR => failure(ECONNABORTED),
            bindings::RDMA_CM_EVENT_ADDR_ERROR
            | bindings::RDMA_CM_EVENT_ROUTE_ERROR
            | bindings::RDMA_CM_EVENT_UNREACHABLE => failure(EHOSTUNREACH),
            _ => return None,
        })
    }
}
