// SPDX-License-Identifier: GPL-2.0

//! One directory on a server, and the stream that is open in it.

use crate::{
    link::Settings,
    stream::{Download, Listing, Sizes, Upload},
    target::{lookup, perform, File},
    transport::{Statistics, Transport},
    wire::nfs::{Attributes, Call, Handle},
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
    sizes: Sizes,
    /// The name that an upload has until it is whole.
    temporary: CString,
    stream: Stream,
}

impl Session {
    pub(crate) fn connect(settings: Settings, directory: Handle) -> impl Init<Self, Error> {
        try_init!(Self {
            temporary: CString::try_from_fmt(fmt!(".frwr-{:016x}", settings.nonce))?,
            rpc: Transport::connect(settings)?,
            sizes: Sizes::ask(rpc, directory)?,
            directory,
            stream: Stream::Closed(EBADF),
        })
    }

    pub(crate) fn statistics(&self) -> Statistics {
        self.rpc.statistics()
    }

    /// Starts to download the regular file `name`.
    pub(crate) fn open(&mut self, name: &[u8]) -> Result<Attributes> {
        self.stream = Stream::Closed(EBADF);
        let File { handle, attributes } = File::find(&mut self.rpc, &self.directory, name)?;
        self.sizes.refresh(&mut self.rpc)?;
        self.stream = Stream::Download(Download::new(handle, attributes.size, self.sizes));
        Ok(attributes)
    }

    pub(crate) fn list(&mut self) {
        self.stream = Stream::Listing(Listing::new(self.sizes));
    }

    /// Starts an upload that is to become `name`, from the beginning.
    pub(crate) fn create(&mut self, name: &[u8], mode: u32) -> Result {
        self.stream = Stream::Closed(EBADF);
        let temporary = self.temporary.to_bytes();
        let file = File::create(&mut self.rpc, &self.directory, temporary, name, mode)?;
        self.sizes.refresh(&mut self.rpc)?;
        self.stream = Stream::Upload(Upload::new(file.handle, self.sizes));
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
        match perform(&mut self.rpc, &self.directory, rename) {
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
        let remove = Call::Remove { name };
        self.rpc.call_urgently(&self.directory, remove)?.results()?;
        Ok(())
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
}
