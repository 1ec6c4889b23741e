// SPDX-License-Identifier: GPL-2.0

//! Failures and timings that a test can ask for.

/// An operation that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Creating a PD, CQ, QP, SRQ or MR gives `ENOMEM`. A PD is two allocations, with its own MR.
    Allocation,
    /// Entering a physically contiguous range into the IOMMU gives `ENOMEM`. With direct DMA, a
    /// call that maps a range or a list finds no bounce buffer.
    DmaMapping,
    /// `ib_map_mr_sg` or `ib_map_mr_sg_pi` gives `ENOMEM`.
    MrMapping,
    /// A send WR is refused with `ENOMEM`, after those before it in the chain were accepted.
    Post,
    /// A LOCAL_INV is refused with `EINVAL`, as every one is by hns.
    LocalInvalidation,
    /// `ib_modify_qp` gives `ENOMEM`, as mlx5's does without memory for its command.
    StateChange,
    /// One bit of a READ or WRITE flips on the wire, and the WR succeeds.
    Corruption,
    /// A send WR completes with `IB_WC_GENERAL_ERR`, without having taken effect.
    Execution,
}

/// When send WRs execute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Timing {
    /// On a workqueue, some time after the post.
    #[default]
    Deferred,
    /// During the post.
    Immediate,
    /// During the post, which then waits until the completion handlers have run. It cannot
    /// wait if its caller is atomic, or if the CQ is not armed.
    BeforePostReturns,
    /// Not until the timing changes.
    Paused,
    /// On a workqueue, but a queue stops at its first READ until the timing changes.
    ReadsPaused,
}

/// What a software driver's copy is sure to end before, since an invalidation does not wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LateCopy {
    /// The destruction of its MR, as on rxe.
    BeforeDeregistration,
    /// The end of an RCU grace period, as a WRITE on siw.
    WithinGracePeriod,
    /// A LOCAL_INV of its MR, but not the peer's invalidation, as a READ response on siw.
    BeforeLocalInvalidation,
}

/// Strikes once, after letting a number of operations pass.
#[derive(Clone, Copy, Default)]
pub(crate) struct Countdown(pub(crate) Option<u32>);

impl Countdown {
    pub(crate) fn strikes(&mut self) -> bool {
        let due = self.0 == Some(0);
        self.0 = self.0.and_then(|left| left.checked_sub(1));
        due
    }
}

/// One for each [`Fault`], up to the last. The IOMMU uses its own, in the bus's ledger.
pub(crate) type Countdowns = [Countdown; Fault::Execution as usize + 1];
