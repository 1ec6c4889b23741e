// SPDX-License-Identifier: GPL-2.0

//! Handles that are dropped, forgotten or timed out while the device is at work.
//!
//! Memory freed too early shows in KASAN, and as DMA to an unmapped address on the strict device.

use crate::rig::*;
use core::{mem, net::SocketAddr, ptr};
use kernel::{prelude::*, sync::new_spinlock};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Access, Buffer, Endpoint, Listener, WaitError};
use rdma_strict::Timing;

/// Forgets `handle` for as long as the result is kept, which spares kmemleak a true leak.
fn forget<T>(handle: T) -> impl Sized {
    // SAFETY: The original is never used or dropped again.
    let copy = unsafe { ptr::read(&handle) };
    mem::forget(handle);
    copy
}

/// Drops `handles` where sleeping is a bug.
fn drop_atomically<T>(handles: T) -> Result {
    let lock = KBox::pin_init(new_spinlock!(()), GFP_KERNEL)?;
    let _atomic = lock.lock();
    drop(handles);
    Ok(())
}

#[kunit_tests(conn_ownership)]
mod tests {
    use super::*;

    #[test]
    fn a_transfer_keeps_its_buffer_whatever_becomes_of_the_handle() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let (_source, region) = pair.expose(buffer(&[100], 1)?, Access::Read)?;
        let idle = device.counts().mappings;
        device.set_timing(Timing::Paused);
        drop_atomically(pair.peer.read(region, LONG)?)?;
        let _forgotten = forget(pair.peer.read(region, LONG)?);
        let late = unfinished(pair.peer.read(region, LONG)?)?;
        ensure_eq!(device.counts().mappings, idle + 3);
        device.set_timing(Timing::Deferred);
        // Without a further call on the connection.
        eventually(|| device.counts().mappings < idle + 3)?;
        ensure!(holds(&late.wait(LONG)?, 100, 1));
        ensure_eq!([device.counts().reads, device.counts().mappings], [3, idle]);
        remove(device, 0)
    }

    #[test]
    fn a_dropped_registration_is_invalidated_before_it_is_freed() -> Result {
        let device = strict()?;
        let pair = Pair::new(STRICT, &config())?;
        let (registration, _) = pair.expose(Buffer::new(100)?, Access::Write)?;
        let idle = device.counts().mappings - 1;
        device.hold_completions(true);
        drop_atomically(registration)?;
        eventually(|| device.counts().local_invalidations == 1)?;
        let held = device.counts().mappings;
        device.hold_completions(false);
        ensure_eq!(held, idle + 1);
        eventually(|| device.counts().mappings == idle)?;
        remove(device, 0)
    }

    #[test]
    fn a_forgotten_registration_stays_usable() -> Result {
        everywhere(0, |address| {
            let pair = Pair::new(address, &config())?;
            let (registration, region) = pair.expose(buffer(&[5000], 1)?, Access::Read)?;
            let _forgotten = forget(registration);
            ensure!(holds(&pair.peer.read(region, LONG)?.wait(LONG)?, 5000, 1));
            pair.close()
        })
    }

    #[test]
    fn everything_is_dropped_in_flight() -> Result {
        for address in [RXE, SIW, RXE, SIW] {
            let pair = Pair::new(address, &config())?;
            let (source, from) = pair.expose(Buffer::new(40_000)?, Access::Read)?;
            let (sink, to) = pair.expose(Buffer::new(40_000)?, Access::Write)?;
            let data = Buffer::new(40_000)?;
            let kept = pair.peer.read(from, LONG)?;
            let dropped = (
                pair.peer.read(from, LONG)?,
                pair.peer.write(data, to, LONG)?,
            );
            drop_atomically((dropped, source, sink, pair))?;
            let outcome = match kept.wait(LONG) {
                Ok(buffer) => buffer,
                Err(WaitError::Failed(failure)) => failure.buffer,
                Err(unfinished) => return Err(unfinished.into()),
            };
            ensure_eq!(outcome.len(), 40_000);
        }
        Ok(())
    }

    #[test]
    fn device_removal_waits_for_no_handle() -> Result {
        let device = strict()?;
        let listener = Listener::bind(SocketAddr::new(STRICT, 0))?;
        let pair = Pair::through(&listener, &config())?;
        let unused = Endpoint::resolve(listener.address(), LONG)?;
        let (registration, region) = pair.expose(buffer(&[100], 1)?, Access::Read)?;
        device.set_timing(Timing::Paused);
        let _forgotten = forget(pair.peer.read(region, LONG)?);
        let cut_off = pair.peer.read_into(buffer(&[100], 2)?, region, LONG)?;
        remove(device, 0)?;

        ensure!(holds(&failure(cut_off)?.buffer, 100, 2));
        ensure!(holds(&failure(registration.invalidate())?.buffer, 100, 1));
        ensure_eq!(pair.peer.flush(LONG), Err(ENOTCONN));
        ensure_eq!(pair.owner.send(b"", LONG), Err(ENOTCONN));
        ensure_eq!(error_of(unused.connect(&config())), Some(ENODEV));
        ensure_eq!(error_of(listener.next(LONG)), Some(ENODEV));
        drop_atomically(listener)
    }
}
