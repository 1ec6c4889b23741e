// SPDX-License-Identifier: GPL-2.0

//! T10-DIF: tuples are made, checked, passed and stripped.

use core::ptr;

use kernel::{dma::DataDirection, error::to_result, prelude::*};
use rdma_fixture::{
    ensure, ensure_eq, piece,
    t10::{attrs, guard, protect},
    zeroed, Api, Memory, Options, PORT,
};
use rdma_rw_rs::sys::bindings::{self, ib_sig_attrs};
use rdma_strict::{Dma, Profile, Rule};

use crate::{bed::*, mr::Mr, wr::Wr};

/// Enough that a block straddles two of the device's packets.
const BLOCKS: usize = 9;
const DATA: usize = BLOCKS * 512;
const TUPLES: usize = BLOCKS * 8;
/// Where the tuples are in local memory.
const METADATA: usize = 8192;

fn with_integrity(test: impl Fn(&Bed<'_>, &Mr<'_>) -> Result) -> Result {
    let options = Options {
        integrity: true,
        max_rdma_ctxs: 1,
        ..Options::default()
    };
    with_options(Profile::MLX5, Dma::Direct, options, &|t| {
        test(
            t,
            &Mr::of_type(&t.pair.local, bindings::IB_MR_TYPE_INTEGRITY, 2)?,
        )
    })
}

/// Maps the start of local memory, in two parts that divide a block, and its tuples if any.
fn map(t: &Bed<'_>, mr: &Mr<'_>, attrs: ib_sig_attrs, data: usize, tuples: usize) -> Result {
    let data = [t.near(0, 700), t.near(700, data as u32 - 700)];
    let metadata = [t.near(METADATA as i64, tuples as u32)];
    mr.map_protected(attrs, &data, &metadata[..tuples.min(1)])
}

fn transfer(t: &Bed<'_>, mr: &Mr<'_>, reads: bool, length: usize) -> Result {
    mr.signature_error()?;
    let make = if reads { Wr::read } else { Wr::write };
    let wr = make(mr.span().part(0, length as u32), t.far(0, 0));
    t.passes(&[Wr::invalidate(mr.key()), Wr::register(mr, LOCAL_WRITE), wr])
}

/// Moves data, and tuples if memory has any, with ib_core's signature context. The wire is
/// protected. Tells whether a block was bad.
fn transfer_with_ib_core(
    t: &Bed<'_>,
    memory: &Memory,
    protected: bool,
    way: DataDirection,
) -> Result<bool> {
    let lists = u32::from(protected);
    let mut data = memory.scatterlist(&[piece(0, 0, 4096), piece(1, 0, DATA - 4096)])?;
    let mut tuples = memory.scatterlist(&[piece(0, METADATA, TUPLES)])?;
    let (data, tuples, done) = (data.as_raw(), tuples.as_raw(), t.pair.local.done()?);
    let (api, qp, dir, remote) = (Api::C, t.pair.local.qp(), way.into(), t.far(0, 0));
    let (mut ctx, mut attrs) = (
        zeroed::<bindings::rdma_rw_ctx>(),
        attrs(protected, true, 0xff),
    );
    let (ctx, mut status) = (&raw mut ctx, zeroed::<bindings::ib_mr_status>());
    // SAFETY: The context and the lists stay in place until the destroy, after which the device
    // cannot reach the pages. A signature context has its MR in `reg`.
    unsafe {
        to_result((api.ctx_signature_init)(
            ctx,
            qp,
            PORT,
            data,
            2,
            tuples,
            lists,
            &mut attrs,
            remote.address,
            remote.key,
            dir,
        ))?;
        let posted = to_result((api.ctx_post)(ctx, qp, PORT, done.cqe(), ptr::null_mut()));
        let moved = posted.and_then(|()| done.succeeds());
        let mr = (**(*ctx).__bindgen_anon_1.reg.as_ref()).mr;
        bindings::ib_check_mr_status(mr, bindings::IB_MR_CHECK_SIG_STATUS, &mut status);
        (api.ctx_destroy_signature)(ctx, qp, PORT, data, 2, tuples, lists, dir);
        moved.map(|()| status.fail_status != 0)
    }
}

#[kunit_tests(rdma_strict_integrity)]
mod tests {
    use super::*;

    #[test]
    fn a_second_registration_needs_a_check_of_the_first() -> Result {
        with_integrity(|t, mr| {
            map(t, mr, attrs(true, true, 0), DATA, TUPLES)?;
            t.passes(&[Wr::register(mr, LOCAL_WRITE), Wr::invalidate(mr.key())])?;
            t.refuses(
                Wr::register(mr, LOCAL_WRITE),
                EINVAL,
                Rule::SignatureUnchecked,
            )?;
            mr.signature_error()?;
            t.passes(&[Wr::register(mr, LOCAL_WRITE)])
        })
    }

    #[test]
    fn tuples_are_made_for_the_wire_and_stripped_from_it() -> Result {
        ensure_eq!(guard(b"123456789"), 0xd0db);
        with_integrity(|t, mr| {
            let data = t.local.to_vec()?;
            map(t, mr, attrs(false, true, 0xff), DATA, 0)?;
            transfer(t, mr, false, DATA + TUPLES)?;
            ensure!(t.remote.to_vec()?[..DATA + TUPLES] == protect(&data[..DATA])?.0[..]);
            t.local.write(0, &[0; 600])?;
            transfer(t, mr, true, DATA + TUPLES)?;
            ensure!(t.local.to_vec()? == data && mr.signature_error()?.is_none());
            Ok(())
        })
    }

    #[test]
    fn tuples_are_made_for_memory_and_stripped_from_it() -> Result {
        with_integrity(|t, mr| {
            let data = t.remote.to_vec()?;
            map(t, mr, attrs(true, false, 0xff), DATA, TUPLES)?;
            transfer(t, mr, true, DATA)?;
            ensure!(t.agree(0, 0, DATA)?);
            ensure!(t.local.to_vec()?[METADATA..][..TUPLES] == protect(&data[..DATA])?.1[..]);
            t.remote.write(0, &[0; 600])?;
            transfer(t, mr, false, DATA)?;
            ensure!(t.remote.to_vec()? == data && mr.signature_error()?.is_none());
            Ok(())
        })
    }

    #[test]
    fn tuples_without_a_list_of_their_own_are_interleaved() -> Result {
        with_integrity(|t, mr| {
            map(t, mr, attrs(true, false, 0xff), DATA + TUPLES, 0)?;
            transfer(t, mr, true, DATA)?;
            ensure!(
                t.local.to_vec()?[..DATA + TUPLES] == protect(&t.remote.to_vec()?[..DATA])?.0[..]
            );
            Ok(())
        })
    }

    #[test]
    fn a_bad_block_is_reported_once_and_passed_on() -> Result {
        with_integrity(|t, mr| {
            let good = protect(&t.local.to_vec()?[..DATA])?.0;
            for (byte, check_mask, expected) in [
                (17, 0xff, Some(bindings::IB_SIG_BAD_GUARD)),
                (512, 0xc0, Some(bindings::IB_SIG_BAD_GUARD)),
                (515, 0x30, Some(bindings::IB_SIG_BAD_APPTAG)),
                (519, 0x0f, Some(bindings::IB_SIG_BAD_REFTAG)),
                (512, 0x3f, None),
                (519, 0xfe, None),
            ] {
                let at = 7 * 520 + byte;
                t.remote.write(0, &good)?;
                t.remote.write(at, &[!good[at]])?;
                map(t, mr, attrs(true, true, check_mask), DATA, TUPLES)?;
                transfer(t, mr, true, DATA + TUPLES)?;
                let error = mr.signature_error()?;
                let found = error
                    .as_ref()
                    .map(|e| (e.err_type, e.sig_err_offset, e.key));
                ensure_eq!(
                    found,
                    expected.map(|kind| (kind, 7 * 520, mr.key())),
                    "byte {byte}"
                );
                ensure!(error.is_none_or(|error| error.expected != error.actual));
                ensure!(mr.signature_error()?.is_none());
                ensure!(t.agree(METADATA + 7 * 8, 7 * 520 + 512, 8)?);
            }
            Ok(())
        })
    }

    #[test]
    fn an_escaped_block_is_not_checked() -> Result {
        with_integrity(|t, mr| {
            map(t, mr, attrs(true, false, 0xff), DATA, TUPLES)?;
            transfer(t, mr, false, DATA)?;
            ensure!(mr.signature_error()?.is_some());
            t.local.write(METADATA, &[0xff; TUPLES])?;
            transfer(t, mr, false, DATA)?;
            ensure!(mr.signature_error()?.is_none());
            Ok(())
        })
    }

    #[test]
    fn lengths_must_be_whole_blocks() -> Result {
        for (data, tuples) in [(DATA + 1, TUPLES), (DATA, TUPLES - 8)] {
            with_integrity(|t, mr| {
                map(t, mr, attrs(true, true, 0), data, tuples)?;
                let status = bindings::IB_WC_MW_BIND_ERR;
                t.breaks(&[Wr::register(mr, 0)], status, Rule::SignatureLayout)
            })?;
        }
        with_integrity(|t, mr| {
            map(t, mr, attrs(true, true, 0), DATA, TUPLES)?;
            transfer(t, mr, false, 520)?;
            let partial = Wr::write(mr.span().part(0, 512), t.far(0, 0));
            t.breaks(&[partial], bindings::IB_WC_LOC_PROT_ERR, Rule::PartialBlock)
        })
    }

    #[test]
    fn ib_core_moves_protected_data() -> Result {
        let memory = Memory::contiguous(3)?;
        with_integrity(|t, _| {
            let data = t.local.to_vec()?;
            let (wire, tuples) = protect(&data[..DATA])?;
            t.remote.write(0, &wire)?;
            ensure!(!transfer_with_ib_core(
                t,
                &memory,
                true,
                DataDirection::FromDevice
            )?);
            let bytes = memory.to_vec()?;
            ensure!(bytes[..DATA] == data[..DATA] && bytes[METADATA..][..TUPLES] == tuples[..]);

            t.remote.fill(3);
            ensure!(!transfer_with_ib_core(
                t,
                &memory,
                true,
                DataDirection::ToDevice
            )?);
            ensure!(t.remote.to_vec()?[..wire.len()] == wire[..]);
            memory.write(METADATA, &[!tuples[0]])?;
            ensure!(transfer_with_ib_core(
                t,
                &memory,
                true,
                DataDirection::ToDevice
            )?);
            Ok(())
        })
    }

    #[test]
    fn ib_core_leaves_out_tuples_that_only_the_wire_has() -> Result {
        let memory = Memory::contiguous(3)?;
        with_integrity(|t, _| {
            ensure_eq!(
                transfer_with_ib_core(t, &memory, false, DataDirection::ToDevice),
                Err(EIO)
            );
            ensure_eq!(t.device.last_violation(), Some(Rule::PartialBlock));
            Ok(())
        })
    }
}
