// SPDX-License-Identifier: GPL-2.0

//! A disk that holds its requests, and touches their memory only when the test lets them go. So KASAN
//! sees memory that was freed too soon.

use crate::rig::open;
use core::{mem, ptr, slice};
use kernel::{
    block::mq::{
        gen_disk::{GenDisk, GenDiskBuilder},
        Operations, Request, TagSet,
    },
    prelude::*,
    sync::{aref::ARef, new_spinlock, Arc, ArcBorrow, SpinLock},
};
use rdma_fixture::eventually;
use rdma_rw_rs::{disk::Disk, sys::bindings};

pub(crate) const GATE: &CStr = c"/dev/gate";
/// What a read finds, and what a write must bring.
pub(crate) const BYTE: u8 = 0x5a;

/// `None` while requests pass.
type Held = SpinLock<Option<KVec<ARef<Request<Driver>>>>>;

struct Driver;

#[vtable]
impl Operations for Driver {
    type QueueData = Arc<Held>;

    fn queue_rq(held: ArcBorrow<'_, Held>, request: ARef<Request<Self>>, _: bool) -> Result {
        let passed = match &mut *held.lock() {
            Some(held) => held.push_within_capacity(request).err().map(|full| full.0),
            None => Some(request),
        };
        passed.into_iter().for_each(Self::complete);
        Ok(())
    }

    fn commit_rqs(_: ArcBorrow<'_, Held>) {}

    fn complete(request: ARef<Request<Self>>) {
        // This is the only reference, so it cannot fail.
        let _ = Request::end_ok(request);
    }
}

/// Fills a read's memory, and returns whether the memory then has [`BYTE`] throughout.
fn touch(request: &Request<Driver>) -> bool {
    // SAFETY: A `Request` is a transparent wrapper, and the driver owns it.
    let request = unsafe { &*ptr::from_ref(request).cast::<bindings::request>() };
    // SAFETY: A request with data has a bio.
    let bio = unsafe { &*request.bio };
    // SAFETY: The tests' bios are too short to be split, so each has its own vectors.
    let vectors = unsafe { slice::from_raw_parts(bio.bi_io_vec, bio.bi_vcnt.into()) };
    vectors.iter().all(|vector| {
        // SAFETY: The vector names a page.
        let start = unsafe { bindings::rs_shim_bvec_virt(vector) }.cast::<u8>();
        let len = vector.bv_len as usize;
        if bio.bi_opf & 0xff == bindings::req_op_REQ_OP_READ {
            // SAFETY: The driver may write to a read's memory until it completes the request.
            unsafe { start.write_bytes(BYTE, len) };
        }
        // SAFETY: The driver may read the memory until it completes the request.
        let bytes = unsafe { slice::from_raw_parts(start, len) };
        bytes.iter().all(|&byte| byte == BYTE)
    })
}

pub(crate) struct Gate {
    held: Arc<Held>,
    _disk: GenDisk<Driver>,
}

impl Gate {
    /// Makes the disk, opens it, and holds its requests from then on.
    pub(crate) fn new() -> Result<(Self, Disk)> {
        let held: Arc<Held> = Arc::pin_init(new_spinlock!(None), GFP_KERNEL)?;
        let tags = Arc::pin_init(TagSet::new(1, 16, 1), GFP_KERNEL)?;
        let builder = GenDiskBuilder::new().capacity_sectors(2048);
        let _disk = builder.build(fmt!("gate"), tags, held.clone())?;
        let (disk, room) = (open(GATE)?, KVec::with_capacity(16, GFP_KERNEL)?);
        *held.lock() = Some(room);
        Ok((Self { held, _disk }, disk))
    }

    /// Completes `count` requests once they are there. Fails with `EIO` if a write had wrong bytes.
    pub(crate) fn release(&self, count: usize) -> Result {
        eventually(|| self.held.lock().as_ref().map(KVec::len) == Some(count))?;
        self.pass_all().then_some(()).ok_or(EIO)
    }

    fn pass_all(&self) -> bool {
        let (held, mut is_right) = (mem::take(&mut *self.held.lock()), true);
        for request in held.into_iter().flatten() {
            is_right &= touch(&request);
            Driver::complete(request);
        }
        is_right
    }
}

impl Drop for Gate {
    /// Removing the disk waits for its requests.
    fn drop(&mut self) {
        self.pass_all();
    }
}
