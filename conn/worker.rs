// SPDX-License-Identifier: GPL-2.0

//! What a connection does in the background: the slow steps, without the engine's lock.

use super::{
    link::Link,
    queues::{Pool, Queues},
    quiescence::await_grace_period,
    waiters::Waiters,
};
use crate::{
    prelude::*,
    sys::{alloc::NoIo, module::ModulePin},
};
use core::mem;
use kernel::{sync::Arc, workqueue::WorkItem};

impl WorkItem for Link {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        if this.error().is_some() {
            return tear_down(&this);
        }
        if let Some(queues) = this.with_engine(|engine| engine.queues.clone()) {
            maintain(&this, &queues);
        }
        this.as_arc_borrow().dispatch(|_| ());
    }
}

/// Grows the pools, and proves the end of registrations where an invalidation alone does not.
fn maintain(link: &Arc<Link>, queues: &Queues) {
    let _no_io = NoIo::enter();
    let (quiescing, grace_period) = link.with_engine(|engine| {
        let grace_period = engine.quiescing.iter().any(|&index| {
            let needs = engine
                .operations
                .work(index)
                .and_then(|work| work.keys.quiescence(queues));
            needs.is_some_and(|needs| needs.grace_period)
        });
        (engine.quiescing.len(), grace_period)
    });
    queues.retired().destroy();
    if grace_period {
        await_grace_period();
    }
    // This replaces the retired MRs before anyone can miss them.
    for pool in [Pool::Transfers, Pool::Registrations] {
        if let count @ 1.. = link.with_engine(|engine| engine.pools[pool as usize].shortfall()) {
            let result = queues.grow(pool, count);
            link.with_engine(|engine| engine.grown(pool, count, result));
        }
    }
    link.with_engine(|engine| {
        for _ in 0..quiescing {
            if let Ok(index) = engine.quiescing.remove(0) {
                // SAFETY: Its LOCAL_INVs had succeeded when it was counted above. Since then its
                // retired MRs were destroyed, and a grace period has passed if it needs one.
                unsafe { engine.finish(queues, index) };
            }
        }
    });
}

/// Needs nothing from any handle.
fn tear_down(link: &Arc<Link>) {
    let Some(cm) = link.cm.lock().take() else {
        return;
    };
    link.set_timer(None);
    // From here on the engine has its fault, so nothing is posted.
    let queues = link.with_engine(|engine| engine.queues.clone());
    if let Some(queues) = &queues {
        queues.drain();
    }

    // No callback may hold a receive's buffer while the ring is unmapped.
    link.as_arc_borrow().dispatch(|_| ());
    let mut locked = link.lock();
    while locked.ticket.is_some() && locked.callbacks.is_none() {
        let _ = Waiters::wait(&mut locked, |state| &mut state.after_callback, None);
    }
    let callbacks = locked.callbacks.take();
    // SAFETY: The QP is drained, and nothing more is posted.
    unsafe { locked.engine.release_queues() };
    drop(locked);

    let domain = queues.map(|queues| queues.domain.clone());
    let leak = domain.as_ref().is_some_and(|domain| domain.cq.is_in_use());
    if leak {
        pr_err!("leaking a connection whose QP the device would not destroy\n");
        mem::forget((domain.clone(), ModulePin::new()));
    }
    // SAFETY: The QP has let go of its CQ, so it is destroyed, or else `leak` is set.
    link.with_engine(|engine| unsafe { engine.release_memory(leak) });
    // Freeing the CQ waits for its handler, so this last reference must go without the lock.
    drop((domain, cm));

    if let Some(mut callbacks) = callbacks {
        // Nothing can start or arrive any more, so one round has all that is left.
        let mut round = link.with_engine(|engine| engine.begin_round());
        while let Some(event) = link.with_engine(|engine| engine.next_event(&mut round)) {
            if let Some(buffer) = event.deliver(&mut *callbacks) {
                link.with_engine(|engine| engine.receives.put_back(buffer));
            }
        }
        let status = link.status.lock();
        let ending = status.ending(status.closing.unwrap_or(ENOTCONN));
        drop(status);
        callbacks.closed(&ending);
    }
    let ticket = link.lock().ticket.take();
    link.status.lock().torn_down = true;
    link.changed.notify_all();
    drop(ticket);
}
