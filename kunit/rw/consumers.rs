// SPDX-License-Identifier: GPL-2.0

//! What each of the kernel's consumers is told when a transfer cannot be made.

use crate::{bed::*, context::*, growth::gapped};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, Memory, Options};
use rdma_rw_rs::sys::bindings;
use rdma_strict::{Dma, Fault, Profile, Rule};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    BusyPool,
    NoMemory,
    TooManyMrs,
    TooManyMrsAfterImmediateData,
    BadWrite,
}

use Trouble::*;
const ALL: [Trouble; 5] = [
    BusyPool,
    NoMemory,
    TooManyMrs,
    TooManyMrsAfterImmediateData,
    BadWrite,
];

fn owned_by(owner: &'static CStr) -> Options {
    Options {
        owner,
        ..with_mrs(2)
    }
}

/// Has an init call meet `trouble`. Says whether it was refused, or else ended the connection.
fn is_refused(bed: &Bed, trouble: Trouble) -> Result<bool> {
    let (memory, pieces) = (Memory::scattered(1)?, gapped::<3>());
    let count = if matches!(trouble, BusyPool | NoMemory) {
        2
    } else {
        3
    };
    let direction = if trouble == BadWrite { WRITE } else { READ };
    let offset = usize::from(trouble == TooManyMrsAfterImmediateData);
    let mut transfer = bed.prepare(
        &memory,
        &pieces[..count],
        (Form::Sg, direction),
        (offset, None),
    )?;
    let _busy = (trouble == BusyPool).then(|| transfer.init()).transpose()?;
    let expected = match trouble {
        BusyPool => EAGAIN,
        NoMemory => {
            bed.device()?.fail_after(Fault::MrMapping, 0);
            ENOMEM
        }
        TooManyMrs | TooManyMrsAfterImmediateData => E2BIG,
        BadWrite => {
            transfer.call.count = 0;
            EINVAL
        }
    };

    let (context, wrs) = match transfer.init() {
        Ok(live) => live,
        Err(error) => {
            ensure_eq!(error, expected);
            // The connection still works.
            let mut write = empty_write(bed.done.cqe());
            return bed.run(Chain(&raw mut write.wr)).map(|()| true);
        }
    };
    ensure!(wrs >= 1 && context.nr_ops() != 0);
    // Neither the transfer nor the answer behind it may look like a success.
    let mut answer = empty_write(bed.done.cqe());
    for next in [core::ptr::null_mut(), &raw mut answer.wr] {
        context.post_linked(bed.done.cqe(), next)?;
        ensure_eq!(bed.done.wait()?.status, bindings::IB_WC_WR_FLUSH_ERR);
    }
    ensure_eq!(bed.device()?.counts().work_requests(), 0);
    Ok(false)
}

#[kunit_tests(rdma_rw_consumers)]
mod tests {
    use super::*;

    #[test]
    fn each_gets_only_the_errors_that_it_can_take() -> Result {
        let permanent = &ALL[2..];
        for (owner, refused) in [
            (c"nvmet_rdma", permanent),
            (c"smbdirect", permanent),
            (c"ib_isert", &[TooManyMrs]),
            (c"ib_srpt", &[]),
            (c"rpcrdma", &ALL),
            (c"mine", &ALL),
        ] {
            for trouble in ALL {
                on_strict(Profile::CXGB4, Dma::Virtual, owned_by(owner), |bed| {
                    let expected = refused.contains(&trouble);
                    ensure_eq!(
                        is_refused(bed, trouble)?,
                        expected,
                        "{owner:?}, {trouble:?}"
                    );
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    #[test]
    fn a_qp_that_cannot_be_stopped_sends_no_answer() -> Result {
        let strict = rdma_fixture::Provider::Strict(Profile::CXGB4, Dma::Virtual);
        let (bed, memory) = (
            Bed::new(strict, owned_by(c"ib_srpt"))?,
            Memory::scattered(1)?,
        );
        let (device, bvecs) = (bed.device()?, memory.bvecs(&gapped::<3>())?);
        device.fail_after(Fault::StateChange, 0);
        let (context, _) = bed.live(&bvecs, Call::whole(&bvecs, Form::Sg, READ))?;
        let mut answer = empty_write(bed.done.cqe());
        let posted = context.post_linked(bed.done.cqe(), &raw mut answer.wr);
        ensure_eq!(
            (posted, device.last_violation()),
            (Err(EINVAL), Some(Rule::SgeCount))
        );
        ensure_eq!((device.counts().work_requests(), bed.done.count()), (0, 0));
        Ok(())
    }
}
