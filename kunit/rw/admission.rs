// SPDX-License-Identifier: GPL-2.0

//! What a device's QPs share: its MRs, and the entries of its CQs.

use crate::{
    bed::*,
    context::*,
    growth::*,
    pool::{List, PLAIN},
};
use core::ptr;
use kernel::{error::from_err_ptr, prelude::*};
use rdma_fixture::{ensure, ensure_eq, zeroed, Api, Memory, Options, PORT};
use rdma_rw_rs::sys::bindings;
use rdma_strict::{Dma, Profile, Timing};

/// Of the keys of [`SMALL`], each bed takes this many for its two PDs.
const PD_KEYS: u64 = 2;

/// Every entry of the send queue gets a request.
fn fill_send_queue(bed: &Bed) -> Result {
    let mut write = empty_write(ptr::null_mut());
    write.wr.send_flags = 0;
    (0..bed.pair.local.granted().max_send_wr).try_for_each(|_| {
        // SAFETY: The request names no memory.
        unsafe { bed.pair.local.post_send(&write.wr) }.map_err(|(error, _)| error)
    })
}

#[kunit_tests(rdma_rw_admission)]
mod tests {
    use super::*;

    #[test]
    fn a_device_accepts_only_the_qps_that_it_can_serve() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<16>());
        let device = device(SMALL)?;
        let bed = || Bed::on(&device, SMALL, growing(16));
        let first = bed()?;
        ensure_eq!(mrs(&first)?, RESERVE);
        let beds = [first, bed()?, bed()?];
        ensure_eq!(bed().err(), Some(ENOMEM));
        // Even a user whom the library does not see can take nothing from them now.
        let others = List::new(&beds[0])?;
        others.init(Api::C, (64 - mrs(&beds[0])? - 3 * PD_KEYS) as c_int, PLAIN)?;
        let _all_at_once = [
            hold(&beds[0], &memory, &pieces)?,
            hold(&beds[1], &memory, &pieces)?,
            hold(&beds[2], &memory, &pieces)?,
        ];
        Ok(())
    }

    #[test]
    fn mrs_of_other_users_count() -> Result {
        let device = device(SMALL)?;
        let other = Bed::on(&device, SMALL, with_mrs(48))?;
        ensure_eq!(Bed::on(&device, SMALL, growing(16)).err(), Some(ENOMEM));
        ensure_eq!(mrs(&other)?, 48);
        drop(other);
        Bed::on(&device, SMALL, growing(16)).map(drop)
    }

    #[test]
    fn a_fixed_pool_takes_no_promised_mr() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<16>());
        on_strict(SMALL, Dma::Virtual, growing(16), |bed| {
            let (list, left) = (List::new(bed)?, (64 - 16 - PD_KEYS) as c_int);
            ensure_eq!(list.init(Api::RUST, left + 1, PLAIN), Err::<(), _>(ENOMEM));
            list.init(Api::RUST, left, PLAIN)?;
            hold(bed, &memory, &pieces).map(drop)
        })
    }

    #[test]
    fn growth_beyond_a_share_takes_no_promised_mr() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<48>());
        let device = device(SMALL)?;
        let greedy = Bed::on(&device, SMALL, growing(4))?;
        let promised = Bed::on(&device, SMALL, growing(48))?;
        ensure_eq!(hold(&greedy, &memory, &pieces[..13]).err(), Some(EAGAIN));
        let _both = (
            hold(&greedy, &memory, &pieces[..12])?,
            hold(&promised, &memory, &pieces)?,
        );
        Ok(())
    }

    #[test]
    fn a_new_qp_gets_the_free_mrs_that_were_not_promised() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<16>());
        let device = device(SMALL)?;
        let first = Bed::on(&device, SMALL, growing(10))?;
        let held = hold(&first, &memory, &pieces)?;
        ensure_eq!(Bed::on(&device, SMALL, growing(50)).err(), Some(ENOMEM));
        drop(held);
        ensure_eq!(Bed::on(&device, SMALL, growing(51)).err(), Some(ENOMEM));
        let _second = Bed::on(&device, SMALL, growing(50))?;
        ensure_eq!(mrs(&first)?, 10 + 50);
        Ok(())
    }

    #[test]
    fn a_connection_that_was_ended_makes_room_for_the_next() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<41>());
        let device = device(SMALL)?;
        let options = Options {
            owner: c"ib_srpt",
            ..growing(40)
        };
        let ended = Bed::on(&device, SMALL, options)?;
        ensure_eq!(Bed::on(&device, SMALL, options).err(), Some(ENOMEM));
        drop(hold(&ended, &memory, &pieces)?);
        Bed::on(&device, SMALL, options).map(drop)
    }

    #[test]
    fn a_share_that_no_device_has_is_refused_at_once() -> Result {
        let device = device(SMALL)?;
        for contexts in [65, 0x5555_5556] {
            ensure_eq!(
                Bed::on(&device, SMALL, growing(contexts)).err(),
                Some(ENOMEM)
            );
        }
        Ok(())
    }

    #[test]
    fn long_queues_that_flush_together_fit_their_pooled_cqs() -> Result {
        // What isert claims, and asks for.
        let options = Options {
            cq_size: Some(268),
            cq_is_pooled: true,
            owner: c"ib_isert",
            ..growing(128)
        };
        let device = device(Profile::QEDR_IWARP)?;
        let bed = || Bed::on(&device, Profile::QEDR_IWARP, options);
        let beds = [bed()?, bed()?];
        device.set_timing(Timing::Paused);
        device.hold_completions(true);
        for bed in &beds {
            ensure_eq!(
                bed.pair.local.granted().max_send_wr,
                options.max_send_wr + 3 * 1024
            );
            fill_send_queue(bed)?;
        }
        device.flush();
        device.hold_completions(false);
        // ib_core warns when the device goes, if entries are still claimed.
        ensure_eq!(device.last_violation(), None);
        Ok(())
    }

    #[test]
    fn qps_that_share_their_consumers_cq_keep_to_their_shares() -> Result {
        let (memory, pieces) = (Memory::scattered(1)?, gapped::<5>());
        on_strict(Profile::CXGB4, Dma::Virtual, growing(4), |bed| {
            let side = &bed.pair.local;
            // SAFETY: The QP is alive.
            let cq = unsafe { (*side.qp()).send_cq };
            let mut attr = bindings::ib_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                cap: bindings::ib_qp_cap {
                    max_send_wr: 1,
                    max_rdma_ctxs: 4,
                    ..*side.granted()
                },
                qp_type: bindings::IB_QPT_RC,
                port_num: PORT,
                ..zeroed()
            };
            let owner = c"second".as_char_ptr();
            // SAFETY: The PD and the CQ outlive the QP.
            let second = unsafe { (Api::RUST.create_qp)(side.pd(), &mut attr, owner) };
            let second = from_err_ptr(second)?;
            let beyond_its_share = hold(bed, &memory, &pieces).err();
            // SAFETY: It was just made, and has no requests.
            unsafe { (Api::RUST.destroy_qp)(second, ptr::null_mut()) };
            ensure_eq!(
                (attr.cap.max_send_wr, beyond_its_share),
                (1 + 3 * 4, Some(E2BIG))
            );
            ensure!(hold(bed, &memory, &pieces).is_ok());
            Ok(())
        })
    }
}
