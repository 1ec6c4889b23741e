// SPDX-License-Identifier: GPL-2.0

//! What the device enforces.

/// A rule that a consumer broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A post or a transition that the QP's state does not allow.
    QpState,
    /// An opcode or flag that the profile or the QP lacks.
    Opcode,
    /// More SGEs than the QP has, or than a READ may have.
    SgeCount,
    /// A message longer than the port allows.
    MessageSize,
    /// More inline data than the QP was created for.
    InlineLength,
    /// Inline data whose address is not the CPU's.
    InlineAddress,
    /// A post to a full send queue.
    SendQueueFull,
    /// A post to a full receive queue or SRQ.
    ReceiveQueueFull,
    /// A receive posted to a QP that has an SRQ.
    ReceiveBesideSrq,
    /// Destroying a QP before polling the receives that it took from its SRQ.
    SrqReceiveLost,
    /// A completion for a full CQ.
    CqOverrun,
    /// A message that found no receive, for as long as its RNR retries lasted.
    NoReceive,
    /// A SEND longer than its receive.
    ReceiveLength,
    /// A READ on a connection that was given no READ resources.
    ReadDepth,

    /// A key whose MR does not exist, or no longer does.
    UnknownKey,
    /// A key whose low byte is not that of the last registration.
    KeyByte,
    /// An access to an MR that is not registered.
    MrFree,
    /// An MR or an address handle of another protection domain.
    Domain,
    /// An access that the MR does not allow.
    Access,
    /// An access outside the MR.
    Bounds,

    /// A registration of an MR that is still valid.
    RegisterValid,
    /// A registration whose key belongs to another MR.
    RegisterKey,
    /// A registration of an MR with no pages.
    RegisterEmpty,
    /// A registration longer than its pages.
    RegisterLength,
    /// A registration with remote but without local write access.
    RegisterAccess,
    /// An operation that this type of MR does not have.
    MrType,
    /// Freeing or mapping an MR that a queued WR still needs.
    MrBusy,
    /// Mapping an MR where the driver could not sleep.
    MapAtomic,
    /// On iWARP, an invalidation that could overtake a READ into the MR.
    UnfencedInvalidate,
    /// A READ_WITH_INV whose `invalidate_rkey` is not the key of its one SGE.
    ReadInvalidateKey,

    /// DMA to an address that is not mapped.
    Unmapped,
    /// DMA against the direction of its mapping.
    Direction,

    /// Signature settings that are unsupported, or that the lengths do not fit.
    SignatureLayout,
    /// A registration of an integrity MR whose status was not checked after the last.
    SignatureUnchecked,
    /// An access to an integrity MR that starts or ends inside a block.
    PartialBlock,
}
