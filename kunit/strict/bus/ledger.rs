// SPDX-License-Identifier: GPL-2.0

//! The ranges that are mapped for a device.

use core::ops::DerefMut;

use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

use crate::{
    bindings,
    compat::{new_spinlock_irq, SpinLockIrq},
    faults::Countdown,
    Counts, Rule,
};

/// What the device does to memory.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mapping {
    pub(super) address: u64,
    pub(super) physical: u64,
    pub(super) length: u64,
    pub(super) readable: bool,
    pub(super) writable: bool,
}

#[derive(Default)]
pub(super) struct Entries {
    /// Oldest first. Searches start from the end, where the short-lived ones are.
    live: KVec<Mapping>,
    /// Whether mappings go unrecorded, and the device reaches all memory.
    open: bool,
    maps: u64,
    unmaps: u64,
    stray_unmaps: u64,
    faults: u64,
    pub(super) countdown: Countdown,
}

#[pin_data]
pub(super) struct Ledger {
    #[pin]
    entries: SpinLockIrq<Entries>,
}

impl Ledger {
    pub(super) fn new() -> Result<Arc<Self>> {
        let entries = Entries {
            // Enough that a test which injects allocation failures does not hit this list.
            live: KVec::with_capacity(1024, GFP_KERNEL)?,
            ..Entries::default()
        };
        let ledger = pin_init!(Self { entries <- new_spinlock_irq!(entries) });
        Arc::pin_init(ledger, GFP_KERNEL)
    }

    pub(super) fn lock(&self) -> impl DerefMut<Target = Entries> + '_ {
        self.entries.lock()
    }
}

impl Entries {
    pub(super) fn count(&self, counts: &mut Counts) {
        counts.mappings = self.live.len() as u64;
        (counts.maps, counts.unmaps) = (self.maps, self.unmaps);
        counts.stray_unmaps = self.stray_unmaps;
        counts.faults += self.faults;
    }

    pub(super) fn fault_strikes(&mut self) -> bool {
        let strikes = self.countdown.strikes();
        self.faults += u64::from(strikes);
        strikes
    }

    pub(super) fn add(&mut self, mapping: Mapping) -> Result {
        self.live.push(mapping, GFP_ATOMIC)?;
        self.maps += 1;
        Ok(())
    }

    /// Counts a call for a mapping that need not be undone, and so cannot be kept track of.
    pub(super) fn note_optional(&mut self, maps: bool) {
        self.open = true;
        *if maps {
            &mut self.maps
        } else {
            &mut self.unmaps
        } += 1;
    }

    /// Removes one mapping that is the same in every respect.
    pub(super) fn remove(&mut self, mapping: Mapping) {
        self.unmaps += 1;
        let position = self.live.iter().rposition(|live| *live == mapping);
        if position.and_then(|at| self.live.remove(at).ok()).is_none() {
            self.stray_unmaps += 1;
        }
    }

    /// Removes the mappings that start in a range, which they should fill.
    pub(super) fn remove_range(&mut self, address: u64, length: u64) {
        self.unmaps += 1;
        let mut removed = 0;
        self.live.retain(|live| {
            let inside = live.address.wrapping_sub(address) < length;
            removed += if inside { live.length } else { 0 };
            !inside
        });
        self.stray_unmaps += u64::from(removed != length);
    }

    /// The physical address, and how many bytes are mapped from there on.
    pub(super) fn translate(&self, address: u64, transfer: Transfer) -> Result<(u64, u64), Rule> {
        let mut broken = Rule::Unmapped;
        for mapping in self.live.iter().rev() {
            let offset = address.wrapping_sub(mapping.address);
            let allowed = match transfer {
                Transfer::Read => mapping.readable,
                Transfer::Write => mapping.writable,
            };
            if offset < mapping.length {
                if allowed {
                    return Ok((mapping.physical + offset, mapping.length - offset));
                }
                broken = Rule::Direction;
            }
        }
        // SAFETY: The conversion is arithmetic.
        let memory = unsafe { bindings::strict_phys_to_virt(address) };
        // SAFETY: The check takes any address.
        if self.open && unsafe { bindings::strict_virt_addr_valid(memory) } {
            return Ok((address, PAGE_SIZE as u64 - address % PAGE_SIZE as u64));
        }
        Err(broken)
    }
}
