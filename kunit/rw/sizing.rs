// SPDX-License-Identifier: GPL-2.0

//! The figures that size a QP, and the queue-pair side of the Rust API.

use crate::{bed::*, context::*};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, Api, Memory, Options, Provider, PORT};
use rdma_rw_rs::{rw::Provision, sys::bindings, verbs::Qp};
use rdma_strict::{Dma, Fault, Profile};

fn provision(bed: &Bed) -> Result<(&Qp, Provision<'_>)> {
    // SAFETY: The bed owns the QP.
    let qp = unsafe { Qp::from_raw(bed.pair.local.qp()) };
    Ok((qp, Provision::new(qp.device().port(PORT)?)))
}

fn factor(api: Api, bed: &Bed, port: u32, pages: u32) -> u32 {
    // SAFETY: The device exists, and only the library is given a port that it lacks.
    unsafe { (api.mr_factor)(bed.pair.local.device(), port, pages) }
}

fn send_wrs(api: Api, bed: &Bed, contexts: u32, flags: u32) -> u32 {
    // SAFETY: The device and its port exist.
    unsafe { (api.max_send_wr)(bed.pair.local.device(), PORT, contexts, flags) }
}

#[kunit_tests(rdma_rw_sizing)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_ib_cores() -> Result {
        let providers =
            Provider::all().filter(|p| !matches!(p, Provider::Strict(_, Dma::Direct | Dma::Iommu)));
        on_each(
            providers.filter(Provider::has_fast_registration),
            Options::default(),
            |bed| {
                for n in [0, 1, 31, 32, 33, 256, 257, 0x5555_5555, 0x5555_5556] {
                    ensure_eq!(
                        factor(Api::RUST, bed, PORT, n),
                        factor(Api::C, bed, PORT, n)
                    );
                    for flags in [0, bindings::IB_QP_CREATE_INTEGRITY_EN as u32] {
                        ensure_eq!(
                            send_wrs(Api::RUST, bed, n, flags),
                            send_wrs(Api::C, bed, n, flags)
                        );
                    }
                }
                Ok(())
            },
        )
    }

    #[test]
    fn no_figure_wraps_or_divides_by_zero() -> Result {
        on_strict(Profile::CXGB4, Dma::Virtual, Options::default(), |bed| {
            ensure_eq!(factor(Api::RUST, bed, PORT, u32::MAX), 1 << 27);
            ensure_eq!(factor(Api::RUST, bed, 9, 1), 0);
            let (_, provision) = provision(bed)?;
            ensure_eq!(provision.send_queue_size(2, 10), Ok(32));
            for (own, contexts) in [
                (0, 0x5555_5556),
                (u32::MAX, 1),
                (Profile::CXGB4.max_qp_wr, 1),
            ] {
                ensure_eq!(
                    provision.send_queue_size(own, contexts),
                    Err::<u32, _>(E2BIG)
                );
            }
            Ok(())
        })?;
        on_strict(
            Profile::NO_FAST_REG_IWARP,
            Dma::Virtual,
            Options::default(),
            |bed| {
                ensure_eq!(factor(Api::RUST, bed, PORT, 8), 0);
                let (qp, provision) = provision(bed)?;
                ensure_eq!(provision.create_mrs(qp, 1), Err::<(), _>(EOPNOTSUPP));
                Ok(())
            },
        )
    }

    #[test]
    fn a_qps_owner_creates_and_frees_its_mrs() -> Result {
        let memory = Memory::scattered(2)?;
        let bvecs = memory.bvecs(&pages::<2>())?;
        let providers = [
            Provider::Rxe,
            Provider::Siw,
            Provider::Strict(Profile::CXGB4, Dma::Direct),
        ];
        on_each(providers, with_mrs(0), |bed| {
            let (qp, provision) = provision(bed)?;
            ensure_eq!(provision.uses_mrs(), bed.requires_mr(READ));
            ensure!(provision.force_mr(true).uses_mrs());
            provision.create_mrs(qp, 1)?;
            let cost = bed.moves(&memory, &pages::<2>(), (Form::Sg, READ), 0)?;
            ensure_eq!(cost.mrs, u32::from(provision.uses_mrs()));
            Provision::destroy_mrs(qp);
            if provision.uses_mrs() {
                bed.refuses(&bvecs, Call::whole(&bvecs, Form::Sg, READ), E2BIG)?;
            }
            Ok(())
        })
    }

    #[test]
    fn both_pools_of_an_integrity_qp_grow_or_neither() -> Result {
        on_strict(Profile::MLX5, Dma::Virtual, with_integrity_mrs(0), |bed| {
            let ((qp, plain), device) = (provision(bed)?, bed.device()?);
            ensure_eq!(plain.create_mrs(qp, 2), Err::<(), _>(EINVAL));
            for passes in 0..4 {
                device.fail_after(Fault::Allocation, passes);
                ensure_eq!(
                    plain.integrity(true).create_mrs(qp, 2),
                    Err::<(), _>(ENOMEM)
                );
                ensure_eq!(device.counts().mrs, 0);
            }
            plain.integrity(true).create_mrs(qp, 2)?;
            ensure_eq!(device.counts().mrs, 4);
            Provision::destroy_mrs(qp);
            ensure_eq!(device.counts().mrs, 0);
            Ok(())
        })
    }
}
