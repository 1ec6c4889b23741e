// SPDX-License-Identifier: GPL-2.0

//! A software device's copy that is still under way when its key is invalidated.
//!
//! `races.rs` looks for the same on rxe and siw, where it takes luck.

use crate::rig::*;
use kernel::prelude::*;
use rdma_fixture::ensure;
use rdma_rw_rs::conn::{Access, Buffer};
use rdma_strict::{Device, Dma, LateCopy, Profile};

const LEN: usize = 64;

fn software_device() -> Result<Device> {
    Device::on_netdev(&Profile::CXGB4, Dma::Virtual, c"strict-net")
}

#[kunit_tests(conn_quiescence)]
mod tests {
    use super::*;

    #[test]
    fn a_late_copy_lands_while_the_buffer_is_registered() -> Result {
        let device = software_device()?;
        let pair = Pair::new(STRICT, &tiny())?;
        let (sink, region) = pair.expose(Buffer::new(LEN)?, Access::Write)?;
        device.delay_next_copy(LateCopy::WithinGracePeriod);
        let _source = pair
            .peer
            .write(buffer(&[LEN], 1)?, region, LONG)?
            .wait(LONG)?;
        ensure!(device.end_late_copy());
        ensure!(holds(&sink.invalidate().wait(LONG)?, LEN, 1));
        remove(device, 0)
    }

    #[test]
    fn no_write_lands_in_a_buffer_that_is_back_or_freed() -> Result {
        let device = software_device()?;
        let pair = Pair::new(STRICT, &tiny())?;
        for ends in [LateCopy::BeforeDeregistration, LateCopy::WithinGracePeriod] {
            for is_dropped in [false, true] {
                let (sink, region) = pair.expose(buffer(&[LEN], 2)?, Access::Write)?;
                device.delay_next_copy(ends);
                let _source = pair
                    .peer
                    .write(buffer(&[LEN], 1)?, region, LONG)?
                    .wait(LONG)?;
                if is_dropped {
                    drop(sink);
                    // The pool has one MR, so this waits until the buffer is freed.
                    drop(pair.owner.register(Buffer::new(1)?, Access::Read, LONG)?);
                } else {
                    sink.invalidate().wait(LONG)?;
                }
                ensure!(!device.end_late_copy(), "{ends:?}, {is_dropped}");
            }
        }
        remove(device, 0)
    }

    #[test]
    fn no_read_sees_a_buffer_that_is_back() -> Result {
        let device = software_device()?;
        let pair = Pair::new(STRICT, &tiny())?;
        for (ends, by_peer) in [
            (LateCopy::BeforeDeregistration, false),
            (LateCopy::BeforeLocalInvalidation, true),
        ] {
            let (source, region) = pair.expose(buffer(&[LEN], 1)?, Access::Read)?;
            device.delay_next_copy(ends);
            let seen = pair.peer.read(region, LONG)?.wait(LONG)?;
            if by_peer {
                pair.peer.send_and_invalidate(b"", region.key, LONG)?;
                pair.owner.receive(LONG)?;
            }
            let mut back = source.invalidate().wait(LONG)?;
            back.copy_from(0, &[0xee; LEN])?;
            device.end_late_copy();
            ensure!(holds(&seen, LEN, 1), "{ends:?}");
        }
        remove(device, 0)
    }

    #[test]
    fn a_pool_of_one_mr_is_whole_again_with_the_buffer() -> Result {
        everywhere(0, |address| {
            let pair = Pair::new(address, &tiny())?;
            let mut bytes = buffer(&[LEN], 1)?;
            for access in [Access::Write, Access::Read, Access::Write] {
                let registration = pair
                    .owner
                    .register(bytes, access, kernel::time::Delta::ZERO)?;
                pair.owner.send(b"keys", LONG)?;
                pair.peer.receive(LONG)?;
                bytes = registration.invalidate().wait(LONG)?;
            }
            ensure!(holds(&bytes, LEN, 1) && pair.owner.usage().registration_mrs == 1);
            Ok(())
        })
    }
}
