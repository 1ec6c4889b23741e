// SPDX-License-Identifier: GPL-2.0

//! A file or a directory as a stream of bytes, with read-ahead and write-behind.
//!
//! A stream holds a buffer for each call in flight and one more, however long it is.

use crate::{
    link::Extent,
    transport::Transport,
    wire::{
        nfs::{self, Call, Cursor, Handle},
        rpcrdma::Chunk,
        xdr::padding,
        WireError,
    },
};
use core::mem;
use kernel::{
    iov::{IovIterDest, IovIterSource},
    sizes::{SZ_32K, SZ_4K},
};
use rdma_rw_rs::{conn::Buffer, prelude::*};

/// The most that one READDIR asks for.
const LISTING_LEN: usize = SZ_32K;

/// The largest READ and WRITE. A server that has restarted may take less than before.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    directory: Handle,
    /// The connection on which the server told them.
    connection: u64,
    read: usize,
    write: usize,
}

impl Sizes {
    /// Drops the replies to all earlier calls.
    pub(crate) fn ask(rpc: &mut Transport, directory: Handle) -> Result<Self> {
        let reply = rpc.call(&directory, Call::FsInfo, None)?;
        let (read, write) = nfs::decode_fsinfo(reply.results()?)?;
        Ok(Self {
            directory,
            connection: rpc.connections(),
            read: rpc.max_payload().min(read as usize),
            write: rpc.max_payload().min(write as usize),
        })
    }

    fn are_stale(&self, rpc: &Transport) -> bool {
        self.connection != rpc.connections()
    }

    /// Asks again if they are stale, and returns whether they have shrunk.
    pub(crate) fn refresh(&mut self, rpc: &mut Transport) -> Result<bool> {
        let old = *self;
        if self.are_stale(rpc) {
            *self = Self::ask(rpc, self.directory)?;
        }
        Ok(self.read < old.read || self.write < old.write)
    }
}

/// Gives `spare` a new length, or allocates if it has no pages. Either is charged to the caller.
fn reuse(spare: &mut Buffer, len: usize) -> Result<Buffer> {
    if spare.is_empty() {
        return Buffer::accounted(len);
    }
    spare.resize(len)?;
    Ok(mem::take(spare))
}

pub(crate) struct Download {
    file: Handle,
    /// The size when the file was opened. It bounds the read-ahead, but not the copy.
    size: u64,
    sizes: Sizes,
    /// The offsets up to which data has been asked for, and has arrived.
    requested: u64,
    arrived: u64,
    ended: bool,
    /// The latest data, of which the reader has had `delivered` bytes.
    data: Buffer,
    delivered: usize,
}

impl Download {
    pub(crate) fn new(file: Handle, size: u64, sizes: Sizes) -> Self {
        Self {
            file,
            size,
            sizes,
            requested: 0,
            arrived: 0,
            ended: false,
            data: Buffer::default(),
            delivered: 0,
        }
    }

    pub(crate) fn read(&mut self, rpc: &mut Transport, to: &mut IovIterDest<'_>) -> Result<usize> {
        while self.delivered == self.data.len() {
            if self.ended {
                return Ok(0);
            }
            self.refresh_sizes(rpc)?;
            self.read_ahead(rpc)?;
            match self.take_reply(rpc) {
                Err(EBADR) if self.refresh_sizes(rpc)? => {}
                result => result?,
            }
        }
        let before = self.delivered;
        for chunk in self.data.chunks_from(before) {
            let copied = to.copy_to_iter(chunk);
            self.delivered += copied;
            if copied < chunk.len() {
                break;
            }
        }
        some_or_fault(self.delivered - before)
    }

    fn refresh_sizes(&mut self, rpc: &mut Transport) -> Result<bool> {
        // Asking drops what was read ahead.
        if self.sizes.are_stale(rpc) {
            self.requested = self.arrived;
        }
        self.sizes.refresh(rpc)
    }

    fn read_ahead(&mut self, rpc: &mut Transport) -> Result {
        while rpc.is_idle() || (!rpc.is_full() && self.requested < self.size) {
            let offset = self.requested;
            let len = match self.size.saturating_sub(offset) {
                0 => self.sizes.read,
                left => left.min(self.sizes.read as u64) as usize,
            };
            // Some servers write the XDR padding too.
            let buffer = reuse(&mut self.data, len + padding(len))?;
            self.delivered = 0;
            let count = len as u32;
            let (call, bulk) = (Call::Read { offset, count }, (Chunk::Write, buffer));
            rpc.submit(&self.file, call, Some(bulk), Extent { offset, len })?;
            self.requested = offset.checked_add(len as u64).ok_or(EFBIG)?;
        }
        Ok(())
    }

    fn take_reply(&mut self, rpc: &mut Transport) -> Result {
        let reply = rpc.next_reply()?;
        // After a short read, those behind it are for the wrong place.
        if reply.extent.offset != self.arrived {
            return Ok(());
        }
        let (len, ended) = nfs::decode_read(reply.results()?, reply.extent.len, reply.placed)?;
        self.arrived += len as u64;
        self.ended = ended;
        if len < reply.extent.len {
            self.requested = self.arrived;
        }
        self.data = reply.buffer;
        self.delivered = 0;
        self.data.resize(len)
    }
}

pub(crate) struct Upload {
    pub(crate) file: Handle,
    sizes: Sizes,
    offset: u64,
    verifier: Option<u64>,
    spare: Buffer,
}

impl Upload {
    pub(crate) fn new(file: Handle, sizes: Sizes) -> Self {
        Self {
            file,
            sizes,
            offset: 0,
            verifier: None,
            spare: Buffer::default(),
        }
    }

    pub(crate) fn write(
        &mut self,
        rpc: &mut Transport,
        from: &mut IovIterSource<'_>,
    ) -> Result<usize> {
        while rpc.is_full() {
            self.take_reply(rpc)?;
        }
        let len = from.len().min(self.sizes.write);
        let mut buffer = reuse(&mut self.spare, len)?;
        for chunk in buffer.chunks_mut() {
            if from.copy_from_iter(chunk) < chunk.len() {
                return Err(EFAULT);
            }
        }
        self.submit(rpc, self.offset, buffer)?;
        self.offset = self.offset.checked_add(len as u64).ok_or(EFBIG)?;
        Ok(len)
    }

    /// Returns once all that was written is on the server's stable storage.
    pub(crate) fn commit(&mut self, rpc: &mut Transport) -> Result {
        while !rpc.is_idle() {
            self.take_reply(rpc)?;
        }
        let reply = rpc.call(&self.file, Call::Commit, None)?;
        self.check_verifier(nfs::decode_commit(reply.results()?)?)
    }

    fn submit(&self, rpc: &mut Transport, offset: u64, data: Buffer) -> Result {
        let len = data.len();
        let count = len as u32;
        let (call, bulk) = (Call::Write { offset, count }, (Chunk::Read, data));
        rpc.submit(&self.file, call, Some(bulk), Extent { offset, len })
    }

    fn take_reply(&mut self, rpc: &mut Transport) -> Result {
        let reply = match rpc.next_reply() {
            // The data of the WRITEs that it refused is gone, as after any restart.
            Err(EBADR) if self.sizes.are_stale(rpc) => return Err(ENETRESET),
            reply => reply?,
        };
        let Extent { offset, len } = reply.extent;
        // Not a WRITE, but a call that a signal left behind.
        if len == 0 {
            return Ok(());
        }
        let (written, verifier) = nfs::decode_write(reply.results()?, len)?;
        self.check_verifier(verifier)?;
        if written < len {
            let mut rest = Buffer::accounted(len - written)?;
            let mut position = written;
            for chunk in rest.chunks_mut() {
                reply.buffer.copy_to(position, chunk)?;
                position += chunk.len();
            }
            self.submit(rpc, offset + written as u64, rest)?;
        }
        self.spare = reply.buffer;
        Ok(())
    }

    /// A new verifier means that the server restarted, and may have lost earlier writes.
    fn check_verifier(&mut self, verifier: u64) -> Result {
        if *self.verifier.get_or_insert(verifier) != verifier {
            return Err(ENETRESET);
        }
        Ok(())
    }
}

/// The names in a directory, each followed by a NUL.
pub(crate) struct Listing {
    sizes: Sizes,
    next: Option<Cursor>,
    names: KVec<u8>,
    delivered: usize,
}

impl Listing {
    pub(crate) fn new(sizes: Sizes) -> Self {
        Self {
            sizes,
            next: Some(Cursor::default()),
            names: KVec::new(),
            delivered: 0,
        }
    }

    pub(crate) fn read(&mut self, rpc: &mut Transport, to: &mut IovIterDest<'_>) -> Result<usize> {
        while self.delivered == self.names.len() {
            let Some(cursor) = self.next else {
                return Ok(0);
            };
            match self.fetch(rpc, cursor) {
                Err(EBADR) if self.sizes.refresh(rpc)? => {}
                result => result?,
            }
        }
        let copied = to.copy_to_iter(self.names.get(self.delivered..).unwrap_or_default());
        self.delivered += copied;
        some_or_fault(copied)
    }

    fn fetch(&mut self, rpc: &mut Transport, cursor: Cursor) -> Result {
        let len = self.sizes.read.clamp(SZ_4K, LISTING_LEN);
        // The count leaves out the RPC header, which the chunk must hold too.
        let count = (len - 512) as u32;
        let bulk = (Chunk::Reply, Buffer::accounted(len)?);
        let call = Call::ReadDir { cursor, count };
        let reply = rpc.call(&self.sizes.directory, call, Some(bulk))?;
        let mut names = KVec::with_capacity(len, GFP_KERNEL_ACCOUNT)?;
        self.next = nfs::decode_readdir(reply.results()?, cursor, |name| {
            let mut bytes = [name, &[0]].into_iter().flatten();
            bytes
                .try_for_each(|&byte| names.push_within_capacity(byte))
                .map_err(|_| WireError::TooLong)
        })?;
        (self.names, self.delivered) = (names, 0);
        Ok(())
    }
}

/// A reader takes a count of zero for the end of the stream.
fn some_or_fault(copied: usize) -> Result<usize> {
    if copied == 0 {
        return Err(EFAULT);
    }
    Ok(copied)
}
