// SPDX-License-Identifier: GPL-2.0

//! Small configurations, buffers with known bytes, and a strict device that rdma_cm can reach.

use core::net::IpAddr;
use kernel::{
    prelude::*,
    sync::{Arc, Completion},
    time::Delta,
    workqueue,
};
use rdma_fixture::ensure_eq;
use rdma_rw_rs::conn::{Buffer, Config, Failure, Pending, WaitError};
use rdma_strict::{Device, Dma, Profile};

pub(crate) use rdma_fixture::{
    conn::{Pair, LONG, RXE, SIW, STRICT},
    eventually,
};

/// A time-out for what cannot happen.
pub(crate) const BRIEF: Delta = Delta::from_millis(20);

/// Small, since every allocation is slow on the debug kernel.
pub(crate) fn config() -> Config<'static> {
    let mut config = Config::default();
    (config.send_queue, config.receives) = (16, 4);
    (config.transfer_mrs, config.registration_mrs) = (1..=4, 0..=4);
    config
}

pub(crate) fn tiny() -> Config<'static> {
    let mut config = config();
    (config.receives, config.registration_mrs) = (1, 1..=1);
    config
}

pub(crate) fn strict() -> Result<Device> {
    Device::on_netdev(&Profile::CXGB4, Dma::Direct, c"strict-net")
}

/// Removes the device, which must have seen `violations` and be left holding nothing.
pub(crate) fn remove(device: Device, violations: u64) -> Result {
    let last = device.last_violation();
    let left = device.remove();
    ensure_eq!(left.violations, violations, "{last:?}");
    ensure_eq!([left.pds, left.cqs, left.qps, left.mrs], [0; 4]);
    ensure_eq!([left.mappings, left.stray_unmaps], [0; 2]);
    Ok(())
}

/// Runs `test` on rxe, siw and the strict device.
pub(crate) fn everywhere(violations: u64, test: impl Fn(IpAddr) -> Result) -> Result {
    let device = strict()?;
    for address in [RXE, SIW, STRICT] {
        test(address).inspect_err(|error| pr_err!("{error:?} at {address:?}\n"))?;
    }
    remove(device, violations)
}

fn pattern(seed: u8) -> impl Iterator<Item = u8> {
    (0..251u8).cycle().map(move |byte| byte ^ seed)
}

/// Parts of these lengths, each in pages of its own.
pub(crate) fn buffer(parts: &[usize], seed: u8) -> Result<Buffer> {
    let mut whole = Buffer::default();
    for &len in parts {
        whole.append(&mut Buffer::new(len)?)?;
    }
    for (byte, value) in whole.chunks_mut().flatten().zip(pattern(seed)) {
        *byte = value;
    }
    Ok(whole)
}

pub(crate) fn holds(buffer: &Buffer, len: usize, seed: u8) -> bool {
    buffer
        .chunks()
        .flatten()
        .copied()
        .eq(pattern(seed).take(len))
}

pub(crate) fn error_of<T>(result: Result<T, impl Into<Error>>) -> Option<Error> {
    result.err().map(Into::into)
}

pub(crate) fn failure(pending: Pending) -> Result<Failure> {
    match pending.wait(LONG) {
        Err(WaitError::Failed(failure)) => Ok(failure),
        other => Err(error_of(other).unwrap_or(EEXIST)),
    }
}

/// Checks that the operation keeps its buffer.
pub(crate) fn unfinished(pending: Pending) -> Result<Pending> {
    match pending.wait(BRIEF) {
        Err(WaitError::Unfinished(ETIMEDOUT, pending)) => Ok(pending),
        other => Err(error_of(other).unwrap_or(EEXIST)),
    }
}

/// Runs `there` in another thread while `here` runs in this one.
pub(crate) fn race<T>(
    there: impl FnOnce() + Send + 'static,
    here: impl FnOnce() -> T,
) -> Result<T> {
    let done = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
    let signal = done.clone();
    workqueue::system_dfl().try_spawn(GFP_KERNEL, move || {
        there();
        signal.complete_all();
    })?;
    let result = here();
    done.wait_for_completion();
    Ok(result)
}
