// SPDX-License-Identifier: GPL-2.0

//! The receive queue: a ring that completes in order, and is refilled as messages are taken.

use super::{mapping::MappedMessage, queues::Queues, tag::Tag};
use crate::{bindings, prelude::*};
use core::{mem, ops::Deref};
use kernel::error::to_result;

/// A received message. It dereferences to its bytes.
pub struct Message {
    bytes: KVec<u8>,
    invalidated: Option<u32>,
}

impl Message {
    /// The key of ours that the peer invalidated with this message.
    ///
    /// The connection has taken note, so this is only for checking the peer's protocol.
    pub fn invalidated(&self) -> Option<u32> {
        self.invalidated
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

#[derive(Default)]
enum Entry {
    #[default]
    Empty,
    Posted(MappedMessage),
    Ready(Message),
}

/// # Invariants
///
/// The device writes only to `Posted` entries.
#[derive(Default)]
pub(super) struct Receives {
    ring: KVec<Entry>,
    oldest: usize,
}

impl Receives {
    /// Posts `count` receives of `len` bytes.
    ///
    /// # Safety
    ///
    /// Even if this fails, the ring must be kept until the QP is destroyed.
    pub(super) unsafe fn fill(&mut self, queues: &Queues, count: usize, len: usize) -> Result {
        self.ring.reserve(count, GFP_KERNEL)?;
        for index in 0..count {
            self.ring.push_within_capacity(Entry::Empty)?;
            self.post(queues, index, MappedMessage::incoming(&queues.domain, len)?)?;
        }
        Ok(())
    }

    /// Posts `memory` for an entry that is empty.
    pub(super) fn post(&mut self, queues: &Queues, index: usize, memory: MappedMessage) -> Result {
        let Some(entry @ Entry::Empty) = self.ring.get_mut(index) else {
            return Err(EINVAL);
        };
        let mut sge = memory.sge(queues.qp());
        *entry = Entry::Posted(memory);
        // SAFETY: The request holds only integers and raw pointers. Its memory is in a `Posted`
        // entry, which only a completion or the QP's end replaces.
        to_result(unsafe {
            let mut wr: bindings::ib_recv_wr = mem::zeroed();
            *wr.__bindgen_anon_1.wr_cqe.as_mut() = queues.cqe(Tag::Receive(index).into());
            (wr.sg_list, wr.num_sge) = (&mut sge, 1);
            bindings::rs_shim_ib_post_recv(queues.qp().as_raw(), &wr)
        })
    }

    /// # Safety
    ///
    /// The receive that was posted for `index` must have succeeded.
    pub(super) unsafe fn complete(&mut self, index: usize, len: u32, invalidated: Option<u32>) {
        if let Some(entry) = self.ring.get_mut(index) {
            *entry = match mem::take(entry) {
                Entry::Posted(memory) => Entry::Ready(Message {
                    bytes: memory.into_bytes(len as usize),
                    invalidated,
                }),
                other => other,
            };
        }
    }

    pub(super) fn has_message(&self) -> bool {
        matches!(self.ring.get(self.oldest), Some(Entry::Ready(_)))
    }

    /// The oldest message, and the entry that it leaves empty.
    pub(super) fn take(&mut self) -> Option<(Message, usize)> {
        let index = self.oldest;
        let entry = self.ring.get_mut(index)?;
        match mem::take(entry) {
            Entry::Ready(message) => {
                self.oldest = (index + 1) % self.ring.len();
                Some((message, index))
            }
            other => {
                *entry = other;
                None
            }
        }
    }

    /// Gives up what is still posted, and keeps the messages.
    ///
    /// # Safety
    ///
    /// Unless `leak` is set, the QP must be destroyed.
    pub(super) unsafe fn abandon(&mut self, leak: bool) {
        for entry in self.ring.iter_mut() {
            match mem::take(entry) {
                Entry::Posted(memory) if leak => mem::forget(memory),
                ready @ Entry::Ready(_) => *entry = ready,
                _ => {}
            }
        }
    }
}
