// SPDX-License-Identifier: GPL-2.0

//! The bytes of a transfer as a stream of address ranges. Nothing here touches a device.
//!
//! Checking, skipping and merging happen as a builder pulls ranges, so that a list is walked
//! once.

use core::num::NonZeroU32;
use kernel::{page::PAGE_SIZE, prelude::*};

const PAGE: u64 = PAGE_SIZE as u64;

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

    /// What is left after the first `bytes`.
    #[inline(always)]
    fn after(self, bytes: u32) -> Option<Self> {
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) entries: usize,
    pub(crate) bytes: u32,
}

/// Cuts a stream into pieces that each fit one MR.
///
/// Most drivers count an MR's depth in pages, but siw counts entries, and no attribute tells
/// which. So windows start out limited by entries, which never needs more MRs, until the builder
/// sees one refused and calls [`Self::count_pages`].
#[derive(Clone)]
pub(crate) struct Windows<S> {
    runs: Merged<S>,
    depth: NonZeroU32,
    by_pages: bool,
    /// What the last window left of a run.
    rest: Option<Segment>,
}

impl<S: Source> Windows<S> {
    #[inline(always)]
    pub(crate) fn new(runs: Merged<S>, depth: NonZeroU32) -> Self {
        Self {
            runs,
            depth,
            by_pages: false,
            rest: None,
        }
    }

    /// Limits windows by pages from now on. Returns whether that is a change.
    pub(crate) fn count_pages(&mut self) -> bool {
        !core::mem::replace(&mut self.by_pages, true)
    }

    #[inline(always)]
    pub(crate) fn is_done(&self) -> bool {
        self.rest.is_none() && self.runs.peek().is_none()
    }

    /// Passes each range of the next window to `stage`, with its index.
    #[inline(always)]
    pub(crate) fn next(&mut self, mut stage: impl FnMut(usize, Segment)) -> Result<Window> {
        if self.by_pages {
            return self.next_by_pages(stage);
        }
        let mut window = Window::default();
        while let Some(run) = self.runs.next(u32::MAX)? {
            stage(window.entries, run);
            window.add(run);
            if window.entries == self.depth.get() as usize || self.gap_follows(run) {
                break;
            }
        }
        Ok(window)
    }

    #[inline(always)]
    fn next_by_pages(&mut self, mut stage: impl FnMut(usize, Segment)) -> Result<Window> {
        let mut window = Window::default();
        let mut room = u64::from(self.depth.get()) * PAGE;
        loop {
            let run = match self.rest.take() {
                Some(rest) => Some(rest),
                None => self.runs.next(u32::MAX)?,
            };
            let Some(mut run) = run else { break };
            // `room` is a whole number of pages here, and at least one.
            room = room.saturating_sub(run.address % PAGE);
            if let Some(fits) = u32::try_from(room).ok().and_then(NonZeroU32::new) {
                self.rest = run.after(fits.get());
                run.len = run.len.min(fits);
            }
            room = room.saturating_sub(run.len.get().into());
            stage(window.entries, run);
            window.add(run);
            if room == 0 || self.gap_follows(run) {
                break;
            }
        }
        Ok(window)
    }

    #[inline(always)]
    fn gap_follows(&self, run: Segment) -> bool {
        self.runs
            .peek()
            .is_some_and(|next| run.leaves_gap_before(next))
    }

    /// How many windows are left.
    pub(crate) fn count(mut self) -> Result<usize> {
        let mut count = 0;
        while !self.is_done() {
            self.next(|_, _| ())?;
            count += 1;
        }
        Ok(count)
    }
}

impl Window {
    #[inline(always)]
    fn add(&mut self, run: Segment) {
        // Neither wraps: `Merged` keeps the sum of all runs within a `u32`.
        self.entries = self.entries.wrapping_add(1);
        self.bytes = self.bytes.wrapping_add(run.len.get());
    }
}
