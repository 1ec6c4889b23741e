// SPDX-License-Identifier: GPL-2.0

//! What a device has done, and what it holds.

/// A snapshot of a device's counters. The WR counts are of those executed with success.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// SEND on a connection, also with an invalidation or immediate data.
    pub sends: u64,
    /// RDMA WRITE, also with immediate data.
    pub writes: u64,
    /// RDMA READ and READ_WITH_INV.
    pub reads: u64,
    /// REG_MR and REG_MR_INTEGRITY.
    pub registrations: u64,
    /// LOCAL_INV.
    pub local_invalidations: u64,
    /// Those of `sends` that were SEND_WITH_INV.
    pub remote_invalidations: u64,
    /// Those of `reads` that were READ_WITH_INV.
    pub read_invalidations: u64,
    /// READ_WITH_INVs whose `invalidate_rkey` was not the key of their SGE.
    pub stale_invalidate_rkeys: u64,
    /// Times that an MR was offered more pages than it holds, which qedr logs.
    pub mr_overflows: u64,
    /// SGEs of the SENDs, WRITEs and READs.
    pub sges: u64,
    /// Bytes that they moved.
    pub bytes: u64,
    /// WRs that were flushed, receives included.
    pub flushed: u64,
    /// Posts that returned only after their completions were handled.
    pub early_completions: u64,
    /// Connections that rdma_cm made.
    pub connections: u64,
    /// Datagrams that reached the GSI QP, such as the IB CM's messages.
    pub datagrams: u64,
    /// Those that did not, for want of a link, a GID or a receive.
    pub lost_datagrams: u64,
    /// Messages that found no receive at their first try, on RoCE.
    pub rnr_naks: u64,
    /// Asynchronous events of QPs that were reported.
    pub events: u64,
    /// MRs that a completion handler allocated on its CQ's worker. On an adapter, every QP of that
    /// CQ then waits for a firmware command.
    pub cq_worker_mrs: u64,
    /// Faults that struck.
    pub faults: u64,
    /// Times that a [`Rule`](crate::Rule) was broken.
    pub violations: u64,

    /// PDs that exist.
    pub pds: u64,
    /// CQs that exist.
    pub cqs: u64,
    /// QPs that exist, apart from the GSI QP.
    pub qps: u64,
    /// SRQs that exist.
    pub srqs: u64,
    /// MRs that exist, apart from the PDs' own.
    pub mrs: u64,
    /// Those of `mrs` that are registered.
    pub valid_mrs: u64,
    /// Those of `valid_mrs` that a peer may read or write.
    pub exposed_mrs: u64,

    /// Ranges that are mapped for DMA, apart from the GSI QP's receives. Virtual DMA has none, nor
    /// has direct DMA that needs no unmap.
    pub mappings: u64,
    /// Ranges that were ever mapped.
    pub maps: u64,
    /// Calls that unmapped a range, or a run of them behind the IOMMU.
    pub unmaps: u64,
    /// Unmaps that matched no mapping.
    pub stray_unmaps: u64,
}

impl Counts {
    /// WRs of every opcode.
    pub fn work_requests(&self) -> u64 {
        self.sends + self.writes + self.reads + self.registrations + self.local_invalidations
    }

    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
        macro_rules! named {
            ($($field:ident)*) => {{
                let Self { $($field),* } = *self;
                [$((stringify!($field), $field)),*].into_iter()
            }};
        }
        named!(
            sends writes reads registrations local_invalidations remote_invalidations
            read_invalidations stale_invalidate_rkeys mr_overflows sges bytes flushed
            early_completions connections datagrams lost_datagrams rnr_naks events cq_worker_mrs
            faults violations pds cqs qps srqs mrs valid_mrs exposed_mrs mappings maps unmaps stray_unmaps
        )
    }
}
