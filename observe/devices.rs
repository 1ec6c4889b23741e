// SPDX-License-Identifier: GPL-2.0

//! Which counters belong to which device.
//!
//! They are the device's client data. But looking that up would cost a small transfer a fifth more,
//! so a cache with a place for each low byte of a device's index stands in front of it.
//!
//! ib_core may remove the library from a device while other clients still have QPs there. So a set
//! of counters is freed only when the module unloads, and until then serves one device after another.

use super::{
    connections,
    counters::{Counters, OwnedCounters},
};
use crate::{
    bindings::ib_device,
    prelude::*,
    sys::{read_once, AtLoad},
    verbs::{Client, ClientRegistration, Device},
};
use core::ptr;
use kernel::sync::{
    atomic::{Atomic, Relaxed, Release},
    new_mutex, Mutex,
};

const PLACES: usize = 256;

/// # Invariants
///
/// While the module can be called, each of `counters` is the address of a set that stays allocated.
struct Cache {
    /// The address of the device that has each place, or zero.
    devices: [Atomic<usize>; PLACES],
    counters: [Atomic<usize>; PLACES],
}

static CACHE: Cache = Cache {
    devices: [const { Atomic::new(0) }; PLACES],
    counters: [const { Atomic::new(0) }; PLACES],
};

/// Its data on a device is the address of a set that stays allocated.
static CLIENT: Client = Client::new();

#[inline(always)]
fn place(device: &Device) -> (&'static Atomic<usize>, &'static Atomic<usize>) {
    let place = device.index() as usize % PLACES;
    (&CACHE.devices[place], &CACHE.counters[place])
}

/// The device's counters. Safe in any context.
#[inline(always)]
pub(crate) fn counters(device: &Device) -> Counters {
    let (_owner, counters) = place(device);
    // The compiler would not fold a volatile read into the comparison.
    // SAFETY: It reads one word of the array, since `index` is inside it.
    #[cfg(CONFIG_X86_64)]
    unsafe {
        core::arch::asm!(
            "cmp qword ptr [{cache} + {devices} + 8 * {index}], {device}",
            "jne {miss}",
            cache = sym CACHE,
            devices = const core::mem::offset_of!(Cache, devices),
            index = in(reg) device.index() as usize % PLACES,
            device = in(reg) device.as_raw().addr(),
            miss = label { return look_up(device) },
            options(nostack, readonly),
        );
    }
    #[cfg(not(CONFIG_X86_64))]
    if read_once(_owner) != device.as_raw().addr() {
        return look_up(device);
    }
    // SAFETY: By the cache's invariant, even if the place has just changed hands.
    unsafe { Counters::from_address(read_once(counters)) }
}

#[cold]
#[inline(never)]
fn look_up(device: &Device) -> Counters {
    match CLIENT.data(device) {
        0 => Counters::of_no_device(),
        // SAFETY: The client's data is the address of a set that stays allocated.
        address => unsafe { Counters::from_address(address) },
    }
}

/// # Invariants
///
/// `device` is zero, or the address of a device that the client was added to and not removed from.
struct Record {
    device: usize,
    counters: OwnedCounters,
}

impl Record {
    fn device(&self) -> Option<&Device> {
        let raw = ptr::with_exposed_provenance_mut(self.device);
        // SAFETY: By the type invariant. Removal has to change this record, which is borrowed.
        (self.device != 0).then(|| unsafe { Device::from_raw(raw) })
    }

    fn counters(&self) -> Counters {
        // SAFETY: A record is dropped only when the module unloads, after all that counts.
        unsafe { self.counters.get() }
    }
}

type Records = Mutex<KVec<Record>>;

static RECORDS: AtLoad<usize> = AtLoad::new(0);

fn records() -> &'static Records {
    // SAFETY: The module holds the `Devices` that owns them for as long as it can be called.
    unsafe { &*ptr::with_exposed_provenance(RECORDS.get()) }
}

/// Gives each device its place, unless another has that.
fn fill_cache(records: &[Record]) {
    for record in records {
        let vacant = |(owner, _): &(&Atomic<usize>, _)| owner.load(Relaxed) == 0;
        if let Some((owner, counters)) = record.device().map(place).filter(vacant) {
            counters.store(record.counters().address(), Relaxed);
            owner.store(record.device, Release);
        }
    }
}

fn add(device: &Device) -> Result<Counters> {
    let mut records = records().lock();
    if records.iter().all(|record| record.device != 0) {
        let counters = OwnedCounters::new()?;
        let device = 0;
        records.push(Record { device, counters }, GFP_KERNEL)?;
    }
    let unused = records.iter_mut().find(|record| record.device == 0);
    let record = unused.ok_or(ENOMEM)?;
    let counters = record.counters();
    counters.move_to(Counters::of_no_device());
    // INVARIANT: The client is being added to it.
    record.device = device.as_raw().expose_provenance();
    fill_cache(&records);
    Ok(counters)
}

/// # Safety
///
/// Only for ib_core, which passes a device that it is registering or has registered.
unsafe extern "C" fn add_device(raw: *mut ib_device) -> c_int {
    // SAFETY: The device is registered, and stays so during the call.
    let device = unsafe { Device::from_raw(raw) };
    match add(device) {
        // SAFETY: This is the client's `add`, and a per-CPU address of a set is aligned.
        Ok(counters) => unsafe { CLIENT.set_data(device, counters.address()) },
        // Its transfers then count only in the sums.
        Err(error) => return error.to_errno(),
    }
    0
}

/// # Safety
///
/// Only for ib_core, which passes a device that [`add_device`] accepted.
unsafe extern "C" fn remove_device(raw: *mut ib_device, _data: *mut c_void) {
    // SAFETY: The device stays allocated during the call.
    let device = unsafe { Device::from_raw(raw) };
    connections::forget_device(device);
    let mut records = records().lock();
    for record in records.iter_mut().filter(|it| it.device == raw.addr()) {
        record.device = 0;
    }
    // It fails if another device has the place.
    let _ = place(device).0.cmpxchg(raw.addr(), 0, Relaxed);
    fill_cache(&records);
}

/// Calls `visit` with every set of counters, and the device that has it now. Sleeps.
pub(super) fn for_each(mut visit: impl FnMut(Option<&Device>, Counters)) {
    // Under the lock no count moves from one set to another.
    let records = records().lock();
    visit(None, Counters::of_no_device());
    for record in records.iter() {
        visit(record.device(), record.counters());
    }
}

/// Keeps the counters of all devices. Dropping it sleeps.
pub(crate) struct Devices {
    _client: ClientRegistration,
    _records: Pin<KBox<Records>>,
}

impl Devices {
    /// # Safety
    ///
    /// Call once, when the module loads and has its [`connections::Table`]. Drop the result only
    /// when it unloads, and nothing counts any more.
    pub(crate) unsafe fn new() -> Result<Self> {
        let records = KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        // SAFETY: Nothing reads it while the module loads.
        unsafe { RECORDS.set(ptr::from_ref::<Records>(&records).expose_provenance()) };
        // INVARIANT: Nothing has counted yet.
        for counters in &CACHE.counters {
            counters.store(Counters::of_no_device().address(), Relaxed);
        }
        Ok(Self {
            // SAFETY: This runs once, and the functions have ib_core's contracts.
            _client: unsafe {
                CLIENT.register(c"rdma_rw_rs_counters", add_device, Some(remove_device))?
            },
            _records: records,
        })
    }
}
