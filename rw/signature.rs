// SPDX-License-Identifier: GPL-2.0

//! The strategy with an integrity MR, through which the device adds, checks or strips T10-PI.

use super::{
    block::Spare,
    mapping::{Mapped, Mapping},
    registered::{self, Room},
    source::SgList,
    Job,
};
use crate::{
    bindings::{self, ib_sig_attrs},
    mr_pool::{MrLeases, MrPool},
    prelude::*,
};
use core::ptr;
use kernel::sizes::SZ_4K;

impl<'a> Job<'a> {
    pub(super) fn signature(
        &self,
        data: SgList<'_>,
        protection: Option<SgList<'_>>,
        attributes: &ib_sig_attrs,
    ) -> Result<u32> {
        if !self.qp.has_integrity() {
            return Err(EOPNOTSUPP);
        }
        let (data_mapped, data) = self.map_for_signature(data)?;
        let protection = protection
            .map(|list| self.map_for_signature(list))
            .transpose()?;
        let (protection_head, protection_entries) = match protection {
            Some((_, list)) => (list.head(), list.entries()),
            None => (ptr::null_mut(), 0),
        };

        let pool = MrPool::integrity(self.qp);
        let mut leases = MrLeases::new(pool);
        let Some(mr) = leases.add() else {
            return Err(if pool.capacity() == 0 { E2BIG } else { EAGAIN });
        };
        // SAFETY: The MR is ours; if it has attributes, they are its own copy. Both lists are
        // mapped and have these many entries.
        let metadata_bytes = unsafe {
            let own = (*mr.as_raw()).sig_attrs;
            if own.is_null() {
                return Err(EINVAL);
            }
            own.copy_from_nonoverlapping(attributes, 1);
            let status = bindings::ib_map_mr_sg_pi(
                mr.as_raw(),
                data.head(),
                data.entries().into(),
                ptr::null_mut(),
                protection_head,
                protection_entries.into(),
                ptr::null_mut(),
                SZ_4K as c_uint,
            );
            match status {
                0 => (*own).meta_length,
                ..0 => return Err(Error::from_errno(status)),
                _ => return Err(EINVAL),
            }
        };

        // The MR's length counts the protection information even if the wire does not carry it.
        let hidden = if attributes.wire.sig_type == bindings::IB_SIG_TYPE_NONE {
            u32::try_from(metadata_bytes).map_err(|_| EINVAL)?
        } else {
            0
        };
        match mr.length().saturating_sub(hidden.into()) {
            0 => return Err(EINVAL),
            bytes if bytes > self.max_bytes().into() => return Err(EMSGSIZE),
            _ => (),
        }

        let room = Room::new(leases.len(), &Spare::NONE)?;
        let protection = protection.map_or(Mapping::NONE, |(mapped, _)| mapped.keep());
        // SAFETY: The room was just made for this lease from the integrity pool, whose length
        // was checked.
        let wrs = unsafe {
            registered::link(self, leases, room, Spare::NONE, Some((protection, hidden)))
        };
        self.finish(wrs, data_mapped.keep())
    }

    /// One MR must hold the whole list. The result is valid as long as the mapping is.
    fn map_for_signature<'l>(&self, list: SgList<'l>) -> Result<(Mapped<'a>, SgList<'l>)> {
        let survey = list.survey()?;
        if survey.filled == 0 {
            return Err(EINVAL);
        }
        if u32::from(survey.filled) > self.mr_depth() || survey.bytes > super::MAX_BYTES.into() {
            return Err(EMSGSIZE);
        }
        // SAFETY: The survey is this list's, which outlives the context by the type invariant.
        unsafe { Mapped::list(self.qp.device(), list, &survey, self.request.direction) }
    }
}
