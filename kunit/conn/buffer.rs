// SPDX-License-Identifier: GPL-2.0

//! Buffers by themselves.

use crate::rig::*;
use kernel::{
    bindings::bio_vec,
    page::{Page, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Access, Buffer};

/// Lends the second half of a page.
fn lend(page: &Arc<Page>) -> Result<Buffer> {
    let half = (PAGE_SIZE / 2) as u32;
    let range = bio_vec {
        bv_page: page.as_ptr(),
        bv_len: half,
        bv_offset: half,
    };
    // SAFETY: The page is zeroed and kept by the clone. The test waits for its release.
    unsafe { Buffer::lend(&[range], page.clone()) }
}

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
        ensure_eq!(bytes.resize(usize::MAX), Err(E2BIG));
        ensure_eq!(bytes.resize(Buffer::MAX_LEN + 1), Err(E2BIG));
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

    #[test]
    fn every_offset_finds_its_byte_among_holes() -> Result {
        const PARTS: [usize; 4] = [3, PAGE_SIZE + 1, 1, 2 * PAGE_SIZE];
        const LEN: usize = 3 * PAGE_SIZE + 5;
        for at in [
            0,
            2,
            3,
            4,
            PAGE_SIZE + 3,
            PAGE_SIZE + 5,
            2 * PAGE_SIZE + 5,
            LEN - 1,
            LEN,
        ] {
            let mut head = buffer(&PARTS, 0)?;
            let first = head.chunks_from(at).flatten().next().copied();
            ensure_eq!(first, (at < LEN).then_some((at % 251) as u8));
            let last_page = head.chunks().last().map(<[u8]>::as_ptr);
            let mut tail = head.split_off(at)?;
            ensure!(holds(&head, at, 0) && tail.len() == LEN - at, "{at}");
            head.append(&mut tail)?;
            ensure!(holds(&head, LEN, 0) && tail.is_empty(), "{at}");
            ensure_eq!(
                head.chunks().last().map(<[u8]>::as_ptr) == last_page,
                at != LEN - 1
            );
        }
        ensure_eq!(error_of(Buffer::new(1)?.split_off(2)), Some(EINVAL));
        Ok(())
    }

    #[test]
    fn frozen_bytes_are_shared_until_the_last_reference_thaws() -> Result {
        let bytes = buffer(&[PAGE_SIZE + 10], 0)?;
        let start = bytes.chunks().next().map(<[u8]>::as_ptr);
        let whole = bytes.freeze()?;
        let part = whole.slice(PAGE_SIZE - 2..PAGE_SIZE + 9)?.slice(1..3)?;
        let expected = [PAGE_SIZE - 1, PAGE_SIZE].map(|at| (at % 251) as u8);
        ensure!(part.chunks().flatten().eq(&expected));
        ensure_eq!(error_of(part.slice(1..3)), Some(EINVAL));
        ensure!(whole.thaw().is_none());
        let bytes = part.thaw().ok_or(EBUSY)?;
        ensure!(
            holds(&bytes, PAGE_SIZE + 10, 0) && bytes.chunks().next().map(<[u8]>::as_ptr) == start
        );
        Ok(())
    }

    #[test]
    fn lent_pages_take_the_data_and_are_released_last() -> Result {
        const LEN: usize = PAGE_SIZE / 2;
        everywhere(0, |address| {
            let page = Arc::new(Page::alloc_page(GFP_KERNEL | __GFP_ZERO)?, GFP_KERNEL)?;
            let pair = Pair::new(address, &config())?;
            let (_source, region) = pair.expose(buffer(&[LEN], 1)?, Access::Read)?;
            let mut head = pair
                .peer
                .read_into(lend(&page)?, region, LONG)?
                .wait(LONG)?;
            let tail = head.split_off(7)?;
            drop(head);
            let mut seen = [0; 3];
            // SAFETY: Nothing writes to the page meanwhile.
            unsafe { page.read_raw(seen.as_mut_ptr(), LEN - 1, seen.len())? };
            ensure_eq!(seen, [0, 1, 0]);

            let (registration, region) = pair.expose(tail, Access::Read)?;
            let read = pair.peer.read(region, LONG)?.wait(LONG)?;
            ensure_eq!(read.chunks().flatten().next(), Some(&(7 ^ 1)));
            let tail = registration.invalidate().wait(LONG)?;
            drop(tail);
            ensure!(Arc::into_unique_or_drop(page).is_some());
            Ok(())
        })
    }
}
