// SPDX-License-Identifier: GPL-2.0

//! What a port offers, and how memory is mapped for it.

use crate::{
    bindings::{self, ib_device},
    loopback::{cm::Id, limit},
    report::Report,
};
use core::net::SocketAddr;
use rdma_rw_rs::{prelude::*, rw, verbs::Device};

/// Those of a port's properties that decide what is checked.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub(crate) address: SocketAddr,
    /// The pages in an MR; 0 without fast registration.
    pub(crate) mr_pages: usize,
    /// Whether a READ of many ranges is faster through an MR, as on mlx5.
    pub(crate) prefers_mrs: bool,
    pub(crate) has_t10_pi: bool,
}

impl Port {
    /// Finds the port that has `address`. Sends nothing.
    pub(crate) fn at(address: SocketAddr) -> Result<Self> {
        Self::of(&Id::bind(address)?, address)
    }

    fn of(id: &Id, address: SocketAddr) -> Result<Self> {
        let device = id.device()?;
        // SAFETY: The id keeps its device, whose attributes are constant.
        let limits = unsafe { &(*device).attrs };
        let extensions = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        let registers = limits.device_cap_flags & extensions != 0;
        Ok(Self {
            address,
            mr_pages: usize::from(registers) * limits.max_fast_reg_page_list_len as usize,
            prefers_mrs: limits.max_sgl_rd != 0,
            has_t10_pi: limits.kernel_cap_flags & u64::from(bindings::IBK_INTEGRITY_HANDOVER) != 0
                && limits.sig_guard_cap & bindings::IB_GUARD_T10DIF_CRC as c_int != 0,
        })
    }
}

/// Reports on the port that has `address`. Sends nothing.
pub(crate) fn describe(address: SocketAddr, report: &mut Report<'_>) -> Result {
    let id = Id::bind(address)?;
    let (raw, port) = (id.device()?, Port::of(&id, address)?);
    // SAFETY: The id keeps its device registered.
    let is_iwarp = unsafe { Device::from_raw(raw) }.port(id.port())?.is_iwarp();
    // SAFETY: The id keeps its device, of which these fields are constant.
    let (driver, limits) = unsafe { ((*raw).ops.owner, &(*raw).attrs) };
    // SAFETY: The id keeps its device. This is a copy, since the device may be renamed.
    let name = unsafe { (&raw const (*raw).name).read_volatile() };
    let name = CStr::from_bytes_until_nul(&name).map_err(|_| EINVAL)?;
    report.line(fmt!("device {name}\nport {}", id.port()))?;
    if !driver.is_null() {
        // SAFETY: A driver's module outlives its devices, and its name is a constant C string.
        let name = unsafe { CStr::from_char_ptr((&raw const (*driver).name).cast()) };
        report.line(fmt!("driver {name}"))?;
    }
    // SAFETY: The id keeps its device.
    report.line(fmt!("mapping {}", unsafe { mapping(raw) }))?;
    for (name, value) in [
        ("iwarp", is_iwarp.into()),
        ("force_mr", rw::ib_core_forces_mr().into()),
        ("t10_pi", port.has_t10_pi.into()),
        ("max_send_sge", limit(limits.max_send_sge)),
        ("max_sge_rd", limit(limits.max_sge_rd)),
        ("max_sgl_rd", limits.max_sgl_rd),
        ("max_qp_wr", limit(limits.max_qp_wr)),
        ("max_mr", limit(limits.max_mr)),
        ("max_mr_pages", limit(port.mr_pages)),
    ] {
        report.line(fmt!("{name} {value}"))?;
    }
    Ok(())
}

/// # Safety
///
/// `device` must stay registered during the call.
unsafe fn mapping(device: *mut ib_device) -> &'static str {
    // SAFETY: The field is constant, and null or a device that outlives this one.
    let dma = unsafe { (*device).dma_device };
    if dma.is_null() {
        return "none (software device)";
    }
    // SAFETY: The device is valid, and the word is read as by `test_bit()`.
    let flags = unsafe { (&raw const (*dma).flags[0]).read_volatile() };
    let has_iommu = flags & bindings::RS_DMA_IOMMU != 0;
    // SAFETY: The device is valid.
    if !unsafe { bindings::rs_shim_dev_is_dma_coherent(dma) } {
        return match has_iommu {
            true => "IOMMU, not coherent",
            false => "direct, not coherent",
        };
    }
    // SAFETY: The device is valid.
    let is_bounded = unsafe { bindings::dma_max_mapping_size(dma) } < u32::MAX as usize;
    let has_bounced = cfg!(CONFIG_DMA_NEED_SYNC) && flags & bindings::RS_DMA_SKIP_SYNC == 0;
    // SAFETY: The device is valid.
    match (unsafe { bindings::rs_shim_dma_route(dma) }, has_iommu) {
        (_, true) if is_bounded || has_bounced => "IOMMU, with bounce buffers",
        (_, false) if is_bounded || has_bounced => "bounce buffers",
        (bindings::RS_DMA_STRICT_IOMMU, _) => "strict IOMMU",
        (bindings::RS_DMA_DIRECT, _) => "direct",
        (_, true) => "lazy IOMMU",
        (_, false) => "the platform's DMA operations",
    }
}
