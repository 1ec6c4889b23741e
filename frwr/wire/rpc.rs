// SPDX-License-Identifier: GPL-2.0

//! The headers of ONC RPC version 2 (RFC 5531), with `AUTH_SYS` credentials.

use super::{
    xdr::{Decoder, Encoder},
    Result, WireError,
};

const VERSION: u32 = 2;
const CALL: u32 = 0;
const REPLY: u32 = 1;
const AUTH_NONE: u32 = 0;
const AUTH_SYS: u32 = 1;
const MAX_AUTH_LEN: usize = 400;

/// The most supplementary groups in a credential.
pub(crate) const MAX_GROUPS: usize = 16;
pub(crate) const MAX_CALL_HEADER: usize = 4 * (15 + MAX_GROUPS);

const MSG_ACCEPTED: u32 = 0;
const MSG_DENIED: u32 = 1;
const RPC_MISMATCH: u32 = 0;
const SUCCESS: u32 = 0;
const PROG_UNAVAIL: u32 = 1;
const PROC_UNAVAIL: u32 = 3;

/// Whom the server should take the caller for.
#[derive(Clone, Copy)]
pub(crate) struct Credential {
    uid: u32,
    gid: u32,
    groups: [u32; MAX_GROUPS],
    group_count: usize,
}

impl Credential {
    pub(crate) fn new(uid: u32, gid: u32, supplementary: &[u32]) -> Result<Self> {
        let (mut groups, group_count) = ([0; MAX_GROUPS], supplementary.len());
        let used = groups.get_mut(..group_count).ok_or(WireError::TooLong)?;
        used.copy_from_slice(supplementary);
        Ok(Self {
            uid,
            gid,
            groups,
            group_count,
        })
    }

    fn encode(&self, out: &mut Encoder<'_>) -> Result {
        let groups = self.groups.get(..self.group_count).unwrap_or_default();
        // No stamp and no machine name.
        let fixed = [0, 0, self.uid, self.gid, groups.len() as u32];
        out.words(&[AUTH_SYS])?;
        out.length(size_of_val(&fixed) + size_of_val(groups))?;
        out.words(&fixed)?;
        out.words(groups)
    }
}

pub(crate) struct CallHeader {
    pub(crate) xid: u32,
    pub(crate) program: u32,
    pub(crate) version: u32,
    pub(crate) procedure: u32,
    pub(crate) credential: Credential,
}

impl CallHeader {
    pub(crate) fn encode(&self, out: &mut Encoder<'_>) -> Result {
        out.words(&[self.xid, CALL, VERSION])?;
        out.words(&[self.program, self.version, self.procedure])?;
        self.credential.encode(out)?;
        out.words(&[AUTH_NONE, 0])
    }
}

/// Checks that `message` is a successful reply to call `xid`, and returns the results in it.
pub(crate) fn results(message: &[u8], xid: u32) -> Result<Decoder<'_>> {
    let mut reply = Decoder::new(message);
    reply.expect(xid)?;
    reply.expect(REPLY)?;
    match (reply.u32()?, reply.u32()?) {
        (MSG_ACCEPTED, _verifier_flavor) => reply.opaque(MAX_AUTH_LEN)?,
        (MSG_DENIED, RPC_MISMATCH) => return Err(WireError::Unsupported),
        (MSG_DENIED, _) => return Err(WireError::Denied),
        _ => return Err(WireError::Malformed),
    };
    match reply.u32()? {
        SUCCESS => Ok(reply),
        PROG_UNAVAIL..=PROC_UNAVAIL => Err(WireError::Unsupported),
        _ => Err(WireError::ServerFault),
    }
}
