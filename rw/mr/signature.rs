// SPDX-License-Identifier: GPL-2.0

//! The strategy with an integrity MR, through which the device adds, checks or strips T10-PI.

use super::registered::Registered;
use crate::{
    bindings::{self, ib_sig_attrs},
    mr_pool::{registry, MrLeases, MrPool},
    prelude::*,
    rw::{mapping::Mapping, plan::Plan, policy, sg_table::SgTable, source::SgList},
    verbs::IbClient,
};

/// Maps both lists, and loads them into one integrity MR. Also returns the data's mapping, and the
/// bytes that cross the wire. Sleeps.
///
/// # Safety
///
/// As for [`SgTable::map`], of both lists. The mapping must be kept as long as the MR's steps are.
pub(in crate::rw) unsafe fn build(
    plan: &Plan<'_>,
    data: SgList<'_>,
    protection: Option<SgList<'_>>,
    attributes: &ib_sig_attrs,
) -> Result<(Registered, Mapping, u32)> {
    if !plan.qp.has_integrity() {
        return Err(EOPNOTSUPP);
    }
    let map = |list: SgList<'_>| {
        // SAFETY: By this function's contract.
        let table = unsafe { SgTable::map((plan.dma(), plan.direction()), &(list, 0), 0)? };
        let fits = table.ranges().len() <= plan.mr_depth() as usize;
        fits.then_some(table).ok_or(EMSGSIZE)
    };
    let (protection, data) = (protection.map(map).transpose()?, map(data)?);

    let pool = MrPool::integrity(plan.qp);
    let mut leases = MrLeases::new(pool);
    let mr = loop {
        match leases.add() {
            Some(mr) => break mr,
            None => registry::replenish(pool, 0, 1)?,
        }
    };
    let protection_ranges = protection.as_ref().map_or(&[][..], SgTable::ranges);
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
    if bytes > IbClient::max_message(plan.device(), bytes)
        || !policy::fits(plan.remote.address, bytes)
    {
        return Err(EMSGSIZE);
    }

    // SAFETY: The lease is from the integrity pool, and our caller keeps the mapping.
    let mut registered = unsafe { Registered::new(plan, &data, leases, Some(bytes))? };
    registered.protection = protection.map(SgTable::into_mapping);
    Ok((registered, data.into_mapping(), bytes))
}
