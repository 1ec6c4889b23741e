// SPDX-License-Identifier: GPL-2.0

//! Who is woken, and in which order.

use crate::rig::*;
use core::net::SocketAddr;
use kernel::{
    bindings,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{Atomic, Relaxed},
        Arc, Completion, SetOnce,
    },
    task::Task,
    workqueue,
};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Access, Buffer, Listener};
use rdma_strict::Timing;

/// Another thread, which is asleep in the library.
#[pin_data]
struct Waiter {
    task: SetOnce<ARef<Task>>,
    errno: Atomic<i32>,
    #[pin]
    done: Completion,
}

impl Waiter {
    fn start(wait: impl FnOnce() -> Result + Send + 'static) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            task: SetOnce::new(),
            errno: Atomic::new(0),
            done <- Completion::new(),
        });
        let waiter = Arc::pin_init(init, GFP_KERNEL)?;
        let this = waiter.clone();
        workqueue::system_dfl().try_spawn(GFP_KERNEL, move || {
            this.task.populate(ARef::from(&**current!()));
            this.errno
                .store(wait().err().map_or(0, Error::to_errno), Relaxed);
            this.done.complete_all();
        })?;
        eventually(|| waiter.sleeps().is_some())?;
        Ok(waiter)
    }

    /// How often it has gone to sleep, if it is asleep now. No lock is waited for in that way.
    fn sleeps(&self) -> Option<c_ulong> {
        let task = self.task.as_ref()?.as_ptr();
        // SAFETY: The reference keeps the task, and the scheduler writes these fields whole.
        let (state, is_off_the_cpu, switches) = unsafe {
            // A task that was preempted on its way to sleep is still queued.
            let is_queued = (&raw const (*task).on_rq).read_volatile() != 0
                && (&raw const (*task).se.sched_delayed).read_volatile() == 0;
            (
                (&raw const (*task).__state).read_volatile(),
                !is_queued && (&raw const (*task).on_cpu).read_volatile() == 0,
                (&raw const (*task).nvcsw).read_volatile(),
            )
        };
        (state == bindings::TASK_INTERRUPTIBLE && is_off_the_cpu).then_some(switches)
    }

    fn join(&self) -> Result {
        self.done.wait_for_completion();
        kernel::error::to_result(self.errno.load(Relaxed))
    }
}

#[kunit_tests(conn_waiting)]
mod tests {
    use super::*;

    #[test]
    fn threads_get_room_in_the_order_in_which_they_came() -> Result {
        let device = strict()?;
        let mut config = config();
        (config.send_queue, config.receives) = (3, 8);
        let pair = Arc::new(Pair::new(STRICT, &config)?, GFP_KERNEL)?;
        let (_source, region) = pair.expose(Buffer::new(8)?, Access::Read)?;
        device.set_timing(Timing::Paused);
        pair.peer.send(&[0], LONG)?;
        // This needs the whole queue, and the messages behind it would fit at once.
        let reader = pair.clone();
        let mut waiters = KVec::new();
        let read = move || Ok(reader.peer.read(region, LONG)?.wait(LONG).map(|_| ())?);
        waiters.push(Waiter::start(read)?, GFP_KERNEL)?;
        for number in 1..4 {
            let pair = pair.clone();
            waiters.push(
                Waiter::start(move || pair.peer.send(&[number], LONG))?,
                GFP_KERNEL,
            )?;
        }
        ensure_eq!(pair.peer.send(b"", BRIEF), Err(EAGAIN));
        device.set_timing(Timing::Deferred);
        for number in 0..4 {
            ensure_eq!(&*pair.owner.receive(LONG)?, [number]);
            ensure!(number == 0 || device.counts().reads == 1);
        }
        waiters.iter().try_for_each(|waiter| waiter.join())?;
        remove(device, 0)
    }

    #[test]
    fn a_completion_wakes_only_the_thread_that_it_concerns() -> Result {
        let device = strict()?;
        let pair = Arc::new(Pair::new(STRICT, &config())?, GFP_KERNEL)?;
        let (_source, region) = pair.expose(Buffer::new(8)?, Access::Read)?;
        let receiver = || {
            let pair = pair.clone();
            Waiter::start(move || pair.peer.receive(LONG).map(|_| ()))
        };
        let (first, second) = (receiver()?, receiver()?);
        let before = second.sleeps();
        pair.peer.read(region, LONG)?.wait(LONG)?;
        pair.peer.send(b"", LONG)?;
        pair.peer.flush(LONG)?;
        pair.owner.send(b"for the first", LONG)?;
        first.join()?;
        ensure_eq!(second.sleeps(), before);
        pair.close()?;
        ensure_eq!(second.join(), Err(ENOTCONN));
        remove(device, 0)
    }

    #[test]
    fn the_end_of_a_connection_wakes_the_whole_line() -> Result {
        let device = strict()?;
        let pair = Arc::new(Pair::new(STRICT, &tiny())?, GFP_KERNEL)?;
        let _held = pair.owner.register(Buffer::new(1)?, Access::Read, LONG)?;
        let waiter = || {
            let pair = pair.clone();
            Waiter::start(move || {
                Ok(pair
                    .owner
                    .register(Buffer::new(1)?, Access::Read, LONG)
                    .map(drop)?)
            })
        };
        let waiters = [waiter()?, waiter()?];
        // Those that wait for an MR hold up no message.
        pair.owner.send(b"", BRIEF)?;
        pair.owner.disconnect();
        ensure_eq!(waiters.map(|waiter| waiter.join()), [Err(ENOTCONN); 2]);
        remove(device, 0)
    }

    #[test]
    fn shutting_a_listener_down_wakes_its_thread() -> Result {
        let listener = Arc::new(Listener::bind(SocketAddr::new(RXE, 0))?, GFP_KERNEL)?;
        let other = listener.clone();
        let waiter = Waiter::start(move || other.next(LONG).map(|_| ()))?;
        listener.shut_down();
        ensure_eq!(waiter.join(), Err(ESHUTDOWN));
        Ok(())
    }
}
