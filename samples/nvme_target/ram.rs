// SPDX-License-Identifier: GPL-2.0

//! The namespace in RAM: a table of immutable pages.
//!
//! A read shares the pages with the connection, and a write puts the pages that its data arrived in
//! into the table. So nothing is copied, and a read never sees a page change under it.

use core::{mem, ops::Range};
use kernel::{
    page::PAGE_SIZE,
    sync::{new_mutex, Mutex},
};
use rdma_rw_rs::{
    conn::{Buffer, Frozen},
    prelude::*,
};

#[pin_data]
pub(crate) struct Ram {
    #[pin]
    pages: Mutex<KVVec<Frozen>>,
}

/// The pages that `bytes` lie in, each with the part of it that they cover.
fn pages_of(bytes: Range<usize>) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
    (bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE)).map(move |index| {
        let start = index * PAGE_SIZE;
        (
            index,
            bytes.start.saturating_sub(start)..(bytes.end - start).min(PAGE_SIZE),
        )
    })
}

impl Ram {
    /// Every page starts as the same page of zeroes.
    pub(crate) fn new(len: usize) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            pages <- new_mutex!({
                let mut pages = KVVec::with_capacity(len / PAGE_SIZE, GFP_KERNEL | __GFP_NOWARN)?;
                pages.extend_with(len / PAGE_SIZE, Buffer::new(PAGE_SIZE)?.freeze()?, GFP_KERNEL)?;
                pages
            }),
        })
    }

    pub(crate) fn read(&self, bytes: Range<usize>) -> Result<KVec<Frozen>> {
        let mut parts = KVec::with_capacity(bytes.len() / PAGE_SIZE + 2, GFP_KERNEL)?;
        let pages = self.pages.lock();
        for (index, part) in pages_of(bytes) {
            parts.push(pages.get(index).ok_or(EINVAL)?.slice(part)?, GFP_KERNEL)?;
        }
        Ok(parts)
    }

    /// Returns a page that was replaced, if no read still shares it.
    pub(crate) fn write(&self, offset: usize, mut data: Buffer) -> Result<Option<Buffer>> {
        let mut replaced = None;
        for (index, part) in pages_of(offset..offset + data.len()).rev() {
            let mut new = match data.len() - part.len() {
                0 => mem::take(&mut data),
                at => data.split_off(at)?,
            };
            let mut pages = self.pages.lock();
            let page = pages.get_mut(index).ok_or(EINVAL)?;
            // Anything but a whole page in one piece is copied over a copy of the old one.
            if new.len() < PAGE_SIZE || new.chunks().len() > 1 {
                let mut merged = Buffer::from_slice(page.chunks().next().ok_or(EINVAL)?)?;
                new.copy_to(0, &mut merged.chunks_mut().next().ok_or(EINVAL)?[part])?;
                new = merged;
            }
            replaced = Some(mem::replace(page, new.freeze()?));
        }
        Ok(replaced.and_then(Frozen::thaw))
    }
}
