// SPDX-License-Identifier: GPL-2.0

//! This module's reference count, and notice of other modules' unloading.

use crate::{bindings, prelude::*};
use core::ops::Range;
use kernel::{error::to_result, types::Opaque};

/// Keeps the library loaded, so that ib_core can still call back for a forgotten handle.
pub(crate) struct ModulePin(());

impl ModulePin {
    pub(crate) fn new() -> Self {
        // SAFETY: The module is running.
        unsafe { bindings::rs_shim_module_get() };
        Self(())
    }
}

impl Drop for ModulePin {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: `new` took the reference. The caller is a module that depends on this one, or
        // work that the library's exit waits for, so the code outlives this call.
        unsafe { bindings::rs_shim_module_put() };
    }
}

/// Calls a function, which may sleep, with the addresses of a module's code: after the module's
/// exit has run or its init has failed, and before that code is freed.
///
/// # Invariants
///
/// `block` is on the kernel's chain of module notifiers.
#[pin_data(PinnedDrop)]
#[repr(C)]
pub(crate) struct UnloadWatch {
    #[pin]
    block: Opaque<bindings::notifier_block>,
    on_unload: fn(Range<usize>),
}

// SAFETY: Any thread may unregister a notifier.
unsafe impl Send for UnloadWatch {}
// SAFETY: A shared reference offers nothing.
unsafe impl Sync for UnloadWatch {}

impl UnloadWatch {
    pub(crate) fn new(on_unload: fn(Range<usize>)) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            on_unload,
            // INVARIANT: Registering is the last step.
            block <- Opaque::try_ffi_init(|block: *mut bindings::notifier_block| {
                let value = bindings::notifier_block {
                    notifier_call: Some(Self::notify),
                    ..Default::default()
                };
                // SAFETY: `block` is valid for writes.
                unsafe { block.write(value) };
                // SAFETY: `block` is initialised, and stays in place until it is unregistered.
                to_result(unsafe { bindings::register_module_notifier(block) })
            }),
        })
    }

    /// # Safety
    ///
    /// Only the chain of module notifiers may call this, with the block of an `UnloadWatch`.
    unsafe extern "C" fn notify(
        block: *mut bindings::notifier_block,
        state: c_ulong,
        module: *mut c_void,
    ) -> c_int {
        if state == bindings::module_state_MODULE_STATE_GOING as c_ulong {
            const TEXT: usize = bindings::mod_mem_type_MOD_TEXT as usize;
            let module = module.cast::<bindings::module>();
            // SAFETY: The chain's argument is the module, whose layout no longer changes. The tree
            // node beside these fields changes with other modules, so this forms no reference.
            let (base, size) = unsafe { ((*module).mem[TEXT].base, (*module).mem[TEXT].size) };
            // SAFETY: The block is the first field of an `UnloadWatch`, as the caller promises.
            let this = unsafe { &*block.cast::<Self>() };
            (this.on_unload)(base.addr()..base.addr() + size as usize);
        }
        bindings::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl PinnedDrop for UnloadWatch {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariant. This waits for a call that is running.
        unsafe { bindings::unregister_module_notifier(self.block.get()) };
    }
}
