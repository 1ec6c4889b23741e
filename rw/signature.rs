// SPDX-License-Identifier: GPL-2.0

//! The strategy with an integrity MR, through which the device adds, checks or strips T10-PI.

use super::{list::List, mr::Registered, request::Checked, source::SgList};
use crate::{
    bindings::{self, ib_sig_attrs},
    mr_pool::{registry, MrLeases, MrPool},
    prelude::*,
    verbs::Client,
};

/// Maps a list that one integrity MR must hold. Sleeps.
///
/// # Safety
///
/// As for [`List::map`].
pub(super) unsafe fn map<'a>(checked: &Checked<'a>, list: SgList<'_>) -> Result<List<'a>> {
    let segments = list.split_first(0).ok_or(EINVAL)?;
    let (device, direction) = (checked.port.device(), checked.request.direction);
    // SAFETY: The device may use the memory, by this function's contract.
    let list = unsafe { List::map(device, segments, 0, direction)? };
    if list.ranges().len() > checked.mr_depth() as usize {
        return Err(EMSGSIZE);
    }
    Ok(list)
}

/// Loads both lists into an integrity MR. Also returns the bytes that cross the wire. Sleeps.
///
/// # Safety
///
/// If [`Registered::needs_list`], the block of `data` must be kept as long as the result is.
pub(super) unsafe fn load(
    checked: &Checked<'_>,
    data: &List<'_>,
    protection: Option<List<'_>>,
    attributes: &ib_sig_attrs,
) -> Result<(Registered, u32)> {
    let pool = MrPool::integrity(checked.qp);
    let mut leases = MrLeases::new(pool);
    let mr = loop {
        match leases.add() {
            Some(mr) => break mr,
            None => registry::replenish(pool, 0, 1)?,
        }
    };
    let protection_ranges = protection.as_ref().map_or(&[][..], List::ranges);
    // SAFETY: Both lists are mapped, and no request names a pooled MR's key.
    let metadata = unsafe { mr.map_integrity(data.ranges(), protection_ranges, attributes)? };

    // The MR's length counts the protection information even if the wire does not carry it.
    let bytes = match attributes.wire.sig_type {
        bindings::IB_SIG_TYPE_NONE => mr.length().saturating_sub(metadata.into()),
        _ => mr.length(),
    };
    let bytes = u32::try_from(bytes).map_err(|_| EMSGSIZE)?;
    if bytes == 0 {
        return Err(EINVAL);
    }
    if bytes > Client::max_message(checked.port.device(), bytes).min(checked.max_bytes()) {
        return Err(EMSGSIZE);
    }

    // SAFETY: The lease is from the integrity pool, and our caller keeps the list.
    let mut registered = unsafe { Registered::new(checked, data, leases, Some(bytes))? };
    if let Some(protection) = protection {
        registered.protection = protection.into_held(false);
    }
    Ok((registered, bytes))
}
