// SPDX-License-Identifier: GPL-2.0

//! Signature contexts, on the strict device's T10-DIF offload.

use crate::{bed::*, context::*};
use core::ptr;
use kernel::{dma::DataDirection, error::to_result, prelude::*, types::Opaque};
use rdma_fixture::{
    ensure, ensure_eq, piece,
    t10::{attrs, protect, BLOCK, TUPLE},
    zeroed, Api, Mapped, Memory, Options, Provider, ScatterList, PORT,
};
use rdma_rw_rs::sys::bindings::{self, rdma_rw_ctx};
use rdma_strict::{Dma, Profile, Rule};

/// Two pages of data with their tuples, as memory and as the wire hold them.
pub(crate) struct Disk<'a> {
    bed: &'a Bed,
    /// Whether the tuples cross the wire, or the device adds and strips them.
    wire_protected: bool,
    context: Pin<KBox<Opaque<rdma_rw_ctx>>>,
    lists: [ScatterList; 2],
    data: Memory,
    tuples: Memory,
    remote: Mapped<'a>,
    /// What the three hold when all is well.
    expected: [KVVec<u8>; 3],
}

impl<'a> Disk<'a> {
    /// Only the source of a transfer in `direction` has the bytes.
    pub(crate) fn new(
        bed: &'a Bed,
        wire_protected: bool,
        direction: DataDirection,
    ) -> Result<Self> {
        let (data, tuples) = (Memory::scattered(2)?, Memory::scattered(1)?);
        let source = Memory::scattered(2)?;
        source.fill(7);
        let bytes = source.to_vec()?;
        let (mut wire, all_tuples) = protect(&bytes)?;
        if !wire_protected {
            wire = source.to_vec()?;
        }
        let remote = bed.pair.remote(wire.len())?;
        if direction == READ {
            remote.write(0, &wire)?;
            remote.sync_for_device();
        } else {
            data.write(0, &bytes)?;
            tuples.write(0, &all_tuples)?;
        }
        Ok(Self {
            bed,
            wire_protected,
            context: KBox::pin(Opaque::zeroed(), GFP_KERNEL)?,
            lists: [
                data.scatterlist(&pages::<2>())?,
                tuples.scatterlist(&[piece(0, 0, all_tuples.len())])?,
            ],
            data,
            tuples,
            remote,
            expected: [bytes, all_tuples, wire],
        })
    }

    pub(crate) fn init(&mut self, direction: DataDirection) -> Result<u32> {
        let mut attributes = attrs(true, self.wire_protected, 0xff);
        let [data, tuples] = &mut self.lists;
        let (ctx, qp, remote) = (self.context.get(), self.bed.pair.local.qp(), &self.remote);
        // SAFETY: The storage, the lists and their pages live until the context is destroyed.
        let wrs = unsafe {
            (Api::RUST.ctx_signature_init)(
                ctx,
                qp,
                PORT,
                data.as_raw(),
                data.count(),
                tuples.as_raw(),
                tuples.count(),
                &mut attributes,
                remote.address(),
                remote.rkey(),
                direction.into(),
            )
        };
        to_result(wrs).map(|()| wrs as u32)
    }

    fn post(&self) -> Result {
        let (ctx, qp, cqe) = (
            self.context.get(),
            self.bed.pair.local.qp(),
            self.bed.done.cqe(),
        );
        // SAFETY: The context is live, and no post of it is running.
        to_result(unsafe { (Api::RUST.ctx_post)(ctx, qp, PORT, cqe, ptr::null_mut()) })
    }

    /// Posts the context, and asks its MR for the first bad block as nvmet and isert do.
    pub(crate) fn run(&self) -> Result<Option<bindings::ib_sig_err>> {
        self.bed.complete(self.post())?;
        self.status()
    }

    fn status(&self) -> Result<Option<bindings::ib_sig_err>> {
        let ctx = self.context.get();
        let mut status = zeroed::<bindings::ib_mr_status>();
        // SAFETY: The context is a live signature context, so `reg->mr` is its MR.
        unsafe {
            let mr = (**(*ctx).__bindgen_anon_1.reg.as_ref()).mr;
            to_result(bindings::ib_check_mr_status(
                mr,
                bindings::IB_MR_CHECK_SIG_STATUS,
                &mut status,
            ))?;
        }
        Ok((status.fail_status != 0).then_some(status.sig_err))
    }

    pub(crate) fn is_whole(&self) -> Result {
        for (memory, expected) in [&self.data, &self.tuples, &self.remote]
            .into_iter()
            .zip(&self.expected)
        {
            let bytes = memory.to_vec()?;
            let (used, rest) = bytes.split_at(expected.len());
            ensure!(used == &expected[..] && rest.iter().all(|&byte| byte == 0));
        }
        Ok(())
    }
}

impl Drop for Disk<'_> {
    fn drop(&mut self) {
        let (ctx, qp, none) = (
            self.context.get(),
            self.bed.pair.local.qp(),
            ptr::null_mut(),
        );
        // SAFETY: The context is zeroed or went through init, and the library ignores the lists.
        unsafe { (Api::RUST.ctx_destroy_signature)(ctx, qp, PORT, none, 0, none, 0, READ.into()) }
    }
}

pub(crate) fn on_integrity_qps(mrs: u32, test: impl Fn(&Bed) -> Result) -> Result {
    let options = with_integrity_mrs(mrs);
    on_each(
        DMAS.map(|dma| Provider::Strict(Profile::MLX5, dma)),
        options,
        test,
    )
}

#[kunit_tests(rdma_rw_signature)]
mod tests {
    use super::*;

    #[test]
    fn protected_data_moves_both_ways() -> Result {
        on_integrity_qps(1, |bed| {
            for wire in [true, false] {
                for direction in [READ, WRITE] {
                    let mut disk = Disk::new(bed, wire, direction)?;
                    ensure_eq!(disk.init(direction), Ok(3));
                    for _twice in 0..2 {
                        ensure!(disk.run()?.is_none());
                        disk.is_whole()?;
                    }
                }
            }
            Ok(())
        })
    }

    #[test]
    fn a_second_post_is_refused_until_the_status_is_checked() -> Result {
        let options = with_integrity_mrs(1);
        let bed = Bed::new(Provider::Strict(Profile::MLX5, Dma::Direct), options)?;
        let mut disk = Disk::new(&bed, true, READ)?;
        disk.init(READ)?;
        bed.complete(disk.post())?;
        ensure_eq!(disk.post(), Err::<(), _>(EINVAL));
        ensure_eq!(
            bed.device()?.last_violation(),
            Some(Rule::SignatureUnchecked)
        );
        ensure!(disk.status()?.is_none() && disk.run()?.is_none());
        disk.is_whole()
    }

    #[test]
    fn a_corrupted_guard_is_reported() -> Result {
        on_integrity_qps(1, |bed| {
            for direction in [READ, WRITE] {
                let mut disk = Disk::new(bed, true, direction)?;
                let right =
                    u16::from_be_bytes([0, 1].map(|byte| disk.expected[1][3 * TUPLE + byte]));
                let wrong = (!right).to_be_bytes();
                if direction == READ {
                    disk.remote.write(3 * (BLOCK + TUPLE) + BLOCK, &wrong)?;
                } else {
                    disk.tuples.write(3 * TUPLE, &wrong)?;
                }
                disk.init(direction)?;
                let error = disk.run()?.ok_or(ENOENT)?;
                ensure_eq!(error.err_type, bindings::IB_SIG_BAD_GUARD);
                ensure_eq!(error.expected ^ error.actual, 0xffff);
                ensure!([error.expected, error.actual].contains(&right.into()));
            }
            Ok(())
        })
    }

    #[test]
    fn a_busy_pool_means_later() -> Result {
        on_integrity_qps(1, |bed| {
            let mut disk = Disk::new(bed, true, READ)?;
            disk.init(READ)?;
            ensure_eq!(
                Disk::new(bed, true, READ)?.init(READ),
                Err::<u32, _>(EAGAIN)
            );
            disk.run()?;
            disk.is_whole()
        })
    }

    #[test]
    fn what_can_never_work_is_not_eagain() -> Result {
        let refused = |bed: &Bed, error| {
            ensure_eq!(
                Disk::new(bed, true, READ)?.init(READ),
                Err::<u32, Error>(error)
            );
            Ok(())
        };
        on_each(representative(), Options::default(), |bed| {
            refused(bed, EOPNOTSUPP)
        })?;
        on_integrity_qps(0, |bed| refused(bed, E2BIG))?;
        let shallow = Profile {
            integrity_mr_depth: 1,
            ..Profile::MLX5
        };
        let options = Options {
            integrity: true,
            ..Options::default()
        };
        on_strict(shallow, Dma::Direct, options, |bed| refused(bed, EMSGSIZE))
    }

    #[test]
    fn plain_contexts_work_on_an_integrity_qp() -> Result {
        let memory = Memory::scattered(4)?;
        on_integrity_qps(1, |bed| {
            let mut disk = Disk::new(bed, true, READ)?;
            disk.init(READ)?;
            bed.moves(&memory, &pages::<4>(), (Form::Sg, READ), 0)?;
            if forced() {
                // The signature context's MR will come back, but not to this pool.
                let bvecs = memory.bvecs(&[piece(0, 0, 512), piece(1, 0, 512)])?;
                bed.refuses(&bvecs, Call::whole(&bvecs, Form::Sg, READ), E2BIG)?;
            }
            Ok(())
        })
    }
}
