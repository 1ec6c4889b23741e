// SPDX-License-Identifier: GPL-2.0

//! Cutting the stream into pieces that each fit one MR.
//!
//! Most drivers count an MR's depth in pages, but siw counts entries, and no attribute tells
//! which. A window by entries never needs more MRs, so builders try that first.

use super::{Merged, Segment, Source, PAGE};
use crate::{prelude::*, rw::plan::MAX_MR_DEPTH};
use core::num::NonZeroU32;
use kernel::page::PAGE_SIZE;

/// What one MR is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) entries: usize,
    pub(crate) bytes: u32,
}

impl<S: Source> Merged<S> {
    /// Stores runs until `slots` is full or there is a gap.
    #[inline(always)]
    pub(crate) fn window_by_entries<T>(
        &mut self,
        slots: &mut [T],
        store: impl Fn(&mut T, u64, u32) + Copy,
    ) -> Result<Window> {
        let before = self.untaken();
        let mut entries = self.drain_without_gaps(slots, store);
        if self.ahead.is_some() && entries < slots.len() {
            // On a copy, so that the stream itself can stay in registers.
            let mut rest = self.clone();
            entries = rest.finish_window(entries, slots, store)?;
            *self = rest;
        }
        let bytes = before.wrapping_sub(self.untaken());
        Ok(Window { entries, bytes })
    }

    /// Stores the runs that take no look to tell that no gap follows them.
    #[inline(always)]
    fn drain_without_gaps<T>(
        &mut self,
        slots: &mut [T],
        store: impl Fn(&mut T, u64, u32),
    ) -> usize {
        match (self.ahead, slots.first_mut()) {
            (Some(last), Some(slot)) if self.source.remaining() == 0 => {
                store(slot, last.address, last.len.get());
                self.ahead = None;
                1
            }
            // Whole pages leave no gap after a run that ends on a boundary.
            (Some(run), _) if run.end() % PAGE == 0 => {
                self.drain::<T, true>(slots, u32::MAX, store)
            }
            _ => 0,
        }
    }

    #[inline(never)]
    fn finish_window<T>(
        &mut self,
        mut entries: usize,
        slots: &mut [T],
        store: impl Fn(&mut T, u64, u32) + Copy,
    ) -> Result<usize> {
        while let Some([slot, vacant @ ..]) = slots.get_mut(entries..) {
            let Some(run) = self.next(u32::MAX)? else {
                break;
            };
            store(slot, run.address, run.len.get());
            entries = entries.wrapping_add(1);
            if self.ahead.is_none_or(|next| run.leaves_gap_before(next)) {
                break;
            }
            entries = entries.wrapping_add(self.drain_without_gaps(vacant, store));
        }
        Ok(entries)
    }

    /// Like [`Self::window_by_entries`], for at most as many pages as there are `slots`.
    #[inline(never)]
    pub(crate) fn window_by_pages<T>(
        &mut self,
        slots: &mut [T],
        store: impl Fn(&mut T, u64, u32),
    ) -> Result<Window> {
        let (before, mut entries) = (self.untaken(), 0);
        let mut room = u32::try_from(slots.len() * PAGE_SIZE).map_err(|_| EINVAL)?;
        for slot in slots {
            let Some(start) = self.ahead else { break };
            // `room` is a whole number of pages here, and at least one.
            room = room.saturating_sub((start.address % PAGE) as u32);
            let run = self.next_at_most(room)?;
            store(slot, run.address, run.len.get());
            entries += 1;
            room = room.saturating_sub(run.len.get());
            if room == 0 || self.ahead.is_some_and(|next| run.leaves_gap_before(next)) {
                break;
            }
        }
        let bytes = before.wrapping_sub(self.untaken());
        Ok(Window { entries, bytes })
    }

    /// The first `max_len` bytes of the next run.
    fn next_at_most(&mut self, max_len: u32) -> Result<Segment> {
        loop {
            let run = self.ahead.ok_or(EINVAL)?;
            if let Some(rest) = run.after(max_len) {
                self.ahead = Some(rest);
                return Segment::new(run.address, max_len).ok_or(EINVAL);
            }
            let run = self.next(max_len)?.ok_or(EINVAL)?;
            match self.ahead {
                // Only its length kept the next range out, so join it and cut the two.
                Some(next) if next.address == run.end() => {
                    let len = run.len.saturating_add(next.len.get());
                    self.ahead = Some(Segment { len, ..run });
                }
                _ => return Ok(run),
            }
        }
    }

    /// How many windows of `depth` are left.
    pub(crate) fn count_windows(mut self, depth: NonZeroU32, by_pages: bool) -> Result<usize> {
        let mut slots = [(); MAX_MR_DEPTH as usize];
        let slots = slots.get_mut(..depth.get() as usize).ok_or(EINVAL)?;
        let mut count = 0;
        while self.ahead.is_some() {
            if by_pages {
                self.window_by_pages(slots, |(), _, _| ())?;
            } else {
                self.window_by_entries(slots, |(), _, _| ())?;
            }
            count += 1;
        }
        Ok(count)
    }
}
