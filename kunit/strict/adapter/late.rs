// SPDX-License-Identifier: GPL-2.0

//! A copy that passed its check of the key, and is still under way after the invalidation.

use kernel::page::PAGE_SIZE;

use super::{request::Sge, State};
use crate::{bindings, bus::Bus, LateCopy};

pub(super) struct Late {
    ends: LateCopy,
    /// The peer's MR, once the copy has begun.
    mr: Option<u32>,
    from: Sge,
    to: Sge,
    /// The state of RCU when the MR was last invalidated.
    invalidated: Option<bindings::rcu_gp_seq>,
}

impl State {
    pub(crate) fn delay_next_copy(&mut self, ends: LateCopy) {
        self.late = Some(Late {
            ends,
            mr: None,
            from: Sge::default(),
            to: Sge::default(),
            invalidated: None,
        });
    }

    /// Returns whether this is the copy to delay. With virtual DMA, an SGE within one page has the
    /// kernel's address of its bytes, whatever becomes of its key.
    pub(super) fn begin_late_copy(&mut self, mr: u32, from: &[Sge], to: &[Sge]) -> bool {
        let is_in_a_page =
            |sge: &Sge| sge.address as usize % PAGE_SIZE + sge.length as usize <= PAGE_SIZE;
        match (&mut self.late, from, to) {
            (Some(late @ Late { mr: None, .. }), &[from], &[to])
                if is_in_a_page(&from) && is_in_a_page(&to) =>
            {
                (late.mr, late.from, late.to) = (Some(mr), from, to);
                true
            }
            _ => false,
        }
    }

    pub(super) fn note_local_invalidation(&mut self, bus: &Bus, mr: u32) {
        match self.late.as_mut().filter(|late| late.mr == Some(mr)) {
            Some(late) if late.ends == LateCopy::BeforeLocalInvalidation => {
                self.end_late_copy(bus);
            }
            Some(late) => {
                let now = late.invalidated.insert(Default::default());
                // SAFETY: The pointer is valid for a write.
                unsafe { bindings::get_state_synchronize_rcu_full(now) };
            }
            None => {}
        }
    }

    pub(crate) fn note_deregistration(&mut self, bus: &Bus, mr: u32) {
        let holds_it =
            |late: &Late| late.mr == Some(mr) && late.ends == LateCopy::BeforeDeregistration;
        if self.late.as_ref().is_some_and(holds_it) {
            self.end_late_copy(bus);
        }
    }

    /// Returns whether the copy was still under way.
    pub(crate) fn end_late_copy(&mut self, bus: &Bus) -> bool {
        let Some(mut late) = self.late.take().filter(|late| late.mr.is_some()) else {
            return false;
        };
        // The device cannot act during a grace period, so such a copy counts as cut off before it.
        let has_passed = |since: &mut bindings::rcu_gp_seq| {
            // SAFETY: The pointer is valid for reads.
            unsafe { bindings::poll_state_synchronize_rcu_full(since) }
        };
        if late.ends == LateCopy::WithinGracePeriod
            && late.invalidated.as_mut().is_some_and(has_passed)
        {
            return false;
        }
        let packet = self
            .packet
            .get_mut(..late.from.length as usize)
            .unwrap_or_default();
        let copied = bus
            .read(late.from.address, packet)
            .and_then(|()| bus.write(late.to.address, packet));
        copied.unwrap_or_else(|rule| self.record(rule));
        true
    }
}
