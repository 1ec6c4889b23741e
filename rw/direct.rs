// SPDX-License-Identifier: GPL-2.0

//! The strategies without an MR: SGEs under the PD's own key.

use super::plan::Plan;
use crate::{
    bindings::{ib_rdma_wr, ib_send_wr, ib_sge},
    prelude::*,
    sys::Block,
};
use core::ptr::NonNull;

/// The start of a chain of work requests, and its last one.
pub(super) type Ends<'a> = (NonNull<ib_send_wr>, &'a mut ib_send_wr);

/// One work request with one SGE, which fit in the context itself.
pub(super) struct Single {
    pub(super) wr: ib_rdma_wr,
    pub(super) sge: ib_sge,
}

impl Single {
    #[inline]
    pub(super) fn ends(&mut self) -> Ends<'_> {
        self.wr.wr.sg_list = &raw mut self.sge;
        let mut first = NonNull::from(&mut self.wr).cast();
        // SAFETY: It points to the start of `self.wr`, which stays borrowed.
        (first, unsafe { first.as_mut() })
    }
}

/// As many work requests as the QP's limit on SGEs calls for.
///
/// # Invariants
///
/// `first` and `last` are the ends of a chain of `len`, whose memory `block` or the context's
/// mapping keeps.
pub(super) struct Multi {
    first: NonNull<ib_rdma_wr>,
    last: NonNull<ib_rdma_wr>,
    len: u32,
    block: Option<Block>,
}

impl Multi {
    /// The bytes that `sges` SGEs take, with their work requests after them.
    #[inline]
    pub(super) fn size(plan: &Plan<'_>, sges: usize) -> usize {
        // A list is too short for any of this to wrap.
        let wrs = (sges as u32 / plan.max_sge()) as usize + 1;
        sges.wrapping_mul(size_of::<ib_sge>())
            .wrapping_add(wrs.wrapping_mul(size_of::<ib_rdma_wr>()))
    }

    /// A block of at least [`Self::size`] bytes. Sleeps.
    #[inline(always)]
    pub(super) fn block_for(plan: &Plan<'_>, sges: usize) -> Result<Block> {
        // A short list saves a division and the search for a size: 21 instructions of 500.
        if sges < Block::MIN_BYTES / (size_of::<ib_sge>() + size_of::<ib_rdma_wr>()) {
            return Block::new(Block::MIN_BYTES);
        }
        Block::new(Self::size(plan, sges))
    }

    /// Builds work requests for `sges`, in the memory that follows them.
    ///
    /// # Safety
    ///
    /// `sges` must be initialised, and start [`Self::size`] bytes that nothing else uses. `block` or
    /// the context's mapping must keep those.
    #[inline(always)]
    pub(super) unsafe fn new(
        plan: &Plan<'_>,
        sges: NonNull<[ib_sge]>,
        block: Option<Block>,
    ) -> Self {
        // SAFETY: The memory goes on after the SGEs.
        let first = unsafe { sges.cast::<ib_sge>().add(sges.len()) }.cast::<ib_rdma_wr>();
        // SAFETY: The SGEs are initialised, and ours.
        let mut rest = unsafe { &mut *sges.as_ptr() };
        let (mut last, mut len, mut offset) = (first, 1u32, 0u32);
        let max_sge = plan.max_sge().get() as usize;
        loop {
            let own;
            (own, rest) = rest.split_at_mut(rest.len().min(max_sge));
            let mut request = plan.wr(offset, own.as_mut_ptr(), own.len() as u32);
            // SAFETY: There is room for a work request for each `max_sge` SGEs, and the rest.
            let next = unsafe { last.add(1) };
            // The last link is replaced when the chain is asked for.
            request.wr.next = next.as_ptr().cast();
            // SAFETY: As above.
            unsafe { last.write(request) };
            if rest.is_empty() {
                // INVARIANT: By this function's contract.
                return Self {
                    first,
                    last,
                    len,
                    block,
                };
            }
            offset = own
                .iter()
                .fold(offset, |sum, sge| sum.wrapping_add(sge.length));
            (last, len) = (next, len.wrapping_add(1));
        }
    }

    pub(super) fn has_block(&self) -> bool {
        self.block.is_some()
    }

    pub(super) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(super) fn ends(&mut self) -> Ends<'_> {
        // SAFETY: By the type invariant.
        (self.first.cast(), unsafe { self.last.cast().as_mut() })
    }
}
