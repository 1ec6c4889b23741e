// SPDX-License-Identifier: GPL-2.0

//! The bytes of a transfer as a stream of address ranges. Nothing here touches a device.
//!
//! Checking, skipping and merging happen as a builder pulls ranges, so that a list is walked
//! once.

use core::num::NonZeroU32;
use kernel::{page::PAGE_SIZE, prelude::*};

const PAGE: u64 = PAGE_SIZE as u64;

/// Fewer entries than this do not repay the call to [`Merged::drain`].
const WORTH_DRAINING: usize = 4;

/// A range of addresses that is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) len: NonZeroU32,
}

impl Segment {
    #[inline(always)]
    pub(crate) fn new(address: u64, len: u32) -> Option<Self> {
        NonZeroU32::new(len).map(|len| Self { address, len })
    }

    #[inline(always)]
    fn end(self) -> u64 {
        self.address.wrapping_add(self.len.get().into())
    }

    #[inline(always)]
    pub(crate) fn is_whole_page(self) -> bool {
        self.address % PAGE == 0 && u64::from(self.len.get()) == PAGE
    }

    /// What is left after the first `bytes`.
    #[inline(always)]
    pub(crate) fn after(self, bytes: u32) -> Option<Self> {
        let address = self.address.wrapping_add(bytes.into());
        Self::new(address, self.len.get().saturating_sub(bytes))
    }

    /// Whether one page list cannot hold both this range and `next`, which is not adjacent.
    #[inline(always)]
    pub(crate) fn leaves_gap_before(self, next: Self) -> bool {
        (self.end() | next.address) % PAGE != 0
    }
}

/// A list of ranges, in order and without its empty entries.
pub(crate) trait Source: Clone {
    /// The next range, or an error if the list turns out to be malformed.
    fn next(&mut self) -> Result<Option<Segment>>;

    /// At most how many ranges are left.
    fn remaining(&self) -> usize;

    /// The next range, if its entry is plain: not empty, not a link, ordinary memory, and with
    /// `WHOLE_PAGE` exactly one page. It stays in the source until [`Self::skip_plain`].
    fn peek_plain<const WHOLE_PAGE: bool>(&self) -> Option<Segment>;

    /// Consumes the range that [`Self::peek_plain`] returned.
    fn skip_plain(&mut self, plain: Segment);
}

/// A source, from an offset on, with adjacent ranges joined and the total length bounded.
#[derive(Clone)]
pub(crate) struct Merged<S> {
    source: S,
    ahead: Option<Segment>,
    /// How many bytes may follow `ahead`.
    budget: u32,
}

impl<S: Source> Merged<S> {
    /// Fails with `EINVAL` if nothing follows `offset`. More than `max_bytes` after it is
    /// `EMSGSIZE`, here or from [`Self::next`].
    #[inline(always)]
    pub(crate) fn new(mut source: S, mut offset: u32, max_bytes: u32) -> Result<Self> {
        let first = loop {
            let segment = source.next()?.ok_or(EINVAL)?;
            match segment.after(offset) {
                Some(rest) => break rest,
                None => offset = offset.wrapping_sub(segment.len.get()),
            }
        };
        Ok(Self {
            source,
            ahead: Some(first),
            budget: max_bytes.checked_sub(first.len.get()).ok_or(EMSGSIZE)?,
        })
    }

    /// The next run. Ranges are joined up to `max_len` bytes, but never cut.
    #[inline(always)]
    pub(crate) fn next(&mut self, max_len: u32) -> Result<Option<Segment>> {
        let Some(mut run) = self.ahead else {
            return Ok(None);
        };
        loop {
            self.ahead = self.source.next()?;
            let Some(next) = self.ahead else { break };
            self.budget = self.budget.checked_sub(next.len.get()).ok_or(EMSGSIZE)?;
            if next.address != run.end() {
                break;
            }
            let joined = run.len.saturating_add(next.len.get());
            if joined.get() > max_len {
                break;
            }
            run.len = joined;
        }
        Ok(Some(run))
    }

    /// Stores runs in `slots` for as long as the entries are plain, and returns how many. It
    /// stops short of whatever [`Self::next`] has to look into, and always leaves it a run.
    ///
    /// Most of a long list's cost is here, so the loop is kept apart and free of calls.
    #[inline(never)]
    fn drain<T, const WHOLE_PAGES: bool>(
        &mut self,
        slots: &mut [T],
        max_len: u32,
        store: impl Fn(&mut T, u64, u32),
    ) -> usize {
        let Some(first) = self.ahead else { return 0 };
        let (mut start, mut end) = (first.address, first.end());
        // With no more than this, no run can get too long.
        let allowance = self.budget.min(max_len.saturating_sub(first.len.get()));
        let (mut source, mut left) = (self.source.clone(), allowance);
        let mut vacant = slots.iter_mut();
        while let Some(next) = source.peek_plain::<WHOLE_PAGES>() {
            let Some(rest) = left.checked_sub(next.len.get()) else {
                break;
            };
            if next.address != end {
                let Some(slot) = vacant.next() else { break };
                store(slot, start, end.wrapping_sub(start) as u32);
                start = next.address;
            }
            (end, left) = (next.end(), rest);
            source.skip_plain(next);
        }
        let unused = vacant.len();
        self.source = source;
        self.ahead = Segment::new(start, end.wrapping_sub(start) as u32);
        self.budget = self.budget.wrapping_sub(allowance.wrapping_sub(left));
        slots.len().wrapping_sub(unused)
    }

    /// Stores runs until `slots` is full or none is left, and returns how many.
    #[inline(always)]
    pub(crate) fn fill<T>(
        &mut self,
        slots: &mut [T],
        max_len: u32,
        store: impl Fn(&mut T, u64, u32) + Copy,
    ) -> Result<usize> {
        let mut filled = 0;
        while let Some(vacant @ [_, ..]) = slots.get_mut(filled..) {
            let mut drained = 0;
            if self.source.remaining() >= WORTH_DRAINING {
                drained = self.drain::<T, false>(vacant, max_len, store);
            }
            filled = filled.wrapping_add(drained);
            let Some(slot) = vacant.get_mut(drained) else {
                break;
            };
            let Some(run) = self.next(max_len)? else {
                break;
            };
            store(slot, run.address, run.len.get());
            filled = filled.wrapping_add(1);
        }
        Ok(filled)
    }

    /// The bytes that may still be taken, which falls by the length of each run.
    #[inline(always)]
    fn untaken(&self) -> u32 {
        self.budget
            .wrapping_add(self.ahead.map_or(0, |run| run.len.get()))
    }

    /// How the next run starts.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Segment> {
        self.ahead
    }

    /// At most how many runs are left.
    #[inline(always)]
    pub(crate) fn remaining(&self) -> usize {
        self.source
            .remaining()
            .wrapping_add(self.ahead.is_some().into())
    }

    /// Whether more than `count` runs are left, without consuming any.
    pub(crate) fn has_more_than(&self, count: u32, max_len: u32) -> Result<bool> {
        let mut rest = self.clone();
        for _ in 0..count {
            if rest.next(max_len)?.is_none() {
                return Ok(false);
            }
        }
        Ok(rest.peek().is_some())
    }
}

/// What one MR is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) entries: usize,
    pub(crate) bytes: u32,
}

/// Cutting the stream into pieces that each fit one MR.
///
/// Most drivers count an MR's depth in pages, but siw counts entries, and no attribute tells
/// which. A window by entries never needs more MRs, so builders try that first.
impl<S: Source> Merged<S> {
    /// Stores runs until `slots` is full or there is a gap.
    #[inline(always)]
    pub(crate) fn window_by_entries<T>(
        &mut self,
        slots: &mut [T],
        store: impl Fn(&mut T, u64, u32) + Copy,
    ) -> Result<Window> {
        let (before, mut entries) = (self.untaken(), 0usize);
        while let Some([vacant @ .., _]) = slots.get_mut(entries..) {
            // Whole pages leave no gap after a run that ends on a boundary.
            if self.source.remaining() >= WORTH_DRAINING
                && self.ahead.is_some_and(|run| run.end() % PAGE == 0)
            {
                entries = entries.wrapping_add(self.drain::<T, true>(vacant, u32::MAX, store));
            }
            let (Some(slot), Some(run)) = (slots.get_mut(entries), self.next(u32::MAX)?) else {
                break;
            };
            store(slot, run.address, run.len.get());
            entries = entries.wrapping_add(1);
            if self.ahead.is_none_or(|next| run.leaves_gap_before(next)) {
                break;
            }
        }
        let bytes = before.wrapping_sub(self.untaken());
        Ok(Window { entries, bytes })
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
        let mut slots = [(); super::plan::MAX_MR_DEPTH as usize];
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
