// SPDX-License-Identifier: GPL-2.0

//! A protocol's operations that run outside its connection, such as a disk's.
//!
//! They end in any context, so their outcomes wait in a mailbox for the thread that makes the
//! callbacks. If a thread is doing that already, it takes them along, and no worker has to be woken.

use super::{Callbacks, EngineGuard, Inner};
use crate::{
    compat::{new_spinlock_irq, SpinLockIrq},
    conn::{
        buffer::{Buffer, Frozen},
        engine::{Event, Holder, Outcome},
        runtime,
    },
    prelude::*,
    sys::alloc::NoIo,
};
use core::mem;
use kernel::{
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_condvar, Arc, ArcBorrow, CondVar,
    },
    workqueue::WorkItem,
};

/// The ID of the work that delivers the mail.
pub(super) const COURIER: u64 = 1;

/// One such operation. It must be finished, or else its connection never closes.
#[derive(Default)]
pub(crate) struct Errand {
    /// `Some` until it is finished.
    connection: Option<Arc<Inner>>,
    /// What the callbacks know it by.
    number: usize,
    error: Option<Error>,
    /// Goes to the protocol.
    pub(crate) buffer: Buffer,
    /// Dropped before the protocol is called.
    pub(crate) in_use: Option<(Arc<dyn Send + Sync>, Option<Frozen>)>,
    next: Option<KBox<Self>>,
}

impl Errand {
    /// Has the protocol told of the outcome. Does not sleep.
    pub(crate) fn finish(mut this: KBox<Self>, status: Result) {
        if let Some(connection) = this.connection.take() {
            connection.leave_mail(|mail| {
                this.error = status.err();
                mail.finished.push(this);
                mail.running -= 1;
            });
        }
    }
}

/// The right to begin an errand on a connection, for one of its protocol's operations.
pub(crate) struct Errands<'a>(pub(crate) &'a Arc<Inner>, pub(crate) Holder);

impl Errands<'_> {
    /// Fails with `ENOTCONN` unless the connection works. Sleeps.
    pub(crate) fn begin(self) -> Result<KBox<Errand>> {
        let Self(connection, Holder::Callback(number)) = self else {
            return Err(EINVAL);
        };
        let (mailbox, mut fresh) = (&connection.mailbox, None);
        let mut errand = loop {
            let mut mail = mailbox.mail.lock();
            if !mail.is_open() {
                return Err(ENOTCONN);
            }
            if let Some(errand) = fresh.take().or_else(|| mail.spare.pop()) {
                mail.running += 1;
                break errand;
            }
            drop(mail);
            let _no_io = NoIo::enter();
            fresh = Some(KBox::new(Errand::default(), GFP_KERNEL)?);
            mailbox.is_used.store(1, Relaxed);
        };
        (errand.connection, errand.number) = (Some(connection.clone()), number);
        Ok(errand)
    }
}

/// Linked through the errands themselves, so that nothing has to be allocated.
#[derive(Default)]
struct Stack(Option<KBox<Errand>>);

impl Stack {
    #[inline]
    fn push(&mut self, mut errand: KBox<Errand>) {
        mem::swap(&mut errand.next, &mut self.0);
        // An errand that is in no stack has no next, and this spares the check of a destructor.
        mem::forget(self.0.replace(errand));
    }

    #[inline]
    fn pop(&mut self) -> Option<KBox<Errand>> {
        let mut top = self.0.take()?;
        mem::swap(&mut top.next, &mut self.0);
        Some(top)
    }
}

impl Drop for Stack {
    /// One by one, since a long list would overflow the kernel's stack.
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[derive(Default)]
struct Mail {
    is_established: bool,
    is_closing: bool,
    running: usize,
    /// Newest first.
    finished: Stack,
    /// For the next errands.
    spare: Stack,
    /// A pool of buffers has room.
    has_room: bool,
}

impl Mail {
    fn is_open(&self) -> bool {
        self.is_established && !self.is_closing
    }
}

/// What has happened outside the connection. Its lock comes after all others. A flag is 0 or 1.
#[pin_data]
pub(super) struct Mailbox {
    #[pin]
    mail: SpinLockIrq<Mail>,
    /// For teardown.
    #[pin]
    changed: CondVar,
    /// There has been an errand. Other connections are spared the barriers.
    is_used: Atomic<i32>,
    has_mail: Atomic<i32>,
    /// A thread is making callbacks, and will look for mail afterwards.
    is_attended: Atomic<i32>,
}

impl Mailbox {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            mail <- new_spinlock_irq!(Mail::default()),
            changed <- new_condvar!(),
            is_used: Atomic::new(0),
            has_mail: Atomic::new(0),
            is_attended: Atomic::new(0),
        })
    }

    pub(super) fn open(&self) {
        self.mail.lock().is_established = true;
    }

    /// Refuses further errands, and leaves the outcomes of the others to teardown.
    pub(super) fn close(&self) {
        self.mail.lock().is_closing = true;
    }

    /// For the thread that has the callbacks. If it returns true, that must fetch the mail.
    #[inline(always)]
    pub(super) fn attend(&self) -> bool {
        let is_used = self.is_used.load(Relaxed) != 0;
        if is_used {
            self.is_attended.store(1, Relaxed);
        }
        is_used
    }

    #[inline(always)]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed) != 0
    }

    /// Calls `callbacks` for the mail that is there now.
    fn deliver(&self, callbacks: &mut Callbacks) {
        let mut mail = self.mail.lock();
        self.has_mail.store(0, Relaxed);
        let (mut due, has_room) = (Stack::default(), mem::take(&mut mail.has_room));
        while let Some(errand) = mail.finished.pop() {
            due.push(errand);
        }
        let mut locked = Some(mail);
        while let Some(mut errand) = due.pop() {
            let (buffer, in_use) = (mem::take(&mut errand.buffer), errand.in_use.take());
            let (number, status) = (errand.number, errand.error.map_or(Ok(()), Err));
            let mut mail = locked.take().unwrap_or_else(|| self.mail.lock());
            mail.spare.push(errand);
            drop(mail);
            drop(in_use);
            callbacks(Event::Done(number, Outcome { buffer, status }));
        }
        drop(locked);
        if has_room && self.mail.lock().is_open() {
            callbacks(Event::Ready);
        }
    }

    /// Waits for the errands of a connection that is closing, and delivers their outcomes.
    pub(super) fn finish(&self, callbacks: &mut Callbacks) {
        let mut mail = self.mail.lock();
        while mail.running > 0 {
            self.changed.wait(&mut mail);
        }
        drop(mail);
        self.deliver(callbacks);
    }
}

impl Inner {
    /// Has [`Event::Ready`] follow. Does not sleep.
    pub(crate) fn offer_room(self: &Arc<Self>) {
        self.leave_mail(|mail| mail.has_room = true);
    }

    fn leave_mail(self: &Arc<Self>, change: impl FnOnce(&mut Mail)) {
        let (mailbox, mail) = (&self.mailbox, &mut *self.mailbox.mail.lock());
        change(mail);
        // Pairs with `fetch_mail`: that sees the mail, or this sees that nobody attends.
        mailbox.has_mail.xchg(1, Full);
        if mail.is_closing {
            mailbox.changed.notify_all();
        } else if mailbox.is_attended.load(Relaxed) == 0 {
            self.as_arc_borrow().call_courier();
        }
    }

    fn call_courier(self: ArcBorrow<'_, Self>) {
        // If it is queued already, that run will do.
        let _ = runtime::prompt_queue().enqueue::<_, COURIER>(Arc::from(self));
    }
}

impl WorkItem<COURIER> for Inner {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        this.engine().dispatch();
    }
}

impl EngineGuard<'_> {
    /// Ends a turn of making callbacks with the mail, under no lock. What comes meanwhile is left to
    /// the courier, so that a fast disk holds off no other event.
    pub(super) fn fetch_mail(mut self, callbacks: &mut Callbacks) -> Self {
        let (inner, mutex) = (self.inner, self.locked.lock_ref());
        if inner.mailbox.has_mail() {
            drop(self);
            inner.mailbox.deliver(callbacks);
            self = Self::new(inner, mutex.lock());
        }
        inner.mailbox.is_attended.xchg(0, Full);
        if inner.mailbox.has_mail() {
            inner.call_courier();
        }
        self
    }
}
