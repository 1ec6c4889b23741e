// SPDX-License-Identifier: GPL-2.0

//! What a connection does in the background: the slow steps, without the engine's lock.

use super::Inner;
use crate::{
    bindings,
    conn::engine::{Event, OwnedQp, PoolKind},
    prelude::*,
    sys::{alloc::NoIo, module::ModulePin},
};
use kernel::{sync::Arc, workqueue::WorkItem};

impl WorkItem for Inner {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        if this.error().is_some() {
            return this.tear_down();
        }
        let qp = this.engine().qp.clone();
        if let Some(qp) = qp {
            this.maintain(&qp);
        }
        this.engine().dispatch();
    }
}

impl Inner {
    /// Grows the pools, and proves the end of registrations where an invalidation alone does not.
    fn maintain(self: &Arc<Self>, qp: &OwnedQp) {
        let _no_io = NoIo::enter();
        let (quiescing, grace_period) = self.engine().quiescing();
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
        // SAFETY: Since they were counted, the retired MRs have gone and any grace period passed.
        unsafe { self.engine().finish_quiescing(quiescing) };
    }

    /// Needs nothing from any handle.
    fn tear_down(self: &Arc<Self>) {
        let Some(cm) = self.cm.lock().take() else {
            return;
        };
        self.set_timer(None);
        // From here on the engine has its fault, so nothing is posted.
        let qp = self.engine().qp.clone();
        if let Some(qp) = &qp {
            qp.drain();
        }

        // No callback may hold a receive's buffer while the ring is unmapped.
        self.engine().dispatch();
        let mut engine = self.engine();
        while engine.locked.ticket.is_some() && engine.locked.callbacks.is_none() {
            let _ = engine.wait(|engine| &mut engine.after_callback, None);
        }
        let callbacks = engine.locked.callbacks.take();
        // SAFETY: The QP is drained, and nothing more is posted.
        unsafe { engine.release_qp() };
        drop(engine);

        let domain = qp.map(|qp| qp.domain.clone());
        let leak = domain.as_ref().is_some_and(|domain| domain.cq.is_in_use());
        if leak {
            pr_err!("leaking a connection whose QP the device would not destroy\n");
            core::mem::forget((domain.clone(), ModulePin::new()));
        }
        // SAFETY: `domain` keeps the device. Unless `leak` is set, the QP has let go of its CQ.
        unsafe { self.engine().release_memory(leak) };
        // Freeing the CQ waits for its handler, so this last reference must go without the lock.
        drop((domain, cm));

        if let Some(mut callbacks) = callbacks {
            // Nothing can start or arrive any more, so one round has all that is left.
            self.engine().deliver(&mut callbacks);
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
