// SPDX-License-Identifier: GPL-2.0

//! Memory for a context's lists and work requests, from a bounded cache on each CPU.
//!
//! Taking a block and giving it back costs 46 instructions. `kmalloc()` and `kfree()` take 208, and
//! distributions have them zero every byte too. A CPU that frees more than it allocates passes its full
//! stack of blocks on to the others, so that contexts may be destroyed anywhere.

use crate::{bindings, prelude::*};
use core::{mem::ManuallyDrop, ptr::NonNull};

/// Blocks of class `n` have `SMALLEST << n` bytes.
const SMALLEST: usize = 512;
const CLASSES: usize = bindings::RS_STACKS as usize;

/// How many blocks of each class a CPU keeps, and all share besides: 544 KiB at most.
const KEPT: [u8; CLASSES] = [32, 16, 16, 16, 8, 8, 1, 1, 1];

/// Uninitialised memory, aligned for any of the verbs' structures. Dropping it does not sleep.
///
/// # Invariants
///
/// It owns memory from `kvmalloc()`, which is aligned to at least 16 bytes. The pointer's low
/// four bits are the memory's class, or `CLASSES` if it is larger than any.
pub(crate) struct Block(NonNull<u8>);

impl Block {
    /// What any block has, however little was asked for.
    pub(crate) const MIN_BYTES: usize = SMALLEST;

    /// Sleeps.
    #[inline(always)]
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let class = ((bytes.wrapping_sub(1) / (SMALLEST / 2)) | 1).ilog2() as usize;
        match Self::pop(class) {
            Some(block) => Ok(block),
            None => Self::allocate(bytes, class.min(CLASSES)).ok_or(ENOMEM),
        }
    }

    #[inline(always)]
    fn pop(class: usize) -> Option<Self> {
        if class >= CLASSES || injects_faults() {
            return None;
        }
        // SAFETY: The class is the number of a stack.
        let memory = NonNull::new(unsafe { bindings::rs_shim_stack_pop(class) })?;
        // INVARIANT: `drop` put it on the stack of its class.
        Some(Self::tagged(memory, class))
    }

    /// Gives the memory to this CPU's cache, unless that is full.
    ///
    /// # Safety
    ///
    /// If it does, the block must not be used again.
    #[inline(always)]
    unsafe fn push(&self) -> bool {
        let (memory, class) = (self.as_ptr::<c_void>(), self.class());
        KEPT.get(class).is_some_and(|&kept| {
            // KASAN cannot see a cached block, so make a late use of one fail loudly.
            if cfg!(CONFIG_KASAN) {
                // SAFETY: The block has the size of its class.
                unsafe { memory.cast::<u8>().write_bytes(0x6b, SMALLEST << class) };
            }
            // SAFETY: The class is the number of a stack, and the memory is ours to give.
            unsafe { bindings::rs_shim_stack_push(class, memory, kept.into()) }
        })
    }

    #[cold]
    #[inline(never)]
    fn overflow(this: ManuallyDrop<Self>) {
        // SAFETY: The block ends here.
        if !(trade(this.class(), true) && unsafe { this.push() }) {
            // SAFETY: The memory came from `kvmalloc()`, and is still ours.
            unsafe { bindings::kvfree_atomic(this.as_ptr()) };
        }
    }

    #[cold]
    #[inline(never)]
    fn allocate(bytes: usize, class: usize) -> Option<Self> {
        if let Some(block) = trade(class, false).then(|| Self::pop(class)).flatten() {
            return Some(block);
        }
        let bytes = match class {
            ..CLASSES => SMALLEST << class,
            _ => bytes.max(SMALLEST),
        };
        // SAFETY: Any size may be asked for.
        let memory = NonNull::new(unsafe { bindings::rs_shim_kvmalloc(bytes) });
        // INVARIANT: A power of two is aligned to itself or a page, and so is anything larger.
        Some(Self::tagged(memory?, class))
    }

    #[inline]
    fn tagged(memory: NonNull<c_void>, class: usize) -> Self {
        Self(memory.cast().map_addr(|address| address | class))
    }

    #[inline]
    fn class(&self) -> usize {
        self.0.addr().get() % 16
    }

    #[inline]
    pub(crate) fn as_ptr<T>(&self) -> *mut T {
        let untagged = |address| address & !15;
        self.0.as_ptr().map_addr(untagged).cast()
    }

    #[inline]
    pub(crate) fn start<T>(&self) -> NonNull<T> {
        // SAFETY: The memory is allocated, by the type invariant.
        unsafe { NonNull::new_unchecked(self.as_ptr()) }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: The block ends here.
        if !unsafe { self.push() } {
            Self::overflow(ManuallyDrop::new(Self(self.0)));
        }
    }
}

/// Gives this CPU's full stack away, or replaces its empty one, and says whether it could.
fn trade(class: usize, give: bool) -> bool {
    // SAFETY: The class is the number of a stack.
    class < CLASSES && unsafe { bindings::rs_shim_stack_trade(class, give) }
}

/// A task that asked for an allocation to fail must reach the allocator.
#[inline]
fn injects_faults() -> bool {
    #[cfg(CONFIG_FAULT_INJECTION)]
    // SAFETY: The current task is valid, and the field is read as by `READ_ONCE()`.
    return unsafe { (&raw const (*current!().as_ptr()).fail_nth).read_volatile() != 0 };
    #[cfg(not(CONFIG_FAULT_INJECTION))]
    false
}

/// Every CPU's cached blocks, which dropping this frees.
///
/// # Invariants
///
/// No [`Block`] is made or dropped once this is being dropped.
pub(crate) struct BlockCache(());

impl BlockCache {
    /// # Safety
    ///
    /// The result must be dropped only when nothing can call the module any more.
    pub(crate) unsafe fn new() -> Self {
        // INVARIANT: By this function's contract.
        Self(())
    }

    pub(crate) fn bytes() -> usize {
        // SAFETY: Each class is the number of a stack.
        let blocks = |class| unsafe { bindings::rs_shim_stack_depth_sum(class) };
        (0..CLASSES)
            .map(|class| blocks(class) * (SMALLEST << class))
            .sum()
    }
}

impl Drop for BlockCache {
    fn drop(&mut self) {
        for class in 0..CLASSES {
            // SAFETY: Nothing else touches the stacks now, by the type invariant.
            while let Some(memory) = NonNull::new(unsafe { bindings::rs_shim_stack_pop_any(class) })
            {
                // SAFETY: The stacks hold only memory from `kvmalloc()`, and this has left them.
                unsafe { bindings::kvfree(memory.as_ptr()) };
            }
        }
    }
}
