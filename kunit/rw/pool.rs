// SPDX-License-Identifier: GPL-2.0

//! The MR pool, alone and beside ib_core's functions.

use crate::bed::*;
use core::ptr;
use kernel::{error::to_result, prelude::*, types::Opaque};
use rdma_fixture::{ensure, ensure_eq, Api, Provider};
use rdma_rw_rs::{
    mr_pool::MrPool,
    sys::bindings::{self, ib_mr, ib_mr_type, list_head},
    verbs::{MrShape, Qp},
};
use rdma_strict::{Dma, Fault, Profile};

pub(crate) const PLAIN: ib_mr_type = bindings::IB_MR_TYPE_MEM_REG;

/// A consumer's own list. Dropping it frees the MRs that are on it.
pub(crate) struct List<'a> {
    bed: &'a Bed,
    head: Pin<KBox<Opaque<list_head>>>,
}

impl<'a> List<'a> {
    pub(crate) fn new(bed: &'a Bed) -> Result<Self> {
        // SAFETY: The slot is the list's final place.
        let head = Opaque::ffi_init(|slot| unsafe { bindings::INIT_LIST_HEAD(slot) });
        Ok(Self {
            bed,
            head: KBox::pin_init(head, GFP_KERNEL)?,
        })
    }

    pub(crate) fn init(&self, api: Api, count: c_int, kind: ib_mr_type) -> Result {
        // SAFETY: The list is this QP's.
        to_result(unsafe {
            (api.pool_init)(self.bed.pair.local.qp(), self.head.get(), count, kind, 4, 4)
        })
    }

    fn get(&self, api: Api) -> *mut ib_mr {
        // SAFETY: The list is this QP's.
        unsafe { (api.pool_get)(self.bed.pair.local.qp(), self.head.get()) }
    }

    fn put(&self, api: Api, mr: *mut ib_mr) {
        // SAFETY: The list is this QP's, and the tests put back only what they got.
        unsafe { (api.pool_put)(self.bed.pair.local.qp(), self.head.get(), mr) }
    }

    pub(crate) fn destroy(&self, api: Api) {
        // SAFETY: The list is this QP's.
        unsafe { (api.pool_destroy)(self.bed.pair.local.qp(), self.head.get()) }
    }

    /// Takes all `N` MRs that the list must have, and puts them back.
    pub(crate) fn has<const N: usize>(&self, get: Api, put: Api) -> Result {
        let mrs = [(); N].map(|()| self.get(get));
        let (extra, used) = (self.get(get), self.bed.mrs_used());
        for mr in Iterator::chain(mrs.into_iter(), [extra]).filter(|mr| !mr.is_null()) {
            self.put(put, mr);
        }
        ensure!(!mrs.contains(&ptr::null_mut()) && extra.is_null());
        ensure_eq!((used as usize, self.bed.mrs_used()), (N, 0));
        Ok(())
    }
}

impl Drop for List<'_> {
    fn drop(&mut self) {
        self.destroy(Api::RUST);
    }
}

fn everywhere(test: impl Fn(&Bed, &List<'_>) -> Result) -> Result {
    let providers = [
        Provider::Rxe,
        Provider::Siw,
        Provider::Strict(Profile::MLX5, Dma::Virtual),
    ];
    on_each(providers, with_mrs(0), |bed| test(bed, &List::new(bed)?))
}

fn on_mlx5(test: impl Fn(&Bed, &List<'_>) -> Result) -> Result {
    on_strict(Profile::MLX5, Dma::Virtual, with_mrs(0), |bed| {
        test(bed, &List::new(bed)?)
    })
}

#[kunit_tests(rdma_rw_pool)]
mod tests {
    use super::*;

    #[test]
    fn it_runs_out_and_fills_again() -> Result {
        everywhere(|_, list| {
            // Destroying an empty pool does nothing.
            list.destroy(Api::RUST);
            list.destroy(Api::RUST);
            list.has::<0>(Api::RUST, Api::RUST)?;
            list.init(Api::RUST, 3, PLAIN)?;
            list.has::<3>(Api::RUST, Api::RUST)?;
            list.has::<3>(Api::RUST, Api::RUST)
        })
    }

    #[test]
    fn it_hands_its_mrs_out_in_turn() -> Result {
        everywhere(|_, list| {
            list.init(Api::RUST, 8, PLAIN)?;
            let seen = [(); 16].map(|()| {
                let mr = list.get(Api::RUST);
                list.put(Api::RUST, mr);
                mr
            });
            ensure!((1..8).all(|index| !seen[..index].contains(&seen[index])));
            ensure!(seen[..8] == seen[8..]);
            Ok(())
        })
    }

    #[test]
    fn it_shares_a_list_with_ib_core() -> Result {
        everywhere(|_, list| {
            list.init(Api::C, 2, PLAIN)?;
            list.init(Api::RUST, 2, PLAIN)?;
            list.has::<4>(Api::C, Api::RUST)?;
            list.has::<4>(Api::RUST, Api::C)?;
            list.destroy(Api::C);
            list.has::<0>(Api::RUST, Api::RUST)
        })
    }

    #[test]
    fn failed_growth_undoes_only_itself() -> Result {
        on_mlx5(|bed, list| {
            list.init(Api::RUST, 3, PLAIN)?;
            for passes in 0..8 {
                bed.device()?.fail_after(Fault::Allocation, passes);
                ensure_eq!(list.init(Api::RUST, 8, PLAIN), Err::<(), _>(ENOMEM));
                ensure_eq!(bed.device()?.counts().mrs, 3);
            }
            list.has::<3>(Api::RUST, Api::RUST)?;
            list.destroy(Api::RUST);
            ensure_eq!(bed.device()?.counts().mrs, 0);
            Ok(())
        })
    }

    #[test]
    fn it_makes_each_type_of_mr() -> Result {
        on_mlx5(|_, list| {
            for kind in [
                PLAIN,
                bindings::IB_MR_TYPE_SG_GAPS,
                bindings::IB_MR_TYPE_INTEGRITY,
            ] {
                list.init(Api::RUST, 1, kind)?;
                let mr = list.get(Api::RUST);
                // SAFETY: The MR is ours. Others change its count, so this forms no reference.
                let made = (!mr.is_null()).then(|| unsafe { (*mr).type_ });
                list.put(Api::RUST, mr);
                list.destroy(Api::RUST);
                ensure_eq!(made, Some(kind));
            }
            ensure_eq!(
                list.init(Api::RUST, 1, bindings::IB_MR_TYPE_DMA),
                Err::<(), _>(EINVAL)
            );
            ensure_eq!(list.init(Api::RUST, -1, PLAIN), Err::<(), _>(EINVAL));
            Ok(())
        })
    }

    #[test]
    fn a_lease_returns_its_mr() -> Result {
        everywhere(|bed, _| {
            // SAFETY: The bed outlives the pool.
            let pool = MrPool::rdma(unsafe { Qp::from_raw(bed.pair.local.qp()) });
            pool.grow(1, MrShape::Pages { depth: 4 })?;
            let lease = pool.get().ok_or(EAGAIN)?;
            ensure!(pool.get().is_none());
            drop(lease);
            ensure!(pool.get().is_some());
            // ib_core frees the MR with the QP.
            Ok(())
        })
    }
}
