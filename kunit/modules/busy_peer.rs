// SPDX-License-Identifier: GPL-2.0

//! What a protocol gets to hear while its events come faster than it handles them.
//!
//! Each protocol stays in `established` until its first events wait. So the connection's worker
//! calls it, and has a backlog from the start.

use crate::small;
use kernel::{
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Completion, SetOnce,
    },
    time::{delay::fsleep, Delta},
};
use rdma_fixture::{
    conn::{LONG, RXE},
    ensure, eventually,
};
use rdma_rw_rs::{conn::*, prelude::*};

/// Long enough for the peer to replace the message that is being handled.
const TIME_PER_EVENT: Delta = Delta::from_millis(5);
/// After this many events a flood gives up, and its check fails.
const FLOOD: u32 = 2000;
const WAITING: u32 = 10;

#[derive(Clone, Copy, PartialEq)]
enum Script {
    /// Messages keep coming until the timer does.
    AwaitTimer,
    /// Messages keep coming until the pool has grown.
    AwaitGrowth,
    /// Messages keep coming until a registration has ended, which on rxe needs the worker.
    AwaitInvalidation,
    /// Operations keep ending until a message is heard.
    AwaitMessage,
    /// Disconnects at the first message.
    HangUp,
    /// Only counts.
    Listen,
}

#[pin_data]
struct Shared {
    peer: SetOnce<Connection>,
    /// The calls of `received`, or for [`Script::AwaitMessage`] those of `done`.
    events: Atomic<u32>,
    /// What `events` was when the awaited call came.
    served_after: Atomic<u32>,
    #[pin]
    is_established: Completion,
    #[pin]
    may_go_on: Completion,
    #[pin]
    is_over: Completion,
}

struct Slow {
    script: Script,
    shared: Arc<Shared>,
}

impl Slow {
    /// Takes its time over an event, and returns whether the flood goes on.
    fn handle_event(&self) -> bool {
        fsleep(TIME_PER_EVENT);
        let goes_on = self.shared.events.fetch_add(1, Relaxed) < FLOOD;
        if !goes_on {
            self.shared.is_over.complete_all();
        }
        goes_on
    }

    fn serve(&self, script: Script) {
        if self.script == script {
            let events = self.shared.events.load(Relaxed);
            let _ = self.shared.served_after.cmpxchg(u32::MAX, events, Relaxed);
            self.shared.is_over.complete_all();
        }
    }
}

fn register(queue: &Queue<()>) -> Result<Registration> {
    Ok(queue.register(Buffer::new(1)?, Access::Read)?)
}

/// A key that no message has made valid needs no request, so its `done` is due at once.
fn end_an_operation(queue: &Queue<()>) -> Result {
    Ok(queue.invalidate((), register(queue)?)?)
}

impl Protocol for Slow {
    type Op = ();

    fn established(&mut self, _: &Queue<()>, _: &[u8]) {
        self.shared.is_established.complete_all();
        self.shared.may_go_on.wait_for_completion();
    }

    fn received(&mut self, queue: &Queue<()>, _: Received<'_>) {
        match self.script {
            Script::AwaitMessage => self.serve(Script::AwaitMessage),
            Script::HangUp => {
                self.handle_event();
                queue.disconnect();
            }
            Script::Listen => _ = self.handle_event(),
            _ => {
                if let (true, Some(peer)) = (self.handle_event(), self.shared.peer.as_ref()) {
                    let _ = peer.send(b"more", LONG);
                }
            }
        }
    }

    fn done(&mut self, queue: &Queue<()>, (): (), buffer: Buffer, _: Result) {
        if !buffer.is_empty() {
            self.serve(Script::AwaitInvalidation);
        }
        if self.script == Script::AwaitMessage && self.handle_event() {
            let _ = end_an_operation(queue);
        }
    }

    fn ready(&mut self, queue: &Queue<()>) {
        // If the room was only in the send queue, the refusal asks for another call.
        if register(queue).is_ok() {
            self.serve(Script::AwaitGrowth);
        }
    }

    fn timer(&mut self, _: &Queue<()>) {
        self.serve(Script::AwaitTimer);
        self.serve(Script::Listen);
    }

    fn closed(&mut self, _: &Queue<()>, _: &Ending) {
        self.shared.is_over.complete_all();
    }
}

/// Returns once the protocol has [`WAITING`] messages ahead of it. It takes one MR for good.
fn fill(queue: &Queue<()>, peer: &Connection) -> Result<Registration> {
    let marker = queue.register(Buffer::new(1)?, Access::Write)?;
    queue.post(Batch::new(()).send(b"keys"))?;
    peer.receive(LONG)?;
    for _ in 1..WAITING {
        peer.send(b"early", LONG)?;
    }
    // The counter shows the arrival of a message that no callback has seen.
    peer.send_and_invalidate(b"last", marker.regions().first().ok_or(EINVAL)?.key, LONG)?;
    eventually(|| queue.usage().invalidated_by_peer == 1)?;
    Ok(marker)
}

/// Calls `prepare` while the messages wait. Returns [`Shared::served_after`] and all events.
fn play(
    script: Script,
    prepare: impl FnOnce(&Queue<()>, &Connection) -> Result,
) -> Result<(u32, u32)> {
    let init = pin_init!(Shared {
        peer: SetOnce::new(),
        events: Atomic::new(0),
        served_after: Atomic::new(u32::MAX),
        is_established <- Completion::new(),
        may_go_on <- Completion::new(),
        is_over <- Completion::new(),
    });
    let shared = Arc::pin_init(init, GFP_KERNEL)?;
    let mut config = small();
    (config.receives, config.registration_mrs) = (16, 2..=3);
    let listener = Listener::bind((RXE, 0).into())?;
    let protocol = Slow {
        script,
        shared: shared.clone(),
    };
    let client = Endpoint::resolve(listener.address(), LONG)?.attach(&config, protocol)?;
    let marker = listener.accept(&config, LONG).and_then(|peer| {
        shared.peer.populate(peer);
        let peer = shared.peer.as_ref().ok_or(EINVAL)?;
        shared.is_established.wait_for_completion();
        let marker = fill(&client, peer)?;
        prepare(&client, peer).map(|()| marker)
    });
    shared.may_go_on.complete_all();
    let _marker = marker?;
    shared.is_over.wait_for_completion();
    client.stop();
    let outcome = (
        shared.served_after.load(Relaxed),
        shared.events.load(Relaxed),
    );
    pr_info!("served after and events in all: {outcome:?}\n");
    Ok(outcome)
}

pub(crate) fn holds_off_no_timer() -> Result {
    let (served_after, _) = play(Script::AwaitTimer, |queue, _| {
        queue.set_timer(Delta::from_millis(100));
        Ok(())
    })?;
    ensure!(served_after < FLOOD);
    // But messages that came in time go first, since one of them may set the timer again.
    let (served_after, _) = play(Script::Listen, |queue, _| {
        queue.set_timer(Delta::ZERO);
        Ok(())
    })?;
    ensure!(served_after == WAITING);
    Ok(())
}

pub(crate) fn holds_off_no_growth() -> Result {
    let mut last_mr = None;
    let (served_after, _) = play(Script::AwaitGrowth, |queue, _| {
        last_mr = Some(register(queue)?);
        ensure!(register(queue).err() == Some(EAGAIN));
        Ok(())
    })?;
    ensure!(served_after < FLOOD);
    Ok(())
}

pub(crate) fn holds_off_no_invalidation() -> Result {
    let (served_after, _) = play(Script::AwaitInvalidation, |queue, peer| {
        let registration = register(queue)?;
        queue.post(Batch::new(()).send(b"keys"))?;
        peer.receive(LONG)?;
        Ok(queue.invalidate((), registration)?)
    })?;
    ensure!(served_after < FLOOD);
    Ok(())
}

pub(crate) fn outcomes_hold_off_no_message() -> Result {
    let (served_after, _) = play(Script::AwaitMessage, |_, _| Ok(()))?;
    ensure!(served_after < FLOOD);
    Ok(())
}

pub(crate) fn is_not_heard_after_disconnect() -> Result {
    let peer_hangs_up = |queue: &Queue<()>, peer: &Connection| {
        peer.disconnect();
        eventually(|| queue.error().is_some())
    };
    ensure!(play(Script::HangUp, |_, _| Ok(()))?.1 == 1);
    ensure!(play(Script::HangUp, peer_hangs_up)?.1 == 1);
    // A protocol that does not disconnect hears the peer's last words.
    ensure!(play(Script::Listen, peer_hangs_up)?.1 == WAITING);
    Ok(())
}
