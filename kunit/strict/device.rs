// SPDX-License-Identifier: GPL-2.0

//! A registered device, and the controls that a test has over it.

use core::ptr::NonNull;

use kernel::{error::to_result, sync::Arc, types::ScopeGuard};
use rdma_rw_rs::prelude::*;

use crate::{
    adapter::Adapter, bindings, bus::Bus, cm, faults::Countdown, verbs, Counts, Dma, Fault,
    LateCopy, PeerMemory, Profile, Rule, Timing,
};

/// A strict device, registered with ib_core as `strictN`. Dropping it removes the device.
///
/// Creating and dropping it sleep. Verbs objects that were created directly on it must be
/// destroyed first; ib_core's clients are told to destroy theirs.
///
/// # Invariants
///
/// `ib` is a registered [`verbs::Driver`] that points to `adapter`.
pub struct Device {
    ib: NonNull<bindings::ib_device>,
    adapter: Arc<Adapter>,
}

// SAFETY: Any thread may unregister an `ib_device`.
unsafe impl Send for Device {}
// SAFETY: The shared methods read fields that never change, or take the adapter's locks.
unsafe impl Sync for Device {}

impl Device {
    /// Creates a device that ib_core's clients ignore. QPs are connected with `ib_modify_qp`.
    pub fn new(profile: &Profile, dma: Dma) -> Result<Self> {
        Self::register(profile, dma, None)
    }

    /// Creates a device that rdma_cm reaches through the addresses of `netdev`.
    ///
    /// The netdev cannot be deleted while the device exists.
    pub fn on_netdev(profile: &Profile, dma: Dma, netdev: &CStr) -> Result<Self> {
        let profile = Profile {
            map_sleeps: false,
            ..*profile
        };
        Self::register(&profile, dma, Some(netdev))
    }

    fn register(profile: &Profile, dma: Dma, netdev: Option<&CStr>) -> Result<Self> {
        let adapter = Adapter::new(profile, Bus::new(dma, profile.max_segment_size)?)?;
        // SAFETY: A `Driver` starts with an `ib_device`, and `init_net` is never freed.
        let ib = unsafe {
            bindings::_ib_alloc_device(size_of::<verbs::Driver>(), bindings::strict_init_net())
        };
        let ib = NonNull::new(ib).ok_or(ENOMEM)?;
        // SAFETY: The guard runs only if the device was not registered.
        let allocated = ScopeGuard::new(|| unsafe { bindings::ib_dealloc_device(ib.as_ptr()) });

        // SAFETY: The allocation is a zeroed `Driver` that nothing else knows of yet.
        let driver = unsafe { ib.cast::<verbs::Driver>().as_mut() };
        driver.init(&adapter);
        if netdev.is_some() {
            driver.admit_clients();
            match profile.is_iwarp() {
                true => cm::install(&mut driver.ib),
                false => driver.admit_ib_cm(),
            }
        }
        if netdev.is_some() || profile.is_iwarp() {
            // ib_core takes an iWARP port's state from a netdev, whether or not rdma_cm uses it.
            // SAFETY: The device is allocated and has its port count.
            let is_up = unsafe { bind(ib.as_ptr(), netdev.unwrap_or(c"lo")) }?;
            // Only on RoCE does the model follow the link.
            adapter.lock().port.is_up = is_up || profile.is_iwarp();
        }
        let (name, dma_device) = (c"strict%d".as_char_ptr(), adapter.bus.dma_device());
        // SAFETY: The device is set up. The adapter and its DMA device outlive the registration.
        to_result(unsafe { bindings::ib_register_device(ib.as_ptr(), name, dma_device) })?;
        allocated.dismiss();
        // INVARIANT: It was just registered.
        Ok(Self { ib, adapter })
    }

    /// The device, for ib_core's verbs.
    pub fn as_raw(&self) -> *mut bindings::ib_device {
        self.ib.as_ptr()
    }

    pub(crate) fn name(&self) -> &CStr {
        // SAFETY: A registered device's name is a C string inside it.
        unsafe { CStr::from_char_ptr((&raw const (*self.as_raw()).name).cast()) }
    }

    /// The limits that it was created with.
    pub fn profile(&self) -> &Profile {
        &self.adapter.profile
    }

    /// The function's own P2PDMA memory, with [`Dma::IommuWithMemory`].
    pub fn peer_memory(&self) -> Option<&PeerMemory> {
        self.adapter.bus.peer_memory()
    }

    /// What it has done, and what it holds.
    pub fn counts(&self) -> Counts {
        self.adapter.counts()
    }

    /// The rule that was broken last.
    pub fn last_violation(&self) -> Option<Rule> {
        self.adapter.lock().last_violation
    }

    /// Lets `passes` operations of a kind succeed, and fails the next one.
    pub fn fail_after(&self, fault: Fault, passes: u32) {
        self.set_countdown(fault, Countdown(Some(passes)));
    }

    /// Withdraws a fault that has not struck.
    pub fn cancel(&self, fault: Fault) {
        self.set_countdown(fault, Countdown(None));
    }

    fn set_countdown(&self, fault: Fault, countdown: Countdown) {
        match fault {
            Fault::DmaMapping => self.adapter.bus.fail_mapping(countdown),
            _ => self.adapter.lock().countdowns[fault as usize] = countdown,
        }
    }

    /// Sets when WRs execute. Those that were waiting execute now, unless it is a pause.
    pub fn set_timing(&self, timing: Timing) {
        self.adapter.as_arc_borrow().update(|state| {
            state.timing = timing;
            state.run_all(&self.adapter.bus);
        });
    }

    /// Hides completions from the CQs' consumers, or shows them again. WRs still execute.
    pub fn hold_completions(&self, hold: bool) {
        self.adapter.lock().hold_completions(hold);
    }

    /// Has the next READ or WRITE within one page complete, and copy its bytes only as late as `ends`
    /// allows. It needs [`Dma::Virtual`], and the requester's memory must stay until then.
    pub fn delay_next_copy(&self, ends: LateCopy) {
        self.adapter.lock().delay_next_copy(ends);
    }

    /// Lets that copy run now, unless it had to end already. Returns whether it was still under way.
    pub fn end_late_copy(&self) -> bool {
        self.adapter.lock().end_late_copy(&self.adapter.bus)
    }

    /// Fails every connected QP as a fault of the adapter would, and reports `IB_EVENT_QP_FATAL`.
    pub fn fail_connections(&self) {
        self.adapter
            .as_arc_borrow()
            .update(|state| state.fail_connections());
    }

    /// Moves every RC QP to the error state, which ends every connection.
    pub fn flush(&self) {
        self.adapter
            .as_arc_borrow()
            .update(|state| state.fail_all());
    }

    /// Removes the device, and tells what was left once its clients had let go.
    pub fn remove(self) -> Counts {
        let adapter = self.adapter.clone();
        drop(self);
        adapter.counts()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: The device is registered, by the invariant.
        unsafe { bindings::ib_unregister_device(self.as_raw()) };
        self.adapter.quiesce();
        // SAFETY: It is unregistered, and this is the last use.
        unsafe { bindings::ib_dealloc_device(self.as_raw()) };
    }
}

/// Tells whether the netdev's link is up.
///
/// # Safety
///
/// `ib` must be an allocated device with a port.
unsafe fn bind(ib: *mut bindings::ib_device, netdev: &CStr) -> Result<bool> {
    // SAFETY: The name is a C string.
    let netdev = unsafe { bindings::strict_netdev_get(netdev.as_char_ptr()) };
    if netdev.is_null() {
        return Err(ENODEV);
    }
    // SAFETY: Both are valid. ib_core takes a reference of its own before this one is dropped.
    unsafe {
        let status = bindings::ib_device_set_netdev(ib, netdev, verbs::PORT);
        let is_up = bindings::strict_netdev_is_up(netdev);
        bindings::strict_netdev_put(netdev);
        to_result(status).map(|()| is_up)
    }
}
