// SPDX-License-Identifier: GPL-2.0

//! Follows dma-direct, which keeps no record of its own, through the DMA API's tracepoints.

use kernel::{
    dma::DataDirection,
    error::{from_err_ptr, to_result},
    sync::Arc,
};
use rdma_rw_rs::prelude::*;

use super::ledger::{Entries, Ledger, Mapping};
use crate::{
    bindings::{self, device, dma_data_direction as Direction, scatterlist},
    faults::Countdown,
    verbs::mapped_entries,
};

/// What the probes get.
struct Target {
    device: *mut device,
    ledger: Arc<Ledger>,
}

/// A platform device, whose mappings go into a ledger.
///
/// # Invariants
///
/// `platform` is registered, and so are the first `registered` of [`probes`], with `target`.
pub(super) struct Watch {
    platform: *mut bindings::platform_device,
    target: KBox<Target>,
    registered: usize,
}

// SAFETY: Any thread may unregister the probes and the device.
unsafe impl Send for Watch {}
// SAFETY: Sharing it gives out only a raw pointer.
unsafe impl Sync for Watch {}

fn probes() -> impl Iterator<Item = (*mut bindings::tracepoint, *mut c_void)> {
    let probes = [
        (c"dma_map_phys", map_phys as *mut c_void),
        (c"dma_unmap_phys", unmap_phys as *mut c_void),
        (c"dma_map_sg", map_sg as *mut c_void),
        (c"dma_map_sg_err", map_sg_err as *mut c_void),
        (c"dma_unmap_sg", unmap_sg as *mut c_void),
    ];
    probes.into_iter().map(|(name, probe)| {
        // SAFETY: The name is a C string.
        let tracepoint = unsafe { bindings::strict_tracepoint(name.as_char_ptr()) };
        (tracepoint, probe)
    })
}

impl Watch {
    pub(super) fn new(ledger: &Arc<Ledger>) -> Result<Self> {
        let target = KBox::new_uninit(GFP_KERNEL)?;
        // SAFETY: It needs only to be able to sleep.
        let platform = from_err_ptr(unsafe { bindings::strict_platform_device_register() })?;
        let target = target.write(Target {
            // SAFETY: The device was just registered.
            device: unsafe { &raw mut (*platform).dev },
            ledger: ledger.clone(),
        });
        // INVARIANT: The device is registered, and no probe is.
        let mut watch = Self {
            platform,
            target,
            registered: 0,
        };
        for (tracepoint, probe) in probes() {
            if tracepoint.is_null() {
                return Err(EOPNOTSUPP);
            }
            let data = watch.data();
            // SAFETY: The probe has the tracepoint's prototype, and `drop` removes it.
            to_result(unsafe { bindings::tracepoint_probe_register(tracepoint, probe, data) })?;
            watch.registered += 1;
        }
        Ok(watch)
    }

    fn data(&self) -> *mut c_void {
        (&raw const *self.target).cast_mut().cast()
    }

    pub(super) fn device(&self) -> *mut device {
        self.target.device
    }

    pub(super) fn fail_mapping(&self, countdown: Countdown) {
        self.target
            .update_countdown(|entries| entries.countdown = countdown);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // SAFETY: All of these are registered, by the invariant. No probe runs after the wait.
        unsafe {
            for (tracepoint, probe) in probes().take(self.registered) {
                bindings::tracepoint_probe_unregister(tracepoint, probe, self.data());
            }
            bindings::strict_tracepoint_synchronize();
            bindings::platform_device_unregister(self.platform);
        }
    }
}

#[derive(Clone, Copy)]
enum Event {
    Map(Direction),
    Unmap(Direction),
}

impl Target {
    /// A probe runs too late to fail a mapping, so the device is made to refuse the one that is due.
    fn update_countdown(&self, update: impl FnOnce(&mut Entries)) {
        let mut entries = self.ledger.lock();
        update(&mut entries);
        // SAFETY: The device is registered while the watch lives and its probes run.
        unsafe { bindings::strict_refuse_dma(self.device, entries.countdown.0 == Some(0)) };
    }

    fn note_attempt(&self) {
        self.update_countdown(|entries| _ = entries.fault_strikes());
    }

    fn note(&self, event: Event, address: u64, length: u64) {
        // SAFETY: The device is registered while its probes run.
        if !unsafe { bindings::dma_need_unmap(self.device) } {
            return self
                .ledger
                .lock()
                .note_optional(matches!(event, Event::Map(_)));
        }
        let (Event::Map(direction) | Event::Unmap(direction)) = event;
        let mapping = Mapping {
            address,
            physical: address,
            length,
            readable: direction != DataDirection::FromDevice.into(),
            writable: direction != DataDirection::ToDevice.into(),
        };
        match event {
            Event::Unmap(_) => self.ledger.lock().remove(mapping),
            Event::Map(_) if self.ledger.lock().add(mapping).is_ok() => {}
            Event::Map(_) => pr_err!("no memory to record a mapping\n"),
        }
    }

    /// # Safety
    ///
    /// `list` must have `count` entries.
    unsafe fn note_list(&self, event: Event, list: *mut scatterlist, count: c_int) {
        // SAFETY: By this function's contract; dma-direct never merges entries.
        for entry in unsafe { mapped_entries(list, count) } {
            self.note(event, entry.address, entry.length.into());
        }
    }
}

extern "C" fn map_phys(
    target: &Target,
    device: *mut device,
    _physical: u64,
    address: u64,
    length: usize,
    direction: Direction,
    _attributes: c_ulong,
) {
    const DMA_MAPPING_ERROR: u64 = u64::MAX;
    if device == target.device {
        target.note_attempt();
        if address != DMA_MAPPING_ERROR {
            target.note(Event::Map(direction), address, length as u64);
        }
    }
}

extern "C" fn unmap_phys(
    target: &Target,
    device: *mut device,
    address: u64,
    length: usize,
    direction: Direction,
    _attributes: c_ulong,
) {
    if device == target.device {
        target.note(Event::Unmap(direction), address, length as u64);
    }
}

/// # Safety
///
/// Only for the tracepoint of this name.
unsafe extern "C" fn map_sg(
    target: &Target,
    device: *mut device,
    list: *mut scatterlist,
    _count: c_int,
    mapped: c_int,
    direction: Direction,
    _attributes: c_ulong,
) {
    if device == target.device {
        target.note_attempt();
        // SAFETY: The DMA API has just mapped that many.
        unsafe { target.note_list(Event::Map(direction), list, mapped) };
    }
}

extern "C" fn map_sg_err(
    target: &Target,
    device: *mut device,
    _list: *mut scatterlist,
    _count: c_int,
    _error: c_int,
    _direction: Direction,
    _attributes: c_ulong,
) {
    if device == target.device {
        target.note_attempt();
    }
}

/// # Safety
///
/// Only for the tracepoint of this name.
unsafe extern "C" fn unmap_sg(
    target: &Target,
    device: *mut device,
    list: *mut scatterlist,
    count: c_int,
    direction: Direction,
    _attributes: c_ulong,
) {
    if device == target.device {
        // SAFETY: The DMA API is about to unmap that many.
        unsafe { target.note_list(Event::Unmap(direction), list, count) };
    }
}
