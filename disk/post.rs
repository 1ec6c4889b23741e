// SPDX-License-Identifier: GPL-2.0

//! Requests whose outcome goes to a connection's protocol.

use super::{
    bio::{LastBio, Receiver},
    device::Disk,
    io::Io,
};
use crate::{
    conn::{Errand, Errands, Queue, Refused},
    prelude::*,
};
use core::mem;

impl Receiver for KBox<Errand> {
    fn complete(self, status: Result) {
        Errand::finish(self, status);
    }
}

impl Disk {
    /// Starts a request for the protocol of `queue`. Unless it is refused,
    /// [`Protocol::done`](crate::conn::Protocol::done) follows with `op`, the buffer and the disk's
    /// status. Sleeps, also while the disk's queue is full.
    ///
    /// A failure does not end the connection. If the connection ends, the request goes on, and
    /// `closed` waits for it. Fails with `ENOTCONN` unless the connection works.
    #[inline]
    pub fn post<Op>(&self, queue: &Queue<Op>, op: Op, mut io: Io) -> Result<(), Refused<Op>> {
        let started = queue.start_errand(op, |errands| self.start_errand(errands, &mut io));
        let memory = io.buffer;
        started.map_err(|(error, op)| Refused { error, op, memory })
    }

    /// Takes the memory only if it succeeds.
    fn start_errand(&self, errands: Errands<'_>, io: &mut Io) -> Result {
        let spans = self.check(io)?;
        let mut errand = errands.begin()?;
        // SAFETY: It was checked. The errand takes the disk and the memory, and is the receiver.
        let bio = unsafe { LastBio::of(self, io, spans) };
        mem::swap(&mut errand.buffer, &mut io.buffer);
        errand.in_use = Some((self.keep_open(), io.source.take()));
        bio.submit(errand);
        Ok(())
    }
}
