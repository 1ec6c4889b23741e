// SPDX-License-Identifier: GPL-2.0

//! A connected pair, and transfers on it that are compared with a plain copy.

use crate::context::{Call, Chain, Context, Form, READ};
use core::{cell::Cell, ptr};
use kernel::{dma::DataDirection, prelude::*, sync::Arc};
use rdma_fixture::{ensure, ensure_eq, Api, Done, Mapped, Memory, Options, Pair, Piece, Provider};
use rdma_rw_rs::sys::bindings::{self, bio_vec};
use rdma_strict::{Device, Dma, Profile};

pub(crate) const PAGE: usize = kernel::page::PAGE_SIZE;
pub(crate) const DMAS: [Dma; 3] = [Dma::Virtual, Dma::Direct, Dma::Iommu];

pub(crate) fn forced() -> bool {
    rdma_rw_rs::rw::ib_core_forces_mr()
}

pub(crate) fn pages<const N: usize>() -> [Piece; N] {
    core::array::from_fn(|page| rdma_fixture::piece(page, 0, PAGE))
}

pub(crate) fn whole_pages(count: usize) -> Result<KVec<Piece>> {
    let mut pieces = KVec::new();
    for page in 0..count {
        pieces.push(rdma_fixture::piece(page, 0, PAGE), GFP_KERNEL)?;
    }
    Ok(pieces)
}

/// rxe, siw, and one profile of each protocol with each kind of DMA.
pub(crate) fn representative() -> impl Iterator<Item = Provider> {
    let chosen = [Profile::MLX5.name, Profile::CXGB4.name];
    Provider::all()
        .filter(move |p| !matches!(p, Provider::Strict(p, _) if !chosen.contains(&p.name)))
}

/// Runs `test` on a new bed on each provider, and checks that it leaves nothing behind.
pub(crate) fn on_each(
    providers: impl IntoIterator<Item = Provider>,
    options: Options,
    test: impl Fn(&Bed) -> Result,
) -> Result {
    let mut ran = false;
    for provider in providers {
        Bed::new(provider, options)
            .and_then(|bed| test(&bed).and_then(|()| bed.is_clean()))
            .inspect_err(|error| pr_err!("{error:?} on {provider}\n"))?;
        ran = true;
    }
    ensure!(ran);
    Ok(())
}

pub(crate) fn on_strict(
    profile: Profile,
    dma: Dma,
    options: Options,
    test: impl Fn(&Bed) -> Result,
) -> Result {
    on_each([Provider::Strict(profile, dma)], options, test)
}

pub(crate) fn with_mrs(max_rdma_ctxs: u32) -> Options {
    Options {
        max_rdma_ctxs,
        ..Options::default()
    }
}

pub(crate) fn with_integrity_mrs(max_rdma_ctxs: u32) -> Options {
    Options {
        integrity: true,
        ..with_mrs(max_rdma_ctxs)
    }
}

pub(crate) fn with_sges(max_send_sge: u32) -> Options {
    Options {
        max_send_sge: Some(max_send_sge),
        ..Options::default()
    }
}

pub(crate) struct Bed {
    pub(crate) provider: Provider,
    pub(crate) done: Arc<Done>,
    pub(crate) pair: Pair,
    fills: Cell<u64>,
}

impl Bed {
    pub(crate) fn new(provider: Provider, mut options: Options) -> Result<Self> {
        if !provider.has_fast_registration() {
            // ib_core would fail to create the pool, where it wants one.
            options.max_rdma_ctxs = 0;
        }
        Self::of(provider, Pair::new(&provider, &options)?)
    }

    /// On a device with virtual DMA that other beds may share.
    pub(crate) fn on(device: &Arc<Device>, profile: Profile, options: Options) -> Result<Self> {
        Self::of(
            Provider::Strict(profile, Dma::Virtual),
            Pair::on(device, &options)?,
        )
    }

    fn of(provider: Provider, pair: Pair) -> Result<Self> {
        Ok(Self {
            provider,
            done: pair.local.done()?,
            pair,
            fills: Cell::new(0),
        })
    }

    pub(crate) fn device(&self) -> Result<&Device> {
        self.pair.strict().ok_or(ENODEV)
    }

    pub(crate) fn requires_mr(&self, direction: DataDirection) -> bool {
        forced() || (direction == READ && self.provider.is_iwarp())
    }

    pub(crate) fn mrs_used(&self) -> u32 {
        self.pair.local.mrs_used() as u32
    }

    /// Only a strict device counts them.
    pub(crate) fn mappings(&self) -> Option<u64> {
        self.pair.strict().map(|device| device.counts().mappings)
    }

    /// No MR is out, nothing is mapped or open to the peer, and no rule was broken.
    pub(crate) fn is_clean(&self) -> Result {
        ensure_eq!(self.mrs_used(), 0);
        if let Some(device) = self.pair.strict() {
            let counts = device.counts();
            ensure_eq!(device.last_violation(), None);
            ensure_eq!((counts.mappings, counts.stray_unmaps), (0, 0));
            ensure_eq!((counts.exposed_mrs, counts.stale_invalidate_rkeys), (0, 0));
        }
        Ok(())
    }

    pub(crate) fn live(&self, bvecs: &[bio_vec], call: Call) -> Result<(Context<'_>, u32)> {
        Context::live(&self.pair.local, bvecs, call)
    }

    /// The call must fail with `error`, hold nothing, and leave a context that is idle.
    pub(crate) fn refuses(&self, bvecs: &[bio_vec], call: Call, error: Error) -> Result {
        let held = || (self.mrs_used(), self.mappings());
        let before = held();
        let mut context = Context::new(Api::RUST, &self.pair.local, call.form, bvecs)?;
        ensure_eq!(context.init(call), Err::<u32, _>(error), "{call:?}");
        ensure_eq!(context.nr_ops(), 0, "{call:?}");
        ensure_eq!(held(), before, "{call:?}");
        context.destroy_as(call);
        ensure_eq!(held(), before, "{call:?}");
        Ok(())
    }

    /// Waits for a post. If it fails the QP is flushed, so that its context can be destroyed.
    pub(crate) fn complete(&self, posted: Result) -> Result {
        posted.and_then(|()| self.done.succeeds()).inspect_err(|_| {
            let _ = self.pair.local.move_to(bindings::IB_QPS_ERR);
        })
    }

    /// Posts a chain as a consumer that called `_wrs` does, and waits for it.
    pub(crate) fn run(&self, chain: Chain) -> Result {
        // SAFETY: The chain's context outlives the wait.
        self.complete(unsafe { self.pair.local.post_send(chain.0) }.map_err(|(error, _)| error))
    }

    /// Prepares a transfer of `len` bytes, or of all, from `offset` in `pieces`.
    pub(crate) fn prepare<'a>(
        &'a self,
        memory: &'a Memory,
        pieces: &'a [Piece],
        (form, direction): (Form, DataDirection),
        (offset, len): (usize, Option<usize>),
    ) -> Result<Transfer<'a>> {
        let bvecs = memory.bvecs(pieces)?;
        let mut call = Call::whole(&bvecs, form, direction);
        let len = len.unwrap_or(call.size as usize - offset);
        (call.offset, call.size) = (offset as u32, len as u32);
        while form == Form::Bvec
            && call.offset >= bvecs[call.index as usize].bv_len
            && call.offset > 0
        {
            call.offset -= bvecs[call.index as usize].bv_len;
            call.index += 1;
        }
        // Room on both sides of the remote range shows a transfer that strays.
        let remote = self.pair.remote(len + 2 * MARGIN)?;
        (call.remote_addr, call.rkey) = (remote.address() + MARGIN as u64, remote.rkey());
        Ok(Transfer {
            bed: self,
            memory,
            pieces,
            bvecs,
            remote,
            call,
            offset,
            len,
        })
    }

    /// Moves all of `pieces` from `offset` on, checks the bytes, and says what it took.
    pub(crate) fn moves(
        &self,
        memory: &Memory,
        pieces: &[Piece],
        how: (Form, DataDirection),
        offset: usize,
    ) -> Result<Cost> {
        self.prepare(memory, pieces, how, (offset, None))?
            .run()
            .inspect_err(|_| pr_err!("{how:?}, offset {offset}, {} pieces\n", pieces.len()))
    }
}

const MARGIN: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cost {
    /// READs or WRITEs.
    pub(crate) transfers: u32,
    pub(crate) sges: u32,
    pub(crate) mrs: u32,
}

pub(crate) struct Transfer<'a> {
    bed: &'a Bed,
    memory: &'a Memory,
    pieces: &'a [Piece],
    pub(crate) bvecs: KVec<bio_vec>,
    remote: Mapped<'a>,
    pub(crate) call: Call,
    offset: usize,
    len: usize,
}

impl<'a> Transfer<'a> {
    pub(crate) fn init(&self) -> Result<(Context<'a>, u32)> {
        self.bed.live(&self.bvecs, self.call)
    }

    /// Gives the source new bytes, calls `post`, and compares every byte of both sides.
    pub(crate) fn verify(&self, post: impl FnOnce() -> Result) -> Result {
        let read = self.call.direction == READ;
        self.bed.fills.set(self.bed.fills.get() + 1);
        let source: &Memory = if read { &self.remote } else { self.memory };
        source.fill(self.bed.fills.get());
        let (mut local, mut remote) = (self.memory.to_vec()?, self.remote.to_vec()?);
        let (mut skip, mut done) = (self.offset, 0);
        for piece in self.pieces {
            let skipped = skip.min(piece.len);
            let len = (piece.len - skipped).min(self.len - done);
            let here = &mut local[piece.start() + skipped..][..len];
            let there = &mut remote[MARGIN + done..][..len];
            if read {
                here.copy_from_slice(there);
            } else {
                there.copy_from_slice(here);
            }
            (skip, done) = (skip - skipped, done + len);
        }
        ensure_eq!(done, self.len);

        self.remote.sync_for_device();
        post()?;
        if !read {
            self.bed.pair.await_placement()?;
        }
        self.remote.sync_for_cpu();
        ensure!(self.memory.to_vec()? == local, "local bytes");
        ensure!(self.remote.to_vec()? == remote, "remote bytes");
        Ok(())
    }

    pub(crate) fn run(&self) -> Result<Cost> {
        let (bed, held) = (self.bed, self.bed.mrs_used());
        let (context, promised) = self.init()?;
        let chain = context.wrs(bed.done.cqe(), ptr::null_mut());
        ensure!(chain.len() <= promised && context.nr_ops() != 0);
        // A flushed request that is not the last must not look like the end of the chain.
        ensure_eq!(
            chain
                .iter()
                .filter(|wr| wr.signalled || wr.cqe != 0)
                .count(),
            1
        );
        let transfers = chain.iter().filter(|wr| wr.sges > 0);
        let cost = transfers.fold(
            Cost {
                transfers: 0,
                sges: 0,
                mrs: bed.mrs_used() - held,
            },
            |cost, wr| Cost {
                transfers: cost.transfers + 1,
                sges: cost.sges + wr.sges as u32,
                ..cost
            },
        );
        self.verify(|| bed.run(chain))?;
        Ok(cost)
    }
}
