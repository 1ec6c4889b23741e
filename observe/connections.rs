// SPDX-License-Identifier: GPL-2.0

//! Every QP that the library provisions, with the size of its pools and its last failure.
//!
//! A transfer that succeeds never comes here. A consumer destroys a failed QP within milliseconds,
//! long before anyone looks, so the last few that had a failure stay listed.

use super::name::Name;
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    sys::AtLoad,
    verbs::{Device, Qp, WeakQp},
};
use core::{net::SocketAddr, ptr};
use kernel::{
    rbtree::{RBTree, RBTreeNode},
    time::{BootTime, Delta, Instant},
};

/// How many QPs stay listed after their destruction.
const ENDED: usize = 32;

/// A QP that keeps failing in one way is logged this often, and so cannot drown out the others.
const REPEAT_AFTER: Delta = Delta::from_secs(5);

/// The step that failed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum During {
    /// The QP's creation, for want of MRs.
    Create,
    Init,
    Post,
    /// A work request of the safe API. A consumer sees its own completions.
    Completion,
}

impl During {
    pub(super) fn name(self) -> &'static CStr {
        match self {
            Self::Create => c"create",
            Self::Init => c"init",
            Self::Post => c"post",
            Self::Completion => c"completion",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Failure {
    pub(super) during: During,
    pub(super) error: Error,
    /// Whether the library ends the connection for it.
    pub(super) is_fatal: bool,
}

#[derive(Clone, Copy)]
pub(super) struct LastFailure {
    pub(super) failure: Failure,
    pub(super) at: Instant<BootTime>,
    logged_at: Instant<BootTime>,
}

/// The MRs of all the QP's pools together.
#[derive(Clone, Copy, Default)]
pub(super) struct Mrs {
    pub(super) held: u32,
    /// The most that were held.
    pub(super) peak: u32,
    /// Zero if no pool grows.
    pub(super) ceiling: u32,
}

#[derive(Clone)]
pub(super) struct Connection {
    pub(super) qp: WeakQp,
    pub(super) number: u32,
    pub(super) consumer: Name,
    pub(super) peer: Option<SocketAddr>,
    pub(super) mrs: Mrs,
    pub(super) failures: u64,
    pub(super) last: Option<LastFailure>,
}

impl Connection {
    /// Returns whether the failure is worth a message.
    fn fail(&mut self, failure: Failure) -> bool {
        self.failures = self.failures.saturating_add(1);
        let (at, last) = (Instant::now(), self.last);
        // What fails on a QP that the library has stopped would only hide the cause.
        if last.is_some_and(|last| last.failure.is_fatal) {
            return false;
        }
        let repeated = last.filter(|it| it.failure == failure && at - it.logged_at < REPEAT_AFTER);
        self.last = Some(LastFailure {
            failure,
            at,
            logged_at: repeated.map_or(at, |last| last.logged_at),
        });
        repeated.is_none()
    }
}

/// The addresses of a device and of a QP on it.
type Key = (usize, usize);

fn key(qp: &Qp) -> Key {
    (qp.device().as_raw().addr(), qp.as_raw().addr())
}

struct Connections {
    /// One whose QP went straight to ib_core stays until its address is reused or its device goes.
    open: RBTree<Key, Connection>,
    /// Oldest first. It has room for [`ENDED`].
    ended: KVec<Connection>,
}

/// A post can fail in any context, so interrupts are off under this lock.
type Locked = SpinLockIrq<Connections>;

static TABLE: AtLoad<usize> = AtLoad::new(0);

fn table() -> &'static Locked {
    // SAFETY: The module holds the `Table` that owns it for as long as it can be called.
    unsafe { &*ptr::with_exposed_provenance(TABLE.get()) }
}

/// Keeps the list.
pub(crate) struct Table {
    _connections: Pin<KBox<Locked>>,
}

impl Table {
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new() -> Result<Self> {
        let connections = Connections {
            open: RBTree::new(),
            ended: KVec::with_capacity(ENDED, GFP_KERNEL)?,
        };
        let _connections = KBox::pin_init(new_spinlock_irq!(connections), GFP_KERNEL)?;
        // SAFETY: Nothing reads it while the module loads.
        unsafe { TABLE.set(ptr::from_ref::<Locked>(&_connections).expose_provenance()) };
        Ok(Self { _connections })
    }
}

/// `None` if the QP is not listed. Safe in any context.
fn with<T>(qp: &Qp, action: impl FnOnce(&mut Connection) -> T) -> Option<T> {
    let mut table = table().lock();
    let connection = table.open.get_mut(&key(qp))?;
    connection.qp.is(qp).then(|| action(connection))
}

/// Lists a QP until [`close`], unless it is listed already or ib_core does not track it. Sleeps.
///
/// # Safety
///
/// Nothing may be destroying the QP.
pub(crate) unsafe fn open(qp: &Qp, peer: Option<SocketAddr>) -> Result {
    // SAFETY: Nothing is destroying the QP, as the caller promises.
    let Some(weak) = unsafe { WeakQp::new(qp) }.filter(|_| with(qp, |_| ()).is_none()) else {
        return Ok(());
    };
    let connection = Connection {
        qp: weak,
        number: qp.number(),
        consumer: Name::new(qp.owner().to_bytes()),
        peer,
        mrs: Mrs::default(),
        failures: 0,
        last: None,
    };
    let node = RBTreeNode::new(key(qp), connection, GFP_KERNEL)?;
    // Dropping a connection can free its device, so that waits until the lock is released.
    let _earlier = table().lock().open.insert(node);
    Ok(())
}

/// To be called before a QP is destroyed. Sleeps.
pub(crate) fn close(qp: &Qp) {
    let closed = table().lock().open.remove(&key(qp));
    let Some(mut failed) = closed.filter(|it| it.qp.is(qp) && it.last.is_some()) else {
        return;
    };
    failed.mrs.held = 0;
    let mut table = table().lock();
    let oldest = (table.ended.len() >= ENDED).then(|| table.ended.remove(0));
    let refused = table.ended.push_within_capacity(failed);
    // Dropping a connection can free its device, so the lock goes first.
    drop(table);
    drop((oldest, refused));
}

/// Lets go of a device that is being removed, whose structure ib_core still holds. Sleeps.
pub(super) fn forget_device(device: &Device) {
    table().lock().ended.retain(|it| !it.qp.is_on(device));
    let address = device.as_raw().addr();
    while let Some((key, _)) = next_open((address, 0)).filter(|(key, _)| key.0 == address) {
        let _forgotten = table().lock().open.remove(&key);
    }
}

/// Notes how many MRs the QP's pools may grow to.
pub(crate) fn set_ceiling(qp: &Qp, ceiling: u32) {
    with(qp, |connection| connection.mrs.ceiling = ceiling);
}

/// Notes MRs that were allocated for one of the QP's pools.
pub(crate) fn add_mrs(qp: &Qp, count: u32) {
    if count != 0 {
        with(qp, |Connection { mrs, .. }| {
            mrs.held = mrs.held.saturating_add(count);
            mrs.peak = mrs.peak.max(mrs.held);
        });
    }
}

/// Notes MRs that left one of the QP's pools for good.
pub(crate) fn remove_mrs(qp: &Qp, count: u32) {
    if count != 0 {
        with(qp, |it| it.mrs.held = it.mrs.held.saturating_sub(count));
    }
}

/// Notes a failure. Returns whether it is worth a message, and the peer. Safe in any context.
pub(super) fn fail(qp: &Qp, failure: Failure) -> (bool, Option<SocketAddr>) {
    with(qp, |it| (it.fail(failure), it.peer)).unwrap_or((true, None))
}

fn next_open(from: Key) -> Option<(Key, Connection)> {
    let table = table().lock();
    let cursor = table.open.cursor_lower_bound(&from)?;
    let (&key, connection) = cursor.current();
    Some((key, connection.clone()))
}

/// Calls `visit` with each connection, and with its QP unless that was destroyed. Holds no lock
/// meanwhile. Sleeps.
pub(super) fn for_each(mut visit: impl FnMut(&Connection, Option<&Qp>)) {
    let mut from = (0, 0);
    while let Some(((device, qp), connection)) = next_open(from) {
        from = (device, qp + 1);
        if let Some(qp) = connection.qp.upgrade() {
            visit(&connection, Some(&qp));
        }
    }
    for at in 0..ENDED {
        let connection = table().lock().ended.get(at).cloned();
        connection.inspect(|connection| visit(connection, None));
    }
}
