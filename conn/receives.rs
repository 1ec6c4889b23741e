// SPDX-License-Identifier: GPL-2.0

//! The receive queue: a ring that completes in order, and is posted again as messages are taken.

use super::{
    config::Config,
    message::{Message, ReceiveBuffer},
    queues::Queues,
    tag::Tag,
};
use crate::{bindings, prelude::*, sys::alloc::Table, verbs::cq::Arrival};
use core::mem;
use kernel::error::to_result;

struct Entry {
    buffer: KBox<ReceiveBuffer>,
    /// `None` while the buffer may be posted.
    arrival: Option<Arrival>,
}

/// # Invariants
///
/// The device writes only to entries without an `arrival`.
#[derive(Default)]
pub(super) struct Receives {
    ring: Table<Entry>,
    oldest: usize,
    /// How many entries have an arrival.
    unread: usize,
    /// Takes the place of the buffer that a callback is looking at.
    spare: Option<KBox<ReceiveBuffer>>,
}

impl Receives {
    /// Allocates and posts the receives.
    ///
    /// # Safety
    ///
    /// Call once. Even if this fails, the ring must be kept until the QP is destroyed.
    pub(super) unsafe fn fill(
        &mut self,
        queues: &Queues,
        config: &Config<'_>,
        spare: bool,
    ) -> Result {
        let allocate =
            || ReceiveBuffer::new(&queues.domain, config.max_message, config.max_payload);
        self.spare = spare.then(allocate).transpose()?;
        self.ring.reserve(config.receives as usize, GFP_KERNEL)?;
        for index in 0..config.receives as usize {
            let (buffer, arrival) = (allocate()?, None);
            self.ring.push_within_capacity(Entry { buffer, arrival })?;
            // SAFETY: The entry is new, and mapped for the device of `queues`.
            unsafe { self.post(queues, index)? };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `queues` must be those of [`Self::fill`]. The entry must have no arrival, and not be posted.
    pub(super) unsafe fn post(&mut self, queues: &Queues, index: usize) -> Result {
        let sges = self.ring.get_mut(index).ok_or(EINVAL)?.buffer.sges();
        // SAFETY: The request holds only integers and raw pointers. As the caller promises, its
        // memory is in an entry without an arrival, which it gets only from this request.
        to_result(unsafe {
            let mut wr: bindings::ib_recv_wr = mem::zeroed();
            *wr.__bindgen_anon_1.wr_cqe.as_mut() = queues.cqe(Tag::Receive(index));
            (wr.sg_list, wr.num_sge) = (sges.as_mut_ptr(), sges.len() as c_int);
            bindings::rs_shim_ib_post_recv(queues.qp().as_raw(), &wr)
        })
    }

    /// # Safety
    ///
    /// The receive that was posted for `index` must have succeeded, with `arrival`.
    pub(super) unsafe fn complete(&mut self, index: usize, arrival: Arrival) {
        if let Some(entry) = self.ring.get_mut(index) {
            entry.arrival = Some(arrival);
            self.unread += 1;
        }
    }

    pub(super) fn unread(&self) -> usize {
        self.unread
    }

    /// Frees the oldest entry for [`Self::post`], and returns its index.
    fn advance(&mut self) -> usize {
        let index = self.oldest;
        self.ring[index].arrival = None;
        self.unread -= 1;
        self.oldest = if index + 1 < self.ring.len() {
            index + 1
        } else {
            0
        };
        index
    }

    /// A copy of the oldest message, and the entry to post again.
    pub(super) fn copy_oldest(&mut self) -> Result<Option<(Message, usize)>> {
        let Some(Entry {
            buffer,
            arrival: Some(arrival),
        }) = self.ring.get_mut(self.oldest)
        else {
            return Ok(None);
        };
        // SAFETY: By the type invariant, the receive is over.
        let message = unsafe { buffer.open(*arrival) }.into_message()?;
        Ok(Some((message, self.advance())))
    }

    /// The oldest message in its own buffer, which must come back through [`Self::put_back`], and
    /// the entry to post again.
    pub(super) fn take_oldest(&mut self) -> Option<(KBox<ReceiveBuffer>, Arrival, usize)> {
        let entry = self.ring.get_mut(self.oldest)?;
        let arrival = entry.arrival?;
        let buffer = mem::replace(&mut entry.buffer, self.spare.take()?);
        Some((buffer, arrival, self.advance()))
    }

    pub(super) fn put_back(&mut self, buffer: KBox<ReceiveBuffer>) {
        self.spare = Some(buffer);
    }

    /// Lets go of the device, and keeps the messages that nobody has taken.
    ///
    /// # Safety
    ///
    /// Unless `leak` is set, the QP must be destroyed.
    pub(super) unsafe fn release(&mut self, leak: bool) {
        if leak {
            return mem::forget(mem::take(self));
        }
        let buffers = self.ring.iter_mut().map(|entry| &mut entry.buffer);
        for buffer in Iterator::chain(buffers, &mut self.spare) {
            // SAFETY: The QP is destroyed.
            unsafe { buffer.unmap() };
        }
        self.ring.rotate_left(mem::take(&mut self.oldest));
        let unread = self.ring.iter().take_while(|entry| entry.arrival.is_some());
        self.unread = unread.count();
        self.ring.truncate(self.unread);
    }
}
