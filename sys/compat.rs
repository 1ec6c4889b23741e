// SPDX-License-Identifier: GPL-2.0

//! All that differs between the kernels that the library builds for. Kbuild sets `linux_7_2`.

#[cfg(linux_7_2)]
mod linux_7_2;

#[cfg(linux_7_2)]
pub(crate) use linux_7_2::codes;
#[cfg(linux_7_2)]
pub use linux_7_2::FilePin;
#[cfg(linux_7_2)]
pub(crate) use linux_7_2::{
    bvec_offset, direction_number, direction_of, new_spinlock_irq, SpinLockIrq,
};

#[cfg(not(linux_7_2))]
pub(crate) use current::*;

#[cfg(not(linux_7_2))]
mod current {
    use crate::bindings::{bvec_iter, dma_data_direction};

    pub(crate) use kernel::sync::{new_spinlock_irq, SpinLockIrq};

    #[inline(always)]
    pub(crate) fn direction_number(direction: dma_data_direction) -> u32 {
        direction.0 as u32
    }

    #[inline(always)]
    pub(crate) fn direction_of(number: u8) -> dma_data_direction {
        dma_data_direction(number.into())
    }

    /// How far the iterator is into its current entry.
    #[inline(always)]
    pub(crate) fn bvec_offset(iter: &bvec_iter) -> u32 {
        iter.bi_offset
    }
}

/// A limit from `struct ib_device_attr`, or a count. 7.2 has signed ones.
#[inline(always)]
pub(crate) fn limit(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(0)
}
