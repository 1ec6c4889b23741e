// SPDX-License-Identifier: GPL-2.0

//! Mappings that last from one transfer to the next, but not longer than their connection.
//!
//! Safe code may hold the memory for any time, and the device can be removed meanwhile. So the
//! connection keeps a list of the mappings, and ends those that are left when it lets go of the device.

use super::Device;
use crate::{
    bindings::{self, ib_device, scatterlist},
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    sys::{alloc::Table, sg},
};
use core::{ops::Range, ptr::NonNull};
use kernel::{
    list::{impl_list_arc_safe, impl_list_item, List, ListArc, ListLinks},
    sync::Arc,
};

/// # Invariants
///
/// While it is in a keeper's list, `pages` is mapped for that keeper's device.
#[pin_data]
struct Entry {
    #[pin]
    links: ListLinks,
    /// Only the DMA API uses the entries once they are mapped, through `head`.
    pages: Table<scatterlist>,
    head: *mut scatterlist,
}

// SAFETY: The entries only name pages.
unsafe impl Send for Entry {}
// SAFETY: They are used only under the keeper's lock.
unsafe impl Sync for Entry {}

impl_list_arc_safe! { impl ListArcSafe<0> for Entry { untracked; } }
impl_list_item! { impl ListItem<0> for Entry { using ListLinks { self.links }; } }

/// # Invariants
///
/// `device` is alive while it is `Some`, and `mapped` is empty otherwise.
struct State {
    device: Option<NonNull<ib_device>>,
    mapped: List<Entry>,
}

// SAFETY: Any thread may use a device.
unsafe impl Send for State {}

impl State {
    fn device(&self) -> Option<&Device> {
        let raw = self.device?.as_ptr();
        // SAFETY: By the type invariant.
        Some(unsafe { Device::from_raw(raw) })
    }

    /// # Safety
    ///
    /// The entry must be mapped and in no list, and no request that names it be posted.
    unsafe fn unmap(&self, entry: &Entry) {
        if let Some(dma) = self.device().and_then(Device::dma) {
            // SAFETY: It is mapped for this device, as the caller promises.
            unsafe { dma.unmap_shared(entry.head, entry.pages.len() as u32) };
        }
    }
}

/// One connection's list of mappings.
#[pin_data]
pub(crate) struct Keeper {
    #[pin]
    state: SpinLockIrq<State>,
}

/// Dropping it ends every mapping of its keeper, and refuses new ones.
pub(crate) struct KeeperGuard(pub(crate) Arc<Keeper>);

impl KeeperGuard {
    /// # Safety
    ///
    /// The device must outlive the guard, and the guard every QP that is given one of the mappings.
    pub(crate) unsafe fn new(device: &Device) -> Result<Self> {
        // INVARIANT: `drop` takes the device away in time.
        let state = State {
            device: NonNull::new(device.as_raw()),
            mapped: List::new(),
        };
        let keeper = pin_init!(Keeper { state <- new_spinlock_irq!(state) });
        Arc::pin_init(keeper, GFP_KERNEL).map(Self)
    }
}

impl Drop for KeeperGuard {
    fn drop(&mut self) {
        // One at a time, so that interrupts are not held off for long.
        loop {
            let mut state = self.0.state.lock();
            let Some(entry) = state.mapped.pop_front() else {
                // INVARIANT: The list is empty.
                return state.device = None;
            };
            // SAFETY: It was in the list, and the QP is gone.
            unsafe { state.unmap(&entry) };
        }
    }
}

/// Memory that the CPU and a device share without syncs. Dropping it does not sleep.
///
/// # Invariants
///
/// `entry` is in the list of `keeper` or in none. While the keeper's guard lives, it is in that list
/// and `ranges` are its DMA ranges.
pub(crate) struct KeptMapping {
    keeper: Arc<Keeper>,
    entry: Arc<Entry>,
    ranges: Table<(u64, u32)>,
}

impl KeptMapping {
    /// Maps `spans` in both directions. `None` if the device would need syncs. Fails with `ENOTCONN`
    /// once the keeper's guard is gone. Sleeps.
    ///
    /// # Safety
    ///
    /// Each span must be whole pages of the linear map, and stay allocated as long as the result.
    /// That must not be dropped while a request that names it is posted.
    pub(crate) unsafe fn new(
        keeper: &Arc<Keeper>,
        spans: impl ExactSizeIterator<Item = *const [u8]>,
    ) -> Result<Option<Self>> {
        let mut pages = Table::with_capacity(spans.len(), GFP_KERNEL)?;
        let mut ranges = Table::with_capacity(spans.len(), GFP_KERNEL)?;
        for span in spans {
            let (mut entry, len) = (sg::entry(core::ptr::null_mut(), 0, 0), span.len() as u32);
            // SAFETY: The entry is initialised, and the span is in the linear map.
            unsafe { bindings::rs_shim_sg_set_buf(&mut entry, span.cast(), len) };
            // A software device takes the CPU's address. Mapping replaces it for any other.
            sg::set_dma_range(&mut entry, (span.addr() as u64, len));
            pages.push_within_capacity(entry)?;
        }
        sg::mark_end(pages.last_mut().ok_or(EINVAL)?);
        let (head, mut count) = (pages.as_mut_ptr(), pages.len() as u32);
        let entry = try_pin_init!(Entry { links <- ListLinks::new(), pages, head });
        let entry = ListArc::pin_init(entry, GFP_KERNEL)?;

        let mut state = keeper.state.lock();
        match state.device().ok_or(ENOTCONN)?.dma() {
            Some(dma) if !dma.can_share() => return Ok(None),
            // SAFETY: The list is ours and has no empty entry, and its memory outlives the mapping.
            Some(dma) => count = unsafe { dma.map_shared(head, count)? },
            None => (),
        }
        // Memory that is plugged in can make a device start to bounce.
        if state
            .device()
            .and_then(Device::dma)
            .is_some_and(|dma| !dma.can_share())
        {
            // SAFETY: It was just mapped, and no request names it.
            unsafe { state.unmap(&entry) };
            return Ok(None);
        }
        for mapped in entry.pages.iter().take(count as usize) {
            // There is room for every entry.
            let _ = ranges.push_within_capacity(sg::dma_range(mapped));
        }
        let this = Self {
            keeper: keeper.clone(),
            entry: entry.clone_arc(),
            ranges,
        };
        // INVARIANT: It was just mapped for the keeper's device.
        state.mapped.push_back(entry);
        Ok(Some(this))
    }

    /// The DMA addresses and lengths. They are valid for the keeper's device while its guard lives.
    #[inline]
    pub(crate) fn ranges(&self) -> &[(u64, u32)] {
        &self.ranges
    }
}

impl Drop for KeptMapping {
    fn drop(&mut self) {
        // The lock is held while it unmaps, so that the device cannot go meanwhile.
        let mut state = self.keeper.state.lock();
        // SAFETY: The entry is in this list or in none, by the type invariant.
        if let Some(entry) = unsafe { state.mapped.remove(&self.entry) } {
            // SAFETY: It was in the list, and no request names it, as the caller of `new` promised.
            unsafe { state.unmap(&entry) };
        }
    }
}

/// The DMA ranges of some of the bytes that `all` has. None is empty.
#[inline]
pub(crate) fn clip(
    all: &[(u64, u32)],
    bytes: Range<usize>,
) -> impl Iterator<Item = (u64, u32)> + Clone + '_ {
    let (mut all, mut skip, mut left) = (all.iter(), bytes.start, bytes.len());
    core::iter::from_fn(move || {
        while left > 0 {
            let &(address, len) = all.next()?;
            match (len as usize).checked_sub(skip) {
                Some(rest @ 1..) => {
                    let (start, now) = (address + skip as u64, rest.min(left));
                    (skip, left) = (0, left - now);
                    return Some((start, now as u32));
                }
                _ => skip -= len as usize,
            }
        }
        None
    })
}
