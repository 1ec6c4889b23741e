// SPDX-License-Identifier: GPL-2.0

//! The module's parameters, which root may change at any time. docs/pools.md explains them.

use crate::bindings;

pub(crate) fn upfront_pools() -> bool {
    // SAFETY: It only reads a variable.
    unsafe { bindings::rs_shim_upfront_pools() }
}

pub(crate) fn mr_idle_ms() -> u32 {
    // SAFETY: It only reads a variable.
    unsafe { bindings::rs_shim_mr_idle_ms() }
}

/// Has `changed`, which may sleep, called after each change of [`mr_idle_ms`]. It replaces an earlier
/// function, and waits for a call of that. Sleeps.
pub(crate) fn watch_mr_idle_ms(changed: Option<extern "C" fn()>) {
    let changed = changed.map(|safe| -> unsafe extern "C" fn() { safe });
    // SAFETY: The function is safe to call, and the parameter goes with the module's code.
    unsafe { bindings::rs_shim_watch_mr_idle_ms(changed) }
}
