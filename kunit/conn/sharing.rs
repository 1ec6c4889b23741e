// SPDX-License-Identifier: GPL-2.0

//! Registrations of shared bytes, and buffers that come back from a connection that has ended.

use crate::{recorder::*, rig::*};
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Access, Buffer, Frozen, Registration};
use rdma_strict::{Device, Dma, LateCopy, Profile};

const LEN: usize = 2 * PAGE_SIZE + 9;

fn share(pair: &Pair, bytes: &Frozen) -> Result<Registration> {
    let registration = pair.owner.register_frozen(bytes, LONG)?;
    pair.owner.send(b"keys", LONG)?;
    pair.owner.flush(LONG)?;
    pair.peer.receive(LONG)?;
    Ok(registration)
}

#[kunit_tests(conn_sharing)]
mod tests {
    use super::*;

    #[test]
    fn connections_share_frozen_bytes_which_thaw_only_after_the_last() -> Result {
        let device = strict()?;
        let whole = buffer(&[LEN], 1)?.freeze()?;
        let (tail, mut shared) = (whole.slice(251..LEN)?, KVec::new());
        for address in [RXE, SIW, STRICT] {
            let pair = Pair::new(address, &tiny())?;
            let empty = pair.owner.register_frozen(&whole.slice(0..0)?, LONG);
            ensure_eq!(error_of(empty), Some(EINVAL));
            shared.push((share(&pair, &tail)?, pair), GFP_KERNEL)?;
        }
        drop(tail);
        for (registration, pair) in shared {
            let read = pair
                .peer
                .read(registration.regions()[0], LONG)?
                .wait(LONG)?;
            ensure!(holds(&read, LEN - 251, 1));
            ensure!(registration.invalidate().wait(LONG)?.is_empty());
        }
        ensure!(whole.thaw().is_some_and(|bytes| holds(&bytes, LEN, 1)));
        remove(device, 0)
    }

    #[test]
    fn frozen_bytes_cannot_be_written_or_thawed_under_the_peer() -> Result {
        everywhere(1, |address| {
            let (pair, bytes) = (Pair::new(address, &tiny())?, buffer(&[LEN], 1)?.freeze()?);
            let registration = share(&pair, &bytes)?;
            drop(
                pair.peer
                    .write(buffer(&[LEN], 2)?, registration.regions()[0], LONG)?,
            );
            pair.owner.wait_closed(LONG)?;
            ensure!(bytes.thaw().is_some_and(|bytes| holds(&bytes, LEN, 1)));

            // The registration's reference is now the only one, which KASAN would miss.
            let (pair, bytes) = (Pair::new(address, &tiny())?, buffer(&[LEN], 3)?.freeze()?);
            let registration = share(&pair, &bytes)?;
            ensure!(bytes.thaw().is_none());
            ensure!(holds(
                &pair
                    .peer
                    .read(registration.regions()[0], LONG)?
                    .wait(LONG)?,
                LEN,
                3
            ));
            Ok(())
        })
    }

    #[test]
    fn frozen_bytes_outlast_a_copy_that_outlasts_their_key() -> Result {
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Virtual, c"strict-net")?;
        let (pair, bytes) = (Pair::new(STRICT, &tiny())?, buffer(&[64], 1)?.freeze()?);
        let registration = share(&pair, &bytes)?;
        device.delay_next_copy(LateCopy::BeforeDeregistration);
        let read = pair
            .peer
            .read(registration.regions()[0], LONG)?
            .wait(LONG)?;
        registration.invalidate().wait(LONG)?;
        bytes.thaw().ok_or(EBUSY)?.copy_from(0, &[0; 64])?;
        ensure!(!device.end_late_copy() && holds(&read, 64, 1));
        remove(device, 0)
    }

    #[test]
    fn a_buffer_is_reclaimed_once_its_connection_has_ended_and_no_sooner() -> Result {
        everywhere(0, |address| {
            let pair = Pair::new(address, &tiny())?;
            let (sink, region) = pair.expose(Buffer::new(LEN)?, Access::Write)?;
            let sink = sink.reclaim().err().ok_or(EEXIST)?;
            // Asking has left the keys alone.
            drop(pair.peer.write(buffer(&[LEN], 1)?, region, LONG)?);
            pair.peer.close(LONG)?;
            pair.owner.wait_closed(LONG)?;
            ensure!(sink.reclaim().is_ok_and(|bytes| holds(&bytes, LEN, 1)));

            let ends = Mixed::new(address, &tiny())?;
            let source = ends.client.register(buffer(&[LEN], 2)?, Access::Read)?;
            ends.peer.disconnect();
            ends.log.expect(Call::Closed(ECONNRESET))?;
            ensure!(source.reclaim().is_ok_and(|bytes| holds(&bytes, LEN, 2)));
            Ok(())
        })
    }
}
