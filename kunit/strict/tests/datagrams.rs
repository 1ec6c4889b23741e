// SPDX-License-Identifier: GPL-2.0

//! What the GSI QP refuses. The IB CM, which is its only user, breaks none of these rules.

use core::ptr;

use kernel::{error::from_err_ptr, prelude::*, types::ScopeGuard};
use rdma_fixture::{ensure, ensure_eq, PORT};
use rdma_rw_rs::sys::bindings::{self, ib_pd, ib_qp, ib_wr_opcode};
use rdma_strict::{Device, Dma, Profile, Rule};

/// The QP that ib_core has created for the port. It lives as long as the device.
fn gsi_qp(device: &Device) -> Result<*mut ib_qp> {
    let (kind, id) = (bindings::RDMA_RESTRACK_QP, 1 | (PORT << 24));
    // SAFETY: The device is registered.
    let found = unsafe { bindings::rdma_restrack_get_byid(device.as_raw(), kind, id) };
    let entry = from_err_ptr(found)?;
    // SAFETY: The call above took this reference.
    unsafe { bindings::rdma_restrack_put(entry) };
    // SAFETY: The entry is that of a QP.
    Ok(unsafe { kernel::container_of!(entry, ib_qp, res) })
}

/// Posts `length` bytes through an address handle of `pd`, and says whether that was refused.
///
/// # Safety
///
/// `qp` and `pd` must be valid, and of one strict device.
unsafe fn is_refused(
    qp: *mut ib_qp,
    pd: *mut ib_pd,
    opcode: ib_wr_opcode,
    length: u32,
) -> Result<bool> {
    // SAFETY: Zero is a value of every field.
    let (mut route, mut wr): (bindings::rdma_ah_attr, bindings::ib_ud_wr) =
        unsafe { core::mem::zeroed() };
    (route.type_, route.port_num) = (bindings::RDMA_AH_ATTR_TYPE_ROCE, PORT);
    route.ah_flags = bindings::IB_AH_GRH as u8;
    // SAFETY: The PD and the route are valid.
    let ah = from_err_ptr(unsafe { bindings::rdma_create_ah(pd, &mut route, 0) })?;
    let _destroy = ScopeGuard::new(|| {
        // SAFETY: The handle is ours, and the device has copied what it needs of it.
        unsafe { bindings::rdma_destroy_ah_user(ah, 0, ptr::null_mut()) };
    });
    let mut sge = bindings::ib_sge {
        addr: 0,
        length,
        lkey: 0,
    };
    (wr.ah, wr.wr.opcode, wr.wr.sg_list, wr.wr.num_sge) = (ah, opcode, &raw mut sge, 1);
    // SAFETY: The QP's device is registered, so its operations are constant.
    let post = unsafe { (*(*qp).device).ops.post_send }.ok_or(EOPNOTSUPP)?;
    // SAFETY: The request is valid. A strict device checks an SGE before it follows it.
    Ok(unsafe { post(qp, (&raw const wr).cast(), &mut ptr::null()) } != 0)
}

#[kunit_tests(rdma_strict_datagrams)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_is_a_send_of_one_packet_through_the_qps_own_pd() -> Result {
        let device = Device::on_netdev(&Profile::MLX5, Dma::Direct, c"strict-net")?;
        let (qp, owner) = (gsi_qp(&device)?, c"rdma_strict_tests".as_char_ptr());
        // SAFETY: The QP is valid.
        let own = unsafe { (*qp).pd };
        // SAFETY: The device is registered.
        let other = from_err_ptr(unsafe { bindings::__ib_alloc_pd(device.as_raw(), 0, owner) })?;
        let _free = ScopeGuard::new(|| {
            // SAFETY: The PD is ours, and its address handles are gone.
            unsafe { bindings::ib_dealloc_pd_user(other, ptr::null_mut()) };
        });
        for (pd, opcode, length, rule) in [
            (other, bindings::IB_WR_SEND, 256, Rule::Domain),
            (own, bindings::IB_WR_SEND, 4097, Rule::MessageSize),
            (own, bindings::IB_WR_SEND_WITH_IMM, 256, Rule::Opcode),
        ] {
            // SAFETY: The QP and both PDs are of the device.
            let refused = unsafe { is_refused(qp, pd, opcode, length)? };
            ensure!(refused, "{rule:?}");
            ensure_eq!(device.last_violation(), Some(rule));
        }
        Ok(())
    }
}
