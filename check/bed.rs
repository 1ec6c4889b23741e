// SPDX-License-Identifier: GPL-2.0

//! A port's connection to itself, with memory at both ends.
//!
//! Every post goes through [`Bed::settle`], so no request is outstanding when a caller regains
//! control, and it may unmap. Pages are freed only after the QPs are destroyed, since a software
//! driver can still be copying until then.

use crate::{
    bindings::{self, ib_cqe, ib_send_wr, ib_sge},
    loopback::{
        api::Api,
        done::Done,
        memory::Memory,
        side::{Options, QpCalls, Side},
        zeroed::zeroed,
    },
    port::Port,
    report::{Failure, Outcome},
    window::{Mapping, Window},
};
use core::cell::Cell;
use kernel::{
    page::PAGE_SIZE,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use rdma_rw_rs::prelude::*;

/// The contexts of the library's QP. Its CQ has no room for a longer send queue, so this is also
/// the ceiling of its pools.
const CONTEXTS: u32 = 16;
/// The requests that may be outstanding: one for each page of the longest list, and a few more.
pub(crate) const MOST_WRS: u32 = 288;
/// For a Send, and for the request that drains the queue.
const SPARE_WRS: u32 = 4;
/// rdma_cm chooses a port without asking TCP, which siw shares its ports with.
const PORT_ATTEMPTS: u32 = 32;
const STOP_ATTEMPTS: u32 = 20;
const MESSAGE_BYTES: u32 = 16;

/// Whose QP and contexts a bed has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Code {
    Library,
    /// The library's, on a QP with integrity MRs.
    LibraryWithT10Pi,
    IbCore,
}

impl Code {
    pub(crate) fn api(self) -> Api {
        match self {
            Self::IbCore => Api::C,
            _ => Api::RUST,
        }
    }

    fn options(self) -> Options {
        let (qp_calls, max_rdma_ctxs) = match self {
            Self::Library => (QpCalls::Library, CONTEXTS),
            Self::LibraryWithT10Pi => (QpCalls::Library, 2),
            Self::IbCore => (QpCalls::IbCore, 2),
        };
        Options {
            max_send_wr: MOST_WRS + SPARE_WRS,
            max_rdma_ctxs,
            integrity: self == Self::LibraryWithT10Pi,
            qp_calls,
            ..Options::default()
        }
    }
}

/// What a check has come across.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) bytes: Cell<usize>,
    /// The most MRs that were out of the pools at a time.
    pub(crate) mrs: Cell<c_int>,
    /// Requests of others, which a listener rejected.
    pub(crate) strangers: Cell<u32>,
}

pub(crate) struct Bed<'a> {
    pub(crate) code: Code,
    pub(crate) local: &'a Side,
    peer: &'a Side,
    /// The local side's memory.
    pub(crate) memory: &'a Memory,
    pub(crate) window: Window<'a>,
    /// A page that Sends come from and arrive in.
    messages: Mapping<'a>,
    /// For the local side's send queue, and for either queue of the peer.
    local_done: Arc<Done>,
    peer_done: Arc<Done>,
    pub(crate) tally: &'a Tally,
}

impl Bed<'_> {
    /// Connects, runs `check`, and leaves nothing behind. The window has `window_pages` pages.
    #[inline(never)]
    pub(crate) fn run<T>(
        port: &Port,
        code: Code,
        (memory, window_pages): (&Memory, usize),
        tally: &Tally,
        check: impl FnOnce(&Bed<'_>) -> Outcome<T>,
    ) -> Outcome<T> {
        let (remote, messages) = (Memory::scattered(window_pages)?, Memory::scattered(1)?);
        let (local, peer) = connect(port, code).map_err(Failure::at("connecting"))?;
        let strangers = tally.strangers.get().saturating_add(peer.strangers());
        tally.strangers.set(strangers);
        let bed = Bed {
            code,
            local: &local,
            peer: &peer,
            memory,
            window: Window::new(&peer, &remote)?,
            messages: Mapping::new(&local, &messages)?,
            local_done: local.done()?,
            peer_done: peer.done()?,
            tally,
        };
        // On iWARP the side that accepted may post nothing before a message has reached it.
        bed.await_placement()?;
        bed.settle(|| bed.register())?;
        check(&bed)
    }

    /// Runs `post_and_wait`. If that fails, this ends whatever it has left outstanding.
    pub(crate) fn settle<T>(&self, post_and_wait: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        // A device that answers at once would never let a wait notice the signal.
        let outcome = match current!().signal_pending() {
            true => Err(ERESTARTSYS.into()),
            false => post_and_wait(),
        };
        outcome.inspect_err(|_| {
            drain(self.local);
            drain(self.peer);
        })
    }

    /// For the last request that the local side posts at a time.
    pub(crate) fn cqe(&self) -> *mut ib_cqe {
        self.local_done.cqe()
    }

    /// Waits for one completion that names [`Self::cqe`].
    pub(crate) fn await_completion(&self) -> Outcome {
        succeeds(&self.local_done, "a work request")
    }

    /// Posts a chain on the local side.
    ///
    /// # Safety
    ///
    /// As for `ib_post_send`, and only within [`Self::settle`].
    pub(crate) unsafe fn post(&self, chain: *const ib_send_wr) -> Outcome {
        // SAFETY: The caller vouches for the chain.
        unsafe { self.local.post_send(chain) }.map_err(|(error, _)| Failure::Call("posting", error))
    }

    /// Has `post` post a signalled Send, which it may put at the end of a chain. Waits until the
    /// Send has arrived, and with it the bytes of every earlier WRITE. Only within
    /// [`Self::settle`].
    pub(crate) fn send(&self, post: impl FnOnce(*mut ib_send_wr) -> Outcome) -> Outcome {
        let sge = |side: &Side, offset: usize| ib_sge {
            addr: self.messages.address().wrapping_add(offset as u64),
            length: MESSAGE_BYTES,
            // SAFETY: A side keeps its PD.
            lkey: unsafe { (*side.pd()).local_dma_lkey },
        };
        // SAFETY: The `Done` is the peer's, both sides are on the device that the page is mapped
        // for, and `settle` sees to it that the receive ends.
        unsafe {
            self.peer
                .post_recv(&[sge(self.peer, PAGE_SIZE / 2)], &self.peer_done)
        }
        .map_err(Failure::at("posting a receive"))?;
        let (mut send, mut source) = (zeroed::<ib_send_wr>(), sge(self.local, 0));
        (send.opcode, send.sg_list, send.num_sge) = (bindings::IB_WR_SEND, &raw mut source, 1);
        signal(&mut send, &self.local_done);
        post(&raw mut send)?;
        self.await_completion()?;
        succeeds(&self.peer_done, "the peer's receive")
    }

    /// Waits until the WRITEs that have completed are in the window. A completion does not say so.
    pub(crate) fn await_placement(&self) -> Outcome {
        // SAFETY: The chain is the one Send, and this is within `settle`.
        self.settle(|| self.send(|send| unsafe { self.post(send) }))
    }

    fn register(&self) -> Outcome {
        let mut request = self.window.registration();
        signal(&mut request.wr, &self.peer_done);
        // SAFETY: The MR is in the peer's PD, and `settle` sees to it that the request ends.
        unsafe { self.peer.post_send((&raw const request).cast()) }
            .map_err(|(error, _)| Failure::Call("posting the peer's REG_MR", error))?;
        succeeds(&self.peer_done, "the peer's REG_MR")
    }

    /// Notes what live contexts hold, and are to move.
    pub(crate) fn count(&self, bytes: usize) {
        let Tally {
            bytes: total, mrs, ..
        } = self.tally;
        total.set(total.get().saturating_add(bytes));
        mrs.set(mrs.get().max(self.local.mrs_used()));
    }

    /// For when every context is destroyed.
    pub(crate) fn holds_no_mr(&self) -> Outcome {
        match self.local.mrs_used() {
            0 => Ok(()),
            mrs => Err(Failure::wrong(fmt!("{mrs} MRs did not return to the pool"))),
        }
    }
}

#[inline(never)]
fn connect(port: &Port, code: Code) -> Result<(Side, Side)> {
    let mut attempts = 1..PORT_ATTEMPTS;
    loop {
        match Side::connect_through_cm(port.address, &code.options()) {
            Err(EADDRINUSE | EADDRNOTAVAIL) if attempts.next().is_some() => {}
            result => return result,
        }
    }
}

fn signal(request: &mut ib_send_wr, done: &Done) {
    request.send_flags = bindings::IB_SEND_SIGNALED;
    request.__bindgen_anon_1.bindgen_union_field = done.cqe() as u64;
}

fn succeeds(done: &Done, what: &str) -> Outcome {
    let completion = done
        .wait()
        .map_err(Failure::at("waiting for a completion"))?;
    if completion.status == bindings::IB_WC_SUCCESS {
        return Ok(());
    }
    // SAFETY: It has a static string for any number.
    let status = unsafe { CStr::from_char_ptr(bindings::ib_wc_status_msg(completion.status)) };
    Err(Failure::wrong(fmt!("{what} completed with \"{status}\"")))
}

/// Ends all of a side's requests, as a consumer does before it unmaps their memory.
fn drain(side: &Side) {
    // `ib_drain_qp()` would warn, and not wait, if the driver has no memory for this command.
    for _ in 0..STOP_ATTEMPTS {
        if side.move_to(bindings::IB_QPS_ERR).is_ok() {
            // SAFETY: The QP is the side's, this is not its CQ's handler, and its queues and its
            // CQ have an entry to spare.
            return unsafe { bindings::ib_drain_qp(side.qp()) };
        }
        fsleep(Delta::from_millis(100));
    }
}
