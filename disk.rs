// SPDX-License-Identifier: GPL-2.0

//! Block I/O for safe Rust, with the buffers of [`conn`](crate::conn).
//!
//! Starting an [`Io`] moves its memory into the request, and only the block layer's completion moves
//! it out again. No byte is copied. A [`Pending`] is merely a claim on the outcome, so it may be
//! dropped, forgotten or timed out. [`Disk::post`] gives the outcome to a connection's protocol instead.
//!
//! Requests run in any order, and a failed one does not affect the others. One that does not start
//! fails with:
//!
//! | Error | Cause |
//! |---|---|
//! | `EINVAL` | No bytes; or the offset, the length or a hole in the memory is inside a block |
//! | `ERANGE` | It goes past the end of the disk |
//! | `EROFS` | It would change a disk that was opened for reading |
//! | `EOPNOTSUPP` | The disk cannot discard |
//!
//! # Examples
//!
//! ```
//! use kernel::time::Delta;
//! use rdma_rw_rs::{
//!     conn::Buffer,
//!     disk::{Disk, Io},
//!     prelude::*,
//! };
//!
//! /// Copies the first block to the second, for good.
//! fn back_up(disk: &Disk, timeout: Delta) -> Result {
//!     let size = disk.block_size();
//!     let block = disk.start(Io::read(0, Buffer::new(size)?))?.wait(timeout)?;
//!     disk.start(Io::write(size as u64, block).fua(true))?.wait(timeout)?;
//!     Ok(())
//! }
//! ```

mod bio;
mod device;
mod io;
mod pending;
mod post;

pub(crate) use device::Completions;
pub use device::Disk;
pub use io::Io;
pub use pending::{Pending, WaitError};
