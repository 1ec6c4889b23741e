// SPDX-License-Identifier: GPL-2.0

//! Runs of I/O virtual addresses, from `dma_iova_*()`.

use super::{Direction, DmaDevice};
use crate::bindings;

/// # Invariants
///
/// `state` is a live run, of which `linked` bytes are mapped.
#[cfg_attr(not(CONFIG_IOMMU_DMA), allow(dead_code))]
pub(crate) struct Iova {
    state: bindings::dma_iova_state,
    linked: usize,
}

#[cfg_attr(not(CONFIG_IOMMU_DMA), allow(unused))]
impl Iova {
    /// Maps physical ranges of `bytes` in all into one run. `None` if that fails.
    ///
    /// # Safety
    ///
    /// As for [`DmaDevice::map`], of each range. They must meet at page boundaries.
    #[inline(always)]
    pub(crate) unsafe fn map(
        dma: &DmaDevice,
        ranges: &[bindings::ib_sge],
        bytes: u32,
        direction: Direction,
    ) -> Option<Self> {
        #[cfg(CONFIG_IOMMU_DMA)]
        {
            let (device, raw, start) = (dma.as_raw(), direction.as_raw(), ranges.first()?.addr);
            let (mut state, mut linked) = (pin_init::zeroed(), 0usize);
            // SAFETY: The device and `state` are valid.
            if !unsafe { bindings::dma_iova_try_alloc(device, &mut state, start, bytes as usize) } {
                return None;
            }
            let mut status = 0;
            for range in ranges {
                let (start, len) = (range.addr, range.length as usize);
                // SAFETY: The run has room for the range, which starts on a page boundary in it
                // unless it is the first.
                status = unsafe {
                    bindings::dma_iova_link(device, &mut state, start, linked, len, raw, 0)
                };
                if status != 0 {
                    break;
                }
                linked = linked.wrapping_add(len);
            }
            // SAFETY: That much of the run is linked.
            if status == 0 && unsafe { bindings::dma_iova_sync(device, &mut state, 0, linked) } == 0
            {
                return Some(Self { state, linked });
            }
            // SAFETY: The run is this device's, and nothing knows of it.
            unsafe { Self { state, linked }.unmap(dma, direction) };
        }
        None
    }

    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.state.addr
    }

    /// Waits for the IOTLB, even in a lazy domain. Does not sleep.
    ///
    /// # Safety
    ///
    /// Call once, with the arguments of [`Self::map`], when the device is done with the run.
    #[inline(always)]
    pub(crate) unsafe fn unmap(&mut self, dma: &DmaDevice, direction: Direction) {
        #[cfg(CONFIG_IOMMU_DMA)]
        // SAFETY: By the type invariant.
        unsafe {
            bindings::dma_iova_destroy(
                dma.as_raw(),
                &mut self.state,
                self.linked,
                direction.as_raw(),
                0,
            )
        };
    }
}
