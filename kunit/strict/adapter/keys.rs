// SPDX-License-Identifier: GPL-2.0

//! The key table. A key is an MR's handle in the table, above a byte that the consumer picks.

use core::mem;

use kernel::prelude::*;

use super::{
    layout::Layout,
    qp::Sequence,
    request::{Operation, Registration, Sge},
    signature::Signature,
    table::Table,
};
use crate::{bindings, bus::Bus, Counts, Profile, Rule};

pub(super) const LOCAL_READ: u32 = 0;
pub(super) const LOCAL_WRITE: u32 = bindings::IB_ACCESS_LOCAL_WRITE;
pub(super) const REMOTE_READ: u32 = bindings::IB_ACCESS_REMOTE_READ;
pub(super) const REMOTE_WRITE: u32 = bindings::IB_ACCESS_REMOTE_WRITE;

pub(super) fn handle(key: u32) -> u32 {
    key >> 8
}

pub(crate) fn first_key(handle: u32) -> u32 {
    handle << 8
}

/// What a valid MR allows.
#[derive(Clone, Copy)]
struct Grant {
    access: u32,
    iova: u64,
    length: u64,
    /// Where `iova` is in the page list.
    start: u64,
    /// The QP and WR of the last READ into it.
    last_read: Option<(u32, Sequence)>,
}

pub(crate) struct Region {
    pd: usize,
    key_byte: u8,
    /// `None` while the MR is free.
    grant: Option<Grant>,
    /// `None` for a PD's own MR, whose addresses are bus addresses.
    pages: Option<Pages>,
}

struct Pages {
    /// What the consumer mapped last. It has no effect until a registration executes.
    staged: Layout,
    live: Layout,
    queued_registrations: u32,
    signature: Option<Signature>,
}

impl Region {
    pub(crate) fn dma(pd: usize, access: u32) -> Self {
        let grant = Grant {
            access,
            iova: 0,
            length: u64::MAX,
            start: 0,
            last_read: None,
        };
        Self {
            pd,
            key_byte: 0,
            grant: Some(grant),
            pages: None,
        }
    }

    /// An MR for fast registration; with room for metadata, an integrity MR.
    pub(crate) fn fast(pd: usize, depth: u32, metadata_depth: u32) -> Result<Self> {
        let pages = Pages {
            staged: Layout::new(depth, metadata_depth)?,
            live: Layout::new(depth, metadata_depth)?,
            queued_registrations: 0,
            signature: (metadata_depth > 0).then(Signature::new).transpose()?,
        };
        Ok(Self {
            pd,
            key_byte: 0,
            grant: None,
            pages: Some(pages),
        })
    }
}

pub(crate) struct Keys {
    pub(crate) regions: Table<Region>,
}

impl Keys {
    pub(super) fn new(size: u32) -> Result<Self> {
        let regions = Table::new(size)?;
        Ok(Self { regions })
    }

    pub(super) fn count(&self, counts: &mut Counts) {
        for region in self.regions.iter().filter(|region| region.pages.is_some()) {
            counts.mrs += 1;
            if let Some(grant) = region.grant {
                counts.valid_mrs += 1;
                counts.exposed_mrs += u64::from(grant.access & (REMOTE_READ | REMOTE_WRITE) != 0);
            }
        }
    }

    fn pages(&mut self, mr: u32) -> Option<&mut Pages> {
        self.regions.get(mr)?.pages.as_mut()
    }

    /// The list that mapping writes. A queued registration has yet to read it.
    pub(crate) fn staged(&mut self, mr: u32) -> Result<&mut Layout, Rule> {
        match self.pages(mr).ok_or(Rule::MrType)? {
            pages if pages.queued_registrations > 0 => Err(Rule::MrBusy),
            pages => Ok(&mut pages.staged),
        }
    }

    pub(crate) fn signature(&mut self, mr: u32) -> Option<&mut Signature> {
        self.pages(mr)?.signature.as_mut()
    }

    /// What a driver does to an MR while it posts a registration.
    pub(super) fn hand_over(&mut self, mr: u32, profile: &Profile) -> Result<(), Rule> {
        let Some(pages) = self.pages(mr) else {
            return Ok(());
        };
        if let Some(signature) = &mut pages.signature {
            if mem::replace(&mut signature.unchecked, true) {
                return Err(Rule::SignatureUnchecked);
            }
        }
        // The first swap gives the device its own byte order, and each one after it the wrong one
        // and the right one in turn.
        if mem::replace(&mut pages.staged.posted, true)
            && pages.staged.data.len() > profile.swaps_page_lists_past
        {
            pages.staged.data.swap_bytes();
        }
        Ok(())
    }

    fn queued_registrations(&mut self, operation: &Operation) -> Option<&mut u32> {
        let Operation::Register(registration) = operation else {
            return None;
        };
        Some(&mut self.pages(registration.mr)?.queued_registrations)
    }

    /// Notes that a WR joined a queue.
    pub(super) fn hold(&mut self, operation: &Operation) {
        if let Some(count) = self.queued_registrations(operation) {
            *count += 1;
        }
    }

    /// Notes that a WR left its queue.
    pub(super) fn release(&mut self, operation: &Operation) {
        if let Some(count) = self.queued_registrations(operation) {
            *count = count.saturating_sub(1);
        }
    }

    pub(super) fn is_held(&mut self, mr: u32) -> bool {
        matches!(self.staged(mr), Err(Rule::MrBusy))
    }

    fn find(&mut self, key: u32, pd: usize) -> Result<&mut Region, Rule> {
        match self.regions.get(handle(key)).ok_or(Rule::UnknownKey)? {
            region if region.key_byte != key as u8 => Err(Rule::KeyByte),
            region if region.pd != pd => Err(Rule::Domain),
            region => Ok(region),
        }
    }

    pub(super) fn register(&mut self, request: &Registration, pd: usize) -> Result<(), Rule> {
        let region = self.regions.get(request.mr).ok_or(Rule::UnknownKey)?;
        let pages = region.pages.as_mut().ok_or(Rule::MrType)?;
        let Layout { data, metadata, .. } = &pages.staged;
        let page_size = pages.staged.page_size.map(u64::from);
        let start = page_size.and_then(|size| request.iova.checked_rem(size));
        let start = start.unwrap_or(0);
        let room = (data.length() + metadata.length()).saturating_sub(start);
        let wraps = request
            .iova
            .checked_add(request.length.saturating_sub(1))
            .is_none();

        if region.pd != pd {
            return Err(Rule::Domain);
        } else if region.grant.is_some() {
            return Err(Rule::RegisterValid);
        } else if handle(request.key) != request.mr {
            return Err(Rule::RegisterKey);
        } else if request.access & (REMOTE_WRITE | LOCAL_WRITE) == REMOTE_WRITE {
            return Err(Rule::RegisterAccess);
        } else if data.length() == 0 {
            return Err(Rule::RegisterEmpty);
        } else if request.length > room || wraps {
            return Err(Rule::RegisterLength);
        }
        let length = match (&mut pages.signature, &request.signature) {
            (None, None) => request.length,
            (Some(signature), Some(settings)) => {
                signature.configure(settings, &pages.staged, request.key)?
            }
            _ => return Err(Rule::MrType),
        };

        pages.live.data.copy_from(data);
        pages.live.metadata.copy_from(metadata);
        region.key_byte = request.key as u8;
        region.grant = Some(Grant {
            access: request.access,
            iova: request.iova,
            length,
            start,
            last_read: None,
        });
        Ok(())
    }

    /// An MR that is already free may be invalidated again, by its last key.
    pub(super) fn invalidate(&mut self, key: u32, pd: usize) -> Result<(), Rule> {
        let region = self.find(key, pd)?;
        region.pages.as_ref().ok_or(Rule::MrType)?;
        region.grant = None;
        Ok(())
    }

    fn grant(&mut self, key: u32) -> Option<&mut Grant> {
        self.regions.get(handle(key))?.grant.as_mut()
    }

    pub(super) fn note_read(&mut self, key: u32, qp: u32, sequence: Sequence) {
        if let Some(grant) = self.grant(key) {
            grant.last_read = Some((qp, sequence));
        }
    }

    pub(super) fn last_read(&mut self, key: u32, qp: u32) -> Option<Sequence> {
        let (reader, sequence) = self.grant(key)?.last_read?;
        (reader == qp).then_some(sequence)
    }

    pub(super) fn check(&mut self, sge: &Sge, pd: usize, access: u32) -> Result<(), Rule> {
        let region = self.find(sge.key, pd)?;
        let grant = region.grant.ok_or(Rule::MrFree)?;
        if grant.access & access != access {
            return Err(Rule::Access);
        }
        let offset = sge.address.checked_sub(grant.iova).ok_or(Rule::Bounds)?;
        let end = offset.checked_add(sge.length.into());
        let end = end.filter(|&end| end <= grant.length).ok_or(Rule::Bounds)?;
        match region
            .pages
            .as_ref()
            .and_then(|pages| pages.signature.as_ref())
        {
            Some(signature) => signature.check_boundaries(offset, end),
            None => Ok(()),
        }
    }

    /// The pages behind an SGE that passed [`Self::check`], and its offset in them.
    fn resolve(&mut self, sge: &Sge) -> Result<(Option<&mut Pages>, u64), Rule> {
        let region = self.regions.get(handle(sge.key)).ok_or(Rule::UnknownKey)?;
        let grant = region.grant.ok_or(Rule::MrFree)?;
        let offset = sge
            .address
            .wrapping_sub(grant.iova)
            .wrapping_add(grant.start);
        Ok((region.pages.as_mut(), offset))
    }

    pub(super) fn read(&mut self, bus: &Bus, from: &Sge, bytes: &mut [u8]) -> Result<(), Rule> {
        match self.resolve(from)? {
            (None, address) => bus.read(address, bytes),
            (Some(pages), offset) => match &mut pages.signature {
                None => pages.live.data.read(bus, offset, bytes),
                Some(signature) => signature.read(bus, &pages.live, offset, bytes),
            },
        }
    }

    pub(super) fn write(&mut self, bus: &Bus, to: &Sge, bytes: &[u8]) -> Result<(), Rule> {
        match self.resolve(to)? {
            (None, address) => bus.write(address, bytes),
            (Some(pages), offset) => match &mut pages.signature {
                None => pages.live.data.write(bus, offset, bytes),
                Some(signature) => signature.write(bus, &pages.live, offset, bytes),
            },
        }
    }
}
