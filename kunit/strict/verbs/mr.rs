// SPDX-License-Identifier: GPL-2.0

//! The MR verbs. Mapping does not allocate, and only demands that it could sleep.

use core::mem;

use kernel::{error::from_result, prelude::*};

use super::{adapter, PAGE_SIZES};
use crate::{
    adapter::{
        keys::{first_key, Region},
        layout::{Extent, Extents, Layout},
        Adapter,
    },
    bindings::{self, ib_mr, ib_pd, scatterlist},
    Fault, Profile, Rule,
};

#[repr(C)]
struct DriverMr {
    ib: ib_mr,
    handle: u32,
    /// The staged list while `ib_sg_to_pages` runs, whose callback gets only the MR.
    filling: *mut Extents,
}

/// # Safety
///
/// `mr` must be an MR of a strict device.
pub(super) unsafe fn handle(mr: *mut ib_mr) -> u32 {
    // SAFETY: `create` allocated it as a `DriverMr`.
    unsafe { (*mr.cast::<DriverMr>()).handle }
}

pub(super) fn install(ops: &mut bindings::ib_device_ops, profile: &Profile) {
    ops.get_dma_mr = Some(get_dma_mr);
    ops.dereg_mr = Some(dereg_mr);
    if profile.has_fast_registration() {
        ops.alloc_mr = Some(alloc_mr);
        ops.map_mr_sg = Some(map_mr_sg);
    }
    if profile.has_integrity() {
        ops.alloc_mr_integrity = Some(alloc_mr_integrity);
        ops.map_mr_sg_pi = Some(map_mr_sg_pi);
        ops.check_mr_status = Some(check_mr_status);
    }
}

fn create(adapter: &Adapter, region: Result<Region>) -> *mut ib_mr {
    let try_create = || {
        let region = KBox::new(region?, GFP_KERNEL)?;
        // SAFETY: Zero is a value of every field.
        let mut mr = KBox::new(unsafe { mem::zeroed::<DriverMr>() }, GFP_KERNEL)?;
        adapter.lock().risk(Fault::Allocation)?;
        let inserted = adapter.lock().keys.regions.insert(region);
        mr.handle = inserted.map_err(|_| ENOMEM)?;
        let mut state = adapter.lock();
        state.counts.cq_worker_mrs += u64::from(state.is_called_by_cq_worker());
        drop(state);
        mr.ib.lkey = first_key(mr.handle);
        mr.ib.rkey = mr.ib.lkey;
        Ok(KBox::into_raw(mr).cast())
    };
    try_create().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn get_dma_mr(pd: *mut ib_pd, access: c_int) -> *mut ib_mr {
    // SAFETY: By the callbacks' contract.
    let adapter = unsafe { adapter((*pd).device) };
    create(&adapter, Ok(Region::dma(pd as usize, access as u32)))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn alloc_mr(
    pd: *mut ib_pd,
    kind: bindings::ib_mr_type,
    depth: u32,
) -> *mut ib_mr {
    // SAFETY: By the callbacks' contract.
    let adapter = unsafe { adapter((*pd).device) };
    let supported = kind == bindings::IB_MR_TYPE_MEM_REG
        || (kind == bindings::IB_MR_TYPE_SG_GAPS && adapter.profile.sg_gaps);
    if !supported || !(1..=adapter.profile.mr_depth).contains(&depth) {
        return EINVAL.to_ptr();
    }
    create(&adapter, Region::fast(pd as usize, depth, 0))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn alloc_mr_integrity(pd: *mut ib_pd, data: u32, metadata: u32) -> *mut ib_mr {
    // SAFETY: By the callbacks' contract.
    let adapter = unsafe { adapter((*pd).device) };
    let depths = 1..=adapter.profile.integrity_mr_depth;
    if !depths.contains(&data) || !depths.contains(&metadata) {
        return EINVAL.to_ptr();
    }
    create(&adapter, Region::fast(pd as usize, data, metadata))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn dereg_mr(mr: *mut ib_mr, _udata: *mut bindings::ib_udata) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, handle) = unsafe { (adapter((*mr).device), handle(mr)) };
    from_result(|| {
        adapter.lock().note_deregistration(&adapter.bus, handle);
        let _region = adapter.lock().free_mr(handle)?;
        // SAFETY: `create` made it from a box, and ib_core is done with it.
        drop(unsafe { KBox::from_raw(mr.cast::<DriverMr>()) });
        Ok(0)
    })
}

/// The DMA ranges of a scatterlist, which need not have an end mark.
///
/// # Safety
///
/// `list` must have `count` entries for as long as the iterator is used.
pub(crate) unsafe fn mapped_entries(
    mut list: *mut scatterlist,
    count: c_int,
) -> impl Iterator<Item = Extent> {
    (0..count).map_while(move |index| {
        if index > 0 {
            // SAFETY: `list` is an entry, and not the last.
            list = unsafe { bindings::sg_next(list) };
        }
        // SAFETY: It is an entry.
        (!list.is_null()).then(|| unsafe {
            Extent {
                address: bindings::sg_dma_address(list),
                length: bindings::sg_dma_len(list),
            }
        })
    })
}

/// Lists entries as they are, gaps and all. Gives the first address and how many fitted.
///
/// # Safety
///
/// `list` must have `count` entries, and `offset` must be null or valid.
unsafe fn list_entries(
    extents: &mut Extents,
    list: *mut scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> Result<(u64, c_int)> {
    // SAFETY: By this function's contract.
    let (entries, offset) = unsafe { (mapped_entries(list, count), offset.as_mut()) };
    let mut skip = offset.map_or(0, mem::take);
    let (mut first, mut fitted) = (None, 0);
    for mut entry in entries {
        entry.length = entry.length.checked_sub(skip).ok_or(EINVAL)?;
        entry.address = entry.address.wrapping_add(mem::take(&mut skip).into());
        if extents.push(entry).is_err() {
            break;
        }
        first = first.or(Some(entry.address));
        fitted += 1;
    }
    Ok((first.unwrap_or(0), fitted))
}

/// Has `fill` write an MR's staged list, which starts out empty.
fn stage(adapter: &Adapter, mr: u32, fill: impl FnOnce(&mut Layout) -> Result<c_int>) -> c_int {
    // SAFETY: It reads only the current task's state.
    let may_sleep = unsafe { bindings::strict_may_sleep() };
    let mut state = adapter.lock();
    from_result(|| {
        if adapter.profile.map_sleeps && !may_sleep {
            return Err(state.refuse(Rule::MapAtomic));
        }
        state.risk(Fault::MrMapping)?;
        match state.keys.staged(mr) {
            Ok(layout) => {
                layout.data.clear();
                layout.metadata.clear();
                layout.posted = false;
                let fitted = fill(layout);
                let overflowed = layout.data.overflowed;
                state.counts.mr_overflows += u64::from(overflowed);
                fitted
            }
            Err(rule) => Err(state.refuse(rule)),
        }
    })
}

/// # Safety
///
/// Only for `ib_sg_to_pages`, as [`map_mr_sg`] calls it.
unsafe extern "C" fn set_page(mr: *mut ib_mr, address: u64) -> c_int {
    // SAFETY: Only `map_mr_sg` leads here, having lent the list to the MR.
    let (pages, length) = unsafe { (&mut *(*mr.cast::<DriverMr>()).filling, (*mr).page_size) };
    from_result(|| pages.push(Extent { address, length }).map(|()| 0))
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn map_mr_sg(
    mr: *mut ib_mr,
    list: *mut scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, handle, kind, page_size) = unsafe {
        (
            adapter((*mr).device),
            handle(mr),
            (*mr).type_,
            (*mr).page_size,
        )
    };
    stage(&adapter, handle, |layout| match kind {
        bindings::IB_MR_TYPE_MEM_REG
            if page_size.is_power_of_two() && page_size & PAGE_SIZES != 0 =>
        {
            layout.page_size = Some(page_size);
            // SAFETY: By the callbacks' contract, and the list outlives the call.
            Ok(unsafe {
                (*mr.cast::<DriverMr>()).filling = &raw mut layout.data;
                bindings::ib_sg_to_pages(mr, list, count, offset, Some(set_page))
            })
        }
        // SAFETY: By the callbacks' contract, which also makes the MR this call's to change.
        bindings::IB_MR_TYPE_SG_GAPS if count > 0 => unsafe {
            let (iova, fitted) = list_entries(&mut layout.data, list, count, offset)?;
            ((*mr).iova, (*mr).length) = (iova, layout.data.length());
            Ok(fitted)
        },
        _ => Err(EINVAL),
    })
}

/// As with mlx5, the MR starts at zero and its length is that of data and metadata together.
///
/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn map_mr_sg_pi(
    mr: *mut ib_mr,
    data: *mut scatterlist,
    data_count: c_int,
    data_offset: *mut c_uint,
    metadata: *mut scatterlist,
    metadata_count: c_int,
    metadata_offset: *mut c_uint,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, handle) = unsafe { (adapter((*mr).device), handle(mr)) };
    stage(&adapter, handle, |layout| {
        // SAFETY: By the callbacks' contract.
        let fitted = unsafe {
            (
                list_entries(&mut layout.data, data, data_count, data_offset)?.1,
                list_entries(
                    &mut layout.metadata,
                    metadata,
                    metadata_count,
                    metadata_offset,
                )?
                .1,
            )
        };
        if fitted != (data_count, metadata_count) {
            return Err(ENOMEM);
        }
        let metadata_length = layout.metadata.length();
        // SAFETY: The MR is this call's to change, and ib_core checked that it has `sig_attrs`.
        unsafe {
            ((*mr).iova, (*mr).length) = (0, layout.data.length() + metadata_length);
            (*(*mr).sig_attrs).meta_length = metadata_length.try_into()?;
        }
        Ok(0)
    })
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn check_mr_status(
    mr: *mut ib_mr,
    mask: u32,
    status: *mut bindings::ib_mr_status,
) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, handle) = unsafe { (adapter((*mr).device), handle(mr)) };
    let mut state = adapter.lock();
    let signature = state.keys.signature(handle);
    let Some(signature) = signature.filter(|_| mask == bindings::IB_MR_CHECK_SIG_STATUS) else {
        return EINVAL.to_errno();
    };
    signature.unchecked = false;
    // SAFETY: By the callbacks' contract.
    unsafe {
        status.write_bytes(0, 1);
        if let Some(error) = signature.error.take() {
            ((*status).fail_status, (*status).sig_err) = (mask, error);
        }
    }
    0
}
