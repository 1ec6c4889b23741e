// SPDX-License-Identifier: GPL-2.0

//! Buffers by themselves.

use crate::rig::{buffer, holds};
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::Buffer;

#[kunit_tests(conn_buffer)]
mod tests {
    use super::*;

    #[test]
    fn growing_adds_only_zeroes() -> Result {
        let mut bytes = buffer(&[PAGE_SIZE + 50], 1)?;
        bytes.resize(10)?;
        ensure!(holds(&bytes, 10, 1));
        bytes.resize(2 * PAGE_SIZE + 1)?;
        ensure!(bytes.chunks_from(10).flatten().all(|&byte| byte == 0));
        ensure_eq!(bytes.chunks().flatten().count(), 2 * PAGE_SIZE + 1);
        ensure_eq!(bytes.resize(usize::MAX), Err(ENOMEM));
        ensure_eq!(bytes.len(), 2 * PAGE_SIZE + 1);
        Ok(())
    }

    #[test]
    fn copies_cross_holes_and_stay_in_bounds() -> Result {
        let mut bytes = Buffer::from_slice(b"abc")?;
        bytes.append(&mut Buffer::from_slice(b"defg")?)?;
        bytes.copy_from(2, b"XY")?;
        let mut read = [0; 5];
        bytes.copy_to(1, &mut read)?;
        ensure_eq!(&read, b"bXYef");
        ensure_eq!(bytes.copy_to(3, &mut read), Err(EINVAL));
        ensure_eq!(bytes.copy_from(usize::MAX, b"x"), Err(EINVAL));
        Ok(())
    }
}
