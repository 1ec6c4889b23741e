// SPDX-License-Identifier: GPL-2.0

//! An open block device, and what it takes.

use super::io::{Io, Kind};
use crate::{bindings, prelude::*, sys::module::ModulePin};
use core::fmt;
use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, UniqueArc,
    },
};

/// Not zero once a disk has been opened.
static HAS_OPENED: Atomic<i32> = Atomic::new(0);

/// The library drops this when it unloads.
pub(crate) struct Completions;

impl Drop for Completions {
    /// A bio's handler can give up the last reference to the module, and then still has to return.
    fn drop(&mut self) {
        if HAS_OPENED.load(Relaxed) != 0 {
            // SAFETY: No requirements. A handler never sleeps, so this waits for any that runs.
            unsafe { bindings::rs_shim_synchronize_rcu_tasks() };
        }
    }
}

/// # Invariants
///
/// `file` is a reference of ours, and keeps `bdev` open.
struct Opened {
    file: *mut bindings::file,
    bdev: *mut bindings::block_device,
    limits: bindings::rs_bdev_limits,
    is_writable: bool,
    _module: ModulePin,
}

// SAFETY: An open block device belongs to no thread.
unsafe impl Send for Opened {}
// SAFETY: The fields never change, and the block layer does its own locking.
unsafe impl Sync for Opened {}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: The reference is ours. `fput()` leaves the closing to a context that may sleep.
        unsafe { bindings::fput(self.file) };
    }
}

/// A block device that nobody else can mount or claim. Clones share it.
///
/// It is closed once the last clone and the last request are gone: when the system call that dropped
/// it returns, or else a moment later. Dropping it does not sleep.
#[derive(Clone)]
pub struct Disk(Arc<Opened>);

impl Disk {
    /// Opens the block device at `path` for reading and writing. A kernel thread, such as a
    /// callback's, sees the files that init does. Sleeps.
    ///
    /// | Error | Cause |
    /// |---|---|
    /// | `ENOENT`, `ENOTBLK` | The path names nothing, or no block device |
    /// | `EBUSY` | It is mounted, or has another exclusive user |
    /// | `EACCES` | It is read-only |
    /// | `ENOMEDIUM` | It has no blocks |
    /// | `EOPNOTSUPP` | It is zoned, or its blocks are larger than a page |
    pub fn open(path: &CStr) -> Result<Self> {
        Self::open_as(path, true)
    }

    /// Like [`Self::open`], for reading only. Sleeps.
    pub fn open_read_only(path: &CStr) -> Result<Self> {
        Self::open_as(path, false)
    }

    fn open_as(path: &CStr, is_writable: bool) -> Result<Self> {
        let mut place = UniqueArc::<Opened>::new_uninit(GFP_KERNEL)?;
        let (path, holder) = (path.as_char_ptr(), place.as_mut_ptr().cast());
        // SAFETY: The path is a C string. The holder has no operations, so it is only ever compared.
        let file = unsafe { bindings::rs_shim_bdev_open(path, is_writable, holder) };
        let file = from_err_ptr(file)?;
        // SAFETY: The file is that of a block device.
        let bdev = unsafe { bindings::file_bdev(file) };
        HAS_OPENED.store(1, Relaxed);
        // INVARIANT: Just opened.
        let opened = place.write(Opened {
            file,
            bdev,
            // SAFETY: The device is open.
            limits: unsafe { bindings::rs_shim_bdev_limits(bdev) },
            is_writable,
            _module: ModulePin::new(),
        });
        let this = Self(opened.into());
        if this.0.limits.is_zoned || this.block_size() > PAGE_SIZE {
            return Err(EOPNOTSUPP);
        }
        if this.size() == 0 {
            return Err(ENOMEDIUM);
        }
        // Requests bypass the page cache, whose dirty pages would otherwise land on top of them.
        // SAFETY: The device is open.
        to_result(unsafe { bindings::sync_blockdev(bdev) })?;
        Ok(this)
    }

    /// The bytes in all whole blocks, when it was opened.
    #[inline]
    pub fn size(&self) -> u64 {
        self.0.limits.bytes & !self.block_mask()
    }

    /// The bytes in a logical block: a power of two, from 512 to a page.
    #[inline]
    pub fn block_size(&self) -> usize {
        self.0.limits.block_size as usize
    }

    /// Whether it takes [`Io::discard`].
    pub fn can_discard(&self) -> bool {
        self.0.limits.can_discard
    }

    #[inline]
    fn block_mask(&self) -> u64 {
        u64::from(self.0.limits.block_size).wrapping_sub(1)
    }

    /// It is open while `self` lives.
    pub(super) fn as_raw(&self) -> *mut bindings::block_device {
        self.0.bdev
    }

    /// A reference for code that does not know of disks.
    pub(super) fn keep_open(&self) -> Arc<dyn Send + Sync> {
        self.0.clone()
    }

    /// Refuses what the block layer would warn of, or leave to a driver that may not check. Returns
    /// how many spans the memory has.
    #[inline]
    pub(super) fn check(&self, io: &Io) -> Result<usize> {
        match io.kind {
            Kind::Read => (),
            _ if !self.0.is_writable => return Err(EROFS),
            Kind::Flush => return Ok(0),
            Kind::Discard if !self.can_discard() => return Err(EOPNOTSUPP),
            Kind::Write | Kind::Discard => (),
        }
        let (mut spans, mut edges) = (0, io.offset | io.len);
        for span in io.spans() {
            (spans, edges) = (spans + 1, edges | (span.addr() | span.len()) as u64);
        }
        if io.len == 0 || edges & self.block_mask() != 0 {
            return Err(EINVAL);
        }
        match io.offset.checked_add(io.len) {
            Some(end) if end <= self.size() => Ok(spans),
            _ => Err(ERANGE),
        }
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk")
            .field("size", &self.size())
            .field("block_size", &self.block_size())
            .field("is_writable", &self.0.is_writable)
            .finish_non_exhaustive()
    }
}
