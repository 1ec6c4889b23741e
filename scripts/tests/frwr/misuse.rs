// SPDX-License-Identifier: GPL-2.0

//! Each line that ends in an error code must fail to compile with it, and no other line may.

#![forbid(unsafe_code)]

use kernel::{prelude::*, time::Delta};
use rdma_rw_rs::{
    conn::{Access, Batch, Buffer, Connection, Frozen, Queue, Received, Region, Request, Server},
    mr_pool::MrPool,
};

const T: Delta = Delta::ZERO;

/// Reads a posted buffer.
pub fn posted(connection: &Connection, buffer: Buffer, region: Region) -> Result<Buffer> {
    let pending = connection.read_into(buffer, region, T)?;
    let _ = buffer.chunks().next(); // E0382
    Ok(pending.wait(T)?)
}

/// Keeps a reference into a buffer across its registration.
pub fn borrowed(connection: &Connection, buffer: Buffer) -> Result<usize> {
    let bytes = buffer.chunks().next();
    let _registration = connection.register(buffer, Access::Write, T)?; // E0505
    Ok(bytes.map_or(0, <[u8]>::len))
}

/// Uses a registration after invalidating it.
pub fn invalidated(connection: &Connection, buffer: Buffer) -> Result<Buffer> {
    let registration = connection.register(buffer, Access::Read, T)?;
    let pending = registration.invalidate();
    let _ = registration.regions(); // E0382
    Ok(pending.wait(T)?)
}

/// Takes the buffer out of one operation twice.
pub fn waited_twice(connection: &Connection, region: Region) -> Result {
    let pending = connection.read(region, T)?;
    pending.wait(T)?;
    pending.wait(T)?; // E0382
    Ok(())
}

/// Returns an MR twice.
pub fn returned_twice(pool: MrPool<'_>) -> Result {
    let lease = pool.get().ok_or(EAGAIN)?;
    drop(lease);
    drop(lease); // E0382
    Ok(())
}

/// Changes a source that an operation may share.
pub fn shared(source: &mut Frozen) {
    for chunk in source.chunks() {
        chunk[0] = 1; // E0594
    }
}

/// Changes a buffer after freezing it.
pub fn frozen(mut buffer: Buffer) -> Result<Frozen> {
    let source = buffer.freeze()?;
    buffer.copy_from(0, b"x")?; // E0382
    Ok(source)
}

/// Reads the sink of a batch.
pub fn batched(queue: &Queue<()>, sink: Buffer, regions: &[Region]) -> Result<usize> {
    queue.post(Batch::read((), sink, regions))?;
    Ok(sink.chunks().count()) // E0382
}

/// Keeps the bytes of a message whose receive is posted again.
pub fn kept<'a>(message: Received<'a>) -> &'a [u8] {
    &message // E0515
}

/// Keeps a request until its server may have stopped.
pub fn deferred(address: core::net::SocketAddr) -> Result<Server> {
    let mut later = KVec::<Request<'static>>::new();
    Server::start(address, move |request| {
        let _ = later.push(request, GFP_KERNEL); // E0521
    })
}
