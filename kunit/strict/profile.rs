// SPDX-License-Identifier: GPL-2.0

//! What an adapter can do.

use crate::bindings;

/// The transport that a port reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// RoCE v2.
    Roce,
    /// iWARP: READs need a remotely writable MR, and an error ends both sides.
    Iwarp,
}

/// An adapter's limits. Change one with `Profile { max_sge_rd: 0, ..Profile::QEDR_ROCE }`.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Names it in the `devices` parameter.
    pub name: &'static str,
    /// The transport.
    pub protocol: Protocol,
    /// SGEs in a SEND or WRITE, up to 32.
    pub max_send_sge: u32,
    /// SGEs in a receive, up to 32.
    pub max_recv_sge: u32,
    /// SGEs in a READ.
    pub max_sge_rd: u32,
    /// The READ size, in SGEs, above which an MR is said to be faster; 0 for none.
    pub max_sgl_rd: u32,
    /// WRs in a queue.
    pub max_qp_wr: u32,
    /// Whether a send queue has only the bytes of `max_qp_wr` WRs with one SGE, as with mlx5.
    pub sizes_wqes: bool,
    /// WRs in an SRQ; 0 for none.
    pub max_srq_wr: u32,
    /// Bytes of inline data in a WR, up to 4096.
    pub max_inline_data: u32,
    /// Slots in the key table, up to 16384. Each PD takes one.
    pub max_mr: u32,
    /// Pages in an MR; 0 for an adapter without fast registration.
    pub mr_depth: u32,
    /// Data entries, and metadata entries, in an integrity MR; 0 for none.
    pub integrity_mr_depth: u32,
    /// Whether it has `IB_MR_TYPE_SG_GAPS`.
    pub sg_gaps: bool,
    /// The longest entry that an IOMMU may make by merging.
    pub max_segment_size: u32,
    /// Whether READ_WITH_INV fails if `invalidate_rkey` is not its SGE's key. The drivers
    /// ignore that field, so it is otherwise only counted.
    pub checks_invalidate_rkey: bool,
    /// The most bytes in one WR.
    pub max_message: u32,
    /// The driver that it claims to be.
    pub driver_id: bindings::rdma_driver_id,
    /// Whether `ib_map_mr_sg` needs a caller that may sleep, as with hns. A device on a netdev
    /// waives this, since the NVMe host maps MRs where it cannot sleep.
    pub map_sleeps: bool,
    /// Posting a REG_MR of more pages than this byte-swaps the MR's page list, as cxgb4 does.
    pub swaps_page_lists_past: usize,
    /// Whether `bad_wr` is the chain's head when the queue is full, as with erdma.
    pub blames_chain_head: bool,
}

impl Profile {
    /// Like mlx5. A 512-byte WQE has room for 30 SGEs. The driver asks the firmware for the
    /// other limits, so those are this profile's choice.
    pub const MLX5: Self = Self {
        name: "mlx5",
        protocol: Protocol::Roce,
        max_send_sge: 30,
        max_recv_sge: 32,
        max_sge_rd: 30,
        max_sgl_rd: 3,
        max_qp_wr: 8192,
        sizes_wqes: true,
        max_srq_wr: 32767,
        max_inline_data: 888,
        max_mr: 16384,
        mr_depth: 65536,
        integrity_mr_depth: 32768,
        sg_gaps: true,
        max_segment_size: 1 << 31,
        checks_invalidate_rkey: false,
        max_message: 1 << 31,
        driver_id: bindings::RDMA_DRIVER_MLX5,
        map_sleeps: true,
        swaps_page_lists_past: usize::MAX,
        blames_chain_head: false,
    };

    /// Like qedr with RoCE: `RDMA_MAX_SGE_PER_SQ_WQE`, `ROCE_REQ_MAX_INLINE_DATA_SIZE`, and an
    /// eighth of `RDMA_MAX_TIDS` pages.
    pub const QEDR_ROCE: Self = Self {
        name: "qedr-roce",
        max_send_sge: 4,
        max_recv_sge: 4,
        max_sge_rd: 4,
        max_sgl_rd: 0,
        sizes_wqes: false,
        max_inline_data: 256,
        driver_id: bindings::RDMA_DRIVER_UNKNOWN,
        mr_depth: 16383,
        integrity_mr_depth: 0,
        sg_gaps: false,
        ..Self::MLX5
    };

    /// Like qedr with iWARP.
    pub const QEDR_IWARP: Self = Self {
        name: "qedr-iwarp",
        protocol: Protocol::Iwarp,
        max_inline_data: 128,
        map_sleeps: false,
        ..Self::QEDR_ROCE
    };

    /// Like cxgb4 without DSGL: `T4_MAX_WRITE_SGE`, `T4_MAX_RECV_SGE`, `T4_MAX_FR_IMMD_DEPTH`.
    pub const CXGB4: Self = Self {
        name: "cxgb4",
        max_send_sge: 17,
        max_recv_sge: 4,
        max_sge_rd: 1,
        max_srq_wr: 0,
        max_inline_data: 0,
        mr_depth: 32,
        ..Self::QEDR_IWARP
    };

    /// RoCE without `IB_DEVICE_MEM_MGT_EXTENSIONS`.
    pub const NO_FAST_REG: Self = Self {
        name: "no-fast-reg",
        mr_depth: 0,
        ..Self::QEDR_ROCE
    };

    /// iWARP without `IB_DEVICE_MEM_MGT_EXTENSIONS`.
    pub const NO_FAST_REG_IWARP: Self = Self {
        name: "no-fast-reg-iwarp",
        protocol: Protocol::Iwarp,
        ..Self::NO_FAST_REG
    };

    /// Every profile above.
    pub const ALL: [Self; 6] = [
        Self::MLX5,
        Self::QEDR_ROCE,
        Self::QEDR_IWARP,
        Self::CXGB4,
        Self::NO_FAST_REG,
        Self::NO_FAST_REG_IWARP,
    ];

    /// Like cxgb4 with DSGL, its default: `T4_MAX_FR_DSGL_DEPTH`, and `max_fr_immd`.
    pub const CXGB4_DSGL: Self = Self {
        name: "cxgb4-dsgl",
        mr_depth: 128,
        driver_id: bindings::RDMA_DRIVER_CXGB4,
        swaps_page_lists_past: 32,
        ..Self::CXGB4
    };

    /// Like erdma: `ERDMA_MAX_SEND_SGE`, `ERDMA_MAX_SGE_RD`, `ERDMA_MAX_FRMR_PA`.
    pub const ERDMA: Self = Self {
        name: "erdma",
        max_send_sge: 6,
        max_sge_rd: 1,
        max_srq_wr: 0,
        max_inline_data: 0,
        mr_depth: 512,
        driver_id: bindings::RDMA_DRIVER_ERDMA,
        blames_chain_head: true,
        ..Self::QEDR_IWARP
    };

    /// The profiles that differ from one in [`Self::ALL`] by a fault of their driver.
    pub const QUIRKY: [Self; 2] = [Self::CXGB4_DSGL, Self::ERDMA];

    /// Whether it has `IB_DEVICE_MEM_MGT_EXTENSIONS`.
    pub const fn has_fast_registration(&self) -> bool {
        self.mr_depth > 0
    }

    /// Whether it has `IBK_INTEGRITY_HANDOVER`.
    pub const fn has_integrity(&self) -> bool {
        self.integrity_mr_depth > 0
    }

    /// Whether its transport is iWARP.
    pub const fn is_iwarp(&self) -> bool {
        matches!(self.protocol, Protocol::Iwarp)
    }
}
