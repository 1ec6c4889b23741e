// SPDX-License-Identifier: GPL-2.0

//! The operations that ib_core calls.
//!
//! The callbacks' contract: each is called as its member of `ib_device_ops` is. Its pointers are
//! valid, and its verbs objects belong to a strict device and have the sizes declared here.

use kernel::{
    error::from_result,
    page::PAGE_SIZE,
    sizes::SZ_4K,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, ArcBorrow,
    },
};
use rdma_rw_rs::prelude::*;

use crate::{adapter::Adapter, bindings, Fault};

mod cq;
mod mr;
mod port;
mod post;
mod qp;
mod query;
mod srq;

pub(crate) use cq::CqPointer;
pub(crate) use mr::mapped_entries;
pub(crate) use qp::QpPointer;

pub(crate) const PORT: u32 = 1;
/// A mask of those that an MR may have. nvme-rdma uses 4 KiB, whatever the kernel's pages are.
const PAGE_SIZES: u32 = (PAGE_SIZE | SZ_4K) as u32;

/// The allocation that ib_core knows by its first field.
#[repr(C)]
pub(crate) struct Driver {
    pub(crate) ib: bindings::ib_device,
    /// Borrowed from the [`Device`](crate::Device), which outlives the registration.
    adapter: *const Adapter,
}

/// # Safety
///
/// `ib` must be a strict device that stays registered, or registering, for `'a`.
pub(crate) unsafe fn adapter<'a>(ib: *mut bindings::ib_device) -> ArcBorrow<'a, Adapter> {
    // SAFETY: It is a `Driver`, whose pointer came from an `Arc` that is still there.
    unsafe { ArcBorrow::from_raw((*ib.cast::<Driver>()).adapter) }
}

impl Driver {
    pub(crate) fn init(&mut self, adapter: &Arc<Adapter>) {
        self.adapter = Arc::as_ptr(adapter);
        // nvmet and iSER tell devices apart by this.
        static LAST_GUID: Atomic<u64> = Atomic::new(0x0200_0000_0000_0000);
        self.ib.node_guid = LAST_GUID.fetch_add(1u64, Relaxed).to_be();
        self.ib.phys_port_cnt = 1;
        self.ib.num_comp_vectors = 1;
        self.ib.node_type = match adapter.profile.is_iwarp() {
            true => bindings::RDMA_NODE_RNIC as u8,
            false => bindings::RDMA_NODE_IB_CA as u8,
        };
        let ops = &mut self.ib.ops;
        ops.driver_id = adapter.profile.driver_id;
        ops.size_ib_pd = size_of::<bindings::ib_pd>();
        ops.alloc_pd = Some(alloc_pd);
        ops.dealloc_pd = Some(dealloc_pd);
        query::install(ops);
        cq::install(ops);
        qp::install(ops);
        srq::install(ops);
        post::install(ops);
        mr::install(ops, &adapter.profile);
    }

    /// ib_core offers a device to its clients only if it has this operation.
    pub(crate) fn admit_clients(&mut self) {
        self.ib.ops.reg_user_mr = Some(reg_user_mr);
    }

    /// Gives a RoCE port what ib_core's MAD layer and the IB CM need.
    pub(crate) fn admit_ib_cm(&mut self) {
        port::install(&mut self.ib.ops);
    }
}

extern "C" fn reg_user_mr(
    _pd: *mut bindings::ib_pd,
    _start: u64,
    _length: u64,
    _iova: u64,
    _access: c_int,
    _handle: *mut bindings::ib_dmah,
    _udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    EOPNOTSUPP.to_ptr()
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn alloc_pd(pd: *mut bindings::ib_pd, _udata: *mut bindings::ib_udata) -> c_int {
    // SAFETY: By the callbacks' contract.
    let adapter = unsafe { adapter((*pd).device) };
    let mut state = adapter.lock();
    from_result(|| {
        state.risk(Fault::Allocation)?;
        state.counts.pds += 1;
        Ok(0)
    })
}

/// # Safety
///
/// The [callbacks' contract](crate::verbs).
unsafe extern "C" fn dealloc_pd(pd: *mut bindings::ib_pd, _: *mut bindings::ib_udata) -> c_int {
    // SAFETY: By the callbacks' contract.
    let (adapter, users) = unsafe { (adapter((*pd).device), (*pd).usecnt.counter) };
    if users != 0 {
        return EBUSY.to_errno();
    }
    adapter.lock().counts.pds -= 1;
    0
}
