// SPDX-License-Identifier: GPL-2.0

//! The event-driven interface of a connection: operations that start at once or not at all.

use super::{
    batch::Batch,
    buffer::Buffer,
    endpoint::{Endpoint, Path},
    engine::{Engine, Usage},
    failure::Failure,
    handles::Registration,
    limits::Limits,
    link::Link,
    operations::Holder,
    region::Access,
    submission::Submission,
};
use crate::{
    prelude::*,
    sys::alloc::{NoIo, Table},
};
use core::mem;
use kernel::{
    sync::{new_mutex, Arc, Mutex},
    time::Delta,
};

/// An operation that did not start, with all that it was given. `?` keeps only the error.
#[non_exhaustive]
pub struct Refused<Op, Memory = Buffer> {
    /// After `EAGAIN`, [`Protocol::ready`](super::Protocol::ready) says when to try again.
    pub error: Error,
    /// The protocol's own value.
    pub op: Op,
    /// The sink of a READ, or the registration.
    pub memory: Memory,
}

impl<Op, Memory> From<Refused<Op, Memory>> for Error {
    fn from(refused: Refused<Op, Memory>) -> Self {
        refused.error
    }
}

enum Place<Op> {
    Taken(Op),
    /// With the next place that is free.
    Free(Option<usize>),
}

/// The protocol's values for the operations in flight. The engine knows only their numbers.
struct Ops<Op> {
    places: Table<Place<Op>>,
    free: Option<usize>,
}

impl<Op> Ops<Op> {
    fn insert(&mut self, op: Op) -> Result<usize, Op> {
        let number = self.free.unwrap_or(self.places.len());
        if self.free.is_none() {
            let _no_io = NoIo::enter();
            if self.places.push(Place::Free(None), GFP_KERNEL).is_err() {
                return Err(op);
            }
        }
        if let Place::Free(next) = mem::replace(&mut self.places[number], Place::Taken(op)) {
            self.free = next;
        }
        Ok(number)
    }

    /// `number` must be from [`Self::insert`], and not yet removed.
    fn remove(&mut self, number: usize) -> Op {
        match mem::replace(
            &mut self.places[number],
            Place::Free(self.free.replace(number)),
        ) {
            Place::Taken(op) => op,
            Place::Free(_) => unreachable!(),
        }
    }
}

#[pin_data]
struct Shared<Op> {
    link: Arc<Link>,
    limits: Limits,
    path: Path,
    #[pin]
    ops: Mutex<Ops<Op>>,
}

/// Where a [`Protocol`](super::Protocol) starts operations, each with an `Op` of its own.
///
/// Clones may be used from any thread, and may outlive the connection. The methods may sleep unless
/// they say otherwise, but none waits for room or for the peer: with too little room, they fail
/// with `EAGAIN`. They fail with `ENOTCONN` before the connection is established.
pub struct Queue<Op>(Arc<Shared<Op>>);

impl<Op> Clone for Queue<Op> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Op> Queue<Op> {
    pub(super) fn new(endpoint: &Endpoint) -> Result<Self> {
        let init = pin_init!(Shared::<Op> {
            link: endpoint.owner.link.clone(),
            limits: endpoint.limits,
            path: endpoint.path.clone(),
            ops <- new_mutex!(Ops {
                places: Table::new(),
                free: None,
            }),
        });
        Ok(Self(Arc::pin_init(init, GFP_KERNEL)?))
    }

    /// For the number of an operation that has ended or was refused.
    pub(super) fn take_op(&self, number: usize) -> Op {
        self.0.ops.lock().remove(number)
    }

    /// Keeps `op` if `start` succeeds, and then gets it back from the engine exactly once.
    fn start(&self, op: Op, start: impl FnOnce(usize) -> Result) -> Result<(), (Error, Op)> {
        let number = self.0.ops.lock().insert(op).map_err(|op| (ENOMEM, op))?;
        start(number).map_err(|error| (error, self.take_op(number)))
    }

    /// Starts a batch. Unless it is refused, [`Protocol::done`](super::Protocol::done) follows.
    pub fn post(&self, batch: Batch<'_, Op>) -> Result<(), Refused<Op>> {
        let Batch { op, mut submission } = batch;
        let started = self.start(op, |number| post(&self.0.link, &mut submission, number));
        started.map_err(|(error, op)| Refused {
            error,
            op,
            memory: submission.buffer,
        })
    }

    /// Gives `buffer` new keys, which become valid just ahead of the next message that is sent.
    pub fn register(&self, buffer: Buffer, access: Access) -> Result<Registration, Failure> {
        register(&self.0.link, buffer, access)
    }

    /// Ends a registration. Unless it is refused, [`Protocol::done`](super::Protocol::done) follows
    /// with its buffer. It never lacks room. Fails with `EINVAL` for one of another connection.
    pub fn invalidate(
        &self,
        op: Op,
        mut registration: Registration,
    ) -> Result<(), Refused<Op, Registration>> {
        let started = self.start(op, |number| {
            invalidate(&self.0.link, &mut registration, number)
        });
        started.map_err(|(error, op)| Refused {
            error,
            op,
            memory: registration,
        })
    }

    /// Has [`Protocol::timer`](super::Protocol::timer) called once, `after` from now. This replaces
    /// an earlier setting, and `None` only cancels that.
    pub fn set_timer(&self, after: impl Into<Option<Delta>>) {
        self.0.link.set_timer(after.into());
    }

    /// Starts to end the connection, with `ESHUTDOWN` as its error. Does not sleep.
    ///
    /// From then on the protocol gets only `done` and `closed`, even if messages are waiting. A
    /// callback that another thread has begun to make still runs.
    pub fn disconnect(&self) {
        self.0.link.hang_up();
    }

    /// Why the connection has ended or is ending; `None` while it works. Does not sleep.
    pub fn error(&self) -> Option<Error> {
        self.0.link.error()
    }

    /// What the device allows. Does not sleep.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// The addresses and the transport. Does not sleep.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The counters so far.
    pub fn usage(&self) -> Usage {
        usage(&self.0.link)
    }
}

// These are not generic, so that the engine is compiled into the library alone.

fn now_or_later<T>(
    link: &Arc<Link>,
    step: impl FnOnce(&mut Engine) -> Result<Option<T>>,
) -> Result<T> {
    link.with_engine(|engine| {
        step(engine)?.ok_or_else(|| {
            engine.room_since_refusal.get_or_insert(false);
            EAGAIN
        })
    })
}

fn post(link: &Arc<Link>, submission: &mut Submission<'_>, number: usize) -> Result {
    now_or_later(link, |engine| {
        engine.submit(submission, Holder::Callback(number), true)
    })
    .map(|_| ())
}

fn register(link: &Arc<Link>, mut buffer: Buffer, access: Access) -> Result<Registration, Failure> {
    match now_or_later(link, |engine| engine.register(&mut buffer, access, true)) {
        Ok(started) => Ok(Registration::new(link, started)),
        Err(error) => Err(Failure { error, buffer }),
    }
}

fn invalidate(link: &Arc<Link>, registration: &mut Registration, number: usize) -> Result {
    let claim = &mut registration.claim;
    if !Arc::ptr_eq(link, &claim.link) {
        return Err(EINVAL);
    }
    link.with_engine(|engine| {
        // Teardown may have made its last call.
        engine.ended.map_or(Ok(()), |_| Err(ENOTCONN))?;
        claim.has_claim = false;
        engine.pass_to(claim.index, Holder::Callback(number));
        engine.invalidate(claim.index);
        Ok(())
    })
}

fn usage(link: &Arc<Link>) -> Usage {
    link.with_engine(|engine| engine.usage)
}
