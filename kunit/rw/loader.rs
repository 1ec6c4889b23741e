// SPDX-License-Identifier: GPL-2.0

//! The MR loader, as another Rust module uses it.

use crate::bed::*;
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, Mapped, Provider};
use rdma_rw_rs::{
    mr_pool::{MappedList, MrPool},
    sys::bindings::{self, scatterlist},
    verbs::{MrShape, Qp},
};
use rdma_strict::{Dma, Profile};

const DEPTH: u32 = 2;

/// Entries with kernel addresses of `memory`, which is what mapping gives a software device.
fn mapped(memory: &Mapped<'_>, ranges: &[(usize, usize)]) -> Result<KVec<scatterlist>> {
    let mut list = KVec::new();
    for &(offset, len) in ranges {
        let entry = scatterlist {
            dma_address: memory.address() + offset as u64,
            length: len as u32,
            #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
            dma_length: len as u32,
            ..Default::default()
        };
        list.push(entry, GFP_KERNEL)?;
    }
    // ib_sg_to_pages looks at the entry after the last.
    list.push(scatterlist::default(), GFP_KERNEL)?;
    Ok(list)
}

fn with_pool(test: impl Fn(&Bed, MrPool<'_>) -> Result) -> Result {
    let strict = Provider::Strict(Profile::QEDR_ROCE, Dma::Virtual);
    on_each([Provider::Rxe, Provider::Siw, strict], with_mrs(0), |bed| {
        // SAFETY: The bed's QP outlives the test.
        let pool = MrPool::rdma(unsafe { Qp::from_raw(bed.pair.local.qp()) });
        pool.grow(1, MrShape::Pages { depth: DEPTH })?;
        test(bed, pool)
    })
}

#[kunit_tests(rdma_rw_loader)]
mod tests {
    use super::*;

    #[test]
    fn an_mr_ends_at_a_gap_or_where_it_is_full() -> Result {
        with_pool(|bed, pool| {
            let memory = bed.pair.remote(8 * PAGE)?;
            let mut list = mapped(
                &memory,
                &[(100, 5 * PAGE - 100), (6 * PAGE, 10), (7 * PAGE, 20)],
            )?;
            // SAFETY: The list has three entries, whose addresses a software device takes.
            let mut rest = unsafe { MappedList::from_raw(list.as_mut_ptr(), 3) };
            let expected = [
                (100, 2 * PAGE - 100),
                (2 * PAGE, 2 * PAGE),
                (4 * PAGE, PAGE + 10),
                (7 * PAGE, 20),
            ];
            let mut previous = None;
            for (done, (offset, len)) in expected.into_iter().enumerate() {
                ensure_eq!(rest.count_mrs(DEPTH), Ok(expected.len() - done));
                let mr = pool.get().ok_or(EAGAIN)?;
                // SAFETY: The MR was never registered.
                let loaded = unsafe { rest.load(&mr, DEPTH)? };
                ensure_eq!(
                    (loaded.address - memory.address(), loaded.len),
                    (offset as u64, len as u32)
                );
                ensure!(previous.replace(loaded.rkey) != Some(loaded.rkey));
            }
            ensure!(rest.is_empty());
            // SAFETY: The entry is valid.
            let first_len = unsafe { bindings::sg_dma_len(list.as_mut_ptr()) };
            ensure_eq!(
                (list[0].dma_address - memory.address(), first_len as usize),
                (100, 5 * PAGE - 100)
            );
            Ok(())
        })
    }

    #[test]
    fn a_refusal_leaves_the_cursor_where_it_was() -> Result {
        with_pool(|bed, pool| {
            let (memory, mr) = (bed.pair.remote(PAGE)?, pool.get().ok_or(EAGAIN)?);
            let mut list = mapped(&memory, &[(0, 10), (20, 0)])?;
            // SAFETY: The list has two entries, and the MR was never registered.
            unsafe {
                let mut rest = MappedList::from_raw(list.as_mut_ptr(), 2);
                ensure_eq!(rest.count_mrs(DEPTH), Err::<usize, _>(EINVAL));
                ensure_eq!(rest.load(&mr, 0).err(), Some(EINVAL));
                ensure_eq!(rest.load(&mr, DEPTH)?.len, 10);
                ensure_eq!(rest.load(&mr, DEPTH).err(), Some(EINVAL));
                let mut none = MappedList::from_raw(list.as_mut_ptr(), 0);
                ensure_eq!(none.load(&mr, DEPTH).err(), Some(EINVAL));
            }
            Ok(())
        })
    }
}
