// SPDX-License-Identifier: GPL-2.0

//! A disk by itself, through the blocking interface.

use crate::{
    gate::{Gate, BYTE, GATE},
    rig::*,
};
use core::mem::ManuallyDrop;
use kernel::{page::PAGE_SIZE, prelude::*, sizes::SZ_1G};
use rdma_fixture::{conn::LONG, ensure, ensure_eq, Injection};
use rdma_rw_rs::{
    conn::Buffer,
    disk::{Disk, Io, WaitError},
};

fn refusal(disk: &Disk, io: Io) -> Option<(Error, usize)> {
    let failure = disk.start(io).err()?;
    Some((failure.error, failure.buffer.len()))
}

#[kunit_tests(disk_requests)]
mod tests {
    use super::*;

    #[test]
    fn bytes_reach_their_blocks_in_the_same_pages() -> Result {
        // More pages than a bio holds, behind a hole.
        const LEN: usize = 260 * PAGE_SIZE + 512;
        let disk = open(SMALL)?;
        let mut source = Buffer::new(512)?;
        source.append(&mut Buffer::new(LEN - 512)?)?;
        let source = fill(source, 1);
        let start = source.chunks().next().map(<[u8]>::as_ptr);
        let source = run(&disk, Io::write(1536, source).fua(true))?;
        ensure!(holds(&source, 1, 0) && source.chunks().next().map(<[u8]>::as_ptr) == start);
        run(&disk, Io::flush())?;

        ensure!(holds(&run(&disk, Io::read(1536, Buffer::new(LEN)?))?, 1, 0));
        let tail = run(&disk, Io::read(LEN as u64 + 512, Buffer::new(1024)?))?;
        ensure!(holds(&tail, 1, LEN - 1024));
        Ok(())
    }

    #[test]
    fn a_frozen_source_thaws_after_its_write() -> Result {
        let (disk, whole) = (open(SMALL)?, filled(3 * PAGE_SIZE, 2)?.freeze()?);
        let part = whole.slice(1024..2 * PAGE_SIZE + 512)?;
        let sink = Buffer::new(part.len())?;
        ensure!(run(&disk, Io::write_frozen(0, part))?.is_empty());
        ensure!(whole.thaw().is_some());
        ensure!(holds(&run(&disk, Io::read(0, sink))?, 2, 1024));
        Ok(())
    }

    #[test]
    fn a_bad_request_is_refused_with_its_buffer() -> Result {
        let (disk, block) = (open(LARGE)?, || Buffer::new(4096));
        ensure_eq!((disk.size(), disk.block_size()), (2 << 30, 4096));
        ensure_eq!(
            refusal(&disk, Io::read(512, block()?)),
            Some((EINVAL, 4096))
        );
        ensure_eq!(
            refusal(&disk, Io::write(0, Buffer::new(512)?)),
            Some((EINVAL, 512))
        );
        ensure_eq!(
            refusal(&disk, Io::write(0, Buffer::default())),
            Some((EINVAL, 0))
        );
        let mut halves = Buffer::new(2048)?;
        halves.append(&mut Buffer::new(2048)?)?;
        ensure_eq!(refusal(&disk, Io::write(0, halves)), Some((EINVAL, 4096)));
        let skewed = Buffer::new(8192)?.freeze()?.slice(1..4097)?;
        ensure_eq!(
            refusal(&disk, Io::write_frozen(0, skewed)),
            Some((EINVAL, 0))
        );
        for offset in [disk.size(), u64::MAX - 4095] {
            ensure_eq!(
                refusal(&disk, Io::read(offset, block()?)),
                Some((ERANGE, 4096))
            );
            ensure_eq!(refusal(&disk, Io::discard(4096, offset)), Some((ERANGE, 0)));
        }
        run(&disk, Io::read(disk.size() - 4096, block()?))?;
        ensure_eq!(
            refusal(&open(SMALL)?, Io::discard(0, 512)),
            Some((EOPNOTSUPP, 0))
        );
        Ok(())
    }

    #[test]
    fn a_disk_has_one_user() -> Result {
        ensure_eq!(error_of(Disk::open(c"/dev/nothing")), Some(ENOENT));
        ensure_eq!(error_of(Disk::open(c"/dev/null")), Some(ENOTBLK));
        let disk = open_with(|| Disk::open_read_only(SMALL))?;
        ensure_eq!(error_of(Disk::open(SMALL)), Some(EBUSY));
        ensure_eq!(
            refusal(&disk, Io::write(0, Buffer::new(512)?)),
            Some((EROFS, 512))
        );
        run(&disk, Io::read(0, Buffer::new(512)?))?;
        drop(disk);
        open(SMALL).map(drop)
    }

    #[test]
    fn the_error_of_any_bio_comes_back_with_the_buffer() -> Result {
        const LEN: usize = 257 * PAGE_SIZE;
        let disk = open(SMALL)?;
        // The bad block is in the first of two bios, and then in the second.
        for offset in [BAD_BLOCK - 65536, BAD_BLOCK + 512 - LEN as u64] {
            let pending = disk.start(Io::write(offset, filled(LEN, 3)?))?;
            let Err(WaitError::Failed(failure)) = pending.wait(LONG) else {
                return Err(EEXIST);
            };
            ensure!(failure.error == EIO && holds(&failure.buffer, 3, 0));
        }
        run(&disk, Io::read(0, Buffer::new(512)?)).map(drop)
    }

    #[test]
    fn a_discard_takes_its_blocks_and_no_others() -> Result {
        // It is cut in two at the round offset.
        const START: u64 = SZ_1G as u64 - 8192;
        let disk = open(LARGE)?;
        run(&disk, Io::write(START, filled(4 * 4096, 4)?))?;
        run(&disk, Io::discard(START + 4096, 8192))?;
        let mut first = run(&disk, Io::read(START, Buffer::new(4 * 4096)?))?;
        let (last, middle) = (first.split_off(3 * 4096)?, first.split_off(4096)?);
        ensure!(holds(&first, 4, 0) && is_all(&middle, 0) && holds(&last, 4, 3 * 4096));
        Ok(())
    }

    #[test]
    fn no_handle_ends_a_request_or_frees_its_memory() -> Result {
        let (gate, disk) = Gate::new()?;
        let mut source = Buffer::new(4096)?;
        source.chunks_mut().for_each(|chunk| chunk.fill(BYTE));
        let source = source.freeze()?;

        drop(disk.start(Io::read(0, Buffer::new(8192)?))?);
        drop(disk.start(Io::write_frozen(65536, source.clone()))?);
        let forgotten = ManuallyDrop::new(disk.start(Io::read(131072, Buffer::new(4096)?))?);
        let waited = disk
            .start(Io::read(196608, Buffer::new(4096)?))?
            .wait(BRIEF);
        let Err(WaitError::Unfinished(ETIMEDOUT, pending)) = waited else {
            return Err(EEXIST);
        };
        drop(disk);
        ensure!(source.thaw().is_none());
        kernel::time::delay::fsleep(BRIEF);
        ensure_eq!(error_of(Disk::open(GATE)), Some(EBUSY));

        gate.release(4)?;
        ensure!(is_all(&pending.wait(LONG)?, BYTE));
        // A forgotten handle does not keep the disk.
        open(GATE)?;
        drop(ManuallyDrop::into_inner(forgotten));
        Ok(())
    }

    #[test]
    fn a_lack_of_memory_refuses_a_request_with_its_buffer() -> Result {
        let (disk, io) = (open(SMALL)?, Io::write(0, filled(4096, 5)?));
        let (refused, _) = Injection::Allocation.during(0, || refusal(&disk, io));
        ensure_eq!(refused, Some((ENOMEM, 4096)));
        Ok(())
    }
}
