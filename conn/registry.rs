// SPDX-License-Identifier: GPL-2.0

//! Everything that can call into another module, so that it is stopped before that module goes.
//!
//! A reference on the module would not do: its exit, which stops its servers, could then never
//! run. Nor would that exit, since safe code can forget a server. So the library watches modules
//! being unloaded, and stops what is left of theirs.

use crate::{prelude::*, sys::alloc::Table};
use core::ops::Range;
use kernel::sync::{new_condvar, new_mutex, Arc, ArcBorrow, CondVar, Mutex, MutexGuard};

pub(super) trait Stop: Send + Sync {
    /// Starts what ends in dropping the [`Ticket`]. Does not sleep.
    fn stop(self: ArcBorrow<'_, Self>);
}

/// A server with its connections, or a connection by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Group(u64);

struct Entry {
    number: u64,
    group: Group,
    /// The address of a function that was compiled along with the callbacks.
    code: usize,
    owner: Arc<dyn Stop>,
}

#[derive(Default)]
struct Entries {
    live: Table<Entry>,
    last_number: u64,
    /// The code of the module that is being unloaded.
    unloading: Option<Range<usize>>,
}

#[pin_data]
pub(super) struct Registry {
    #[pin]
    entries: Mutex<Entries>,
    #[pin]
    changed: CondVar,
}

impl Registry {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            entries <- new_mutex!(Entries::default()),
            changed <- new_condvar!(),
        })
    }

    /// Adds `owner` to `group`, or to a new one. Fails with `ESHUTDOWN` if its module is going.
    pub(super) fn enter(
        &'static self,
        owner: Arc<dyn Stop>,
        code: usize,
        group: Option<Group>,
    ) -> Result<Ticket> {
        let mut entries = self.entries.lock();
        if entries
            .unloading
            .as_ref()
            .is_some_and(|module| module.contains(&code))
        {
            return Err(ESHUTDOWN);
        }
        entries.last_number += 1;
        let number = entries.last_number;
        let group = group.unwrap_or(Group(number));
        let entry = Entry {
            number,
            group,
            code,
            owner,
        };
        entries.live.push(entry, GFP_KERNEL)?;
        Ok(Ticket {
            registry: self,
            number,
            group,
        })
    }

    /// Starts to stop the group's members.
    pub(super) fn stop(&self, group: Group) {
        stop_all(&self.entries.lock(), |entry| entry.group == group);
    }

    /// Waits until the group has no member left.
    pub(super) fn join(&self, group: Group) {
        self.await_none(&mut self.entries.lock(), |entry| entry.group == group);
    }

    /// Stops all that can call into `module`, and waits for it.
    pub(super) fn evict(&self, module: Range<usize>) {
        let is_its = |entry: &Entry| module.contains(&entry.code);
        let mut entries = self.entries.lock();
        while entries.live.iter().any(is_its) {
            if entries.unloading.is_some() {
                self.changed.wait(&mut entries);
                continue;
            }
            entries.unloading = Some(module.clone());
            stop_all(&entries, is_its);
            self.await_none(&mut entries, is_its);
            entries.unloading = None;
            self.changed.notify_all();
        }
    }

    fn await_none(&self, entries: &mut MutexGuard<'_, Entries>, matches: impl Fn(&Entry) -> bool) {
        while entries.live.iter().any(&matches) {
            self.changed.wait(entries);
        }
    }
}

fn stop_all(entries: &Entries, matches: impl Fn(&Entry) -> bool) {
    for entry in entries.live.iter().filter(|entry| matches(entry)) {
        entry.owner.as_arc_borrow().stop();
    }
}

/// Keeps another module's code from being freed. Dropping it sleeps, and must be done by the
/// library, after it has dropped the last value of that module's.
pub(super) struct Ticket {
    registry: &'static Registry,
    number: u64,
    pub(super) group: Group,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.registry
            .entries
            .lock()
            .live
            .retain(|entry| entry.number != self.number);
        self.registry.changed.notify_all();
    }
}
