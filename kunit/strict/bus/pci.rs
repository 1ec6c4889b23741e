// SPDX-License-Identifier: GPL-2.0

//! QEMU's PCI functions, borrowed for their place on the bus. No driver binds to them.

use core::ptr::{self, NonNull};

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full},
};

use crate::bindings;

#[derive(Clone, Copy)]
pub(super) struct Id {
    vendor: u32,
    device: u32,
    /// Where the claims on functions of this kind start in [`CLAIMS`].
    first_claim: usize,
}

pub(super) const EDU: Id = Id {
    vendor: 0x1234,
    device: 0x11e8,
    first_claim: 0,
};

pub(super) const IVSHMEM: Id = Id {
    vendor: 0x1af4,
    device: 0x1110,
    first_claim: FUNCTIONS_PER_ID,
};

const FUNCTIONS_PER_ID: usize = 8;

/// The parts of a function, each of which has one user at a time.
#[derive(Clone, Copy)]
pub(super) enum Use {
    Dma,
    Memory,
}

static CLAIMS: [[Atomic<u32>; 2]; 2 * FUNCTIONS_PER_ID] =
    [const { [Atomic::new(0), Atomic::new(0)] }; 2 * FUNCTIONS_PER_ID];

/// # Invariants
///
/// It holds a reference to `function`, and is the one that set `taken`.
pub(super) struct Claim {
    function: NonNull<bindings::pci_dev>,
    taken: &'static Atomic<u32>,
}

// SAFETY: Any thread may drop the reference.
unsafe impl Send for Claim {}
// SAFETY: Sharing it gives out only raw pointers.
unsafe impl Sync for Claim {}

impl Claim {
    /// Takes the first function of a kind that has no driver and is free for this use.
    pub(super) fn any(id: Id, purpose: Use) -> Result<Self> {
        let mut cursor = ptr::null_mut();
        for claims in &CLAIMS[id.first_claim..][..FUNCTIONS_PER_ID] {
            // SAFETY: `cursor` is null or a reference, which this trades for the next one.
            cursor = unsafe { bindings::pci_get_device(id.vendor, id.device, cursor) };
            let function = NonNull::new(cursor).ok_or(ENODEV)?;
            let taken = &claims[purpose as usize];
            // SAFETY: The reference keeps it alive.
            if unsafe { (*cursor).driver.is_null() } && taken.xchg(1, Full) == 0 {
                // INVARIANT: The search's reference moves here.
                return Ok(Self { function, taken });
            }
        }
        // SAFETY: This is the search's last reference.
        unsafe { bindings::pci_dev_put(cursor) };
        Err(ENODEV)
    }

    pub(super) fn function(&self) -> *mut bindings::pci_dev {
        self.function.as_ptr()
    }

    pub(super) fn device(&self) -> *mut bindings::device {
        // SAFETY: The function is alive, by the invariant.
        unsafe { &raw mut (*self.function()).dev }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // SAFETY: This is the reference of the invariant.
        unsafe { bindings::pci_dev_put(self.function()) };
        self.taken.xchg(0, Full);
    }
}
