// SPDX-License-Identifier: GPL-2.0

//! The bytes of a transfer as a stream of address ranges. Nothing here touches a device.
//!
//! Checking, skipping and merging happen as a builder pulls ranges, so that a list is walked
//! once.

mod window;

pub(crate) use window::Window;

use crate::prelude::*;
use core::num::NonZeroU32;
use kernel::page::PAGE_SIZE;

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

    /// Offers entries to `accept` as an address and a length, for as long as it takes them and
    /// they are plain: whole, not empty, and ordinary memory. With `PAGES` each must also be
    /// exactly one page. Returns how many bytes it took, which is at most `max_bytes`.
    fn take_plain<const PAGES: bool>(
        &mut self,
        max_entries: usize,
        max_bytes: u32,
        accept: impl FnMut(u64, u32) -> bool,
    ) -> u32;
}

/// A source, from an offset on, with adjacent ranges joined and the total length bounded.
#[derive(Clone)]
pub(crate) struct Merged<S> {
    source: S,
    ahead: Option<Segment>,
    /// How many bytes may follow `ahead`.
    budget: u32,
}

/// The source of a stream that is one range.
#[derive(Clone)]
pub(crate) struct NothingMore;

impl Source for NothingMore {
    fn next(&mut self) -> Result<Option<Segment>> {
        Ok(None)
    }

    fn remaining(&self) -> usize {
        0
    }

    fn take_plain<const PAGES: bool>(
        &mut self,
        _: usize,
        _: u32,
        _: impl FnMut(u64, u32) -> bool,
    ) -> u32 {
        0
    }
}

impl From<Segment> for Merged<NothingMore> {
    #[inline(always)]
    fn from(range: Segment) -> Self {
        Self {
            source: NothingMore,
            ahead: Some(range),
            budget: 0,
        }
    }
}

impl<S: Source> Merged<S> {
    /// Fails with `EINVAL` if nothing follows `offset`. More than `max_bytes` after it is
    /// `EMSGSIZE`, here or from [`Self::next`].
    #[inline(always)]
    pub(crate) fn new(mut source: S, offset: u32, max_bytes: u32) -> Result<Self> {
        let mut first = None;
        if offset == 0 {
            source.take_plain::<false>(1, u32::MAX, |address, len| {
                first = Segment::new(address, len);
                true
            });
        }
        match first {
            Some(first) => Self::starting_with(first, source, max_bytes),
            None => {
                let (first, source) = Self::seek(source, offset)?;
                Self::starting_with(first, source, max_bytes)
            }
        }
    }

    #[inline(always)]
    fn starting_with(first: Segment, source: S, max_bytes: u32) -> Result<Self> {
        Ok(Self {
            source,
            ahead: Some(first),
            budget: max_bytes.checked_sub(first.len.get()).ok_or(EMSGSIZE)?,
        })
    }

    #[inline(never)]
    fn seek(mut source: S, mut offset: u32) -> Result<(Segment, S)> {
        loop {
            let segment = source.next()?.ok_or(EINVAL)?;
            match segment.after(offset) {
                Some(rest) => return Ok((rest, source)),
                None => offset = offset.wrapping_sub(segment.len.get()),
            }
        }
    }

    /// The next run. Ranges are joined up to `max_len` bytes, but never cut.
    #[inline(never)]
    pub(crate) fn next(&mut self, max_len: u32) -> Result<Option<Segment>> {
        self.next_in_loop(max_len)
    }

    /// [`Self::next`], for a caller that takes every run this way.
    #[inline(always)]
    pub(crate) fn next_in_loop(&mut self, max_len: u32) -> Result<Option<Segment>> {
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
    /// stops short of whatever [`Self::next`] has to look into.
    ///
    /// Most of a transfer's cost is here, so the loop is kept free of calls.
    #[inline(always)]
    fn drain<T, const PAGES: bool>(
        &mut self,
        slots: &mut [T],
        max_len: u32,
        store: impl Fn(&mut T, u64, u32),
    ) -> usize {
        let Some(first) = self.ahead else { return 0 };
        let (mut start, mut end) = (first.address, first.end());
        // With no more than this, no run can get too long.
        let allowance = self.budget.min(max_len.saturating_sub(first.len.get()));
        let mut vacant = slots.iter_mut();
        let taken = self
            .source
            .take_plain::<PAGES>(usize::MAX, allowance, |address, len| {
                if address != end {
                    let Some(slot) = vacant.next() else {
                        return false;
                    };
                    store(slot, start, end.wrapping_sub(start) as u32);
                    start = address;
                }
                end = address.wrapping_add(len.into());
                true
            });
        self.budget = self.budget.wrapping_sub(taken);
        let len = end.wrapping_sub(start) as u32;
        self.ahead = match (self.source.remaining() == 0)
            .then(|| vacant.next())
            .flatten()
        {
            Some(slot) => {
                store(slot, start, len);
                None
            }
            None => Segment::new(start, len),
        };
        let unused = vacant.len();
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
        let filled = self.drain::<T, true>(slots, max_len, store);
        if self.ahead.is_none() || filled == slots.len() {
            return Ok(filled);
        }
        self.fill_from(filled, slots, max_len, store)
    }

    /// [`Self::fill`] as a function of its own, in which the loop has the registers to itself.
    #[inline(never)]
    pub(crate) fn fill_many<T>(
        &mut self,
        slots: &mut [T],
        max_len: u32,
        store: impl Fn(&mut T, u64, u32) + Copy,
    ) -> Result<usize> {
        self.fill(slots, max_len, store)
    }

    #[inline(never)]
    fn fill_from<T>(
        &mut self,
        mut filled: usize,
        slots: &mut [T],
        max_len: u32,
        store: impl Fn(&mut T, u64, u32) + Copy,
    ) -> Result<usize> {
        while let Some(vacant @ [_, ..]) = slots.get_mut(filled..) {
            let drained = self.drain::<T, false>(vacant, max_len, store);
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
