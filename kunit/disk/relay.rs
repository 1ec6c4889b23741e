// SPDX-License-Identifier: GPL-2.0

//! A pool's buffers on their way from a peer to a disk and back, as in a storage server.

use crate::{
    rig::*,
    service::{config, remove, strict, Service},
};
use core::net::IpAddr;
use kernel::prelude::*;
use rdma_fixture::{
    conn::{LONG, STRICT},
    ensure, ensure_eq,
};
use rdma_rw_rs::{
    conn::{Access, Batch, BufferPool, Region},
    disk::Io,
};
use rdma_strict::{Device, Dma, Profile};

/// More than two extents, and no whole number of pages.
const LEN: usize = 72 * 1024 + 512;

pub(crate) fn pool(limit: usize) -> Result<BufferPool> {
    BufferPool::new(limit, LONG)
}

/// Moves bytes there and back twice. Returns how many mappings `device` made the second time.
pub(crate) fn relay(address: IpAddr, force_mr: bool, device: Option<&Device>) -> Result<u64> {
    let mut config = config();
    config.force_mr = force_mr;
    let (service, disk) = (Service::new(address, &config)?, open(SMALL)?);
    let (queue, pool) = (&service.queue, pool(1 << 20)?);
    let (buffers, mut maps) = (queue.buffers(&pool)?, 0);
    for seed in [1, 2] {
        let (_source, from) = service.expose(LEN, seed, Access::Read)?;
        let (sink, to) = service.expose(LEN - 1024, 0xff, Access::Write)?;
        let count = || device.map_or(0, |device| device.counts().maps);
        let before = count();
        queue.post(Batch::read(1, buffers.get(LEN)?, &[from]))?;
        disk.post(queue, 2, Io::write(0, service.success(1)?))?;
        // The disk's read must replace these bytes, and the device must not see them.
        drop(fill(service.success(2)?, 0xee));
        disk.post(queue, 3, Io::read(0, buffers.get(LEN)?))?;

        // Neither the slices nor the regions end where an extent does.
        let data = service.success(3)?.freeze()?;
        let parts = [data.slice(1024..5000)?, data.slice(5000..LEN)?];
        let rest = Region {
            addr: to.addr + 40_000,
            len: to.len - 40_000,
            ..to
        };
        let regions = [Region { len: 40_000, ..to }, rest];
        queue.post(Batch::write(4, &parts, &regions).send(b"done"))?;
        service.success(4)?;
        service.peer.receive(LONG)?;
        maps = count() - before;
        ensure!(holds(&sink.invalidate().wait(LONG)?, seed, 1024));
    }
    ensure_eq!(pool.size(), 128 * 1024);
    service.stop()?;
    Ok(maps)
}

/// Removes the device while safe code has one buffer, the disk another, and a third is idle.
pub(crate) fn removal_leaves_buffers_as_they_are(dma: Dma) -> Result {
    let device = strict(&Profile::MLX5, dma)?;
    let (service, pool) = (Service::new(STRICT, &config())?, pool(1 << 20)?);
    let (queue, (gate, disk)) = (&service.queue, crate::gate::Gate::new()?);
    let buffers = queue.buffers(&pool)?;
    let (_source, from) = service.expose(8192, 1, Access::Read)?;
    queue.post(Batch::read(1, buffers.get(8192)?, &[from]))?;
    let held = service.success(1)?;
    ensure!(holds(&held, 1, 0));
    let held = fill(held, 2);
    let pending = disk.start(Io::read(0, buffers.get(8192)?))?;
    drop(buffers.get(8192)?);

    remove(device)?;
    ensure!(holds(&held, 2, 0));
    ensure_eq!(error_of(buffers.get(512)), Some(ENOTCONN));
    gate.release(1)?;
    ensure!(is_all(&pending.wait(LONG)?, crate::gate::BYTE));
    service.stop()?;
    drop(buffers);
    ensure_eq!(pool.size(), 8192);

    // It still serves on another device.
    let device = strict(&Profile::MLX5, dma)?;
    let service = Service::new(STRICT, &config())?;
    let (sink, to) = service.expose(8192, 0xff, Access::Write)?;
    service
        .queue
        .post(Batch::write(2, &[held.freeze()?], &[to]))?;
    service.success(2)?;
    ensure!(holds(&sink.invalidate().wait(LONG)?, 2, 0));
    ensure_eq!(pool.size(), 0);
    service.stop()?;
    remove(device)
}
