// SPDX-License-Identifier: GPL-2.0

//! What a connection does in the background: the slow steps, without the engine's lock.

use super::{alarms::Alarm, Inner};
use crate::{
    bindings,
    conn::engine::{Event, OwnedQp, Peer, PoolKind},
    mr_pool::registry,
    prelude::*,
    sys::{alloc::NoIo, module::ModulePin},
};
use core::mem;
use kernel::{sync::Arc, workqueue::WorkItem};

impl WorkItem for Inner {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        if this.error().is_some() {
            return this.tear_down();
        }
        let engine = this.engine();
        // Until then the QP may be replaced, which a reference here would prevent.
        let qp = engine
            .qp
            .clone()
            .filter(|_| engine.peer != Peer::NotConnected);
        drop(engine);
        if let Some(qp) = qp {
            this.maintain(&qp);
        }
        this.engine().dispatch();
    }
}

impl Inner {
    /// Sizes the pools, and proves the end of registrations where an invalidation alone does not.
    fn maintain(self: &Arc<Self>, qp: &OwnedQp) {
        let _no_io = NoIo::enter();
        let mut engine = self.engine();
        let (quiescing, grace_period) = engine.quiescing();
        if mem::take(&mut engine.locked.is_shrinking_due) {
            engine.shrink_pools();
        }
        drop(engine);
        qp.retired().destroy();
        if grace_period {
            // SAFETY: No requirements. A thread waits for its buffer, so the usual kind is too slow.
            unsafe { bindings::synchronize_rcu_expedited() };
        }
        // This replaces the retired MRs before anyone can miss them.
        for pool in [PoolKind::Transfers, PoolKind::Registrations] {
            let count = self.engine().pools[pool as usize].shortfall();
            if count > 0 {
                let result = qp.grow(pool, count);
                let mut engine = self.engine();
                engine.pools[pool as usize].record(count, result);
                engine.pools_changed();
            }
        }
        let mut engine = self.engine();
        // SAFETY: Since they were counted, the retired MRs have gone and any grace period passed.
        unsafe { engine.finish_quiescing(quiescing) };
        let has_grown = engine.pools.iter().any(|pool| pool.has_grown());
        let state = &mut *engine.locked;
        if has_grown && !state.alarms.is_set(Alarm::Shrink) && !state.is_shrinking_due {
            state.set_alarm(
                self.as_arc_borrow(),
                Alarm::Shrink,
                Some(registry::idle_time()),
            );
        }
    }

    /// Waits until every request has completed, and returns the QP. Nothing may post.
    pub(super) fn drain(self: &Arc<Self>) -> Option<Arc<OwnedQp>> {
        let qp = self.engine().qp.clone();
        qp.inspect(|qp| qp.drain())
    }

    /// Destroys the QP, and only then unmaps the memory and lets the holders have it.
    ///
    /// # Safety
    ///
    /// `qp` must be from [`Self::drain`], with nothing posted since, and no callback have a message.
    pub(super) unsafe fn release(self: &Arc<Self>, qp: Option<Arc<OwnedQp>>) {
        // SAFETY: The QP is drained, and nothing more is posted.
        unsafe { self.engine().release_qp() };
        let domain = qp.map(|qp| qp.domain.clone());
        let leak = domain.as_ref().is_some_and(|domain| domain.cq.is_in_use());
        if leak {
            pr_err!("leaking a connection whose QP the device would not destroy\n");
            mem::forget((domain.clone(), ModulePin::new()));
        }
        // SAFETY: `domain` keeps the device. Unless `leak` is set, the QP has let go of its CQ.
        unsafe { self.engine().release_memory(leak) };
        // Freeing the CQ waits for its handler, so this last reference must go without the lock.
        drop(domain);
    }

    /// Needs nothing from any handle.
    fn tear_down(self: &Arc<Self>) {
        let Some(cm) = self.cm.lock().take() else {
            return;
        };
        self.locked.lock().timer = None;
        // From here on the engine has its fault, so nothing is posted.
        let qp = self.drain();

        // No callback may hold a receive's buffer while the ring is unmapped.
        self.engine().dispatch();
        let mut engine = self.engine();
        while engine.locked.ticket.is_some() && engine.locked.callbacks.is_none() {
            let _ = engine.wait(|engine| &mut engine.after_callback, None);
        }
        let callbacks = engine.locked.callbacks.take();
        drop(engine);
        // SAFETY: Nothing was posted since the QP was drained, and this thread has the callbacks.
        unsafe { self.release(qp) };
        drop(cm);

        if let Some(mut callbacks) = callbacks {
            // Nothing can start or arrive any more, so one round has all that is left.
            self.engine().deliver(&mut callbacks);
            self.mailbox.finish(&mut callbacks);
            let status = self.status.lock();
            let ending = status.ending(status.closing.unwrap_or(ENOTCONN));
            drop(status);
            callbacks(Event::Closed(&ending));
        }
        let ticket = self.locked.lock().ticket.take();
        self.status.lock().torn_down = true;
        self.changed.notify_all();
        drop(ticket);
    }
}
