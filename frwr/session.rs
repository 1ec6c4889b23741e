// SPDX-License-Identifier: GPL-2.0

//! One directory on a server, and the stream that is open in it.

use crate::{
    link::Settings,
    stream::{Download, Listing, Upload},
    transport::{Reply, Statistics, Transport},
    wire::nfs::{self, Attributes, Call, Handle, Kind},
};
use kernel::{
    iov::{IovIterDest, IovIterSource},
    str::CString,
};
use rdma_rw_rs::prelude::*;

enum Stream {
    Download(Download),
    Upload(Upload),
    Listing(Listing),
    /// None is open. One that failed must not go on, since it has lost data.
    Closed(Error),
}

pub(crate) struct Session {
    rpc: Transport,
    directory: Handle,
    max_read: usize,
    max_write: usize,
    /// The name that an upload has until it is whole.
    temporary: CString,
    stream: Stream,
}

impl Session {
    pub(crate) fn connect(settings: Settings, directory: Handle) -> Result<Self> {
        let temporary = CString::try_from_fmt(fmt!(".frwr-{:016x}", settings.nonce))?;
        let mut rpc = Transport::connect(settings)?;
        let reply = rpc.call(&directory, Call::FsInfo, None)?;
        let (max_read, max_write) = nfs::decode_fsinfo(reply.results()?)?;
        Ok(Self {
            max_read: rpc.max_payload().min(max_read as usize),
            max_write: rpc.max_payload().min(max_write as usize),
            rpc,
            directory,
            temporary,
            stream: Stream::Closed(EBADF),
        })
    }

    pub(crate) fn statistics(&self) -> Statistics {
        self.rpc.statistics()
    }

    /// Starts to download the regular file `name`.
    pub(crate) fn open(&mut self, name: &[u8]) -> Result<Attributes> {
        self.stream = Stream::Closed(EBADF);
        let (file, attributes) = self.stat(name)?;
        match attributes.kind {
            Kind::Regular => {}
            Kind::Directory => return Err(EISDIR),
            Kind::Other => return Err(ENXIO),
        }
        self.stream = Stream::Download(Download::new(file, attributes.size, self.max_read));
        Ok(attributes)
    }

    pub(crate) fn list(&mut self) {
        self.stream = Stream::Listing(Listing::new(self.directory));
    }

    /// Starts an upload that is to become `name`, from the beginning.
    pub(crate) fn create(&mut self, name: &[u8], mode: u32) -> Result {
        self.stream = Stream::Closed(EBADF);
        match self.stat(name) {
            Ok((_, attributes)) if attributes.kind == Kind::Directory => return Err(EISDIR),
            Ok(_) | Err(ENOENT) => {}
            Err(error) => return Err(error),
        }
        let name = self.temporary.to_bytes();
        let create = Call::Create { name, mode };
        succeeded(self.rpc.call(&self.directory, create, None))?;
        let file = lookup(&mut self.rpc, &self.directory, name)?;
        self.stream = Stream::Upload(Upload::new(file, self.max_write));
        Ok(())
    }

    /// Commits the upload, and then gives it the name `to`.
    pub(crate) fn publish(&mut self, to: &[u8]) -> Result {
        let file = self.with_stream(|stream, rpc| match stream {
            Stream::Upload(upload) => upload.commit(rpc).map(|()| upload.file),
            _ => Err(EBADF),
        })?;
        let from = self.temporary.to_bytes();
        let rename = Call::Rename { from, to };
        match succeeded(self.rpc.call(&self.directory, rename, None)) {
            // The call was repeated, and had worked the first time.
            Err(ENOENT) if lookup(&mut self.rpc, &self.directory, to)? == file => {}
            result => result?,
        }
        self.stream = Stream::Closed(EBADF);
        Ok(())
    }

    /// Removes an upload that was not published.
    pub(crate) fn discard(&mut self) -> Result {
        self.stream = Stream::Closed(EBADF);
        let name = self.temporary.to_bytes();
        succeeded(self.rpc.call(&self.directory, Call::Remove { name }, None))
    }

    pub(crate) fn read(&mut self, to: &mut IovIterDest<'_>) -> Result<usize> {
        self.with_stream(|stream, rpc| match stream {
            Stream::Download(download) => download.read(rpc, to),
            Stream::Listing(listing) => listing.read(rpc, to),
            _ => Err(EBADF),
        })
    }

    pub(crate) fn write(&mut self, from: &mut IovIterSource<'_>) -> Result<usize> {
        self.with_stream(|stream, rpc| match stream {
            Stream::Upload(upload) => upload.write(rpc, from),
            _ => Err(EBADF),
        })
    }

    fn with_stream<T>(
        &mut self,
        step: impl FnOnce(&mut Stream, &mut Transport) -> Result<T>,
    ) -> Result<T> {
        if let Stream::Closed(error) = self.stream {
            return Err(error);
        }
        step(&mut self.stream, &mut self.rpc).inspect_err(|&error| {
            if error != EINTR {
                self.stream = Stream::Closed(error);
            }
        })
    }

    fn stat(&mut self, name: &[u8]) -> Result<(Handle, Attributes)> {
        let file = lookup(&mut self.rpc, &self.directory, name)?;
        let reply = self.rpc.call(&file, Call::GetAttr, None)?;
        Ok((file, nfs::decode_getattr(reply.results()?)?))
    }
}

fn lookup(rpc: &mut Transport, directory: &Handle, name: &[u8]) -> Result<Handle> {
    let reply = rpc.call(directory, Call::Lookup { name }, None)?;
    Ok(nfs::decode_lookup(reply.results()?)?)
}

fn succeeded(reply: Result<Reply>) -> Result {
    reply?.results().map(|_| ())
}
