// SPDX-License-Identifier: GPL-2.0

//! Posts that fail, completions that come early or wrong, and connections that are lost.

use crate::rig::*;
use kernel::{
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Access, Buffer, Region, WaitError};
use rdma_strict::{Fault, Timing};

#[kunit_tests(conn_faults)]
mod tests {
    use super::*;

    #[test]
    fn invalidating_one_key_frees_no_other_buffer() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let (first, target) = pair.expose(Buffer::new(64)?, Access::Write)?;
        let (_second, other) = pair.expose(Buffer::new(64)?, Access::Write)?;
        pair.peer
            .send_and_invalidate(b"reply to the first", other.key, LONG)?;
        ensure_eq!(pair.owner.receive(LONG)?.invalidated(), Some(other.key));
        pair.peer
            .write(buffer(&[64], 9)?, target, LONG)?
            .wait(LONG)?;

        device.set_timing(Timing::Paused);
        let pending = unfinished(first.invalidate())?;
        device.set_timing(Timing::Deferred);
        ensure!(holds(&pending.wait(LONG)?, 64, 9));
        ensure_eq!(device.counts().exposed_mrs, 0);
        remove(device, 0)
    }

    #[test]
    fn invalidating_a_key_that_was_never_offered_is_a_protocol_error() -> Result {
        // siw lets this through, since it ignores the key's low byte.
        let pair = Pair::new(SIW, &config())?;
        let (registration, region) = pair.expose(buffer(&[64], 1)?, Access::Write)?;
        pair.peer
            .send_and_invalidate(b"", region.key ^ 0x80, LONG)?;
        ensure_eq!(error_of(pair.owner.receive(LONG)), Some(ENOTCONN));
        ensure_eq!(pair.owner.error(), Some(EPROTO));
        ensure!(holds(&failure(registration.invalidate())?.buffer, 64, 1));
        Ok(())
    }

    #[test]
    fn aborting_races_with_disconnecting() -> Result {
        let device = strict()?;
        for round in 0..24 {
            let pair = Arc::new(Pair::new(STRICT, &config())?, GFP_KERNEL)?;
            let (waited, _) = pair.expose(buffer(&[1, 2], 1)?, Access::Write)?;
            let (dropped, _) = pair.expose(buffer(&[1, 2], 2)?, Access::Write)?;
            let other = pair.clone();
            let disconnect = move || [&other.owner, &other.peer][round % 2].disconnect();
            let outcome = race(disconnect, || {
                fsleep(Delta::from_micros(round as i64 / 2 * 500));
                drop(dropped);
                waited.invalidate().wait(LONG)
            })?;
            match outcome {
                Ok(bytes) => ensure!(holds(&bytes, 3, 1)),
                Err(WaitError::Failed(failure)) => ensure!(holds(&failure.buffer, 3, 1)),
                Err(hang) => return Err(hang.into()),
            }
            pair.close()?;
            ensure_eq!([device.counts().mrs, device.counts().mappings], [0, 0]);
        }
        remove(device, 0)
    }

    #[test]
    fn mrs_of_unknown_state_go_with_their_connection() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let registration = pair
            .owner
            .register(buffer(&[1, 2], 1)?, Access::Read, LONG)?;
        // The first REG_MR runs, the second fails, and the Send is flushed.
        device.fail_after(Fault::Execution, 1);
        pair.owner.send(b"keys", LONG)?;
        ensure_eq!(pair.owner.flush(LONG), Err(ENOTCONN));
        ensure_eq!(pair.owner.error(), Some(EIO));
        let bytes = failure(registration.invalidate())?.buffer;
        pair.close()?;
        ensure_eq!([device.counts().mrs, device.counts().mappings], [0, 0]);

        let pair = Pair::new(STRICT, &config())?;
        let (_registration, region) = pair.expose(bytes, Access::Read)?;
        ensure!(holds(&pair.peer.read(region, LONG)?.wait(LONG)?, 1, 1));
        remove(device, 0)
    }

    #[test]
    fn a_refused_invalidation_returns_the_buffer_once_the_qp_is_gone() -> Result {
        let device = strict()?;
        for room in 0..3 {
            let pair = Pair::new(STRICT, &config())?;
            let (registration, _) = pair.expose(buffer(&[1, 2, 3], 1)?, Access::Write)?;
            ensure_eq!(device.counts().exposed_mrs, 3);
            // Teardown cannot get past draining the QP meanwhile.
            device.hold_completions(true);
            device.fail_after(Fault::Post, room);
            let pending = unfinished(registration.invalidate());
            device.hold_completions(false);
            let failed = failure(pending?)?;
            ensure_eq!(device.counts().exposed_mrs, 0);
            ensure!(failed.error == ENOMEM && holds(&failed.buffer, 6, 1));
            pair.close()?;
        }
        remove(device, 0)
    }

    #[test]
    fn a_half_posted_chain_keeps_its_memory() -> Result {
        let device = strict()?;
        for accepted in 0..4 {
            let pair = Pair::new(STRICT, &config())?;
            let (_source, region) = pair.expose(Buffer::new(3)?, Access::Read)?;
            device.hold_completions(true);
            device.fail_after(Fault::Post, accepted);
            let pending = unfinished(pair.peer.read_into(buffer(&[1, 2], 1)?, region, LONG)?);
            device.hold_completions(false);
            let failed = failure(pending?)?;
            ensure_eq!((failed.error, failed.buffer.len()), (ENOMEM, 3));
            pair.close()?;
        }
        remove(device, 0)
    }

    #[test]
    fn a_failure_before_the_post_ends_nothing() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let mut bytes = buffer(&[1, 2], 1)?;
        for fault in [Fault::Allocation, Fault::MrMapping] {
            // So that the pool has its MRs before the second fault is set.
            if fault == Fault::MrMapping {
                bytes = pair
                    .expose(bytes, Access::Read)?
                    .0
                    .invalidate()
                    .wait(LONG)?;
            }
            device.fail_after(fault, 1);
            let refused = pair
                .owner
                .register(bytes, Access::Read, LONG)
                .err()
                .ok_or(EEXIST)?;
            ensure_eq!(refused.error, ENOMEM);
            bytes = refused.buffer;
        }
        ensure!(holds(
            &pair
                .expose(bytes, Access::Read)?
                .0
                .invalidate()
                .wait(LONG)?,
            3,
            1
        ));
        remove(device, 0)
    }

    #[test]
    fn a_completion_that_comes_before_the_post_returns_waits_for_it() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        device.set_timing(Timing::Immediate);
        let (registration, region) = pair.expose(buffer(&[50], 1)?, Access::Read)?;
        // The device gives the handler a second to get in before this post returns.
        device.set_timing(Timing::BeforePostReturns);
        drop(pair.peer.read(region, LONG)?);
        device.set_timing(Timing::Immediate);
        let sink = buffer(&[20, 30], 2)?;
        ensure!(holds(
            &pair.peer.read_into(sink, region, LONG)?.wait(LONG)?,
            50,
            1
        ));
        registration.invalidate().wait(LONG)?;
        ensure_eq!(device.counts().early_completions, 0);
        remove(device, 0)
    }

    #[test]
    fn a_chain_reports_its_first_real_error() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let (_sink, good) = pair.expose(Buffer::new(40)?, Access::Write)?;
        let bad = Region {
            key: good.key ^ 1,
            ..good
        };
        device.set_timing(Timing::Paused);
        // Three WRITEs, of which the last is only flushed.
        let guilty = pair.peer.write(buffer(&[1; 40], 1)?, bad, LONG)?;
        let innocent = pair.peer.write(Buffer::new(1)?, good, LONG)?;
        device.set_timing(Timing::Deferred);
        ensure_eq!(failure(guilty)?.error, EACCES);
        ensure_eq!(failure(innocent)?.error, ECONNRESET);
        ensure_eq!(pair.peer.error(), Some(EACCES));
        remove(device, 1)
    }

    #[test]
    fn a_device_that_refuses_local_invalidation_is_named() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let (registration, _) = pair.expose(buffer(&[64], 1)?, Access::Write)?;
        device.fail_after(Fault::LocalInvalidation, 0);
        let failed = failure(registration.invalidate())?;
        ensure!(failed.error == EOPNOTSUPP && holds(&failed.buffer, 64, 1));
        ensure_eq!(pair.owner.error(), Some(EOPNOTSUPP));
        remove(device, 0)
    }
}
