// SPDX-License-Identifier: GPL-2.0

//! The key table, and the checks on every access.

use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::sys::bindings::{IB_WC_LOC_PROT_ERR as LOCAL, IB_WC_REM_ACCESS_ERR as REMOTE};
use rdma_strict::{Profile, Rule, Timing};

use crate::{bed::*, mr::Mr, wr::Wr};

/// Registers 100 bytes on the peer's side, from its offset 50.
fn expose<'a>(bed: &Bed<'a>, access: u32) -> Result<Mr<'a>> {
    let mr = Mr::over(&bed.pair.peer, bed.far(50, 100))?;
    bed.peer_passes(&[Wr::register(&mr, access)])?;
    Ok(mr)
}

/// Room for the keys of the two PDs, and one more.
const ONE_SLOT: Profile = Profile { max_mr: 3, ..ROCE };

#[kunit_tests(rdma_strict_keys)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_is_an_error() -> Result {
        with(ONE_SLOT, |t| {
            let only = Mr::new(&t.pair.local, 1)?;
            ensure_eq!(Mr::new(&t.pair.local, 1).err(), Some(ENOMEM));
            drop(only);
            Mr::new(&t.pair.local, 1).map(drop)
        })
    }

    #[test]
    fn a_slot_never_repeats_a_key() -> Result {
        with(ONE_SLOT, |t| {
            let (mut last, mut count) = (0, 0);
            while let Ok(mr) = Mr::new(&t.pair.local, 1) {
                ensure!(mr.key() > last);
                (last, count) = (mr.key(), count + 1);
            }
            ensure_eq!(count, 1023);
            Ok(())
        })
    }

    #[test]
    fn a_freed_key_stays_dead() -> Result {
        with(ONE_SLOT, |t| {
            let old = expose(t, WRITABLE)?.span();
            let new = expose(t, WRITABLE)?;
            t.passes(&[Wr::write(t.near(0, 8), new.span())])?;
            t.breaks(&[Wr::write(t.near(0, 8), old)], REMOTE, Rule::UnknownKey)
        })
    }

    #[test]
    fn zero_is_no_key() -> Result {
        with(ROCE, |t| {
            let keyless = t.near(0, 8).keyed(0);
            // Nothing is looked up for an empty transfer.
            t.passes(&[Wr::write(keyless.part(0, 0), keyless)])?;
            t.breaks(&[Wr::write(keyless, t.far(0, 0))], LOCAL, Rule::UnknownKey)
        })
    }

    #[test]
    fn the_key_byte_must_match() -> Result {
        with(ROCE, |t| {
            let mr = expose(t, WRITABLE)?;
            t.passes(&[Wr::write(t.near(0, 8), mr.span())])?;
            let wrong = mr.span().keyed(mr.key() ^ 1);
            t.breaks(&[Wr::write(t.near(0, 8), wrong)], REMOTE, Rule::KeyByte)
        })
    }

    #[test]
    fn a_free_mr_gives_no_access() -> Result {
        with(ROCE, |t| {
            let mr = expose(t, WRITABLE)?;
            t.passes(&[Wr::write(t.near(0, 8), mr.span())])?;
            t.peer_passes(&[Wr::invalidate(mr.key())])?;
            t.breaks(&[Wr::write(t.near(0, 8), mr.span())], REMOTE, Rule::MrFree)
        })
    }

    #[test]
    fn keys_belong_to_one_domain() -> Result {
        with(ROCE, |t| {
            t.passes(&[t.write()])?;
            t.breaks(&[Wr::write(t.far(0, 8), t.far(8, 0))], LOCAL, Rule::Domain)
        })?;
        with(ROCE, |t| {
            let ours = Mr::over(&t.pair.local, t.near(0, 8))?;
            t.passes(&[Wr::register(&ours, WRITABLE)])?;
            t.breaks(
                &[Wr::write(t.near(8, 8), ours.span())],
                REMOTE,
                Rule::Domain,
            )
        })
    }

    #[test]
    fn remote_rights_are_separate() -> Result {
        for (access, allowed, denied) in [(REMOTE_READ, 0, 1), (WRITABLE, 1, 0)] {
            with(ROCE, |t| {
                let mr = expose(t, access)?;
                let wrs = [Wr::read, Wr::write].map(|make| make(t.near(0, 100), mr.span()));
                t.passes(&[wrs[allowed]])?;
                ensure!(t.agree(0, 50, 100)?);
                t.breaks(&[wrs[denied]], REMOTE, Rule::Access)
            })?;
        }
        Ok(())
    }

    #[test]
    fn a_read_needs_a_writable_sink() -> Result {
        for (profile, enough, lacking) in [(ROCE, LOCAL_WRITE, 0), (IWARP, WRITABLE, LOCAL_WRITE)] {
            with(profile, |t| {
                let sink = || Mr::over(&t.pair.local, t.near(0, 8));
                let (good, bad) = (sink()?, sink()?);
                t.passes(&[
                    Wr::register(&good, enough),
                    Wr::read(good.span(), t.far(0, 0)),
                ])?;
                let wrs = [
                    Wr::register(&bad, lacking),
                    Wr::read(bad.span(), t.far(0, 0)),
                ];
                t.breaks(&wrs, LOCAL, Rule::Access)
            })?;
        }
        Ok(())
    }

    #[test]
    fn only_roce_reads_into_the_dma_key() -> Result {
        with(ROCE, |t| t.passes(&[Wr::read(t.near(0, 8), t.far(0, 0))]))?;
        with(IWARP, |t| {
            t.breaks(&[Wr::read(t.near(0, 8), t.far(0, 0))], LOCAL, Rule::Access)
        })
    }

    #[test]
    fn bounds_hold_to_the_byte() -> Result {
        for (offset, length) in [(-1, 1), (0, 101), (100, 1)] {
            with(ROCE, |t| {
                let mr = expose(t, WRITABLE)?;
                t.passes(&[Wr::write(t.near(0, 1), mr.span().part(99, 0))])?;
                let before = t.remote.to_vec()?;
                let wr = Wr::write(t.near(0, length), mr.span().part(offset, 0));
                t.breaks(&[wr], REMOTE, Rule::Bounds)?;
                ensure!(t.remote.to_vec()? == before);
                Ok(())
            })?;
        }
        Ok(())
    }

    #[test]
    fn an_address_does_not_wrap() -> Result {
        with(ROCE, |t| {
            let mut top = t.far(0, 0);
            top.address = u64::MAX - 3;
            t.breaks(&[Wr::write(t.near(0, 8), top)], REMOTE, Rule::Bounds)
        })
    }

    #[test]
    fn an_mr_in_use_is_busy() -> Result {
        with(ROCE, |t| {
            let mut mr = Mr::over(&t.pair.local, t.near(0, 8))?;
            for registering in [true, false] {
                t.device.set_timing(Timing::Paused);
                let posted = t.post(&[match registering {
                    true => Wr::register(&mr, 0).signalled(),
                    false => Wr::write(mr.span(), t.far(0, 0)).signalled(),
                }])?;
                let remapped = mr.map(&[t.near(0, 8)], 0);
                let refusal = mr.free().err();
                t.device.set_timing(Timing::Deferred);
                let (error, kept) = refusal.ok_or(EINVAL)?;
                mr = kept;
                ensure_eq!(
                    (error, t.device.last_violation()),
                    (EBUSY, Some(Rule::MrBusy))
                );
                ensure_eq!(remapped, if registering { Err(EBUSY) } else { Ok(1) });
                posted.dones[0].succeeds()?;
            }
            ensure!(mr.free().is_ok());
            ensure_eq!(t.device.counts().mrs, 0);
            Ok(())
        })
    }
}
