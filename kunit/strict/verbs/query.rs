// SPDX-License-Identifier: GPL-2.0

//! What the device says about itself.

use kernel::prelude::*;

use super::{adapter, PAGE_SIZES};
use crate::{
    adapter::{MAX_CQES, MAX_CQS, MAX_QPS, MAX_READ_DEPTH},
    bindings::{self, ib_device},
};

/// Linux 7.2 has signed limits.
fn limit<T: TryFrom<u32> + Default>(value: u32) -> T {
    value.try_into().unwrap_or_default()
}

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.query_device = Some(query_device);
    ops.query_port = Some(query_port);
    ops.query_gid = Some(query_gid);
    ops.get_port_immutable = Some(get_port_immutable);
    ops.get_link_layer = Some(get_link_layer);
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn query_device(
    ib: *mut ib_device,
    attr: *mut bindings::ib_device_attr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (profile, attr) = unsafe { (adapter(ib).profile, &mut *attr) };
    attr.max_mr_size = u64::MAX;
    attr.page_size_cap = PAGE_SIZES.into();
    attr.max_qp = limit(MAX_QPS);
    attr.max_qp_wr = limit(profile.max_qp_wr);
    attr.max_send_sge = limit(profile.max_send_sge);
    attr.max_recv_sge = limit(profile.max_recv_sge);
    attr.max_sge_rd = limit(profile.max_sge_rd);
    attr.max_sgl_rd = profile.max_sgl_rd;
    attr.max_cq = limit(MAX_CQS);
    attr.max_cqe = limit(MAX_CQES);
    attr.max_mr = limit(profile.max_mr);
    attr.max_pd = limit(profile.max_mr);
    attr.max_qp_rd_atom = limit(MAX_READ_DEPTH);
    attr.max_qp_init_rd_atom = limit(MAX_READ_DEPTH);
    attr.max_res_rd_atom = limit(MAX_READ_DEPTH * MAX_QPS);
    attr.max_fast_reg_page_list_len = profile.mr_depth;
    attr.max_pi_fast_reg_page_list_len = profile.integrity_mr_depth;
    if profile.has_fast_registration() {
        attr.device_cap_flags |= bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
    }
    if profile.sg_gaps {
        attr.kernel_cap_flags |= u64::from(bindings::IBK_SG_GAPS_REG);
    }
    if profile.has_integrity() {
        attr.kernel_cap_flags |= u64::from(bindings::IBK_INTEGRITY_HANDOVER);
        attr.sig_guard_cap = bindings::IB_GUARD_T10DIF_CRC as c_int;
        attr.sig_prot_cap = (bindings::IB_PROT_T10DIF_TYPE_1
            | bindings::IB_PROT_T10DIF_TYPE_2
            | bindings::IB_PROT_T10DIF_TYPE_3) as c_int;
    }
    0
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn query_port(
    ib: *mut ib_device,
    _port: u32,
    attr: *mut bindings::ib_port_attr,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (profile, attr) = unsafe { (adapter(ib).profile, &mut *attr) };
    attr.state = bindings::IB_PORT_ACTIVE;
    attr.phys_state = bindings::IB_PORT_PHYS_STATE_LINK_UP as u8;
    attr.max_mtu = bindings::IB_MTU_4096;
    attr.active_mtu = bindings::IB_MTU_4096;
    attr.active_width = bindings::IB_WIDTH_4X as u8;
    attr.active_speed = bindings::IB_SPEED_EDR as u16;
    attr.gid_tbl_len = 1;
    attr.max_msg_sz = profile.max_message;
    0
}

/// An iWARP port's one GID is its netdev's hardware address.
///
/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn query_gid(
    ib: *mut ib_device,
    port: u32,
    _index: c_int,
    gid: *mut bindings::ib_gid,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let netdev = unsafe { bindings::ib_device_get_netdev(ib, port) };
    if netdev.is_null() {
        return ENODEV.to_errno();
    }
    // SAFETY: `gid` has that size, and the lookup took the reference that is dropped here.
    unsafe {
        bindings::strict_netdev_address(netdev, gid.cast(), size_of::<bindings::ib_gid>());
        bindings::strict_netdev_put(netdev);
    }
    0
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn get_port_immutable(
    ib: *mut ib_device,
    _port: u32,
    immutable: *mut bindings::ib_port_immutable,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (profile, immutable) = unsafe { (adapter(ib).profile, &mut *immutable) };
    immutable.gid_tbl_len = 1;
    immutable.core_cap_flags = match profile.is_iwarp() {
        true => bindings::RDMA_CORE_PORT_IWARP,
        // Without MADs, and so without the IB CM.
        false => bindings::RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP | bindings::RDMA_CORE_CAP_ETH_AH,
    };
    0
}

extern "C" fn get_link_layer(_ib: *mut ib_device, _port: u32) -> bindings::rdma_link_layer {
    bindings::IB_LINK_LAYER_ETHERNET
}
