// SPDX-License-Identifier: GPL-2.0

//! The procedures of NFS version 3 (RFC 1813) that copying and listing need, and the two of its
//! side protocol for POSIX ACLs.

use super::{
    xdr::{padding, require, Decoder, Encoder},
    Result, WireError,
};

pub(crate) const PROGRAM: u32 = 100003;
const ACL_PROGRAM: u32 = 100227;
pub(crate) const VERSION: u32 = 3;
pub(crate) const MAX_HANDLE: usize = 64;
pub(crate) const MAX_NAME: usize = 255;

/// The procedure that does nothing, and has neither arguments nor results.
pub(crate) const NULL: u32 = 0;

pub(crate) const NOT_SUPPORTED: WireError = WireError::Nfs(10004);
/// "Try again later", as while the server recalls a delegation.
pub(crate) const JUKEBOX: WireError = WireError::Nfs(10008);

const UNSTABLE: u32 = 0;
const UNCHECKED: u32 = 0;
const REGULAR: u32 = 1;
const DIRECTORY: u32 = 2;
const SYMLINK: u32 = 5;
/// Selects a file's own ACL, with its number of entries.
const ACCESS_ACL: u32 = 3;
const FATTR_LEN: usize = 84;
const WCC_ATTR_LEN: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle {
    bytes: [u8; MAX_HANDLE],
    len: usize,
}

impl Handle {
    pub(crate) fn new(handle: &[u8]) -> Result<Self> {
        let (mut bytes, len) = ([0; MAX_HANDLE], handle.len());
        let used = bytes.get_mut(..len).ok_or(WireError::TooLong)?;
        used.copy_from_slice(handle);
        Ok(Self { bytes, len })
    }

    fn encode(&self, out: &mut Encoder<'_>) -> Result {
        out.opaque(self.bytes.get(..self.len).unwrap_or_default())
    }

    fn decode(results: &mut Decoder<'_>) -> Result<Self> {
        Self::new(results.opaque(MAX_HANDLE)?)
    }
}

/// A place in a directory. The default is its beginning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    cookie: u64,
    verifier: u64,
}

/// A procedure with the arguments that follow its file handle.
#[derive(Clone, Copy)]
pub(crate) enum Call<'a> {
    GetAttr,
    SetAttr { uid: u32, gid: u32, mode: u32 },
    Lookup { name: &'a [u8] },
    Read { offset: u64, count: u32 },
    // The data is left to a Read chunk.
    Write { offset: u64, count: u32 },
    Create { name: &'a [u8], mode: u32 },
    Remove { name: &'a [u8] },
    Rename { from: &'a [u8], to: &'a [u8] },
    ReadDir { cursor: Cursor, count: u32 },
    FsInfo,
    Commit,
    GetAcl,
    // As `decode_getacl` gives it.
    SetAcl { acl: &'a [u8] },
}

impl Call<'_> {
    pub(crate) fn program(&self) -> u32 {
        match self {
            Self::GetAcl | Self::SetAcl { .. } => ACL_PROGRAM,
            _ => PROGRAM,
        }
    }

    pub(crate) fn procedure(&self) -> u32 {
        match self {
            Self::GetAttr | Self::GetAcl => 1,
            Self::SetAttr { .. } | Self::SetAcl { .. } => 2,
            Self::Lookup { .. } => 3,
            Self::Read { .. } => 6,
            Self::Write { .. } => 7,
            Self::Create { .. } => 8,
            Self::Remove { .. } => 12,
            Self::Rename { .. } => 14,
            Self::ReadDir { .. } => 16,
            Self::FsInfo => 19,
            Self::Commit => 21,
        }
    }

    pub(crate) fn encode(&self, handle: &Handle, out: &mut Encoder<'_>) -> Result {
        handle.encode(out)?;
        match *self {
            Self::GetAttr | Self::FsInfo => Ok(()),
            // Neither size nor times, and no guard.
            Self::SetAttr { uid, gid, mode } => out.words(&[1, mode, 1, uid, 1, gid, 0, 0, 0, 0]),
            Self::Lookup { name } | Self::Remove { name } => out.opaque(name),
            Self::Read { offset, count } => {
                out.u64(offset)?;
                out.words(&[count])
            }
            Self::Write { offset, count } => {
                out.u64(offset)?;
                out.words(&[count, UNSTABLE, count])
            }
            Self::Create { name, mode } => {
                out.opaque(name)?;
                // Sets the mode and a size of zero, but neither owners nor times.
                out.words(&[UNCHECKED, 1, mode, 0, 0, 1, 0, 0, 0, 0])
            }
            Self::Rename { from, to } => {
                out.opaque(from)?;
                handle.encode(out)?;
                out.opaque(to)
            }
            Self::ReadDir { cursor, count } => {
                out.u64(cursor.cookie)?;
                out.u64(cursor.verifier)?;
                out.words(&[count])
            }
            // An offset and a count of zero mean the whole file.
            Self::Commit => out.words(&[0, 0, 0]),
            Self::GetAcl => out.words(&[ACCESS_ACL]),
            Self::SetAcl { acl } => out.raw(acl),
        }
    }
}

/// Reads the status that begins all results. The other decoders take what this returns.
pub(crate) fn check_status(mut results: Decoder<'_>) -> Result<Decoder<'_>> {
    match results.u32()? {
        0 => Ok(results),
        status => Err(WireError::Nfs(status)),
    }
}

fn skip_wcc_data(results: &mut Decoder<'_>) -> Result {
    results.skip_optional(WCC_ATTR_LEN)?;
    results.skip_optional(FATTR_LEN)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Regular,
    Directory,
    Symlink,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Attributes {
    pub(crate) kind: Kind,
    pub(crate) mode: u32,
    pub(crate) links: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) size: u64,
}

pub(crate) fn decode_getattr(mut results: Decoder<'_>) -> Result<Attributes> {
    let mut fattr = Decoder::new(results.take(FATTR_LEN)?);
    let kind = match fattr.u32()? {
        REGULAR => Kind::Regular,
        DIRECTORY => Kind::Directory,
        SYMLINK => Kind::Symlink,
        _ => Kind::Other,
    };
    Ok(Attributes {
        kind,
        mode: fattr.u32()?,
        links: fattr.u32()?,
        uid: fattr.u32()?,
        gid: fattr.u32()?,
        size: fattr.u64()?,
    })
}

/// The ACL, still encoded: it is only ever handed back to the server.
pub(crate) fn decode_getacl(mut results: Decoder<'_>) -> Result<&[u8]> {
    results.skip_optional(FATTR_LEN)?;
    Ok(results.rest())
}

pub(crate) fn decode_lookup(mut results: Decoder<'_>) -> Result<Handle> {
    Handle::decode(&mut results)
}

/// The largest READ and WRITE that the server takes.
pub(crate) fn decode_fsinfo(mut results: Decoder<'_>) -> Result<(u32, u32)> {
    results.skip_optional(FATTR_LEN)?;
    let max_read = results.u32()?;
    let _preferred_and_multiple = results.take(8)?;
    let max_write = results.u32()?;
    require(max_read > 0 && max_write > 0)?;
    Ok((max_read, max_write))
}

/// The bytes read, of which `placed` with or without padding are in the Write chunk, and whether
/// they end the file.
pub(crate) fn decode_read(
    mut results: Decoder<'_>,
    asked: usize,
    placed: usize,
) -> Result<(usize, bool)> {
    results.skip_optional(FATTR_LEN)?;
    let (count, eof) = (results.u32()?, results.bool()?);
    results.expect(count)?;
    let count = count as usize;
    let excess = placed.checked_sub(count).ok_or(WireError::Malformed)?;
    require(count <= asked && excess <= padding(count) && (count > 0 || eof))?;
    Ok((count, eof))
}

/// The bytes written, and the verifier that changes when the server loses uncommitted data.
pub(crate) fn decode_write(mut results: Decoder<'_>, asked: usize) -> Result<(usize, u64)> {
    skip_wcc_data(&mut results)?;
    let count = results.u32()? as usize;
    require((1..=asked).contains(&count))?;
    let _stability = results.u32()?;
    Ok((count, results.u64()?))
}

/// The verifier, as from [`decode_write`].
pub(crate) fn decode_commit(mut results: Decoder<'_>) -> Result<u64> {
    skip_wcc_data(&mut results)?;
    results.u64()
}

/// Gives `visit` each name, and returns where to go on unless the directory has ended.
///
/// A name is never empty, and has neither a NUL nor a slash.
pub(crate) fn decode_readdir<'a>(
    mut results: Decoder<'a>,
    from: Cursor,
    mut visit: impl FnMut(&'a [u8]) -> Result,
) -> Result<Option<Cursor>> {
    results.skip_optional(FATTR_LEN)?;
    let verifier = results.u64()?;
    let mut cookie = from.cookie;
    while results.bool()? {
        let _file_id = results.u64()?;
        let name = results.opaque(usize::MAX)?;
        require(!name.is_empty() && !name.contains(&0) && !name.contains(&b'/'))?;
        cookie = results.u64()?;
        visit(name)?;
    }
    if results.bool()? {
        return Ok(None);
    }
    // Asking again from the same place would never end.
    require(cookie != from.cookie)?;
    Ok(Some(Cursor { cookie, verifier }))
}
