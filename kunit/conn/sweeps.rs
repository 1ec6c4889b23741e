// SPDX-License-Identifier: GPL-2.0

//! Fails each step of each call of the safe API in turn. Afterwards the connection still works,
//! or has ended and holds nothing.

use crate::{recorder::*, rig::*};
use core::net::{IpAddr, SocketAddr};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, Injection};
use rdma_rw_rs::conn::{Access, Batch, Buffer, Client, Endpoint, Listener, Region, Server};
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

/// Returns how many exchanges failed. With `fresh`, each has pools that still have to grow, and
/// memory to allocate and map that a connection keeps.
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

/// Posts a batch of each kind, and returns how many were refused or failed. Every one that started
/// must come back, with its buffer.
fn post_batches(
    ends: &Mixed,
    regions: [&[Region]; 2],
    injection: Injection<'_>,
    passes: u32,
) -> Result<(u32, bool)> {
    let (queue, mut failed, mut started) = (&ends.client, 0, 0);
    let (sources, mut sink) = ([buffer(&[10, 20], 3)?.freeze()?], buffer(&[10, 20], 2)?);
    let mut own = buffer(&[30], 4)?;
    let (waited, struck) = injection.during(passes, || {
        let mut note = |posted: Result| {
            if posted.is_ok() {
                started += 1
            } else {
                failed += 1
            }
        };
        let registration = queue.register(core::mem::take(&mut own), Access::Read);
        let batch = Batch::write(0, &sources, regions[1])
            .send(b"ab")
            .payload(&sources);
        note(queue.post(batch).map_err(Error::from));
        note(
            queue
                .post(Batch::read(30, core::mem::take(&mut sink), regions[0]))
                .map_err(Error::from),
        );
        note(
            registration
                .map_err(Error::from)
                .and_then(|registration| Ok(queue.invalidate(30, registration)?)),
        );
        while started > 0 {
            let record = ends.log.next()?;
            if let Call::Done(len, status) = record.call {
                ensure_eq!(record.buffer.len(), len as usize);
                (started, failed) = (started - 1, failed + u32::from(status.is_err()));
            }
        }
        Ok(())
    });
    waited?;
    let [source] = sources;
    ensure!(source.thaw().is_some());
    Ok((failed, struck))
}

/// Returns how many batches failed. Each try has a new connection, which has allocated nothing.
fn sweep_batches(injection: Injection<'_>, device: &Device) -> Result<u32> {
    let (mut config, mut failures) = (tiny(), 0);
    (config.transfer_mrs, config.registration_mrs) = (3..=3, 3..=3);
    Injection::sweep(|passes| {
        let ends = Mixed::new(STRICT, &config)?;
        let source = ends
            .peer
            .register(buffer(&[15, 15], 1)?, Access::Read, LONG)?;
        let sink = ends.expose(Buffer::new(30)?, Access::Write)?;
        let (failed, struck) =
            post_batches(&ends, [source.regions(), sink.regions()], injection, passes)?;
        ensure!(struck || failed == 0);
        failures += u32::from(failed > 0);
        ends.client.stop();
        ends.peer.wait_closed(LONG)?;
        is_empty(device)?;
        Ok(struck)
    })?;
    Ok(failures)
}

#[kunit_tests(faults_safe_api)]
mod tests {
    use super::*;

    #[test]
    fn each_allocation_of_an_exchange() -> Result {
        everywhere(0, |address| {
            let fresh = address == STRICT;
            let failures = sweep_exchange(address, Injection::Allocation, fresh)?;
            ensure!(failures >= 5, "{failures}");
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
            let fresh = matches!(fault, Fault::Allocation | Fault::DmaMapping);
            let failures =
                sweep_exchange(STRICT, injection, fresh).inspect_err(|_| pr_err!("{fault:?}\n"))?;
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
        ensure!(failures >= 2, "{failures}");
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
        ensure!(failures >= 8, "{failures}");

        let (_caller, failures) = sweep_step(Injection::Allocation, call)?;
        ensure!(failures >= 10, "{failures}");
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

    #[test]
    fn each_step_of_a_batch() -> Result {
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Iommu, c"strict-net")?;
        let failures = sweep_batches(Injection::Allocation, &device)?;
        ensure!(failures >= 5, "{failures}");
        for (fault, at_least) in [
            (Fault::DmaMapping, 5),
            (Fault::MrMapping, 4),
            (Fault::Post, 10),
            (Fault::Execution, 10),
        ] {
            let failures = sweep_batches(Injection::Device(&device, fault), &device)?;
            ensure!(failures >= at_least, "{fault:?}: {failures}");
        }
        remove(device, 0)
    }

    #[test]
    fn each_allocation_of_serving_and_attaching() -> Result {
        let device = strict()?;
        let start = || Server::start(SocketAddr::new(STRICT, 0), |_| {});
        let (server, failures) = sweep_step(Injection::Allocation, start)?;
        ensure!(failures >= 2, "{failures}");
        let failures = Injection::sweep(|passes| {
            let (endpoint, log) = (Endpoint::resolve(server.address(), LONG)?, Log::new()?);
            let attach = || endpoint.attach(&tiny(), Recorder(log.clone()));
            let (client, struck) = Injection::Allocation.during(passes, attach);
            if let Ok(client) = client {
                client.stop();
                ensure!(matches!(log.next()?.call, Call::Closed(_)));
            }
            log.expect(Call::Dropped)?;
            Ok(struck)
        })?;
        ensure!(failures >= 15, "{failures}");
        let failures = Injection::sweep(|passes| {
            let (log, to) = (Log::new()?, server.address());
            let start = || Client::start(to, LONG, &tiny(), Recorder(log.clone()));
            let (client, struck) = Injection::Allocation.during(passes, start);
            if let Ok(client) = client {
                client.stop();
                log.expect(Call::Closed(ESHUTDOWN))?;
            }
            log.expect(Call::Dropped)?;
            Ok(struck)
        })?;
        ensure!(failures >= 5, "{failures}");
        server.stop();
        remove(device, 0)
    }

    #[test]
    fn the_steady_state_allocates_only_what_the_caller_keeps() -> Result {
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Virtual, c"strict-net")?;
        let Pair { owner, peer } = &Pair::new(STRICT, &tiny())?;
        let mut buffers = [buffer(&[64], 1)?, buffer(&[64], 2)?];
        let mut exchange = || -> Result {
            let [source, sink] = core::mem::take(&mut buffers);
            let sink = owner.register(sink, Access::Write, LONG)?;
            owner.send(b"keys", LONG)?;
            owner.flush(LONG)?;
            peer.receive(LONG)?;
            let source = peer.write(source, sink.regions()[0], LONG)?.wait(LONG)?;
            peer.send_and_invalidate(b"done", sink.regions()[0].key, LONG)?;
            peer.flush(LONG)?;
            owner.receive(LONG)?;
            buffers = [source, sink.invalidate().wait(LONG)?];
            Ok(())
        };
        // Two places take turns on the owner's side.
        exchange()?;
        exchange()?;
        // Only the regions, since these messages are short.
        ensure_eq!(
            Injection::Allocation.during(1, &mut exchange),
            (Ok(()), false)
        );
        ensure_eq!(
            Injection::Allocation.during(0, &mut exchange),
            (Err(ENOMEM), true)
        );
        remove(device, 0)
    }
}
