// SPDX-License-Identifier: GPL-2.0

//! Input that must be refused, quietly and with nothing held.

use crate::{bed::*, context::*};
use kernel::{dma::DataDirection, prelude::*};
use rdma_fixture::{ensure_eq, piece, Memory, Options, Provider};
use rdma_rw_rs::{
    rw::{MAX_BYTES, MAX_ENTRIES},
    sys::bindings::bio_vec,
};
use rdma_strict::{Dma, Profile};

/// Each of `spoil`'s changes to a right call must be refused with `error`.
fn all_refused(forms: &[Form], error: Error, spoil: &[fn(&mut Call)]) -> Result {
    let memory = Memory::scattered(6)?;
    on_each(representative(), Options::default(), |bed| {
        for count in [1, 6] {
            let bvecs = memory.bvecs(&pages::<6>()[..count])?;
            for (&form, direction) in forms.iter().flat_map(|form| [(form, READ), (form, WRITE)]) {
                for spoil in spoil {
                    let mut call = Call::whole(&bvecs, form, direction);
                    spoil(&mut call);
                    bed.refuses(&bvecs, call, error)?;
                }
            }
        }
        Ok(())
    })
}

#[kunit_tests(rdma_rw_refusals)]
mod tests {
    use super::*;

    #[test]
    fn wrong_arguments() -> Result {
        let spoil: [fn(&mut Call); 6] = [
            |call| call.direction = DataDirection::Bidirectional,
            |call| call.direction = DataDirection::None,
            |call| call.count = 0,
            |call| call.port = 0,
            |call| call.port = 2,
            |call| call.offset = u32::MAX,
        ];
        all_refused(&FORMS, EINVAL, &spoil)
    }

    #[test]
    fn a_scatterlist_that_ends_too_soon() -> Result {
        let spoil: [fn(&mut Call); 3] = [
            |call| call.offset = call.size,
            |call| call.offset = call.size + 1,
            |call| call.count += 1,
        ];
        all_refused(&[Form::Sg, Form::ChainedSg], EINVAL, &spoil)
    }

    #[test]
    fn an_iterator_that_leaves_its_array() -> Result {
        let spoil: [fn(&mut Call); 7] = [
            |call| call.size = 0,
            |call| call.size += 1,
            |call| call.size *= 2,
            |call| call.offset = 1,
            |call| (call.offset, call.size) = (PAGE as u32 + 1, 1),
            |call| (call.index, call.size) = (call.count, 1),
            |call| call.index = u32::MAX,
        ];
        all_refused(&[Form::Bvec], EINVAL, &spoil)
    }

    #[test]
    fn too_many_entries_or_a_remote_range_that_wraps() -> Result {
        let spoil: [fn(&mut Call); 4] = [
            |call| call.count = MAX_ENTRIES + 1,
            |call| call.count = u32::MAX,
            |call| call.remote_addr = u64::MAX,
            |call| call.remote_addr = u64::MAX - u64::from(call.size) + 1,
        ];
        all_refused(&FORMS, EMSGSIZE, &spoil)
    }

    #[test]
    fn a_remote_range_may_end_at_the_top() -> Result {
        let memory = Memory::scattered(6)?;
        let bvecs = memory.bvecs(&pages::<6>())?;
        on_each([Provider::Rxe, Provider::Siw], with_sges(2), |bed| {
            FORMS.into_iter().try_for_each(|form| {
                let mut call = Call::whole(&bvecs, form, WRITE);
                call.remote_addr = u64::MAX - u64::from(call.size);
                let (context, _) = bed.live(&bvecs, call)?;
                let chain = context.wrs(bed.done.cqe(), core::ptr::null_mut());
                let last = chain.iter().last().ok_or(ENOENT)?;
                let before_last = if forced() { 0 } else { 4 * PAGE as u64 };
                ensure_eq!(last.remote_addr, call.remote_addr + before_last);
                Ok(())
            })
        })
    }

    #[test]
    fn lists_past_the_size_limit() -> Result {
        // The lengths are lies, which is safe only because nothing may be mapped or moved.
        let memory = Memory::scattered(1)?;
        let of = |bv_len| {
            Ok::<_, Error>(bio_vec {
                bv_len,
                ..memory.bvec(piece(0, 0, 1))?
            })
        };
        let lists = [
            &[of(MAX_BYTES + 1)?][..],
            &[of(u32::MAX)?; 2],
            &[of(1 << 30)?; 5],
            &[of(1 << 29)?; 8],
        ];
        on_each(representative(), Options::default(), |bed| {
            for bvecs in lists {
                for (form, direction) in every_way() {
                    bed.refuses(bvecs, Call::whole(bvecs, form, direction), EMSGSIZE)?;
                }
            }
            Ok(())
        })
    }

    #[test]
    fn a_list_of_empty_entries() -> Result {
        let memory = Memory::scattered(1)?;
        let bvecs = memory.bvecs(&[piece(0, 0, 0); 2])?;
        on_each(representative(), Options::default(), |bed| {
            FORMS
                .into_iter()
                .try_for_each(|form| bed.refuses(&bvecs, Call::whole(&bvecs, form, READ), EINVAL))
        })
    }

    #[test]
    fn a_qp_without_sges() -> Result {
        let memory = Memory::scattered(2)?;
        let refuses = |bed: &Bed, direction| {
            for (count, form) in [1, 2]
                .into_iter()
                .flat_map(|count| FORMS.map(|form| (count, form)))
            {
                let bvecs = memory.bvecs(&pages::<2>()[..count])?;
                bed.refuses(&bvecs, Call::whole(&bvecs, form, direction), EINVAL)?;
            }
            Ok(())
        };
        on_strict(Profile::QEDR_ROCE, Dma::Virtual, with_sges(0), |bed| {
            refuses(bed, READ).and(refuses(bed, WRITE))
        })?;
        let profile = Profile {
            max_sge_rd: 0,
            ..Profile::QEDR_ROCE
        };
        on_strict(profile, Dma::Virtual, Options::default(), |bed| {
            refuses(bed, READ)?;
            bed.moves(&memory, &pages::<2>(), (Form::Sg, WRITE), 0)
                .map(drop)
        })
    }
}
