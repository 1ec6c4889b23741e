// SPDX-License-Identifier: GPL-2.0

//! The guest's disks, and buffers with known bytes.

use kernel::{prelude::*, time::Delta};
use rdma_fixture::{conn::LONG, eventually};
use rdma_rw_rs::{
    conn::Buffer,
    disk::{Disk, Io},
};

/// 8 MiB in blocks of 512 bytes. Its requests complete in a timer's interrupt.
pub(crate) const SMALL: &CStr = c"/dev/small";
/// Where a block of [`SMALL`] fails.
pub(crate) const BAD_BLOCK: u64 = 6 << 20;
/// 2 GiB in blocks of 4 KiB, which can be discarded. Its requests complete as they are submitted.
pub(crate) const LARGE: &CStr = c"/dev/large";

/// A time-out for what cannot happen.
pub(crate) const BRIEF: Delta = Delta::from_millis(20);

/// Waits until an earlier user has closed it.
pub(crate) fn open(path: &CStr) -> Result<Disk> {
    open_with(|| Disk::open(path))
}

pub(crate) fn open_with(open: impl Fn() -> Result<Disk>) -> Result<Disk> {
    let disk = core::cell::Cell::new(Err(EBUSY));
    eventually(|| {
        let attempt = open();
        let is_over = attempt.as_ref().err() != Some(&EBUSY);
        drop(disk.replace(attempt));
        is_over
    })?;
    disk.into_inner()
}

pub(crate) fn run(disk: &Disk, io: Io) -> Result<Buffer> {
    Ok(disk.start(io)?.wait(LONG)?)
}

pub(crate) fn error_of<T>(result: Result<T, impl Into<Error>>) -> Option<Error> {
    result.err().map(Into::into)
}

/// Each block of 512 bytes has one value, which its neighbours do not.
fn value(seed: u8, offset: usize) -> u8 {
    (offset / 512 % 251) as u8 ^ seed
}

/// Every chunk must be whole blocks, or the last.
pub(crate) fn fill(mut buffer: Buffer, seed: u8) -> Buffer {
    let blocks = buffer.chunks_mut().flat_map(|chunk| chunk.chunks_mut(512));
    for (index, block) in blocks.enumerate() {
        block.fill(value(seed, index * 512));
    }
    buffer
}

pub(crate) fn filled(len: usize, seed: u8) -> Result<Buffer> {
    Ok(fill(Buffer::new(len)?, seed))
}

/// Whether it has the bytes of [`fill`], from `skip` on.
pub(crate) fn holds(buffer: &Buffer, seed: u8, skip: usize) -> bool {
    let blocks = buffer.chunks().flat_map(|chunk| chunk.chunks(512));
    let is_right = |(index, block): (usize, &[u8])| {
        *block == [value(seed, skip + index * 512); 512][..block.len()]
    };
    !buffer.is_empty() && blocks.enumerate().all(is_right)
}

pub(crate) fn is_all(buffer: &Buffer, byte: u8) -> bool {
    let mut blocks = buffer.chunks().flat_map(|chunk| chunk.chunks(512));
    !buffer.is_empty() && blocks.all(|block| *block == [byte; 512][..block.len()])
}
