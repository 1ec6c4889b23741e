// SPDX-License-Identifier: GPL-2.0

//! The operations on C's `struct list_head` that a pool needs.
//!
//! They are on every I/O's path, so they run inline. A list that looks corrupt goes to the C
//! function instead, which reports it in the way that the kernel was configured to.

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
    // SAFETY: Every node of a locked list is valid and ours to change.
    unsafe {
        let entry = (*head).next;
        if entry == head {
            return None;
        }
        let next = (*entry).next;
        if HARDENED && ((*entry).prev != head || (*next).prev != entry) {
            bindings::rs_shim_list_del(entry);
        } else {
            (*next).prev = head;
            (&raw mut (*head).next).write_volatile(next);
        }
        Some(NonNull::new_unchecked(entry))
    }
}

/// Links `entry` in last.
///
/// # Safety
///
/// `head` must be an initialised list that the caller has locked, and `entry` must be on no
/// list and stay valid while it is on this one.
#[inline]
pub(crate) unsafe fn push_back(head: *mut list_head, entry: *mut list_head) {
    // SAFETY: Every node of a locked list is valid and ours to change, and so is `entry`.
    unsafe {
        let last = (*head).prev;
        if HARDENED && ((*last).next != head || last == entry) {
            return bindings::rs_shim_list_add_tail(entry, head);
        }
        entry.write(list_head {
            next: head,
            prev: last,
        });
        (*head).prev = entry;
        (&raw mut (*last).next).write_volatile(entry);
    }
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
