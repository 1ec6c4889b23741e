// SPDX-License-Identifier: GPL-2.0

//! What the device says about itself.

use kernel::prelude::*;

use super::{adapter, PAGE_SIZES};
use crate::{
    adapter::{port::GIDS, MAX_CQES, MAX_CQS, MAX_QPS, MAX_READ_DEPTH, MAX_SRQS},
    bindings::{self, ib_device},
};

/// Linux 7.2 has signed limits.
fn limit<T: TryFrom<u32> + Default>(value: u32) -> T {
    value.try_into().unwrap_or_default()
}

/// The lengths of the port's GID table and P_Key table. Only the IB CM needs a P_Key.
///
/// # Safety
///
/// `ib` must be a strict device.
unsafe fn table_lengths(ib: *mut ib_device) -> (c_int, u16) {
    // SAFETY: By this function's contract.
    match unsafe { (*ib).ops.query_pkey } {
        Some(_) => (GIDS as c_int, 1),
        None => (1, 0),
    }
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
    attr.max_pkeys = 1;
    if profile.max_srq_wr > 0 {
        attr.max_srq = limit(MAX_SRQS);
        attr.max_srq_wr = limit(profile.max_srq_wr);
        attr.max_srq_sge = limit(profile.max_recv_sge);
    }
    if profile.has_fast_registration() {
        attr.device_cap_flags |= bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
    }
    if profile.sg_gaps {
        attr.kernel_cap_flags |= u64::from(bindings::IBK_SG_GAPS_REG);
    }
    if profile.has_integrity() {
        attr.kernel_cap_flags |= u64::from(bindings::IBK_INTEGRITY_HANDOVER);
        attr.sig_guard_cap =
            (bindings::IB_GUARD_T10DIF_CRC | bindings::IB_GUARD_T10DIF_CSUM) as c_int;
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
    let (adapter, lengths, attr) = unsafe { (adapter(ib), table_lengths(ib), &mut *attr) };
    (attr.state, attr.phys_state) = match adapter.lock().port.is_up {
        true => (
            bindings::IB_PORT_ACTIVE,
            bindings::IB_PORT_PHYS_STATE_LINK_UP as u8,
        ),
        false => (
            bindings::IB_PORT_DOWN,
            bindings::IB_PORT_PHYS_STATE_DISABLED as u8,
        ),
    };
    attr.max_mtu = bindings::IB_MTU_4096;
    attr.active_mtu = bindings::IB_MTU_4096;
    attr.active_width = bindings::IB_WIDTH_4X as u8;
    attr.active_speed = bindings::IB_SPEED_EDR as u16;
    (attr.gid_tbl_len, attr.pkey_tbl_len) = lengths;
    attr.max_msg_sz = adapter.profile.max_message;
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
    // SAFETY: By the callbacks' contract.
    let (gids, pkeys) = unsafe { table_lengths(ib) };
    (immutable.gid_tbl_len, immutable.pkey_tbl_len) = (gids, pkeys.into());
    immutable.core_cap_flags = match profile.is_iwarp() {
        true => bindings::RDMA_CORE_PORT_IWARP,
        false if pkeys > 0 => {
            immutable.max_mad_size = bindings::IB_MGMT_MAD_SIZE;
            bindings::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP
        }
        // Without a netdev it has no MADs, and so no IB CM.
        false => bindings::RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP | bindings::RDMA_CORE_CAP_ETH_AH,
    };
    0
}

extern "C" fn get_link_layer(_ib: *mut ib_device, _port: u32) -> bindings::rdma_link_layer {
    bindings::IB_LINK_LAYER_ETHERNET
}
