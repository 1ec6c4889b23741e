// SPDX-License-Identifier: GPL-2.0

//! Access only to what is mapped, and only in its direction.

use kernel::{dma::DataDirection, prelude::*};
use rdma_fixture::{ensure, ensure_eq, Mapped, Options};
use rdma_rw_rs::sys::bindings::{self, IB_WC_LOC_PROT_ERR as LOCAL};
use rdma_strict::{Device, Dma, Rule};

use crate::{bed::*, wr::Wr};

fn with_real_dma(test: impl Fn(&Bed<'_>) -> Result) -> Result {
    for dma in [Dma::Direct, Dma::Iommu] {
        with_options(ROCE, dma, Options::default(), &test).inspect_err(|_| pr_err!("{dma:?}\n"))?;
    }
    Ok(())
}

#[kunit_tests(rdma_strict_dma)]
mod tests {
    use super::*;

    #[test]
    fn unmapped_memory_is_out_of_reach() -> Result {
        with_real_dma(|t| {
            let memory = Mapped::new(&t.pair.local, 64, DataDirection::ToDevice)?;
            let write = Wr::write(span(&memory, 64), t.far(0, 0));
            t.passes(&[write])?;
            drop(memory);
            t.breaks(&[write], LOCAL, Rule::Unmapped)
        })
    }

    #[test]
    fn a_mapping_has_a_direction() -> Result {
        let ways = [
            (DataDirection::ToDevice, 0, 1),
            (DataDirection::FromDevice, 1, 0),
        ];
        ways.into_iter()
            .try_for_each(|(direction, allowed, denied)| {
                with_real_dma(|t| {
                    let memory = Mapped::new(&t.pair.local, 64, direction)?;
                    let wrs =
                        [Wr::write, Wr::read].map(|make| make(span(&memory, 64), t.far(0, 0)));
                    t.passes(&[wrs[allowed]])?;
                    ensure!(memory.to_vec()?[..64] == t.remote.to_vec()?[..64]);
                    t.breaks(&[wrs[denied]], LOCAL, Rule::Direction)
                })
            })
    }

    #[test]
    fn a_direct_mapping_ends_at_its_last_byte() -> Result {
        with(ROCE, |t| {
            let memory = Mapped::new(&t.pair.local, 100, DataDirection::ToDevice)?;
            t.passes(&[Wr::write(span(&memory, 100), t.far(0, 0))])?;
            t.breaks(
                &[Wr::write(span(&memory, 101), t.far(0, 0))],
                LOCAL,
                Rule::Unmapped,
            )
        })
    }

    #[test]
    fn maps_and_unmaps_are_counted() -> Result {
        with_real_dma(|t| {
            let counts = || (t.device.counts().mappings, t.device.counts().maps);
            let memory = Mapped::new(&t.pair.local, 64, DataDirection::ToDevice)?;
            ensure_eq!(counts(), (3, 3));
            drop(memory);
            ensure_eq!((counts(), t.device.counts().stray_unmaps), ((2, 3), 0));
            Ok(())
        })
    }

    #[test]
    fn a_function_serves_one_device() -> Result {
        let create = || Device::new(&ROCE, Dma::Iommu);
        let (first, _second) = (create()?, create()?);
        ensure_eq!(create().err(), Some(ENODEV));
        drop(first);
        create().map(drop)
    }

    #[test]
    fn an_unmap_of_nothing_is_counted() -> Result {
        with_options(ROCE, Dma::Iommu, Options::default(), &|t| {
            let address = Mapped::new(&t.pair.local, 64, DataDirection::ToDevice)?.address();
            // SAFETY: The device is alive and has a domain, in which that page is now unused.
            unsafe {
                let domain = bindings::iommu_get_domain_for_dev((*t.device.as_raw()).dma_device);
                bindings::iommu_unmap(domain, address as usize, 4096);
            }
            ensure_eq!(
                (t.device.counts().stray_unmaps, t.device.counts().mappings),
                (1, 2)
            );
            Ok(())
        })
    }
}
