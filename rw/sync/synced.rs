// SPDX-License-Identifier: GPL-2.0

//! The memory of a context, on a device whose DMA is bounced or not coherent.
//!
//! It is handed to the device each time that the chain is taken, since nvmet and srpt fill a WRITE's
//! source after init. A C consumer's READ is handed back to the CPU by a [`Relay`]. After that the
//! consumer may change it, so the unmap must not sync it again.

use super::relay::{Member, Relay};
use crate::{
    bindings::{ib_cqe, ib_send_wr},
    prelude::*,
    rw::mapping::Mapping,
    sys::{
        dma::{SyncFor, Unmap},
        Block,
    },
    verbs::{wr, Qp},
};
use core::ptr::{self, NonNull};
use kernel::types::Opaque;

/// # Invariants
///
/// The block starts with a [`Contents`], for which a context has no room.
pub(in crate::rw) struct Synced(Block);

/// # Invariants
///
/// `member` is initialised, and in no chain but that of `joined`. `own` is taken for this context.
struct Contents {
    member: Opaque<Member>,
    own: Option<&'static Relay>,
    joined: Option<&'static Relay>,
}

static_assert!(size_of::<Contents>() <= Block::MIN_BYTES);

impl Contents {
    /// Takes the memory out of any chain, after which only this context has it.
    fn leave(&mut self) -> &mut Member {
        if let Some(relay) = self.joined.take() {
            relay.remove(self.member.get());
        }
        // SAFETY: It is initialised and in no chain, by the type invariant.
        unsafe { &mut *self.member.get() }
    }
}

impl Synced {
    /// `relayed_on` is the QP of a READ whose bytes must be visible at its completion. `memory` is
    /// called once nothing can fail. Sleeps.
    pub(in crate::rw) fn new(
        relayed_on: Option<&Qp>,
        memory: impl FnOnce() -> [Mapping; 2],
    ) -> Result<Self> {
        let block = Block::new(size_of::<Contents>())?;
        let contents = Contents {
            own: relayed_on.map(Relay::take).transpose()?,
            joined: None,
            member: Opaque::new(Member {
                memory: memory(),
                delivered: false,
                next: ptr::null_mut(),
            }),
        };
        // SAFETY: The block is ours, and has room.
        unsafe { block.start().write(contents) };
        // INVARIANT: Just written.
        Ok(Self(block))
    }

    fn contents(&mut self) -> &mut Contents {
        // SAFETY: By the type invariant. A relay touches only the member, which is opaque.
        unsafe { self.0.start().as_mut() }
    }

    /// Hands the memory to the device, and has any relay hand it back. `last` ends the chain that
    /// starts at `first`, and already leads to the consumer's `cqe` or to its next request.
    #[cold]
    #[inline(never)]
    pub(in crate::rw) fn hand_to_device(
        &mut self,
        first: NonNull<ib_send_wr>,
        last: &mut ib_send_wr,
        cqe: *mut ib_cqe,
    ) {
        let this = self.contents();
        let member = this.leave();
        member.delivered = false;
        for part in &member.memory {
            part.sync(SyncFor::Device);
        }
        let Some(own) = this.own else { return };

        let next = NonNull::new(last.next);
        let own_cqe = own.restart(NonNull::new(cqe).filter(|_| next.is_none()));
        // An RC queue completes in order, so one completion serves all the READs before it. Their
        // consumer's CQ may have no room for more.
        let relay = next.and_then(|next| own.neighbour_at(next));
        if relay.is_none() {
            wr::signal(last, own_cqe);
        }
        let relay = *this.joined.insert(relay.unwrap_or(own));
        // SAFETY: The member has left its chain. It is in a block, and `leave` comes before any
        // other use of it.
        unsafe { relay.add(this.member.get(), first) };
    }
}

impl Drop for Synced {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        let this = self.contents();
        let member = this.leave();
        let how = if member.delivered {
            Unmap::Only
        } else {
            Unmap::AndSync
        };
        // An opaque value is never dropped, so this takes the mappings out.
        for mut part in core::mem::take(&mut member.memory) {
            part.unmap(how);
        }
        if let Some(own) = this.own {
            // SAFETY: It is taken by the type invariant, and the context ends here.
            unsafe { own.give_back() };
        }
    }
}
