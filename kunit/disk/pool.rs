// SPDX-License-Identifier: GPL-2.0

//! What a pool promises: lasting mappings, a limit, turns, shrinking, and privacy.

use crate::{
    relay::{pool, relay, removal_leaves_buffers_as_they_are},
    rig::*,
    service::{config, remove, strict, Service, HEADER},
};
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma_fixture::{
    conn::{Pair, LONG, RXE, SIW, STRICT},
    ensure, ensure_eq, eventually, Injection,
};
use rdma_rw_rs::conn::{Access, Batch, Buffer, BufferPool};
use rdma_strict::{Dma, Fault, Profile};

/// Runs `test` with a connection on the strict device.
fn with_pair(test: impl FnOnce(&Pair) -> Result) -> Result {
    let device = strict(&Profile::MLX5, Dma::Direct)?;
    let pair = Pair::new(STRICT, &config())?;
    test(&pair)?;
    pair.close()?;
    remove(device)
}

#[kunit_tests(disk_pool)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_mapped_once_for_network_and_disk() -> Result {
        for (profile, dma, force_mr) in [
            (Profile::MLX5, Dma::Iommu, false),
            (Profile::QEDR_ROCE, Dma::Direct, true),
            (Profile::CXGB4, Dma::Direct, false),
        ] {
            let device = strict(&profile, dma)?;
            ensure_eq!(relay(STRICT, force_mr, Some(&device))?, 0);
            remove(device)?;
        }
        relay(RXE, false, None)?;
        relay(SIW, false, None).map(drop)
    }

    #[test]
    fn the_device_can_go_while_buffers_are_out() -> Result {
        removal_leaves_buffers_as_they_are(Dma::Iommu)
    }

    #[test]
    fn receives_swap_buffers_without_mapping_or_emptying_the_pool() -> Result {
        let (device, mut config) = (strict(&Profile::MLX5, Dma::Iommu)?, config());
        config.max_payload = PAGE_SIZE;
        let (service, pool) = (Service::new(STRICT, &config)?, pool(PAGE_SIZE)?);
        service.log.lock().spares = Some(service.queue.buffers(&pool)?);
        let (mut message, mut maps) = ([0; HEADER + 700], 0);
        for round in 1..=8 {
            // By now each receive has a buffer of the pool.
            if round == 6 {
                maps = device.counts().maps;
            }
            message.fill(round);
            let payload = service.payload_of(&message)?;
            ensure!(payload.len() == 700 && is_all(&payload, round));
            service.peer.flush(LONG)?;
        }
        ensure_eq!((device.counts().maps, pool.size()), (maps, PAGE_SIZE));
        service.log.lock().spares = None;
        ensure_eq!(pool.size(), 0);
        service.stop()?;
        remove(device)
    }

    #[test]
    fn an_empty_pool_serves_its_connections_in_turn() -> Result {
        let (device, pool) = (strict(&Profile::MLX5, Dma::Direct)?, pool(4 * PAGE_SIZE)?);
        let service = Service::new(STRICT, &config())?;
        let (patient, greedy) = (service.queue.buffers(&pool)?, service.peer.buffers(&pool)?);
        ensure_eq!(error_of(greedy.get(4 * PAGE_SIZE + 1)), Some(E2BIG));
        ensure_eq!(error_of(greedy.get(usize::MAX)), Some(E2BIG));
        let (first, second) = (greedy.get(PAGE_SIZE + 1)?, greedy.get(2 * PAGE_SIZE)?);
        ensure!(patient.try_get(1).is_none());
        ensure_eq!(error_of(patient.get(4 * PAGE_SIZE)), Some(EAGAIN));

        drop(first);
        ensure_eq!(error_of(greedy.wait(2 * PAGE_SIZE, BRIEF)), Some(EAGAIN));
        ensure_eq!(
            (service.log.lock().readies, pool.size()),
            (0, 2 * PAGE_SIZE)
        );
        drop(second);
        ensure_eq!(error_of(greedy.get(1)), Some(EAGAIN));
        eventually(|| service.log.lock().readies == 1)?;
        let whole = patient.get(4 * PAGE_SIZE)?;
        ensure_eq!(pool.size(), 4 * PAGE_SIZE);

        // The disk's interrupt drops the buffer, and so wakes the thread.
        let disk = open(SMALL)?;
        drop(disk.start(rdma_rw_rs::disk::Io::write(0, whole))?);
        ensure_eq!(greedy.wait(1, LONG)?.len(), 1);
        service.stop()?;
        remove(device)
    }

    #[test]
    fn idle_buffers_are_freed() -> Result {
        with_pair(|pair| {
            let pool = BufferPool::new(1 << 20, BRIEF)?;
            let buffers = pair.owner.buffers(&pool)?;
            let kept = buffers.get(PAGE_SIZE)?;
            drop([buffers.get(PAGE_SIZE)?, buffers.get(3 * PAGE_SIZE)?]);
            eventually(|| pool.size() == PAGE_SIZE)?;
            drop(kept);
            eventually(|| pool.size() == 0)
        })
    }

    #[test]
    fn no_connection_gets_the_bytes_of_another() -> Result {
        with_pair(|pair| {
            let pool = pool(2 * PAGE_SIZE)?;
            let (ours, theirs) = (pair.peer.buffers(&pool)?, pair.owner.buffers(&pool)?);
            drop(fill(ours.get(2 * PAGE_SIZE)?, 7));
            ensure!(holds(&ours.get(PAGE_SIZE + 1)?, 7, 0));
            ensure!(is_all(&theirs.get(2 * PAGE_SIZE)?, 0));

            // Nor by way of a buffer that the other connection has borrowed.
            let (_source, region) = pair.expose(filled(PAGE_SIZE, 8)?, Access::Read)?;
            let sink = pair.peer.read_into(theirs.get(PAGE_SIZE)?, region, LONG)?;
            ensure!(holds(&sink.wait(LONG)?, 8, 0));
            ensure!(is_all(&theirs.get(PAGE_SIZE)?, 0));
            let (sink, region) = pair.expose(ours.get(PAGE_SIZE)?, Access::Write)?;
            pair.peer
                .write(filled(PAGE_SIZE, 9)?, region, LONG)?
                .wait(LONG)?;
            ensure!(holds(&sink.invalidate().wait(LONG)?, 9, 0));
            ensure!(is_all(&ours.get(PAGE_SIZE)?, 0));
            Ok(())
        })
    }

    #[test]
    fn tcp_keeps_no_reference_to_a_source() -> Result {
        const LEN: usize = 16 * 1024;
        let (service, pool) = (Service::new(SIW, &config())?, pool(LEN)?);
        let (queue, buffers) = (&service.queue, service.queue.buffers(&pool)?);
        let (sink, to) = service.expose(LEN, 0xff, Access::Write)?;
        queue.post(Batch::write(
            1,
            &[fill(buffers.get(LEN)?, 1).freeze()?],
            &[to],
        ))?;
        service.success(1)?;
        // The packets are still held back.
        drop(fill(buffers.get(LEN)?, 2));
        queue.post_detached(Batch::new(()).send(b"done"))?;
        service.peer.receive(LONG)?;
        ensure!(service.log.lock().outcomes.is_empty());
        ensure!(holds(&sink.invalidate().wait(LONG)?, 1, 0));
        service.stop()
    }

    #[test]
    fn a_buffer_that_was_taken_apart_never_returns() -> Result {
        with_pair(|pair| {
            let pool = pool(8 * PAGE_SIZE)?;
            let buffers = pair.peer.buffers(&pool)?;
            let mut head = fill(buffers.get(2 * PAGE_SIZE)?, 3);
            let tail = head.split_off(512)?;
            drop(head);
            drop(fill(buffers.get(2 * PAGE_SIZE)?, 4));
            ensure!(holds(&tail, 3, 512) && pool.size() == 4 * PAGE_SIZE);
            drop(tail);

            // Growing shows zeroes, within its memory and beyond it.
            let mut grown = buffers.get(2 * PAGE_SIZE)?;
            for len in [512, PAGE_SIZE + 512, 3 * PAGE_SIZE] {
                grown.resize(len)?;
            }
            let mut joined = fill(buffers.get(512)?, 5);
            joined.append(&mut grown)?;
            let (sink, region) = pair.expose(Buffer::new(joined.len())?, Access::Write)?;
            drop(pair.peer.write(joined, region, LONG)?.wait(LONG)?);
            let mut first = sink.invalidate().wait(LONG)?;
            let (zeroes, second) = (first.split_off(1024)?, first.split_off(512)?);
            ensure!(holds(&first, 5, 0) && holds(&second, 4, 0) && is_all(&zeroes, 0));
            drop(grown);
            ensure_eq!(pool.size(), 0);
            Ok(())
        })
    }

    #[test]
    fn a_failed_allocation_or_mapping_costs_the_pool_nothing() -> Result {
        let (device, pool) = (strict(&Profile::MLX5, Dma::Iommu)?, pool(1 << 20)?);
        let pair = Pair::new(STRICT, &config())?;
        for injection in [
            Injection::Allocation,
            Injection::Device(&device, Fault::DmaMapping),
        ] {
            let faults = Injection::sweep(|passes| {
                let attempt = || pair.peer.buffers(&pool)?.get(65536).map(drop);
                let (result, has_struck) = injection.during(passes, attempt);
                ensure!((has_struck || result.is_ok()) && pool.size() == 0);
                Ok(has_struck)
            })?;
            ensure!(faults > 0);
        }
        pair.close()?;
        remove(device)
    }
}
