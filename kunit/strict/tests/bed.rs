// SPDX-License-Identifier: GPL-2.0

//! A connected pair on a new device, with memory on both sides.

use kernel::{dma::DataDirection, page::PAGE_SIZE, prelude::*, sync::Arc};
use rdma_fixture::{ensure_eq, Done, Mapped, Options, Pair, Provider, Side};
use rdma_rw_rs::sys::bindings::{self, ib_wc_status as Status};
use rdma_strict::{Device, Dma, Profile, Rule};

use crate::wr::{self, Span, Wr};

const SIZE: usize = 3 * PAGE_SIZE;

pub(crate) const LOCAL_WRITE: u32 = bindings::IB_ACCESS_LOCAL_WRITE;
pub(crate) const REMOTE_READ: u32 = bindings::IB_ACCESS_REMOTE_READ;
pub(crate) const WRITABLE: u32 = LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_WRITE;

pub(crate) const ROCE: Profile = Profile::QEDR_ROCE;
pub(crate) const IWARP: Profile = Profile::QEDR_IWARP;

/// # Invariants
///
/// The pair is on `device`, which checks DMA.
pub(crate) struct Bed<'a> {
    pub(crate) device: &'a Device,
    pub(crate) pair: &'a Pair,
    pub(crate) local: Mapped<'a>,
    pub(crate) remote: Mapped<'a>,
}

pub(crate) fn with(profile: Profile, test: impl Fn(&Bed<'_>) -> Result) -> Result {
    with_options(profile, Dma::Direct, Options::default(), &test)
}

pub(crate) fn with_options(
    profile: Profile,
    dma: Dma,
    options: Options,
    test: &dyn Fn(&Bed<'_>) -> Result,
) -> Result {
    if dma == Dma::Virtual {
        return Err(EINVAL);
    }
    let pair = Pair::new(&Provider::Strict(profile, dma), &options)?;
    // INVARIANT: Every other kind of DMA is checked.
    let bed = Bed {
        device: pair.strict().ok_or(ENODEV)?,
        pair: &pair,
        local: Mapped::new(&pair.local, SIZE, DataDirection::Bidirectional)?,
        remote: pair.remote(SIZE)?,
    };
    bed.local.fill(1);
    bed.remote.fill(2);
    test(&bed)
}

/// The first `length` bytes of mapped memory, under its PD's DMA key.
pub(crate) fn span(memory: &Mapped<'_>, length: u32) -> Span {
    let key = memory.sge(0, 0).lkey;
    Span {
        address: memory.address(),
        length,
        key,
    }
}

pub(crate) struct Posted {
    /// One for each WR.
    pub(crate) dones: KVec<Arc<Done>>,
    /// The error and the position of the WR that was refused.
    pub(crate) refused: Option<(Error, usize)>,
}

impl Posted {
    /// Waits for the last WR, and gives the status of the first that failed.
    pub(crate) fn wait(&self) -> Result<Status> {
        ensure_eq!(self.refused, None);
        let (last, earlier) = self.dones.split_last().ok_or(EINVAL)?;
        let mut status = last.wait()?.status;
        for done in earlier.iter().rev().filter(|done| done.count() > 0) {
            match done.wait()?.status {
                bindings::IB_WC_SUCCESS => {}
                failure => status = failure,
            }
        }
        Ok(status)
    }
}

impl Bed<'_> {
    pub(crate) fn near(&self, offset: i64, length: u32) -> Span {
        span(&self.local, 0).part(offset, length)
    }

    /// The peer's DMA key is also its global rkey.
    pub(crate) fn far(&self, offset: i64, length: u32) -> Span {
        span(&self.remote, 0).part(offset, length)
    }

    /// A WRITE that is in order.
    pub(crate) fn write(&self) -> Wr<'static> {
        Wr::write(self.near(0, 64), self.far(0, 0))
    }

    fn post_on(&self, side: &Side, wrs: &[Wr<'_>]) -> Result<Posted> {
        let mut dones = KVec::new();
        for _ in wrs {
            dones.push(side.done()?, GFP_KERNEL)?;
        }
        // SAFETY: By the invariant, and the side made the `Done`s.
        let refused = unsafe { wr::post(side, wrs, &dones) }?;
        Ok(Posted { dones, refused })
    }

    pub(crate) fn post(&self, wrs: &[Wr<'_>]) -> Result<Posted> {
        self.post_on(&self.pair.local, wrs)
    }

    fn run_on(&self, side: &Side, wrs: &[Wr<'_>]) -> Result<Status> {
        let mut chain = KVec::new();
        chain.extend_from_slice(wrs, GFP_KERNEL)?;
        let last = chain.last_mut().ok_or(EINVAL)?;
        *last = last.signalled();
        self.post_on(side, &chain)?.wait()
    }

    /// Posts a chain whose last WR is signalled, and gives the first status that is an error.
    pub(crate) fn run(&self, wrs: &[Wr<'_>]) -> Result<Status> {
        self.run_on(&self.pair.local, wrs)
    }

    pub(crate) fn passes(&self, wrs: &[Wr<'_>]) -> Result {
        let before = self.device.counts().violations;
        ensure_eq!(self.run(wrs)?, bindings::IB_WC_SUCCESS);
        ensure_eq!(self.device.counts().violations, before);
        Ok(())
    }

    pub(crate) fn peer_passes(&self, wrs: &[Wr<'_>]) -> Result {
        ensure_eq!(self.run_on(&self.pair.peer, wrs)?, bindings::IB_WC_SUCCESS);
        Ok(())
    }

    /// The chain is accepted, and then fails.
    pub(crate) fn breaks(&self, wrs: &[Wr<'_>], status: Status, rule: Rule) -> Result {
        ensure_eq!(
            (self.run(wrs)?, self.device.last_violation()),
            (status, Some(rule))
        );
        Ok(())
    }

    /// The post itself fails.
    pub(crate) fn refuses(&self, wr: Wr<'_>, error: Error, rule: Rule) -> Result {
        let before = self.device.counts().violations;
        ensure_eq!(self.post(&[wr])?.refused, Some((error, 0)), "{rule:?}");
        ensure_eq!(self.device.last_violation(), Some(rule));
        ensure_eq!(self.device.counts().violations, before + 1);
        Ok(())
    }

    /// Posts a receive on the peer's side.
    pub(crate) fn receive(&self, span: Span) -> Result<Arc<Done>> {
        let done = self.pair.peer.done()?;
        // SAFETY: The side made `done`, and by the invariant only mapped memory is written.
        unsafe { self.pair.peer.post_recv(&[span.sge()], &done) }?;
        Ok(done)
    }

    /// Whether a local and a remote range have the same bytes.
    pub(crate) fn agree(&self, local: usize, remote: usize, length: usize) -> Result<bool> {
        let (ours, theirs) = (self.local.to_vec()?, self.remote.to_vec()?);
        Ok(ours[local..][..length] == theirs[remote..][..length])
    }
}
