// SPDX-License-Identifier: GPL-2.0

//! The strategies without an MR: SGEs under the PD's own key.

use super::request::{Checked, Request};
use crate::{
    bindings::{ib_rdma_wr, ib_send_wr, ib_sge},
    prelude::*,
    sys::Block,
    verbs::Direction,
};
use core::{mem::offset_of, ptr};

/// One work request with one SGE, which fit in the context itself.
#[repr(C)]
pub(super) struct Single {
    wr: ib_rdma_wr,
    sge: ib_sge,
}

impl Single {
    /// # Safety
    ///
    /// `slot` must be valid for writes, and the value must stay there.
    #[inline(always)]
    pub(super) unsafe fn init(slot: *mut Self, checked: &Checked<'_>, (addr, length): (u64, u32)) {
        let lkey = checked.qp.local_dma_lkey();
        let value = Self {
            wr: checked.request.wr(0, Self::sge(slot), 1),
            sge: ib_sge { addr, length, lkey },
        };
        // SAFETY: `slot` is valid for writes.
        unsafe { slot.write(value) };
    }

    /// A WRITE of nothing, for a QP that is to flush it. Unless the QP `is_stopped`, it claims more
    /// SGEs than any has. The driver then refuses it, and so takes nothing that follows it.
    pub(super) fn failing(is_stopped: bool) -> Self {
        let sges = if is_stopped { 0 } else { c_int::MAX as u32 };
        Self {
            wr: Request::new(Direction::Write, 0, 0).wr(0, ptr::null_mut(), sges),
            sge: ib_sge {
                addr: 0,
                length: 0,
                lkey: 0,
            },
        }
    }

    pub(super) fn sge(slot: *mut Self) -> *mut ib_sge {
        slot.wrapping_byte_add(offset_of!(Self, sge)).cast()
    }
}

/// As many work requests as the QP's limit on SGEs calls for.
///
/// # Invariants
///
/// `first` and `last` are the ends of a chain, whose memory `_block` or the context's mapping keeps.
pub(super) struct Multi {
    first: *mut ib_send_wr,
    last: *mut ib_send_wr,
    _block: Option<Block>,
}

impl Multi {
    pub(super) fn ends(&self) -> (*mut ib_send_wr, *mut ib_send_wr) {
        (self.first, self.last)
    }

    /// The bytes that `sges` SGEs take, with their work requests after them.
    #[inline(always)]
    pub(super) fn size(checked: &Checked<'_>, sges: usize) -> usize {
        // A list is too short for any of this to wrap.
        let wrs = (sges as u32 / checked.max_sge) as usize + 1;
        sges.wrapping_mul(size_of::<ib_sge>())
            .wrapping_add(wrs.wrapping_mul(size_of::<ib_rdma_wr>()))
    }

    /// Builds the work requests at `first`, and also returns their number.
    ///
    /// # Safety
    ///
    /// `sges` must be initialised, and not empty. `first` must have the room that [`Self::size`]
    /// leaves for them. `block` or the context's mapping must keep both.
    #[inline(always)]
    pub(super) unsafe fn new(
        checked: &Checked<'_>,
        sges: *mut [ib_sge],
        first: *mut ib_rdma_wr,
        block: Option<Block>,
    ) -> (Self, u32) {
        // SAFETY: The SGEs are initialised.
        let mut rest = unsafe { &mut *sges };
        let (mut wr, mut wrs, mut offset) = (first, 1u32, 0u32);
        loop {
            let own;
            (own, rest) = rest.split_at_mut(rest.len().min(checked.max_sge.get() as usize));
            let mut request = checked
                .request
                .wr(offset, own.as_mut_ptr(), own.len() as u32);
            // The last link is set when the chain is asked for.
            request.wr.next = wr.wrapping_add(1).cast();
            // SAFETY: There is room for a work request for each `max_sge` SGEs, and the rest.
            unsafe { wr.write(request) };
            if rest.is_empty() {
                // INVARIANT: By this function's contract.
                return (
                    Self {
                        first: first.cast(),
                        last: wr.cast(),
                        _block: block,
                    },
                    wrs,
                );
            }
            offset = own
                .iter()
                .fold(offset, |sum, sge| sum.wrapping_add(sge.length));
            (wr, wrs) = (wr.wrapping_add(1), wrs.wrapping_add(1));
        }
    }
}
