// SPDX-License-Identifier: GPL-2.0

//! The memory of a C consumer's READ, on a device whose DMA is bounced or not coherent.
//!
//! It is handed to the device each time that the chain is taken, and back to the CPU by a
//! [`Relay`]. After that the consumer may change it, so the unmap must not sync it again.

use super::{
    mapping::Described,
    relay::{Member, Relay},
};
use crate::{
    bindings::{ib_cqe, ib_send_wr},
    prelude::*,
    sys::Block,
    verbs::{wr::signal, Qp},
};
use core::ptr::{self, NonNull};
use kernel::types::Opaque;

/// A context has no room for this, so it takes the place of the context's block.
///
/// # Invariants
///
/// `member` is initialised, its mappings are live, and it is in no chain but that of `joined`.
/// `own` is taken for this sink.
pub(super) struct Sink {
    member: Opaque<Member>,
    own: &'static Relay,
    joined: Option<&'static Relay>,
    displaced: Option<Block>,
}

static_assert!(size_of::<Sink>() <= Block::MIN_BYTES);

impl Sink {
    /// Replaces `block` with one that starts with a sink. Sleeps.
    ///
    /// # Safety
    ///
    /// `memory` must be that of a READ on `qp`, and stay mapped until [`Self::remove`].
    pub(super) unsafe fn install(
        block: &mut Option<Block>,
        qp: &Qp,
        memory: [Described; 2],
    ) -> Result {
        let new = Block::new(size_of::<Self>())?;
        // INVARIANT: By this function's contract.
        let sink = Self {
            member: Opaque::new(Member {
                memory,
                delivered: false,
                next: ptr::null_mut(),
            }),
            own: Relay::take(qp)?,
            joined: None,
            displaced: block.take(),
        };
        // SAFETY: The block is ours, and has room for a sink.
        unsafe { new.as_ptr::<Self>().write(sink) };
        *block = Some(new);
        Ok(())
    }

    /// Takes the memory out of any chain, after which only this sink has it.
    fn leave(&mut self) -> &mut Member {
        if let Some(relay) = self.joined.take() {
            relay.remove(self.member.get());
        }
        // SAFETY: It is initialised and in no chain, by the type invariant.
        unsafe { &mut *self.member.get() }
    }

    /// Hands the memory to the device, and has a relay hand it back. `last` ends the READ that
    /// starts at `first`, and already leads to the consumer's `cqe` or to its next request.
    pub(super) fn arm(
        &mut self,
        first: NonNull<ib_send_wr>,
        last: &mut ib_send_wr,
        cqe: *mut ib_cqe,
    ) {
        let member = self.leave();
        member.delivered = false;
        for part in &member.memory {
            // SAFETY: The mapping is live, by the type invariant.
            unsafe { part.sync_for_device() };
        }

        let next = NonNull::new(last.next);
        let own_cqe = (self.own).restart(NonNull::new(cqe).filter(|_| next.is_none()));
        // An RC queue completes in order, so one completion serves all the READs before it. Their
        // consumer's CQ may have no room for more.
        let relay = next.and_then(|next| self.own.neighbour_at(next));
        if relay.is_none() {
            signal(last, own_cqe);
        }
        let relay = *self.joined.insert(relay.unwrap_or(self.own));
        // SAFETY: The member has left its chain. It is in a block, and `leave` comes before any
        // other use of it and before its memory is unmapped.
        unsafe { relay.add(self.member.get(), first) };
    }

    /// Puts back the block that [`Self::install`] replaced. Returns whether the CPU has been given
    /// the bytes of the last post. Does not sleep.
    ///
    /// # Safety
    ///
    /// `block` must be as `install` left it.
    pub(super) unsafe fn remove(block: &mut Option<Block>) -> bool {
        let Some(own) = block.take() else {
            return false;
        };
        // SAFETY: The block starts with a sink, and is ours.
        let sink = unsafe { &mut *own.as_ptr::<Self>() };
        let delivered = sink.leave().delivered;
        // SAFETY: It is taken by the type invariant, and the sink ends here.
        unsafe { sink.own.give_back() };
        *block = sink.displaced.take();
        delivered
    }
}
