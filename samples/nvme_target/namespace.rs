// SPDX-License-Identifier: GPL-2.0

//! A subsystem's one namespace: its size, its identity, and where its blocks are.

use crate::{
    attachment::{Attached, Host},
    changes::Changes,
    name::{as_uuid, Nqn},
    ram::Ram,
};
use kernel::{sizes::SZ_1M, sync::Arc, time::Delta};
use rdma_rw_rs::{
    conn::{nonce, BufferPool},
    disk::{Disk, Io},
    prelude::*,
};

/// A buffer that no command has needed for this long is freed.
const BUFFER_IDLE_TIME: Delta = Delta::from_secs(20);
/// As long as Linux waits for a controller to shut down.
const SHUTDOWN_TIMEOUT: Delta = Delta::from_secs(5);

pub(crate) enum Storage {
    Ram(Pin<KBox<Ram>>, Pin<KBox<Attached>>),
    Disk(Disk, BufferPool, Arc<Changes>),
}

pub(crate) struct Namespace {
    pub(crate) storage: Storage,
    pub(crate) blocks: u64,
    pub(crate) block_shift: u32,
    pub(crate) uuid: [u8; 16],
}

impl Namespace {
    /// Its UUID is new with every load, as its contents are.
    pub(crate) fn in_ram(mib: u32) -> Result<Self> {
        let len = mib as usize * SZ_1M;
        let ram = KBox::pin_init(Ram::new(len), GFP_KERNEL)?;
        Ok(Self {
            storage: Storage::Ram(ram, KBox::pin_init(Attached::new(), GFP_KERNEL)?),
            blocks: len as u64 >> 9,
            block_shift: 9,
            uuid: as_uuid(nonce()?, 4),
        })
    }

    pub(crate) fn on_disk(path: &CStr, nqn: &Nqn, pool_mib: u32) -> Result<Self> {
        let disk = Disk::open(path).inspect_err(|&error| {
            let cause = match error {
                EBUSY => ", since it is mounted or in use",
                EACCES => ", since it is read-only",
                ENOTBLK => ", since it is no block device",
                _ => "",
            };
            pr_err!("cannot open {path:?}{cause}: {error:?}\n");
        })?;
        let pool = BufferPool::new(pool_mib as usize * SZ_1M, BUFFER_IDLE_TIME)?;
        let block_shift = disk.block_size().trailing_zeros();
        Ok(Self {
            blocks: disk.size() >> block_shift,
            block_shift,
            uuid: nqn.uuid(),
            storage: Storage::Disk(disk, pool, Arc::pin_init(Changes::new(), GFP_KERNEL)?),
        })
    }

    pub(crate) fn disk(&self) -> Option<&Disk> {
        match &self.storage {
            Storage::Disk(disk, ..) => Some(disk),
            Storage::Ram(..) => None,
        }
    }

    /// `None` for a disk, which every host has at once.
    pub(crate) fn attached(&self) -> Option<&Attached> {
        match &self.storage {
            Storage::Ram(_, attached) => Some(attached),
            Storage::Disk(..) => None,
        }
    }

    pub(crate) fn is_attached(&self, host: &Host) -> bool {
        self.attached().is_none_or(|attached| attached.has(host))
    }

    /// Waits until the disk's write cache is empty.
    pub(crate) fn flush(&self) -> Result {
        if let Some(disk) = self.disk() {
            disk.start(Io::flush())?.wait(SHUTDOWN_TIMEOUT)?;
        }
        Ok(())
    }
}
