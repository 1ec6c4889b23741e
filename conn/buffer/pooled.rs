// SPDX-License-Identifier: GPL-2.0

//! The memory of a pool's buffer, and its way back to the pool.

use super::{chunk::Memory, contents::Contents, Buffer};
use crate::{
    prelude::*,
    sys::alloc::Table,
    verbs::kept::{Keeper, KeptMapping},
};
use core::{
    mem,
    ops::Range,
    ptr::{self, NonNull},
};
use kernel::{
    page::PAGE_SIZE,
    sizes::SZ_32K,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, UniqueArc,
    },
};

/// The longest allocation that the kernel keeps trying for when its memory is fragmented.
const EXTENT: usize = if PAGE_SIZE > SZ_32K {
    PAGE_SIZE
} else {
    SZ_32K
};

/// Where a buffer comes from. Neither method may sleep, or drop anything that does.
pub(crate) trait Home: Send + Sync {
    /// Takes a buffer that was dropped.
    fn take_back(self: Arc<Self>, buffer: Idle);

    /// That many bytes no longer count against the pool's limit.
    fn release(&self, bytes: usize);
}

/// # Invariants
///
/// The extents have `capacity` initialised bytes, in equal parts of up to [`EXTENT`]. Each is aligned
/// to a page, and reached only through the chunks of buffers. `mapping` is one of `keeper`, and has
/// all of them.
pub(super) struct Pooled {
    /// Dropped before the memory. `None` where a lasting mapping would need syncs.
    mapping: Option<KeptMapping>,
    /// From kmalloc, for the same reason as a buffer's own pages.
    extents: Table<KVec<u8>>,
    capacity: usize,
    keeper: Arc<Keeper>,
    home: Arc<dyn Home>,
    /// What it counts against the pool's limit: its capacity, or 0.
    charge: Atomic<usize>,
    /// Not zero once it has served another connection than the keeper's.
    has_strayed: Atomic<i32>,
}

impl Pooled {
    /// As much of `range` as is contiguous with its start. `None` if it is empty.
    #[inline]
    pub(super) fn span(&self, range: &Range<usize>) -> Option<*const [u8]> {
        let (extent, skip) = (
            self.extents.get(range.start / EXTENT)?,
            range.start % EXTENT,
        );
        let len = range.len().min(EXTENT - skip);
        (len > 0).then(|| ptr::slice_from_raw_parts(extent.as_ptr().wrapping_add(skip), len))
    }

    #[inline]
    fn is_of(&self, keeper: &Arc<Keeper>) -> bool {
        Arc::ptr_eq(&self.keeper, keeper)
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        // The memory goes first, or the pool could hold more than its limit.
        (self.mapping, self.extents) = (None, Table::new());
        if let bytes @ 1.. = self.charge.load(Relaxed) {
            self.home.release(bytes);
        }
    }
}

/// A pool's buffer that nobody uses. Dropping it frees it.
pub(crate) struct Idle(UniqueArc<Contents>);

impl Idle {
    /// Allocates and maps `capacity` zeroes, which must be a power of two and at least a page. They
    /// are released to `home` when they are freed, but not if this fails. Sleeps.
    pub(crate) fn new(capacity: usize, keeper: &Arc<Keeper>, home: Arc<dyn Home>) -> Result<Self> {
        let (size, mut buffer) = (capacity.min(EXTENT), Contents::new(false)?);
        buffer.chunks.reserve(capacity / PAGE_SIZE, GFP_KERNEL)?;
        let mut extents = Table::with_capacity(capacity.div_ceil(EXTENT), GFP_KERNEL)?;
        for _ in 0..capacity.div_ceil(EXTENT) {
            let extent = KVec::<u8>::with_capacity(size, GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN)?;
            extents.push_within_capacity(extent)?;
        }
        let spans = extents.iter();
        let spans = spans.map(|extent| ptr::slice_from_raw_parts(extent.as_ptr(), size));
        // INVARIANT: kmalloc aligns an allocation whose size is a power of two to that size.
        let pooled = Pooled {
            // SAFETY: The extents outlive the mapping. A request that names it holds the buffer.
            mapping: unsafe { KeptMapping::new(keeper, spans)? },
            extents,
            capacity,
            keeper: keeper.clone(),
            home,
            charge: Atomic::new(0),
            has_strayed: Atomic::new(0),
        };
        let pooled = buffer.pooled.insert(Arc::new(pooled, GFP_KERNEL)?);
        pooled.charge.store(capacity, Relaxed);
        Ok(Self(buffer))
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.0.pooled.as_ref().map_or(0, |pooled| pooled.capacity)
    }

    /// The first `len` bytes, as they were left. `len` must be within the capacity.
    #[inline]
    pub(crate) fn into_buffer(mut self, len: usize) -> Buffer {
        if self.0.len() != len {
            self.0.truncate(len);
            self.0.uncover(len);
        }
        Buffer(Some(self.0))
    }
}

/// Ends a buffer.
pub(super) fn free_or_return(contents: UniqueArc<Contents>) {
    if let Some(pooled) = &contents.pooled {
        if pooled.charge.load(Relaxed) != 0 && pooled.has_strayed.load(Relaxed) == 0 {
            pooled.home.clone().take_back(Idle(contents));
        }
    }
}

impl Contents {
    /// Lengthens a pool's buffer to `len`, as far as its memory goes. Does nothing to any other.
    fn uncover(&mut self, len: usize) {
        let Some(pooled) = self.pooled.clone().filter(|_| len > self.len()) else {
            return;
        };
        // A page that is covered in part gets a new chunk.
        let mut start = self.len() / PAGE_SIZE * PAGE_SIZE;
        self.truncate(start);
        while let Some(span) = pooled.span(&(start..len.min(pooled.capacity))) {
            let Some(first) = NonNull::new(span.cast::<u8>().cast_mut()) else {
                return;
            };
            // INVARIANT: No chunk names the bytes past the buffer's end.
            let memory = Memory::Lent(first, pooled.clone());
            // The table has room for the whole capacity, so this does not allocate.
            let _ = self.push(memory, span.len().min(PAGE_SIZE));
            start += PAGE_SIZE;
        }
    }

    /// Adds up to `more` zeroes from the rest of a pool's memory, and returns their number.
    pub(super) fn grow_in_place(&mut self, more: usize) -> usize {
        let before = self.len();
        self.uncover(before + more);
        let mut skip = before % PAGE_SIZE;
        for chunk in self.chunks.iter_mut().skip(before / PAGE_SIZE) {
            chunk.bytes_mut()[mem::take(&mut skip)..].fill(0);
        }
        self.len() - before
    }

    /// Takes note that the connection of `keeper` is about to use the buffer. If the buffer is
    /// mapped for that connection, returns the DMA ranges of all its memory.
    #[inline]
    pub(crate) fn use_on(&self, keeper: &Arc<Keeper>) -> Option<&[(u64, u32)]> {
        let pooled = self.pooled.as_ref()?;
        if !pooled.is_of(keeper) {
            pooled.has_strayed.store(1, Relaxed);
            return None;
        }
        pooled.mapping.as_ref().map(KeptMapping::ranges)
    }

    /// For a buffer that takes the place of `other` in a receive. It no longer counts against its
    /// pool's limit, or idle receives could empty the pool. If it can, `other` counts instead.
    /// The caller must own both.
    #[inline]
    pub(crate) fn pass_charge_to(&self, other: &Self) {
        let Some(own) = &self.pooled else {
            return;
        };
        let bytes = own.charge.load(Relaxed);
        own.charge.store(0, Relaxed);
        let is_alike = |other: &&Arc<Pooled>| {
            let is_neighbour = ptr::addr_eq(&raw const *other.home, &raw const *own.home);
            is_neighbour && other.capacity == bytes && other.charge.load(Relaxed) == 0
        };
        match other.pooled.as_ref().filter(is_alike) {
            Some(other) => other.charge.store(bytes, Relaxed),
            None => own.home.release(bytes),
        }
    }
}
