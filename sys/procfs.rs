// SPDX-License-Identifier: GPL-2.0

//! Text files in `/proc` that anyone may read.

use crate::{bindings, prelude::*};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{fmt, seq_file::SeqFile};

/// What a file holds.
pub(crate) trait Contents {
    /// May sleep. It is called again if the reader's buffer was too small.
    fn write(f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

struct Shown<T>(PhantomData<T>);

impl<T: Contents> fmt::Display for Shown<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::write(f)
    }
}

/// # Safety
///
/// Only for procfs, which passes the file that is being read.
unsafe extern "C" fn show<T: Contents>(file: *mut bindings::seq_file, _: *mut c_void) -> c_int {
    // SAFETY: The file is valid, and its lock is held during the call.
    let file = unsafe { SeqFile::from_raw(file) };
    file.call_printf(fmt!("{}", Shown::<T>(PhantomData)));
    0
}

/// A directory. Dropping it removes its files too, and waits for their readers.
///
/// # Invariants
///
/// The entry is ours to remove.
pub(crate) struct ProcDir(NonNull<bindings::proc_dir_entry>);

// SAFETY: procfs does its own locking.
unsafe impl Send for ProcDir {}
// SAFETY: As for `Send`.
unsafe impl Sync for ProcDir {}

impl ProcDir {
    /// `path` is relative to `/proc`. Sleeps.
    pub(crate) fn new(path: &CStr) -> Result<Self> {
        // SAFETY: The path is a C string, which procfs copies.
        let entry = unsafe { bindings::rs_shim_proc_mkdir(path.as_char_ptr()) };
        NonNull::new(entry).map(Self).ok_or(ENOMEM)
    }

    /// Sleeps.
    pub(crate) fn add<T: Contents>(&self, name: &CStr) -> Result {
        let (name, directory) = (name.as_char_ptr(), self.0.as_ptr());
        // SAFETY: The directory exists, procfs copies the name, and `show` has its contract.
        let added = unsafe { bindings::rs_shim_proc_create(name, directory, Some(show::<T>)) };
        added.then_some(()).ok_or(ENOMEM)
    }
}

impl Drop for ProcDir {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::rs_shim_proc_remove(self.0.as_ptr()) };
    }
}
