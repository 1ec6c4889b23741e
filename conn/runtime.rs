// SPDX-License-Identifier: GPL-2.0

//! What all connections share: workqueues, and a record of who can call into another module.
//!
//! Such a caller must stop before that module goes. A reference on the module would not do: its
//! exit, which stops its servers, could then never run. Nor would that exit, since safe code can
//! forget a server. So the library watches modules being unloaded, and stops what is left of theirs.

use super::wait::Deadline;
use crate::{
    prelude::*,
    sys::{alloc::Table, module::UnloadWatch, workqueue::Workqueue},
};
use core::ops::Range;
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    new_condvar, new_mutex, Arc, ArcBorrow, CondVar, Mutex,
};

pub(crate) trait Stop: Send + Sync {
    /// Starts what ends in dropping the [`Ticket`]. Does not sleep.
    fn stop(self: ArcBorrow<'_, Self>);
}

/// A server with its connections, or a connection by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Group(u64);

struct CallbackOwner {
    number: u64,
    group: Group,
    /// The address of a function that was compiled along with the callbacks.
    code: usize,
    owner: Arc<dyn Stop>,
}

#[derive(Default)]
struct CallbackRegistry {
    live: Table<CallbackOwner>,
    last_number: u64,
    /// The code of the module that is being unloaded, or else empty.
    unloading: Range<usize>,
}

#[pin_data]
struct Globals {
    /// The queues are dropped first, since their work uses what follows them.
    dialing: Workqueue,
    queue: Workqueue,
    prompt: Workqueue,
    #[pin]
    registry: Mutex<CallbackRegistry>,
    #[pin]
    changed: CondVar,
}

static GLOBALS: Atomic<*mut Globals> = Atomic::new(core::ptr::null_mut());

/// Owns the [`Globals`].
pub(crate) struct Runtime {
    _watch: Pin<KBox<UnloadWatch>>,
    _globals: Pin<KBox<Globals>>,
}

impl Runtime {
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new() -> Result<Self> {
        let init = try_pin_init!(Globals {
            dialing: Workqueue::new(c"rdma_rw_rs_dial")?,
            queue: Workqueue::new(c"rdma_rw_rs")?,
            prompt: Workqueue::prompt(c"rdma_rw_rs_done")?,
            registry <- new_mutex!(CallbackRegistry::default()),
            changed <- new_condvar!(),
        });
        let globals = KBox::pin_init(init, GFP_KERNEL)?;
        GLOBALS.store(core::ptr::from_ref(&*globals).cast_mut(), Relaxed);
        Ok(Self {
            _watch: KBox::pin_init(UnloadWatch::new(evict), GFP_KERNEL)?,
            _globals: globals,
        })
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // No handle pins the module and no callback is left, so everything has queued its teardown.
        // Only a listener can queue more, for a late request, and this sees the last listener out.
        dialing_queue().flush();
        workqueue().flush();
    }
}

fn globals() -> &'static Globals {
    // SAFETY: The module holds a `Runtime` for as long as it can be called.
    unsafe { &*GLOBALS.load(Relaxed) }
}

/// Where pools grow and connections are torn down. It makes progress when memory is short.
pub(crate) fn workqueue() -> &'static Workqueue {
    &globals().queue
}

/// Where a disk's outcomes reach their protocols: on the CPU that had the interrupt, as a CQ's do.
pub(crate) fn prompt_queue() -> &'static Workqueue {
    &globals().prompt
}

/// Where clients wait for their routes. However many do, they hold up no other connection.
pub(crate) fn dialing_queue() -> &'static Workqueue {
    &globals().dialing
}

/// Adds `owner` to `group`, or to a new one. Fails with `ESHUTDOWN` if its module is going.
pub(crate) fn enter(owner: Arc<dyn Stop>, code: usize, group: Option<Group>) -> Result<Ticket> {
    let mut registry = globals().registry.lock();
    if registry.unloading.contains(&code) {
        return Err(ESHUTDOWN);
    }
    registry.last_number += 1;
    let number = registry.last_number;
    let group = group.unwrap_or(Group(number));
    let entry = CallbackOwner {
        number,
        group,
        code,
        owner,
    };
    registry.live.push(entry, GFP_KERNEL)?;
    Ok(Ticket { number, group })
}

/// Starts to stop the group's members.
pub(crate) fn stop(group: Group) {
    stop_all(&globals().registry.lock(), |entry| entry.group == group);
}

/// Waits until the group has no member left.
pub(crate) fn join(group: Group) {
    let mut registry = globals().registry.lock();
    while registry.live.iter().any(|entry| entry.group == group) {
        globals().changed.wait(&mut registry);
    }
}

/// Like [`join`], and fails as [`Deadline::wait`] does.
pub(crate) fn join_until(group: Group, deadline: Deadline) -> Result {
    let mut registry = globals().registry.lock();
    while registry.live.iter().any(|entry| entry.group == group) {
        deadline.wait(&globals().changed, &mut registry)?;
    }
    Ok(())
}

/// Stops all that can call into `module`, and waits for it.
fn evict(module: Range<usize>) {
    let is_its = |entry: &CallbackOwner| module.contains(&entry.code);
    let mut registry = globals().registry.lock();
    while registry.live.iter().any(is_its) {
        // Modules take turns.
        if registry.unloading.is_empty() {
            registry.unloading = module.clone();
            stop_all(&registry, is_its);
        }
        globals().changed.wait(&mut registry);
    }
    if registry.unloading == module {
        registry.unloading = 0..0;
        globals().changed.notify_all();
    }
}

fn stop_all(registry: &CallbackRegistry, matches: impl Fn(&CallbackOwner) -> bool) {
    for entry in registry.live.iter().filter(|entry| matches(entry)) {
        entry.owner.as_arc_borrow().stop();
    }
}

/// Keeps another module's code from being freed. Dropping it sleeps, and must be done by the
/// library, after it has dropped the last value of that module's.
pub(crate) struct Ticket {
    number: u64,
    pub(crate) group: Group,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let live = &mut globals().registry.lock().live;
        live.retain(|entry| entry.number != self.number);
        globals().changed.notify_all();
    }
}
