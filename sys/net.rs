// SPDX-License-Identifier: GPL-2.0

//! Network namespaces and socket addresses.

use crate::{bindings, prelude::*};
use core::{
    net::{Ipv4Addr, SocketAddr, SocketAddrV6},
    ptr::NonNull,
};
use kernel::fmt;

/// A network namespace, which this keeps alive. No method sleeps.
///
/// # Invariants
///
/// It owns a reference to the `struct net`.
#[derive(PartialEq, Eq)]
pub struct Namespace(NonNull<bindings::net>);

// SAFETY: The reference count is atomic, and any thread may drop a reference.
unsafe impl Send for Namespace {}
// SAFETY: A shared reference only reads a sysctl or takes another reference.
unsafe impl Sync for Namespace {}

impl Namespace {
    /// That of the calling task. Fails with `ESRCH` if the task is exiting and has none left.
    pub fn current() -> Result<Self> {
        // SAFETY: Only a task itself changes its namespaces.
        let raw = NonNull::new(unsafe { bindings::rs_shim_current_net() }).ok_or(ESRCH)?;
        // SAFETY: The task holds a reference.
        Ok(unsafe { Self::from_raw(raw) })
    }

    /// # Safety
    ///
    /// Someone must hold a reference to `raw` during the call.
    unsafe fn from_raw(raw: NonNull<bindings::net>) -> Self {
        // SAFETY: The count is not zero, as the caller promises.
        unsafe { bindings::rs_shim_get_net(raw.as_ptr()) };
        // INVARIANT: Just taken.
        Self(raw)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::net {
        self.0.as_ptr()
    }

    /// Whether `net.ipv6.bindv6only` is set.
    pub(crate) fn binds_v6_only(&self) -> bool {
        // SAFETY: By the type invariant, the namespace is alive.
        unsafe { bindings::rs_shim_net_binds_v6_only(self.as_raw()) }
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Its address would show the kernel's layout.
        out.debug_struct("Namespace").finish_non_exhaustive()
    }
}

impl Clone for Namespace {
    fn clone(&self) -> Self {
        // SAFETY: By the type invariant, `self` holds a reference.
        unsafe { Self::from_raw(self.0) }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, the reference is ours.
        unsafe { bindings::rs_shim_put_net(self.as_raw()) }
    }
}

/// A `struct sockaddr_in6`, or a `struct sockaddr_in` with its address in `flow_or_ipv4`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RawAddress {
    family: u16,
    port: [u8; 2],
    flow_or_ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl RawAddress {
    /// `None` if it is unset, or of another family.
    pub(crate) fn ip(self) -> Option<SocketAddr> {
        matches!(self.family.into(), bindings::AF_INET | bindings::AF_INET6).then(|| self.into())
    }
}

impl From<SocketAddr> for RawAddress {
    fn from(address: SocketAddr) -> Self {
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

impl From<RawAddress> for SocketAddr {
    fn from(raw: RawAddress) -> Self {
        let port = u16::from_be_bytes(raw.port);
        if u32::from(raw.family) == bindings::AF_INET {
            return Self::new(Ipv4Addr::from(raw.flow_or_ipv4).into(), port);
        }
        let flow = u32::from_be_bytes(raw.flow_or_ipv4);
        SocketAddrV6::new(raw.ipv6.into(), port, flow, raw.scope).into()
    }
}
