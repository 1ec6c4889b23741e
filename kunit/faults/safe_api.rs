// SPDX-License-Identifier: GPL-2.0

//! Fails each step of each call of the safe API in turn. Afterwards the connection still works,
//! or has ended and holds nothing.
//!
//! A module of `kunit/conn`, whose helpers it uses.

use crate::rig::*;
use core::net::{IpAddr, SocketAddr};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, Injection};
use rdma_rw_rs::conn::{Access, Buffer, Endpoint, Listener};
use rdma_strict::{Device, Dma, Fault, Profile};

/// Uses every operation. Wrong bytes are `EBADMSG`.
fn exchange(pair: &Pair) -> Result {
    let Pair { owner, peer } = pair;
    let check = |right: bool| right.then_some(()).ok_or(EBADMSG);
    let source = owner.register(buffer(&[30, 1], 1)?, Access::Read, LONG)?;
    let sink = owner.register(Buffer::new(30)?, Access::Write, LONG)?;
    let (from, to) = (source.regions()[0], sink.regions()[0]);
    owner.send(b"keys", LONG)?;
    owner.flush(LONG)?;
    check(&*peer.receive(LONG)? == b"keys")?;

    let mut bytes = peer.read(from, LONG)?.wait(LONG)?;
    check(holds(&bytes, 30, 1))?;
    bytes = peer
        .read_into(buffer(&[10, 20], 2)?, from, LONG)?
        .wait(LONG)?;
    peer.write(bytes, to, LONG)?.wait(LONG)?;
    if let Err(error) = peer.send_and_invalidate(b"done", to.key, LONG) {
        // On siw the WRITE may still be on its way, and would end the connection if `sink` were
        // gone by then. The caller finds out whether the connection lives.
        let _ = settle(pair);
        return Err(error);
    }
    check(&*owner.receive(LONG)? == b"done")?;
    check(holds(&sink.invalidate().wait(LONG)?, 30, 1))?;
    check(holds(&source.invalidate().wait(LONG)?, 31, 1))?;
    peer.flush(LONG)
}

/// Lets an exchange that broke off run out. Fails if either end has closed.
fn settle(pair: &Pair) -> Result {
    for (from, to) in [(&pair.owner, &pair.peer), (&pair.peer, &pair.owner)] {
        from.send(b"end", LONG)?;
        while &*to.receive(LONG)? != b"end" {}
        from.flush(LONG)?;
    }
    Ok(())
}

fn is_empty(device: &Device) -> Result {
    let left = device.counts();
    ensure_eq!(
        [left.pds, left.cqs, left.qps, left.mrs, left.mappings],
        [0; 5]
    );
    Ok(())
}

/// Returns how many exchanges failed. With `fresh`, each has pools that still have to grow.
fn sweep_exchange(address: IpAddr, injection: Injection<'_>, fresh: bool) -> Result<u32> {
    let listener = Listener::bind(SocketAddr::new(address, 0))?;
    let (mut pair, mut failures) = (Pair::through(&listener, &config())?, 0);
    Injection::sweep(|passes| {
        let (result, struck) = injection.during(passes, || exchange(&pair));
        if let Err(error) = result {
            ensure!(
                struck && !matches!(error, EBADMSG | ETIMEDOUT | EAGAIN),
                "{error:?}"
            );
            failures += 1;
        }
        let works = settle(&pair).is_ok();
        if works {
            exchange(&pair)?;
        } else {
            // Only what the device has begun may cost the connection.
            ensure!(matches!(
                injection,
                Injection::Device(_, Fault::Post | Fault::Execution)
            ));
        }
        if fresh || !works {
            pair.close()?;
            if let Injection::Device(device, _) = injection {
                is_empty(device)?;
            }
            pair = Pair::through(&listener, &config())?;
        }
        Ok(struck)
    })?;
    Ok(failures)
}

/// Returns what `step` made when no fault was left, and how often it had failed.
fn sweep_step<T>(injection: Injection<'_>, step: impl Fn() -> Result<T>) -> Result<(T, u32)> {
    let (mut last, mut failures) = (Err(EINVAL), 0);
    Injection::sweep(|passes| {
        drop(core::mem::replace(&mut last, Err(EINVAL)));
        let struck;
        (last, struck) = injection.during(passes, &step);
        failures += u32::from(last.is_err());
        Ok(struck)
    })?;
    Ok((last?, failures))
}

#[kunit_tests(faults_safe_api)]
mod tests {
    use super::*;

    #[test]
    fn each_allocation_of_an_exchange() -> Result {
        everywhere(0, |address| {
            let failures = sweep_exchange(address, Injection::Allocation, false)?;
            ensure!(failures >= 25, "{failures}");
            Ok(())
        })
    }

    #[test]
    fn each_device_call_of_an_exchange() -> Result {
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Iommu, c"strict-net")?;
        for (fault, at_least) in [
            (Fault::Allocation, 3),
            (Fault::DmaMapping, 10),
            (Fault::MrMapping, 3),
            (Fault::Post, 12),
            (Fault::Execution, 12),
        ] {
            let injection = Injection::Device(&device, fault);
            let failures = sweep_exchange(STRICT, injection, fault == Fault::Allocation)
                .inspect_err(|_| pr_err!("{fault:?}\n"))?;
            ensure!(failures >= at_least, "{fault:?}: {failures}");
        }
        remove(device, 0)
    }

    #[test]
    fn each_device_call_of_connecting() -> Result {
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Iommu, c"strict-net")?;
        // On each side a PD with its own MR, a CQ, a QP and an MR for each pool; and a receive.
        for (fault, calls) in [(Fault::Allocation, 12), (Fault::DmaMapping, 2)] {
            let injection = Injection::Device(&device, fault);
            let (pair, failures) = sweep_step(injection, || Pair::new(STRICT, &tiny()))?;
            ensure_eq!(failures, calls);
            pair.close()?;
        }
        remove(device, 0)
    }

    #[test]
    fn each_allocation_of_connecting() -> Result {
        let device = strict()?;
        let address = SocketAddr::new(STRICT, 0);
        let (listener, failures) = sweep_step(Injection::Allocation, || Listener::bind(address))?;
        ensure!(failures >= 3, "{failures}");
        let call = || Endpoint::resolve(listener.address(), LONG)?.connect(&tiny());

        let mut failures = 0;
        Injection::sweep(|passes| {
            let _caller = call()?;
            let incoming = listener.next(LONG)?;
            let answer = || incoming.connect(&tiny())?.established(LONG);
            let (answered, struck) = Injection::Allocation.during(passes, answer);
            ensure!(struck || answered.is_ok());
            failures += u32::from(answered.is_err());
            Ok(struck)
        })?;
        ensure!(failures >= 15, "{failures}");

        let (_caller, failures) = sweep_step(Injection::Allocation, call)?;
        ensure!(failures >= 20, "{failures}");
        drop(listener);
        remove(device, 0)
    }

    #[test]
    fn a_buffer_that_cannot_grow_stays_as_it_was() -> Result {
        let failures = Injection::sweep(|passes| {
            let (mut grown, mut tail) = (buffer(&[100], 1)?, buffer(&[1; 5], 2)?);
            let (resized, struck) = Injection::Allocation.during(passes, || grown.resize(20_000));
            ensure!(resized.is_ok() || holds(&grown, 100, 1));
            let len = grown.len();
            let (appended, _) = Injection::Allocation.during(0, || grown.append(&mut tail));
            ensure!(appended.is_ok() || (grown.len() == len && holds(&tail, 5, 2)));
            Ok(struck)
        })?;
        ensure!(failures >= 4, "{failures}");
        Ok(())
    }
}
