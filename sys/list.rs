// SPDX-License-Identifier: GPL-2.0

//! The operations on C's `struct list_head` that a pool needs.
//!
//! They run inline, since C's checks alone take 46 instructions for each MR that is used. A list that
//! looks corrupt goes to the C function instead, which reports it in the way that the kernel was
//! configured to.

use crate::bindings::{self, list_head};
use core::ptr::NonNull;

const HARDENED: bool = cfg!(CONFIG_LIST_HARDENED);

/// Unlinks the first entry.
///
/// # Safety
///
/// `head` must be an initialised list that the caller has locked.
#[inline]
pub(crate) unsafe fn pop_front(head: *mut list_head) -> Option<NonNull<list_head>> {
    // SAFETY: Here and below, every node of a locked list is valid and ours to change.
    let entry = Some(unsafe { (*head).next }).filter(|&entry| entry != head)?;
    // SAFETY: It is a node.
    let list_head { next, prev } = unsafe { entry.read() };
    // SAFETY: So is the next.
    if HARDENED && (prev != head || unsafe { (*next).prev } != entry) {
        // SAFETY: It reports the list, and changes no node that does not point back.
        unsafe { bindings::rs_shim_list_del(entry) };
    } else {
        // SAFETY: Both are nodes.
        unsafe { join(head, next) };
    }
    // SAFETY: A node is not null.
    Some(unsafe { NonNull::new_unchecked(entry) })
}

/// Makes `second` follow `first`.
///
/// # Safety
///
/// Both must be valid, and the caller's to change.
#[inline]
unsafe fn join(first: *mut list_head, second: *mut list_head) {
    // SAFETY: It is valid.
    unsafe { (*second).prev = first };
    // SAFETY: It is valid. `list_empty()` reads the field without the lock, so this is `WRITE_ONCE()`.
    unsafe { (&raw mut (*first).next).write_volatile(second) };
}

/// Links `entry` in last.
///
/// # Safety
///
/// `head` must be an initialised list that the caller has locked, and `entry` must be on no
/// list and stay valid while it is on this one.
#[inline]
pub(crate) unsafe fn push_back(head: *mut list_head, entry: *mut list_head) {
    // SAFETY: Here and below, every node of a locked list is valid and ours to change.
    let last = unsafe { (*head).prev };
    // SAFETY: It is a node.
    if HARDENED && (unsafe { (*last).next } != head || last == entry) {
        // SAFETY: It reports the list, and changes no node that does not point back.
        return unsafe { bindings::rs_shim_list_add_tail(entry, head) };
    }
    // SAFETY: One is a node, and the other is ours.
    unsafe { join(entry, head) };
    // SAFETY: The same.
    unsafe { join(last, entry) };
}

/// Counts the entries.
///
/// # Safety
///
/// `head` must be an initialised list that the caller has locked.
pub(crate) unsafe fn len(head: *mut list_head) -> usize {
    // SAFETY: Every node of a locked list is valid.
    let after = |node: &*mut list_head| Some(unsafe { (**node).next }).filter(|&n| n != head);
    core::iter::successors(after(&head), after).count()
}
