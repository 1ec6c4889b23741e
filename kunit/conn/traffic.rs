// SPDX-License-Identifier: GPL-2.0

//! Messages, transfers and registrations that work, and the limits on them.

use crate::rig::*;
use core::net::IpAddr;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc, time::Delta};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Access, Buffer, Direction, Region};
use rdma_strict::{Device, Dma, Profile, Timing};

/// A buffer of `parts` is registered as regions of `lengths`, which have its bytes.
fn is_split(address: IpAddr, mr_depth: u32, parts: &[usize], lengths: &[usize]) -> Result {
    let mut config = config();
    config.mr_depth = mr_depth;
    let pair = Pair::new(address, &config)?;
    let (registration, _) = pair.expose(buffer(parts, 1)?, Access::Read)?;
    let regions = registration.regions();
    let actual = regions.iter().map(|region| region.len as usize);
    ensure!(actual.eq(lengths.iter().copied()));
    ensure!(holds(&read_all(&pair, regions)?, parts.iter().sum(), 1));
    Ok(())
}

/// READs every region, and joins the results.
fn read_all(pair: &Pair, regions: &[Region]) -> Result<Buffer> {
    let mut whole = Buffer::default();
    for &region in regions {
        whole.append(&mut pair.peer.read(region, LONG)?.wait(LONG)?)?;
    }
    Ok(whole)
}

fn read_repeatedly(pair: &Pair, region: Region) -> Result {
    for _ in 0..8 {
        ensure!(holds(&read_all(pair, &[region])?, 300, 1));
    }
    Ok(())
}

#[kunit_tests(conn_traffic)]
mod tests {
    use super::*;

    #[test]
    fn messages_keep_their_order_and_outlive_the_connection() -> Result {
        everywhere(0, |address| {
            let pair = Pair::new(address, &config())?;
            let bytes = KVec::from_elem(7u8, 4097, GFP_KERNEL)?;
            ensure_eq!(pair.owner.send(&bytes, LONG), Err(EMSGSIZE));
            ensure_eq!(error_of(pair.peer.receive(BRIEF)), Some(ETIMEDOUT));
            // Twice round the ring.
            for lengths in [[0, 1, 4096], [5, 4, 3], [300, 0, 2]] {
                for len in lengths {
                    pair.owner.send(&bytes[..len], LONG)?;
                }
                for len in lengths {
                    ensure!(*pair.peer.receive(LONG)? == bytes[..len]);
                }
            }
            pair.owner.send(b"last", LONG)?;
            pair.owner.flush(LONG)?;
            pair.close()?;
            ensure_eq!(&*pair.peer.receive(LONG)?, b"last");
            ensure_eq!(error_of(pair.peer.receive(LONG)), Some(ENOTCONN));
            ensure_eq!(pair.owner.send(b"", LONG), Err(ENOTCONN));
            ensure_eq!(pair.owner.error(), Some(ESHUTDOWN));
            ensure_eq!(pair.peer.error(), Some(ECONNRESET));
            Ok(())
        })
    }

    #[test]
    fn transfers_with_holes_move_every_byte() -> Result {
        const LEN: usize = 2 * PAGE_SIZE + 103;
        everywhere(0, |address| {
            for force_mr in [false, true] {
                let mut config = config();
                config.force_mr = force_mr;
                let pair = Pair::new(address, &config)?;
                let (_source, region) = pair.expose(buffer(&[LEN], 1)?, Access::Read)?;
                let sink = buffer(&[100, 2 * PAGE_SIZE, 3], 2)?;
                ensure!(holds(
                    &pair.peer.read_into(sink, region, LONG)?.wait(LONG)?,
                    LEN,
                    1
                ));

                let (sink, region) = pair.expose(Buffer::new(LEN)?, Access::Write)?;
                let source = buffer(&[3, 2 * PAGE_SIZE + 100], 3)?;
                let written = pair.peer.write(source, region, LONG)?;
                pair.peer.send(b"written", LONG)?;
                pair.owner.receive(LONG)?;
                ensure!(holds(&sink.invalidate().wait(LONG)?, LEN, 3));
                written.wait(LONG)?;
                ensure_eq!(
                    pair.peer.usage().transfer_mrs > 0,
                    force_mr || address != RXE
                );
            }
            Ok(())
        })
    }

    #[test]
    fn a_tail_past_the_depth_continues_in_another_mr() -> Result {
        everywhere(0, |address| {
            is_split(
                address,
                32,
                &[31 * PAGE_SIZE, PAGE_SIZE + 4],
                &[32 * PAGE_SIZE, 4],
            )
        })?;
        // Pages that an IOMMU merges are split again.
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Iommu, c"strict-net")?;
        is_split(STRICT, 2, &[2 * PAGE_SIZE + 10, 7], &[2 * PAGE_SIZE, 10, 7])?;
        remove(device, 0)
    }

    #[test]
    fn a_registration_has_a_new_key_and_only_its_own_access() -> Result {
        let device = strict()?;
        let mut config = config();
        config.registration_mrs = 1..=1;
        for access in [Access::Read, Access::Write] {
            let pair = Pair::new(STRICT, &config)?;
            let (first, old) = pair.expose(buffer(&[64], 1)?, access)?;
            let (_second, region) = pair.expose(first.invalidate().wait(LONG)?, access)?;
            ensure!(region.key != old.key && region.key >> 8 == old.key >> 8);
            let wrong = match access {
                Access::Read => pair.peer.write(Buffer::new(64)?, region, LONG)?,
                _ => pair.peer.read(region, LONG)?,
            };
            ensure_eq!(failure(wrong)?.error, EACCES);
        }
        remove(device, 2)
    }

    #[test]
    fn only_keys_that_may_be_valid_are_invalidated() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let unsent = pair
            .owner
            .register(buffer(&[5, 6], 1)?, Access::Write, LONG)?;
        let bytes = unsent.invalidate().wait(Delta::ZERO)?;
        ensure_eq!(device.counts().work_requests(), 0);

        let (registration, first) = pair.expose(bytes, Access::Write)?;
        pair.peer.send_and_invalidate(b"", first.key, LONG)?;
        ensure_eq!(pair.owner.receive(LONG)?.invalidated(), Some(first.key));
        ensure!(holds(&registration.invalidate().wait(LONG)?, 11, 1));
        let (counts, usage) = (device.counts(), pair.owner.usage());
        ensure_eq!(
            [
                counts.registrations,
                counts.local_invalidations,
                counts.valid_mrs
            ],
            [2, 1, 0]
        );
        ensure_eq!(
            [
                usage.registered,
                usage.invalidated_locally,
                usage.invalidated_by_peer
            ],
            [2, 1, 1]
        );
        remove(device, 0)
    }

    #[test]
    fn a_pool_grows_on_demand_and_tells_later_from_never() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let register = |parts: &[usize], timeout| -> Result<_> {
            Ok(pair
                .owner
                .register(buffer(parts, 1)?, Access::Read, timeout)?)
        };
        ensure_eq!(error_of(register(&[1; 5], LONG)), Some(E2BIG));
        ensure_eq!(error_of(register(&[], LONG)), Some(EINVAL));
        ensure_eq!(pair.owner.usage().registration_mrs, 0);
        let (held, region) = pair.expose(buffer(&[5, 1, 1], 1)?, Access::Read)?;
        ensure_eq!(pair.owner.usage().registration_mrs, 3);

        let never = pair.peer.read_into(buffer(&[1; 5], 1)?, region, LONG);
        ensure_eq!(error_of(never), Some(E2BIG));
        ensure_eq!(pair.peer.usage().transfer_mrs, 1);

        ensure_eq!(error_of(register(&[1; 2], BRIEF)), Some(EAGAIN));
        let _all = race(move || drop(held), || register(&[1; 4], LONG))??;
        ensure_eq!(pair.owner.usage().registration_mrs, 4);
        remove(device, 0)
    }

    #[test]
    fn the_send_queue_fills_but_is_not_overrun() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let (_theirs, region) = pair.expose(Buffer::new(8)?, Access::Write)?;
        let ours = pair
            .peer
            .register(buffer(&[1; 4], 1)?, Access::Read, LONG)?;
        device.set_timing(Timing::Paused);
        pair.peer.send(b"with four REG_MRs", LONG)?;
        let write =
            |timeout| -> Result<_> { Ok(pair.peer.write(Buffer::new(8)?, region, timeout)?) };
        let mut writes = KVec::new();
        for _ in 1..config().send_queue {
            writes.push(write(Delta::ZERO)?, GFP_KERNEL)?;
        }
        ensure_eq!(error_of(write(BRIEF)), Some(EAGAIN));
        ensure_eq!(pair.peer.send(b"", Delta::ZERO), Err(EAGAIN));
        ensure_eq!(pair.peer.flush(BRIEF), Err(ETIMEDOUT));
        // Invalidation has room of its own.
        writes.push(ours.invalidate(), GFP_KERNEL)?;
        device.set_timing(Timing::Deferred);
        writes.push(write(LONG)?, GFP_KERNEL)?;
        for pending in writes {
            pending.wait(LONG)?;
        }
        ensure_eq!(device.counts().writes, 16);
        remove(device, 0)
    }

    #[test]
    fn the_cost_of_a_transfer_is_enough() -> Result {
        const LEN: usize = 33 * PAGE_SIZE;
        everywhere(0, |address| {
            let mut config = config();
            config.mr_depth = 32;
            let limits = *Pair::new(address, &config)?.peer.limits();
            let cost = limits.cost(LEN, Direction::Read, false);
            let expected = match address {
                RXE => (3, 0),
                SIW => (3, 1),
                _ => (6, 2),
            };
            ensure_eq!((cost.wrs, cost.mrs), expected);
            ensure_eq!(limits.cost(LEN, Direction::Write, false).mrs, 0);

            let cost = limits.cost(32 * PAGE_SIZE, Direction::Read, false);
            (config.send_queue, config.transfer_mrs) = (cost.wrs, 0..=cost.mrs);
            let pair = Pair::new(address, &config)?;
            let (_source, region) = pair.expose(Buffer::new(32 * PAGE_SIZE)?, Access::Read)?;
            pair.peer.read(region, LONG)?.wait(LONG)?;
            let scattered = pair.peer.write(buffer(&[1; 60], 1)?, region, LONG);
            ensure_eq!(error_of(scattered), Some(E2BIG));
            Ok(())
        })
    }

    #[test]
    fn a_region_past_the_limit_is_refused_before_any_allocation() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let (_source, region) = pair.expose(Buffer::new(8)?, Access::Read)?;
        let before = device.counts();
        // The larger would fail otherwise, for want of memory.
        for len in [config().max_transfer as u32 + 1, u32::MAX] {
            ensure_eq!(
                error_of(pair.peer.read(Region { len, ..region }, LONG)),
                Some(EMSGSIZE)
            );
        }
        ensure_eq!(
            error_of(pair.peer.read_into(Buffer::new(9)?, region, LONG)),
            Some(EMSGSIZE)
        );
        let wrapping = Region {
            addr: u64::MAX,
            ..region
        };
        ensure_eq!(error_of(pair.peer.read(wrapping, LONG)), Some(EMSGSIZE));
        ensure_eq!(device.counts(), before);
        remove(device, 0)
    }

    #[test]
    fn threads_share_a_connection_and_its_one_mr() -> Result {
        everywhere(0, |address| {
            let mut config = config();
            config.transfer_mrs = 0..=1;
            let pair = Arc::new(Pair::new(address, &config)?, GFP_KERNEL)?;
            let (_source, region) = pair.expose(buffer(&[300], 1)?, Access::Read)?;
            let other = pair.clone();
            let there = move || {
                if read_repeatedly(&other, region).is_err() {
                    other.peer.disconnect();
                }
            };
            race(there, || read_repeatedly(&pair, region))??;
            ensure_eq!(pair.peer.error(), None);
            Ok(())
        })
    }

    #[test]
    fn a_registration_does_not_make_never_look_like_later() -> Result {
        let device = strict()?;
        let mut config = config();
        (config.force_mr, config.transfer_mrs) = (true, 1..=1);
        let pair = Pair::new(STRICT, &config)?;
        let (_theirs, region) = pair.expose(Buffer::new(8)?, Access::Write)?;
        let _ours = pair.peer.register(Buffer::new(8)?, Access::Read, LONG)?;
        let refused = pair.peer.write(buffer(&[1, 1], 1)?, region, BRIEF);
        ensure_eq!(error_of(refused), Some(E2BIG));
        remove(device, 0)
    }
}
