// SPDX-License-Identifier: GPL-2.0

//! A protocol's two directions: the queue where it starts operations, and the calls that it gets.

use crate::{
    conn::{
        batch::{Access, Batch},
        buffer::{Buffer, Failure, Frozen},
        config::Limits,
        engine::{Event, Exposure, Holder, Received, Usage},
        handles::Registration,
        inner::{Errands, Inner},
        route::{Path, Route},
        status::Ending,
    },
    prelude::*,
    sys::alloc::{NoIo, Table},
};
use core::mem;
use kernel::{
    fmt, static_lock_class,
    sync::{Arc, LockClassKey, Mutex, SetOnce},
    time::Delta,
};

/// One connection's share of a protocol.
///
/// Its methods run one at a time, on workqueues and under no lock of the library's. All may sleep.
/// Meanwhile the connection's other events wait, and so do its teardown, the removal of its device
/// and the unloading of its module. So they must not wait for one of those.
///
/// The order is [`Self::established`], then any number of the next four, then [`Self::closed`].
/// Only [`Self::timer`] can come earlier, and a connection that never comes about gets just that
/// and the last. After that the value is dropped.
///
/// No kind of event holds off another: a timer that is due waits only for the events that came
/// before it. After [`Queue::disconnect`], only [`Self::done`] and [`Self::closed`] are called.
pub trait Protocol: Send + Sized + 'static {
    /// What the protocol wants to be reminded of when an operation ends.
    type Op: Send + 'static;

    /// The queue works from now on. `private_data` is the peer's, perhaps padded with zeroes.
    fn established(&mut self, _queue: &Queue<Self::Op>, _private_data: &[u8]) {}

    /// A message has arrived. Another receive is already posted in its place.
    fn received(&mut self, queue: &Queue<Self::Op>, message: Received<'_>);

    /// An operation has ended, with a READ's sink or a registration's buffer; otherwise `buffer` is
    /// empty. Every operation that was not refused comes here once, even if it was cut off.
    fn done(&mut self, queue: &Queue<Self::Op>, op: Self::Op, buffer: Buffer, status: Result);

    /// There is more room than when the queue last said `EAGAIN`, though perhaps still too little.
    fn ready(&mut self, _queue: &Queue<Self::Op>) {}

    /// The time of [`Queue::set_timer`] has come. Before [`Self::established`] too, so that
    /// [`Queue::disconnect`] can end an attempt which takes too long.
    fn timer(&mut self, _queue: &Queue<Self::Op>) {}

    /// The connection has ended or never began, and holds nothing of the device's. A client can
    /// try again from here, with [`Client::start`](crate::conn::Client::start).
    fn closed(&mut self, _queue: &Queue<Self::Op>, _ending: &Ending) {}
}

/// An operation that did not start, with all that it was given. `?` keeps only the error.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused<Op, Memory = Buffer> {
    /// After `EAGAIN`, [`Protocol::ready`] says when to try again.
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

enum OpSlot<Op> {
    Taken(Op),
    /// With the next place that is free.
    Free(Option<usize>),
}

/// The protocol's values for the operations in flight. The engine knows only their numbers.
struct OpTable<Op> {
    places: Table<OpSlot<Op>>,
    free: Option<usize>,
}

impl<Op> OpTable<Op> {
    fn insert(&mut self, op: Op) -> Result<usize, Op> {
        let number = self.free.unwrap_or(self.places.len());
        if self.free.is_none() {
            let _no_io = NoIo::enter();
            if self.places.push(OpSlot::Free(None), GFP_KERNEL).is_err() {
                return Err(op);
            }
        }
        if let OpSlot::Free(next) = mem::replace(&mut self.places[number], OpSlot::Taken(op)) {
            self.free = next;
        }
        Ok(number)
    }

    /// `number` must be from [`Self::insert`], and not yet removed.
    fn remove(&mut self, number: usize) -> Op {
        let free = OpSlot::Free(self.free.replace(number));
        match mem::replace(&mut self.places[number], free) {
            OpSlot::Taken(op) => op,
            OpSlot::Free(_) => unreachable!(),
        }
    }
}

/// In generic code, each protocol's module would have its own copy of the name. lockdep wants one
/// name for one key.
#[inline(never)]
fn op_table_class() -> (&'static CStr, Pin<&'static LockClassKey>) {
    (c"Queue::ops", static_lock_class!())
}

#[pin_data]
struct QueueState<Op> {
    inner: Arc<Inner>,
    /// What was known at the start, and what the side that connects has found in the end.
    first_route: Route,
    last_route: SetOnce<Route>,
    #[pin]
    ops: Mutex<OpTable<Op>>,
}

/// Where a [`Protocol`] starts operations, each with an `Op` of its own.
///
/// Clones may be used from any thread, and may outlive the connection. The methods may sleep unless
/// they say otherwise, but none waits for room or for the peer: with too little room, they fail
/// with `EAGAIN`. They fail with `ENOTCONN` before the connection is established.
pub struct Queue<Op>(Arc<QueueState<Op>>);

impl<Op> Clone for Queue<Op> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Op> Queue<Op> {
    pub(crate) fn new(inner: &Arc<Inner>, route: &Route) -> Result<Self> {
        let (name, key) = op_table_class();
        let init = pin_init!(QueueState::<Op> {
            inner: inner.clone(),
            first_route: route.clone(),
            last_route: SetOnce::new(),
            ops <- Mutex::new(OpTable { places: Table::new(), free: None }, name, key),
        });
        Ok(Self(Arc::pin_init(init, GFP_KERNEL)?))
    }

    pub(crate) fn call<P: Protocol<Op = Op>>(&self, protocol: &mut P, event: Event<'_>) {
        if let Event::Established(_) | Event::Closed(_) = event {
            self.settle_route();
        }
        match event {
            Event::Established(private_data) => protocol.established(self, private_data),
            Event::Received(message) => protocol.received(self, message),
            Event::Done(number, outcome) => {
                protocol.done(self, self.take_op(number), outcome.buffer, outcome.status)
            }
            Event::Ready => protocol.ready(self),
            Event::Timer => protocol.timer(self),
            Event::Closed(ending) => protocol.closed(self, ending),
        }
    }

    fn settle_route(&self) {
        let found = self.0.inner.status.lock().route.take();
        if let Some(route) = found {
            self.0.last_route.populate(route);
        }
    }

    fn route(&self) -> &Route {
        self.0.last_route.as_ref().unwrap_or(&self.0.first_route)
    }

    /// For the number of an operation that has ended or was refused.
    fn take_op(&self, number: usize) -> Op {
        self.0.ops.lock().remove(number)
    }

    /// Keeps `op` if `start` succeeds, and then gets it back from the engine exactly once.
    fn start(&self, op: Op, start: impl FnOnce(Holder) -> Result) -> Result<(), (Error, Op)> {
        let number = self.0.ops.lock().insert(op).map_err(|op| (ENOMEM, op))?;
        start(Holder::Callback(number)).map_err(|error| (error, self.take_op(number)))
    }

    pub(crate) fn inner(&self) -> &Arc<Inner> {
        &self.0.inner
    }

    /// Keeps `op` if `start` succeeds, which must then have begun one errand.
    #[inline]
    pub(crate) fn start_errand(
        &self,
        op: Op,
        start: impl FnOnce(Errands<'_>) -> Result,
    ) -> Result<(), (Error, Op)> {
        self.start(op, |holder| start(Errands(&self.0.inner, holder)))
    }

    /// Starts a batch. Unless it is refused, [`Protocol::done`] follows.
    pub fn post(&self, batch: Batch<'_, Op>) -> Result<(), Refused<Op>> {
        let Batch { op, mut submission } = batch;
        let submit = |holder| self.0.inner.engine().submit_now(&mut submission, holder);
        let started = self.start(op, submit);
        let memory = submission.buffer;
        started.map_err(|(error, op)| Refused { error, op, memory })
    }

    /// Starts a batch that no [`Protocol::done`] follows, which saves that call's cost. It suits an
    /// answer: if that fails, the connection ends anyway. The sink of a READ would be lost.
    #[inline]
    pub fn post_detached(&self, mut batch: Batch<'_, ()>) -> Result {
        let mut engine = self.0.inner.engine();
        engine.submit_now(&mut batch.submission, Holder::Nobody)
    }

    /// Gives `buffer` new keys, which become valid just ahead of the next message that is sent.
    pub fn register(&self, mut buffer: Buffer, access: Access) -> Result<Registration, Failure> {
        let registered = register(&self.0.inner, Exposure::Owned(&mut buffer, access));
        registered.map_err(|error| Failure { error, buffer })
    }

    /// Like [`Self::register`] with [`Access::Read`], for bytes that any number of registrations
    /// and connections share. Nothing is copied, and the buffer that comes back is empty.
    pub fn register_frozen(&self, bytes: &Frozen) -> Result<Registration> {
        register(&self.0.inner, Exposure::Shared(bytes))
    }

    /// Ends a registration. Unless it is refused, [`Protocol::done`] follows
    /// with its buffer. It never lacks room. Fails with `EINVAL` for one of another connection.
    pub fn invalidate(
        &self,
        op: Op,
        mut registration: Registration,
    ) -> Result<(), Refused<Op, Registration>> {
        let started = self.start(op, |holder| registration.pass_to(&self.0.inner, holder));
        let memory = registration;
        started.map_err(|(error, op)| Refused { error, op, memory })
    }

    /// Has [`Protocol::timer`] called once, `after` from now. This replaces
    /// an earlier setting, and `None` only cancels that.
    pub fn set_timer(&self, after: impl Into<Option<Delta>>) {
        self.0.inner.set_timer(after.into());
    }

    /// Ends the connection once the peer has every message and WRITE that was posted. Nothing more
    /// can be posted, and the callbacks go on meanwhile.
    ///
    /// [`Protocol::closed`] then has `ESHUTDOWN`, unless this side cuts the wait short. With any
    /// other error, such as `ETIMEDOUT` after `timeout`, their delivery is not certain.
    pub fn close(&self, timeout: Delta) {
        self.0.inner.close(timeout);
    }

    /// Starts to end the connection, with `ESHUTDOWN` as its error. What is in flight may be lost.
    /// Does not sleep.
    ///
    /// From then on the protocol gets only `done` and `closed`, even if messages are waiting. A
    /// callback that another thread has begun to make still runs.
    pub fn disconnect(&self) {
        self.0.inner.hang_up();
    }

    /// Why the connection has ended or is ending; `None` while it works. Does not sleep.
    pub fn error(&self) -> Option<Error> {
        self.0.inner.error()
    }

    /// What the device allows. Does not sleep.
    ///
    /// After [`Client::start`](crate::conn::Client::start) all is zero until `established` or `closed`.
    pub fn limits(&self) -> &Limits {
        &self.route().limits
    }

    /// The addresses and the transport. Does not sleep.
    ///
    /// The side that connects is sure of its own address and the transport only in `established`.
    pub fn path(&self) -> &Path {
        &self.route().path
    }

    /// The counters so far.
    pub fn usage(&self) -> Usage {
        self.0.inner.engine().usage
    }
}

impl<Op> fmt::Debug for Queue<Op> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Queue")
            .field("path", self.path())
            .field("error", &self.error())
            .finish_non_exhaustive()
    }
}

fn register(inner: &Arc<Inner>, memory: Exposure<'_>) -> Result<Registration> {
    let mut engine = inner.engine();
    let started = engine.register(memory, true)?;
    Ok(Registration::new(
        inner,
        started.ok_or_else(|| engine.want_room())?,
    ))
}
