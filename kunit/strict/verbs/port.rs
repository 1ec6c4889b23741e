// SPDX-License-Identifier: GPL-2.0

//! What the IB CM needs of a RoCE port: a GID table, a P_Key, address handles and the link's state.

use kernel::{error::from_result, prelude::*};

use super::adapter;
use crate::{
    adapter::{
        port::{Gid, Path},
        Adapter,
    },
    bindings::{self, ib_ah, ib_device, ib_gid_attr},
};

#[repr(C)]
struct DriverAh {
    ib: ib_ah,
    path: Path,
}

/// # Safety
///
/// `ah` must be an address handle of a strict device.
pub(super) unsafe fn path(ah: *mut ib_ah) -> Path {
    // SAFETY: ib_core allocated it with the size of a `DriverAh`.
    unsafe { (*ah.cast::<DriverAh>()).path }
}

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_ah = size_of::<DriverAh>();
    ops.create_ah = Some(create_ah);
    ops.destroy_ah = Some(destroy_ah);
    ops.add_gid = Some(add_gid);
    ops.del_gid = Some(del_gid);
    ops.query_pkey = Some(query_pkey);
    ops.report_port_event = Some(report_port_event);
}

fn bytes(gid: &bindings::ib_gid) -> Gid {
    // SAFETY: Every member of the union is 16 bytes without padding.
    *unsafe { gid.raw.as_ref() }
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn create_ah(
    ah: *mut ib_ah,
    init: *mut bindings::rdma_ah_init_attr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (ah, route) = unsafe { (&mut *ah.cast::<DriverAh>(), &(*(*init).ah_attr).grh) };
    // SAFETY: It is null, or ib_core holds a reference for the handle.
    let Some(source) = (unsafe { ah.ib.sgid_attr.as_ref() }) else {
        return EINVAL.to_errno();
    };
    ah.path = Path {
        pd: ah.ib.pd as usize,
        source: bytes(&source.gid),
        destination: bytes(&route.dgid),
    };
    0
}

extern "C" fn destroy_ah(_ah: *mut ib_ah, _flags: u32) -> c_int {
    0
}

fn set_gid(attr: &ib_gid_attr, adapter: &Adapter, gid: Option<Gid>) -> c_int {
    from_result(|| {
        let gids = &mut adapter.lock().port.gids;
        *gids.get_mut(usize::from(attr.index)).ok_or(EINVAL)? = gid;
        Ok(0)
    })
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn add_gid(attr: *const ib_gid_attr, _context: *mut *mut c_void) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (attr, adapter) = unsafe { (&*attr, adapter((*attr).device)) };
    set_gid(attr, &adapter, Some(bytes(&attr.gid)))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn del_gid(attr: *const ib_gid_attr, _context: *mut *mut c_void) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (attr, adapter) = unsafe { (&*attr, adapter((*attr).device)) };
    set_gid(attr, &adapter, None)
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn query_pkey(_: *mut ib_device, _port: u32, index: u16, key: *mut u16) -> c_int {
    if index != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: By the callbacks' contract.
    unsafe { key.write(bindings::IB_DEFAULT_PKEY_FULL as u16) };
    0
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn report_port_event(
    ib: *mut ib_device,
    netdev: *mut bindings::net_device,
    _event: c_ulong,
) {
    // SAFETY: By the callbacks' contract.
    let (adapter, is_up) = unsafe { (adapter(ib), bindings::strict_netdev_is_up(netdev)) };
    adapter.lock().port.is_up = is_up;
    // SAFETY: By the callbacks' contract.
    unsafe { bindings::ib_dispatch_port_state_event(ib, netdev) };
}
