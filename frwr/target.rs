// SPDX-License-Identifier: GPL-2.0

//! Looking a file up, and making the file that is to replace it.

use crate::{
    transport::Transport,
    wire::{
        nfs::{self, Attributes, Call, Handle, Kind},
        WireError,
    },
};
use rdma_rw_rs::prelude::*;

const OWNER: u32 = 0o700;
const OWNER_WRITES: u32 = 0o200;
const GROUP: u32 = 0o070;
const EVERYONE: u32 = 0o777;

pub(crate) fn lookup(rpc: &mut Transport, directory: &Handle, name: &[u8]) -> Result<Handle> {
    let reply = rpc.call(directory, Call::Lookup { name }, None)?;
    Ok(nfs::decode_lookup(reply.results()?)?)
}

/// Makes a call whose results say nothing but that it worked.
pub(crate) fn perform(rpc: &mut Transport, handle: &Handle, call: Call<'_>) -> Result {
    rpc.call(handle, call, None)?.results()?;
    Ok(())
}

/// A regular file.
pub(crate) struct File {
    pub(crate) handle: Handle,
    pub(crate) attributes: Attributes,
}

impl File {
    pub(crate) fn find(rpc: &mut Transport, directory: &Handle, name: &[u8]) -> Result<Self> {
        let handle = lookup(rpc, directory, name)?;
        let attributes = nfs::decode_getattr(rpc.call(&handle, Call::GetAttr, None)?.results()?)?;
        match attributes.kind {
            Kind::Regular => Ok(Self { handle, attributes }),
            Kind::Directory => Err(EISDIR),
            Kind::Symlink => Err(ELOOP),
            Kind::Other => Err(ENXIO),
        }
    }

    /// Creates `name`, empty, to be renamed to `target`. `mode` applies if that is absent.
    pub(crate) fn create(
        rpc: &mut Transport,
        directory: &Handle,
        name: &[u8],
        target: &[u8],
        mode: u32,
    ) -> Result<Self> {
        let old = match Self::find(rpc, directory, target) {
            // Its other names would keep the old bytes.
            Ok(old) if old.attributes.links > 1 => return Err(EMLINK),
            Ok(old) => Some(old),
            Err(ENOENT) => None,
            Err(error) => return Err(error),
        };
        let mode = old.as_ref().map_or(mode, |old| old.attributes.mode & OWNER);
        perform(rpc, directory, Call::Create { name, mode })?;
        let new = Self::find(rpc, directory, name)?;
        if let Some(old) = old {
            new.take_after(rpc, &old)?;
        }
        Ok(new)
    }

    /// Takes over owner, group, ACL and mode, in an order that never lets anyone else in.
    fn take_after(&self, rpc: &mut Transport, old: &Self) -> Result {
        let Attributes { uid, gid, mode, .. } = old.attributes;
        // The new file's owner is whom the server takes the caller for.
        if self.attributes.uid != 0 && mode & OWNER_WRITES == 0 {
            return Err(EACCES);
        }
        let set = |rpc: &mut Transport, mode| {
            perform(rpc, &self.handle, Call::SetAttr { uid, gid, mode })
        };
        if (self.attributes.uid, self.attributes.gid) != (uid, gid) {
            match set(rpc, mode & OWNER) {
                Err(EPERM) => return Err(EOWNERDEAD),
                result => result?,
            }
        }
        // These bits mask an ACL, so without them there is none that counts.
        if mode & GROUP != 0 {
            self.copy_acl(rpc, old)?;
        }
        if mode & EVERYONE != mode & OWNER {
            set(rpc, mode & EVERYONE)?;
        }
        Ok(())
    }

    /// That also removes the entries which the new file has inherited from its directory.
    fn copy_acl(&self, rpc: &mut Transport, old: &Self) -> Result {
        let reply = rpc.call(&old.handle, Call::GetAcl, None)?;
        let copied = match reply.results().and_then(nfs::decode_getacl) {
            Ok(acl) => {
                let reply = rpc.call(&self.handle, Call::SetAcl { acl }, None)?;
                reply.results().map(|_| ())
            }
            Err(error) => Err(error),
        };
        match copied {
            // The server, or its file system, has no ACLs.
            Err(WireError::Unsupported | nfs::NOT_SUPPORTED) => Ok(()),
            result => Ok(result?),
        }
    }
}
