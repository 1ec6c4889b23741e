// SPDX-License-Identifier: GPL-2.0

//! What a queue pair needs in order to carry contexts: send queue entries and MRs.

use crate::{
    bindings, compat,
    mr_pool::MrPool,
    prelude::*,
    rw::policy::{self, Policy},
    sys::AtLoad,
    verbs::{Device, MrShape, Port, Qp},
};

static IB_CORE_FORCES_MR: AtLoad<bool> = AtLoad::new(false);

/// Whether ib_core was loaded with `force_mr`, and so gives every QP a pool.
#[inline]
pub fn ib_core_forces_mr() -> bool {
    IB_CORE_FORCES_MR.get()
}

/// ib_core shows its `force_mr` nowhere, but sizes send queues by it. So ask about a made-up
/// device that has no other reason to use MRs.
///
/// # Safety
///
/// The module must still be loading.
pub(crate) unsafe fn learn_force_mr() -> Result {
    let zeroed = GFP_KERNEL | __GFP_ZERO;
    let device = KBox::<bindings::ib_device>::new_uninit(zeroed)?;
    let ports = KBox::<[bindings::ib_port_data; 2]>::new_uninit(zeroed)?;
    // SAFETY: Both types are plain C data, for which all zeroes is a value.
    let (mut device, mut ports) = unsafe { (device.assume_init(), ports.assume_init()) };
    device.phys_port_cnt = 1;
    device.port_data = ports.as_mut_ptr();
    // SAFETY: The function reads only the device's attributes and its port's capabilities.
    let wrs = unsafe { bindings::rdma_rw_max_send_wr(&mut *device, 1, 1, 0) };
    // SAFETY: Nothing reads it while the module loads.
    unsafe { IB_CORE_FORCES_MR.set(wrs > 1) };
    Ok(())
}

#[inline]
pub(in crate::rw) fn policy(port: Port<'_>, force_mr: bool) -> Policy {
    Policy {
        iwarp: port.is_iwarp(),
        max_sgl_rd: port.device().attributes().max_sgl_rd,
        force_mr,
    }
}

#[inline]
pub(in crate::rw) fn mr_depth(device: &Device, integrity: bool) -> u32 {
    let attributes = device.attributes();
    policy::mr_depth(if integrity {
        attributes.max_pi_fast_reg_page_list_len
    } else {
        attributes.max_fast_reg_page_list_len
    })
}

/// The queue-pair side of the API, for callers that create their own QP.
///
/// Leave `max_rdma_ctxs` zero, or ib_core will do the same again. These pools have a fixed size.
///
/// # Examples
///
/// ```
/// use rdma_rw_rs::{prelude::*, rw::Provision, verbs::{Port, Qp}};
///
/// /// `create` takes the QP's `max_send_wr`.
/// fn set_up<'a>(port: Port<'_>, create: impl FnOnce(u32) -> Result<&'a Qp>) -> Result<&'a Qp> {
///     let (provision, own_wrs, contexts) = (Provision::new(port), 32, 16);
///     let qp = create(provision.send_queue_size(own_wrs, contexts)?)?;
///     provision.create_mrs(qp, contexts)?;
///     Ok(qp)
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Provision<'a> {
    device: &'a Device,
    policy: Policy,
    integrity: bool,
}

impl<'a> Provision<'a> {
    /// For a QP without integrity, with ib_core's `force_mr`.
    pub fn new(port: Port<'a>) -> Self {
        Self {
            device: port.device(),
            policy: policy(port, ib_core_forces_mr()),
            integrity: false,
        }
    }

    /// For a QP whose transfers set [`Remote::force_mr`](crate::rw::Remote::force_mr) like this.
    pub fn force_mr(mut self, force_mr: bool) -> Self {
        self.policy.force_mr = force_mr;
        self
    }

    /// For a QP with `IB_QP_CREATE_INTEGRITY_EN`, or without.
    pub fn integrity(self, integrity: bool) -> Self {
        Self { integrity, ..self }
    }

    /// The pages that one of the QP's MRs holds; 0 on a device without fast registration.
    pub fn mr_depth(&self) -> u32 {
        mr_depth(self.device, self.integrity)
    }

    /// Whether any context will take an MR.
    pub fn uses_mrs(&self) -> bool {
        self.integrity || self.policy.uses_mrs()
    }

    /// How many contexts to provide for each transfer of up to `pages` pages.
    pub fn mr_factor(&self, pages: u32) -> u32 {
        let attributes = self.device.attributes();
        self.policy.mr_factor(
            pages,
            attributes.max_fast_reg_page_list_len,
            compat::limit(attributes.max_sge_rd),
        )
    }

    /// The send queue entries that `contexts` contexts take, or `u32::MAX` if that overflows.
    pub fn send_wrs(&self, contexts: u32) -> u32 {
        self.policy.send_wrs(contexts, self.integrity)
    }

    /// The size of a send queue for `own_wrs` of the caller's and `contexts` contexts. Fails
    /// with `E2BIG` if the device has none that long.
    pub fn send_queue_size(&self, own_wrs: u32, contexts: u32) -> Result<u32> {
        match self.send_wrs(contexts).saturating_add(own_wrs) {
            size if size < u32::MAX
                && size <= compat::limit(self.device.attributes().max_qp_wr) =>
            {
                Ok(size)
            }
            _ => Err(E2BIG),
        }
    }

    /// Adds the MRs for `contexts` more contexts, if they need any. On failure the pools are as
    /// they were. Sleeps.
    pub fn create_mrs(&self, qp: &Qp, contexts: u32) -> Result {
        if !core::ptr::eq(qp.device(), self.device) || qp.has_integrity() != self.integrity {
            return Err(EINVAL);
        }
        if !self.uses_mrs() || contexts == 0 {
            return Ok(());
        }
        let depth = self.mr_depth();
        if depth == 0 {
            return Err(EOPNOTSUPP);
        }
        let plain = MrPool::rdma(qp).allocate(contexts, MrShape::Pages { depth })?;
        if self.integrity {
            let shape = MrShape::Integrity {
                depth,
                protection_depth: depth,
            };
            MrPool::integrity(qp).grow(contexts, shape)?;
        }
        plain.add_to_pool();
        Ok(())
    }

    /// Frees the MRs of a QP whose contexts are all destroyed. Sleeps.
    pub fn destroy_mrs(qp: &Qp) {
        MrPool::integrity(qp).destroy();
        MrPool::rdma(qp).destroy();
    }
}
