// SPDX-License-Identifier: GPL-2.0

//! Fast registration and the three kinds of invalidation.

use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, piece};
use rdma_rw_rs::sys::bindings::{
    self, IB_WC_LOC_PROT_ERR as LOCAL, IB_WC_MW_BIND_ERR as BIND, IB_WC_REM_ACCESS_ERR as REMOTE,
};
use rdma_strict::{Profile, Rule, Timing};

use crate::{bed::*, mr::Mr, wr::Wr};

/// Gives a mapped MR, once an equal one has been registered with success.
fn with_mr(profile: Profile, test: impl Fn(&Bed<'_>, &Mr<'_>) -> Result) -> Result {
    with(profile, |t| {
        let mr = || Mr::over(&t.pair.local, t.near(100, 4000));
        t.passes(&[Wr::register(&mr()?, WRITABLE)])?;
        test(t, &mr()?)
    })
}

#[kunit_tests(rdma_strict_registration)]
mod tests {
    use super::*;

    #[test]
    fn access_follows_the_page_list() -> Result {
        with(ROCE, |t| {
            let mr = Mr::new(&t.pair.local, 3)?;
            ensure_eq!(
                mr.map(&[t.near(8192, 4096), t.near(0, 4096), t.near(4096, 7)], 96)?,
                3
            );
            // A consumer may choose the upper bits of the address.
            mr.set(mr.span().part(0x1234 << 32, mr.span().length));
            t.passes(&[Wr::register(&mr, 0), Wr::write(mr.span(), t.far(0, 0))])?;
            let sent = t.local.gather(&[piece(2, 96, 4000), piece(0, 0, 4103)])?;
            ensure!(t.remote.to_vec()?[..8103] == sent[..]);
            Ok(())
        })
    }

    #[test]
    fn mapping_stops_at_the_depth_and_at_a_gap() -> Result {
        with(Profile::CXGB4, |t| {
            ensure_eq!(Mr::new(&t.pair.local, 33).err(), Some(EINVAL));
            Mr::new(&t.pair.local, 32)?;
            let mr = Mr::new(&t.pair.local, 2)?;
            let pages = [0, 4096, 8192].map(|offset| t.near(offset, 4096));
            ensure_eq!((mr.map(&pages, 0)?, mr.span().length), (2, 8192));
            ensure_eq!(
                (
                    mr.map(&[t.near(0, 9), t.near(4096, 9)], 0)?,
                    mr.span().length
                ),
                (1, 9)
            );
            Ok(())
        })
    }

    #[test]
    fn only_some_profiles_have_gaps() -> Result {
        let gaps = bindings::IB_MR_TYPE_SG_GAPS;
        with(ROCE, |t| {
            ensure_eq!(Mr::of_type(&t.pair.local, gaps, 2).err(), Some(EINVAL));
            Ok(())
        })?;
        with(Profile::MLX5, |t| {
            let mr = Mr::of_type(&t.pair.local, gaps, 2)?;
            ensure_eq!(
                mr.map(&[t.near(5000, 30), t.near(7, 50), t.near(99, 1)], 10)?,
                2
            );
            t.passes(&[Wr::register(&mr, 0), Wr::write(mr.span(), t.far(0, 0))])?;
            ensure!(t.agree(5010, 0, 20)? && t.agree(7, 20, 50)?);
            ensure_eq!(t.device.counts().bytes, 70);
            Ok(())
        })
    }

    #[test]
    fn a_registration_takes_effect_when_it_executes() -> Result {
        with_mr(ROCE, |t, mr| {
            t.passes(&[Wr::register(mr, 0)])?;
            let old = mr.span();
            mr.map(&[t.near(8192, 64)], 0)?;
            mr.set(mr.span().keyed(old.key + 1));
            t.device.set_timing(Timing::Paused);
            let posted = t.post(&[
                Wr::write(old.part(0, 64), t.far(0, 0)),
                Wr::invalidate(old.key),
                Wr::register(mr, 0),
                Wr::write(mr.span(), t.far(64, 0)).signalled(),
            ]);
            t.device.set_timing(Timing::Deferred);
            ensure_eq!(posted?.wait()?, bindings::IB_WC_SUCCESS);
            ensure!(t.agree(100, 0, 64)? && t.agree(8192, 64, 64)?);
            Ok(())
        })
    }

    #[test]
    fn a_valid_mr_cannot_be_registered() -> Result {
        with_mr(ROCE, |t, mr| {
            let register = Wr::register(mr, 0);
            t.passes(&[register, Wr::invalidate(mr.key()), register])?;
            t.breaks(&[register], BIND, Rule::RegisterValid)
        })
    }

    #[test]
    fn a_registration_names_its_own_key() -> Result {
        with_mr(ROCE, |t, mr| {
            mr.set(mr.span().keyed(mr.key() + 0x100));
            t.breaks(&[Wr::register(mr, 0)], BIND, Rule::RegisterKey)
        })
    }

    #[test]
    fn a_registration_needs_pages() -> Result {
        with_mr(ROCE, |t, _| {
            let unmapped = Mr::new(&t.pair.local, 1)?;
            t.breaks(&[Wr::register(&unmapped, 0)], BIND, Rule::RegisterEmpty)
        })
    }

    #[test]
    fn a_registration_fits_its_pages() -> Result {
        with_mr(ROCE, |t, mr| {
            mr.set(mr.span().part(0, 8092));
            t.passes(&[Wr::register(mr, 0), Wr::invalidate(mr.key())])?;
            mr.set(mr.span().part(0, 8093));
            t.breaks(&[Wr::register(mr, 0)], BIND, Rule::RegisterLength)
        })
    }

    #[test]
    fn remote_write_needs_local_write() -> Result {
        with_mr(ROCE, |t, mr| {
            t.breaks(
                &[Wr::register(mr, WRITABLE & !LOCAL_WRITE)],
                BIND,
                Rule::RegisterAccess,
            )
        })
    }

    #[test]
    fn registration_and_invalidation_stay_in_their_domain() -> Result {
        for registers in [true, false] {
            with_mr(ROCE, |t, _| {
                let theirs = Mr::over(&t.pair.peer, t.far(0, 8))?;
                let wr = match registers {
                    true => Wr::register(&theirs, 0),
                    false => Wr::invalidate(theirs.key()),
                };
                t.breaks(&[wr], BIND, Rule::Domain)
            })?;
        }
        Ok(())
    }

    #[test]
    fn local_invalidation_checks_the_whole_key() -> Result {
        with_mr(ROCE, |t, mr| {
            let first = Wr::invalidate(mr.key());
            mr.set(mr.span().keyed(mr.key() + 1));
            t.passes(&[first, Wr::register(mr, REMOTE_READ)])?;
            let exposed = t.device.counts().exposed_mrs;
            t.passes(&[Wr::invalidate(mr.key()); 2])?;
            ensure_eq!((exposed, t.device.counts().valid_mrs), (1, 0));
            t.breaks(&[first], BIND, Rule::KeyByte)
        })
    }

    #[test]
    fn the_dma_key_cannot_be_invalidated() -> Result {
        with(ROCE, |t| {
            t.breaks(&[Wr::invalidate(t.near(0, 0).key)], BIND, Rule::MrType)
        })
    }

    #[test]
    fn remote_invalidation_checks_the_whole_key() -> Result {
        with(IWARP, |t| {
            let mr = Mr::over(&t.pair.peer, t.far(0, 8))?;
            t.peer_passes(&[Wr::register(&mr, WRITABLE)])?;
            let received = t.receive(t.far(64, 8))?;
            t.passes(&[Wr::send_and_invalidate(t.near(0, 8), mr.key())])?;
            ensure_eq!(received.wait()?.invalidated, Some(mr.key()));
            ensure_eq!(t.device.counts().valid_mrs, 0);

            t.peer_passes(&[Wr::register(&mr, WRITABLE)])?;
            let received = t.receive(t.far(64, 8))?;
            let wrong = Wr::send_and_invalidate(t.near(0, 8), mr.key() + 1);
            t.breaks(&[wrong], REMOTE, Rule::KeyByte)?;
            ensure_eq!(
                (received.wait()?.status, t.device.counts().valid_mrs),
                (LOCAL, 1)
            );
            Ok(())
        })
    }

    #[test]
    fn read_with_inv_checks_the_whole_key() -> Result {
        let checking = Profile {
            checks_invalidate_rkey: true,
            ..IWARP
        };
        for (in_sge, in_wr, rule) in [(0, 1, Rule::ReadInvalidateKey), (1, 1, Rule::KeyByte)] {
            with_mr(checking, |t, mr| {
                let (register, key) = (Wr::register(mr, WRITABLE), mr.key());
                let read = |sge, wr| Wr::read_and_invalidate(mr.span().keyed(sge), t.far(0, 0), wr);
                t.passes(&[register, read(key, key)])?;
                ensure!(t.agree(100, 0, 4000)?);
                ensure_eq!(t.device.counts().valid_mrs, 0);
                t.breaks(&[register, read(key + in_sge, key + in_wr)], LOCAL, rule)
            })?;
        }
        Ok(())
    }

    #[test]
    fn iwarp_invalidation_waits_for_the_read() -> Result {
        with_mr(IWARP, |t, mr| {
            let (register, invalidate) = (Wr::register(mr, WRITABLE), Wr::invalidate(mr.key()));
            let read = Wr::read(mr.span(), t.far(0, 0));
            t.passes(&[
                register,
                read,
                invalidate.with_flags(bindings::IB_SEND_FENCE),
            ])?;
            t.passes(&[register, read])?;
            t.passes(&[invalidate])?;
            t.breaks(
                &[register, read, invalidate],
                BIND,
                Rule::UnfencedInvalidate,
            )
        })
    }

    #[test]
    fn some_profiles_have_no_fast_registration() -> Result {
        with(Profile::NO_FAST_REG, |t| {
            ensure_eq!(Mr::new(&t.pair.local, 1).err(), Some(EOPNOTSUPP));
            t.refuses(Wr::invalidate(1), EINVAL, Rule::Opcode)?;
            t.refuses(
                Wr::send_and_invalidate(t.near(0, 1), 1),
                EINVAL,
                Rule::Opcode,
            )?;
            t.passes(&[t.write()])
        })
    }
}
