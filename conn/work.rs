// SPDX-License-Identifier: GPL-2.0

//! All that the device uses for one operation. The allocations are kept for the next.

use super::{
    chain::Chain,
    frozen::Frozen,
    mapping::{MappedPages, MessageBuffer},
    queues::{Domain, Queues},
    registration::Keys,
    submission::Submission,
    transfer::Transfer,
};
use crate::{prelude::*, sys::alloc::Table, verbs::Direction};
use kernel::sync::Arc;

/// Dropping it sleeps.
///
/// # Invariants
///
/// Everything is mapped for the device of `domain`. The value is dropped only after
/// [`Self::unmap`], or before its first use.
pub(super) struct Work {
    pub(super) transfer: Transfer,
    /// The MRs that were set aside for the transfer.
    pub(super) transfer_mrs: u32,
    pub(super) keys: Keys,
    /// A registration's buffer, or a Send's payload.
    pub(super) pages: MappedPages,
    /// Counts a connection's Sends from one.
    pub(super) send: Option<u64>,
    message: Option<MessageBuffer>,
    /// Keeps the transfer's sources and the payload immutable.
    sources: Table<Frozen>,
    domain: Arc<Domain>,
}

impl Work {
    pub(super) fn new(domain: &Arc<Domain>) -> Self {
        Self {
            transfer: Transfer::default(),
            transfer_mrs: 0,
            keys: Keys::default(),
            pages: MappedPages::default(),
            send: None,
            message: None,
            sources: Table::new(),
            domain: domain.clone(),
        }
    }

    /// Holds on to the sources of `submission`, and gathers its message into `chain`.
    ///
    /// # Safety
    ///
    /// The work must be idle but for its transfer.
    #[inline(always)]
    pub(super) unsafe fn gather(
        &mut self,
        submission: &Submission<'_>,
        chain: &mut Chain,
    ) -> Result {
        for sources in [submission.sources, submission.payload] {
            if !sources.is_empty() {
                self.sources.extend_from_slice(sources, GFP_KERNEL)?;
            }
        }
        let device = self.domain.device();
        if let Some(bytes @ [_, ..]) = submission.message {
            let message = match &mut self.message {
                Some(message) if message.capacity() >= bytes.len() => message,
                place => {
                    let larger = MessageBuffer::new(
                        device,
                        bytes.len().next_power_of_two(),
                        Direction::Write,
                    )?;
                    if let Some(mut smaller) = place.take() {
                        // SAFETY: The work is idle, and by the type invariant this is the device.
                        unsafe { smaller.unmap(device) };
                    }
                    place.insert(larger)
                }
            };
            // SAFETY: The work is idle, and by the type invariant this is the device.
            unsafe {
                message.sync_for_cpu(device, bytes.len());
                message.bytes(bytes.len()).copy_from_slice(bytes);
                message.sync_for_device(device, bytes.len());
            }
            chain.gather(self.domain.sge(message.range(bytes.len())))?;
        }
        if submission.payload.iter().any(|part| !part.is_empty()) {
            let count = submission.payload_chunks().count();
            // SAFETY: The work is idle, and `sources` keeps the payload as it is until `unmap`.
            unsafe {
                self.pages
                    .map(device, count, submission.payload_chunks(), Direction::Write)?
            };
            self.pages
                .ranges()
                .try_for_each(|range| chain.gather(self.domain.sge(range)))?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `queues` must be the connection's. The work must be unposted or over, with no access through
    /// its keys under way, or else the QP drained for good. Call at most once for each operation.
    #[inline(always)]
    pub(super) unsafe fn release_mrs(&mut self, queues: &Queues) {
        // SAFETY: The device is done with the MRs or they will only be freed, as the caller promises.
        unsafe {
            self.transfer.release_mrs(queues);
            self.keys.release();
        }
    }

    /// Leaves the work idle.
    ///
    /// # Safety
    ///
    /// The MRs must be released, and the device unable to reach the operation's memory.
    #[inline(always)]
    pub(super) unsafe fn unmap(&mut self) {
        // SAFETY: By the type invariant it is the mappings' device, and it is done with them.
        unsafe {
            self.transfer.unmap(self.domain.device());
            self.pages.unmap(self.domain.device());
        }
        if !self.sources.is_empty() {
            self.sources.clear();
        }
        (self.send, self.transfer_mrs) = (None, 0);
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if let Some(message) = &mut self.message {
            // SAFETY: By the type invariant the work is idle, and this is the device.
            unsafe { message.unmap(self.domain.device()) };
        }
    }
}
