// SPDX-License-Identifier: GPL-2.0

//! Passes a READ's completion on to a C consumer, after syncing the READ's memory for the CPU.
//!
//! svcrdma and srpt use the bytes in their completion handlers, and unmap later. Where DMA is
//! bounced or not coherent, their chains therefore end in a relay's `ib_cqe` instead of theirs.
//!
//! A context may be destroyed before its completion, and nothing says whether that will still come.
//! Its relay is then an *orphan*, until the completion or the QP's destruction. A completion can be
//! on its way even after that, so relays are used again but never freed before the module unloads.

use crate::{
    bindings::{self, ib_cq, ib_cqe, ib_send_wr, ib_wc},
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    rw::mapping::Mapping,
    sys::{dma::SyncFor, AtLoad},
    verbs::{wr::completed_cqe, Qp},
};
use core::{
    mem::offset_of,
    ptr::{self, NonNull},
};
use kernel::{
    list::{impl_list_arc_safe, impl_list_item, List, ListArc, ListLinks},
    sync::atomic::{Atomic, Relaxed},
};

/// The memory of one READ in a relay's chain.
pub(super) struct Member {
    /// The data, and any protection information.
    pub(super) memory: [Mapping; 2],
    /// Whether the CPU has been given the bytes.
    pub(super) delivered: bool,
    pub(super) next: *mut Member,
}

/// # Invariants
///
/// `members` starts a list of valid members, which only the holder of the lock changes.
/// While the relay is spare, the chain is [`Self::SPARE`].
struct ReadChain {
    /// The QP's address, which is only compared.
    qp: usize,
    members: *mut Member,
    /// Who is told of the completion, unless it is null.
    consumer: *mut ib_cqe,
    /// Whether the consumer's completion may still come.
    awaited: bool,
    is_orphan: bool,
}

// SAFETY: Nothing that it points to is tied to a thread.
unsafe impl Send for ReadChain {}

impl ReadChain {
    const SPARE: Self = Self {
        qp: 0,
        members: ptr::null_mut(),
        consumer: ptr::null_mut(),
        awaited: false,
        is_orphan: false,
    };

    fn deliver(&mut self) {
        let mut next = self.members;
        // SAFETY: By the type invariant.
        while let Some(member) = unsafe { next.as_mut() } {
            for part in &member.memory {
                part.sync(SyncFor::Cpu);
            }
            (member.delivered, next) = (true, member.next);
        }
    }
}

/// The end of one chain of READs.
#[pin_data]
pub(super) struct Relay {
    /// For a READ that ends the chain.
    last: ib_cqe,
    /// For a READ that the consumer's own requests follow. It only syncs, so one that comes after
    /// the relay has gone to another READ does no harm: that READ's own completion syncs again.
    midway: ib_cqe,
    /// The address of the chain's first work request, or 0. Written under the lock.
    head: Atomic<usize>,
    /// Held during a sync, so that a context's destruction waits for it.
    #[pin]
    chain: SpinLockIrq<ReadChain>,
    #[pin]
    links: ListLinks,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Relay { untracked; }
}
impl_list_item! {
    impl ListItem<0> for Relay { using ListLinks { self.links }; }
}

impl Relay {
    /// A relay for one context of `qp`, until [`Self::give_back`]. Sleeps.
    pub(super) fn take(qp: &Qp) -> Result<&'static Self> {
        let qp = qp.as_raw().addr();
        let spare = shard(qp).lock().spare.pop_back();
        let relay = spare.map_or_else(Self::new, Ok)?;
        relay.chain.lock().qp = qp;
        let kept = &raw const *relay;
        shard(qp).lock().taken.push_front(relay);
        // SAFETY: The shard keeps its relays until the module unloads.
        Ok(unsafe { &*kept })
    }

    fn new() -> Result<ListArc<Self>> {
        let relay = try_pin_init!(Self {
            last: ib_cqe {
                done: Some(Self::last_done),
            },
            midway: ib_cqe {
                done: Some(Self::midway_done),
            },
            head: Atomic::new(0),
            chain <- new_spinlock_irq!(ReadChain::SPARE),
            links <- ListLinks::new(),
        });
        ListArc::pin_init(relay, GFP_KERNEL)
    }

    /// Starts a chain that has no member yet, and returns the `ib_cqe` for its last READ.
    pub(super) fn restart(&self, consumer: Option<NonNull<ib_cqe>>) -> *mut ib_cqe {
        let mut chain = self.chain.lock();
        *chain = ReadChain {
            qp: chain.qp,
            consumer: consumer.map_or(ptr::null_mut(), NonNull::as_ptr),
            awaited: consumer.is_some(),
            ..ReadChain::SPARE
        };
        self.head.store(0, Relaxed);
        let offset = match consumer {
            Some(_) => offset_of!(Self, last),
            None => offset_of!(Self, midway),
        };
        let this = ptr::from_ref(self).cast_mut();
        this.wrapping_byte_add(offset).cast()
    }

    /// The relay of the same QP whose chain starts at `wr`, which is never read.
    pub(super) fn neighbour_at(&self, wr: NonNull<ib_send_wr>) -> Option<&'static Self> {
        let qp = self.chain.lock().qp;
        let shard = shard(qp).lock();
        let mut taken = shard.taken.iter();
        let found = taken.find(|relay| relay.head.load(Relaxed) == wr.addr().get())?;
        let found = &raw const *found;
        // SAFETY: The shard keeps its relays until the module unloads.
        Some(unsafe { &*found })
    }

    /// Puts a READ, whose first work request is `first`, at the front of the chain.
    ///
    /// # Safety
    ///
    /// `member` must be in no chain. Until [`Self::remove`] it must stay valid, and
    /// only this relay may change it.
    pub(super) unsafe fn add(&self, member: *mut Member, first: NonNull<ib_send_wr>) {
        let mut chain = self.chain.lock();
        // SAFETY: The member is valid, and nothing else has it.
        unsafe { (*member).next = chain.members };
        // INVARIANT: By this function's contract.
        chain.members = member;
        self.head.store(first.addr().get(), Relaxed);
    }

    /// Takes `member` out of the chain, if it is still there, and waits for a sync of it.
    pub(super) fn remove(&self, member: *mut Member) {
        let mut chain = self.chain.lock();
        let mut link = &mut chain.members;
        // SAFETY: By the invariant of `ReadChain`.
        while let Some(current) = unsafe { link.as_mut() } {
            if ptr::eq(current, member) {
                *link = current.next;
                return self.head.store(0, Relaxed);
            }
            link = &mut current.next;
        }
    }

    /// # Safety
    ///
    /// Call once for each [`Self::take`].
    pub(super) unsafe fn give_back(&self) {
        let mut chain = self.chain.lock();
        chain.is_orphan = chain.awaited;
        if !chain.is_orphan {
            let qp = self.clear(&mut chain);
            drop(chain);
            // SAFETY: It was taken for that QP, and only the call that clears it gets here.
            unsafe { shard(qp).lock().make_spare(self) };
        }
    }

    /// Returns the QP that the relay was for.
    fn clear(&self, chain: &mut ReadChain) -> usize {
        self.head.store(0, Relaxed);
        core::mem::replace(chain, ReadChain::SPARE).qp
    }

    /// The relay that has the completion's `ib_cqe` at `offset`, the QP, and whether it succeeded.
    ///
    /// # Safety
    ///
    /// `wc` must be a valid completion for that field of a relay.
    unsafe fn of(wc: *mut ib_wc, offset: usize) -> (&'static Self, usize, bool) {
        // SAFETY: The completion is valid, and is its handler's alone.
        let wc = unsafe { &mut *wc };
        let cqe = *completed_cqe(wc);
        // SAFETY: That is inside a relay, which lives until the module unloads.
        let relay = unsafe { &*cqe.wrapping_byte_sub(offset).cast() };
        (relay, wc.qp.addr(), wc.status == bindings::IB_WC_SUCCESS)
    }

    /// # Safety
    ///
    /// Only for ib_core, with a completion for a relay's `midway`.
    unsafe extern "C" fn midway_done(_cq: *mut ib_cq, wc: *mut ib_wc) {
        // SAFETY: By this function's contract.
        let (relay, qp, succeeded) = unsafe { Self::of(wc, offset_of!(Self, midway)) };
        let mut chain = relay.chain.lock();
        if succeeded && chain.qp == qp {
            chain.deliver();
        }
    }

    /// # Safety
    ///
    /// Only for ib_core, with a completion for a relay's `last`.
    unsafe extern "C" fn last_done(cq: *mut ib_cq, wc: *mut ib_wc) {
        // SAFETY: By this function's contract.
        let (relay, qp, succeeded) = unsafe { Self::of(wc, offset_of!(Self, last)) };
        let mut chain = relay.chain.lock();
        // Its QP is being destroyed, and drivers too drop such a QP's completions.
        if chain.qp != qp {
            return;
        }
        if succeeded {
            chain.deliver();
        }
        chain.awaited = false;
        let (consumer, was_orphan) = (chain.consumer, chain.is_orphan);
        if was_orphan {
            relay.clear(&mut chain);
        }
        drop(chain);
        if was_orphan {
            // SAFETY: It was taken for this QP, and only the call that clears it gets here.
            unsafe { shard(qp).lock().make_spare(relay) };
        }

        // SAFETY: The consumer keeps its `ib_cqe` until this completion.
        let Some(done) = unsafe { consumer.as_ref() }.and_then(|cqe| cqe.done) else {
            return;
        };
        // SAFETY: The completion is this handler's to change.
        *completed_cqe(unsafe { &mut *wc }) = consumer;
        // SAFETY: This is the call that ib_core would have made.
        unsafe { done(cq, wc) };
    }
}

/// The relays of the QPs whose addresses hash to it. A relay's lock nests inside the shard's.
struct Shard {
    /// The newest first.
    taken: List<Relay>,
    spare: List<Relay>,
}

impl Shard {
    /// # Safety
    ///
    /// `relay` must be in `taken`.
    unsafe fn make_spare(&mut self, relay: &Relay) {
        // SAFETY: It is in this list.
        if let Some(relay) = unsafe { self.taken.remove(relay) } {
            self.spare.push_front(relay);
        }
    }
}

const SHARD_BITS: u32 = 6;
type Shards = [SpinLockIrq<Shard>; 1 << SHARD_BITS];

static SHARDS: AtLoad<usize> = AtLoad::new(0);

fn shard(qp: usize) -> &'static SpinLockIrq<Shard> {
    // SAFETY: The module holds `Relays` for as long as it can be called.
    let shards = unsafe { &*ptr::with_exposed_provenance::<Shards>(SHARDS.get()) };
    let hash = (qp as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    &shards[(hash >> (u64::BITS - SHARD_BITS)) as usize]
}

/// Keeps every relay.
pub(crate) struct Relays {
    _shards: Pin<KBox<Shards>>,
}

impl Relays {
    /// # Safety
    ///
    /// Call once, when the module loads, and drop the result only when it unloads.
    pub(crate) unsafe fn new() -> Result<Self> {
        let shards = pin_init::pin_init_array_from_fn(|_| {
            new_spinlock_irq!(Shard {
                taken: List::new(),
                spare: List::new(),
            })
        });
        let shards: Pin<KBox<Shards>> = KBox::pin_init(shards, GFP_KERNEL)?;
        // SAFETY: Nothing reads it while the module loads.
        unsafe { SHARDS.set(ptr::from_ref(&*shards).expose_provenance()) };
        Ok(Self { _shards: shards })
    }

    /// Takes back the orphans of a QP that is about to be destroyed.
    pub(crate) fn forget(qp: &Qp) {
        let qp = qp.as_raw().addr();
        let Shard { taken, spare } = &mut *shard(qp).lock();
        let mut cursor = taken.cursor_front();
        while let Some(relay) = cursor.peek_next() {
            let mut chain = relay.chain.lock();
            let is_left = chain.qp == qp && chain.is_orphan;
            if is_left {
                relay.clear(&mut chain);
            }
            drop(chain);
            if is_left {
                spare.push_front(relay.remove());
            } else {
                cursor.move_next();
            }
        }
    }
}
