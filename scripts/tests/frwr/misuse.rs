// SPDX-License-Identifier: GPL-2.0

//! Each line that ends in an error code must fail to compile with it, and no other line may.

#![forbid(unsafe_code)]

use kernel::{prelude::*, time::Delta};
use rdma_rw_rs::{
    conn::{Access, Buffer, Connection, Region},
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
