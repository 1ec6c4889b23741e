// SPDX-License-Identifier: GPL-2.0

//! Pools that are short of MRs.

use crate::{bed::*, context::*};
use kernel::prelude::*;
use rdma_fixture::{ensure_eq, piece, Memory, Options};
use rdma_strict::{Dma, Profile};

#[kunit_tests(rdma_rw_shortages)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_pool_means_later() -> Result {
        let memory = Memory::scattered(4)?;
        let [a, b, c, d] = pages::<4>().map(|piece| memory.bvec(piece));
        let (a, b, gapped) = (
            [a?],
            [b?],
            [c?, d?].map(|bvec| rdma_rw_rs::sys::bindings::bio_vec {
                bv_len: 512,
                ..bvec
            }),
        );
        let providers = representative().filter(|provider| provider.is_iwarp() || forced());
        on_each(providers, with_mrs(2), |bed| {
            for form in FORMS {
                let first = bed.live(&a, Call::whole(&a, form, READ))?;
                // It gets one of the two that it needs, and must give that back.
                bed.refuses(&gapped, Call::whole(&gapped, form, READ), EAGAIN)?;
                let second = bed.live(&b, Call::whole(&b, form, READ))?;
                bed.refuses(&gapped[..1], Call::whole(&gapped[..1], form, READ), EAGAIN)?;
                drop((first, second));
                bed.live(&gapped, Call::whole(&gapped, form, READ))?;
            }
            Ok(())
        })
    }

    #[test]
    fn a_pool_that_is_too_small_means_never() -> Result {
        let memory = Memory::scattered(4)?;
        let bvecs = memory.bvecs(&[0, 1, 2, 3].map(|page| piece(page, 0, 512)))?;
        let (one, three) = bvecs.split_at(1);
        for size in [0, 2] {
            let providers = representative().filter(|provider| provider.is_iwarp() || forced());
            on_each(providers, with_mrs(size), |bed| {
                bed.refuses(three, Call::whole(three, Form::Sg, READ), E2BIG)?;
                let _busy = bed.live(one, Call::whole(one, Form::Sg, READ));
                bed.refuses(three, Call::whole(three, Form::Bvec, READ), E2BIG)
            })?;
        }
        Ok(())
    }

    #[test]
    fn an_optional_mr_gives_way_to_sges() -> Result {
        let memory = Memory::scattered(8)?;
        let (bvecs, pieces) = (memory.bvecs(&pages::<8>())?, pages::<8>());
        let gapped = [4, 5, 6, 7].map(|page| piece(page, 0, 512));
        let options = Options {
            max_send_sge: Some(3),
            ..with_mrs(1)
        };
        on_strict(Profile::MLX5, Dma::Direct, options, |bed| {
            let held = bed.live(&bvecs[..4], Call::whole(&bvecs[..4], Form::Sg, READ))?;
            ensure_eq!(bed.mrs_used(), 1);
            let second = bed.prepare(&memory, &pieces[4..], (Form::Sg, READ), (0, None))?;
            if forced() {
                return bed.refuses(&second.bvecs, second.call, EAGAIN);
            }
            ensure_eq!(second.init()?.1, 2);
            ensure_eq!(
                second.run()?,
                Cost {
                    transfers: 2,
                    sges: 4,
                    mrs: 0
                }
            );
            drop(held);
            ensure_eq!(bed.moves(&memory, &gapped, (Form::Sg, READ), 0)?.mrs, 0);
            Ok(())
        })
    }
}
