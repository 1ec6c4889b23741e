// SPDX-License-Identifier: GPL-2.0

//! T10-DIF offload.
//!
//! An integrity MR is addressed as the wire sees it: blocks, each followed by its tuple if the
//! wire is protected. In memory the tuples are in the metadata list, or, if that is empty, they
//! follow their blocks. Tuples are checked where they come from and made where they go.

use kernel::prelude::*;

use super::layout::Layout;
use crate::{bindings, bus::Bus, Rule};

const TUPLE: usize = 8;
const MAX_INTERVAL: usize = 4096;

/// The protection of one side, memory or wire. The names are those of `ib_t10_dif_domain`.
#[derive(Clone, Copy)]
pub(crate) struct Domain {
    bg_type: bindings::ib_t10_dif_bg_type,
    pi_interval: u16,
    bg: u16,
    app_tag: u16,
    ref_tag: u32,
    ref_remap: bool,
    app_escape: bool,
    ref_escape: bool,
    apptag_check_mask: u16,
}

impl From<&bindings::ib_t10_dif_domain> for Domain {
    fn from(dif: &bindings::ib_t10_dif_domain) -> Self {
        Self {
            bg_type: dif.bg_type,
            pi_interval: dif.pi_interval,
            bg: dif.bg,
            app_tag: dif.app_tag,
            ref_tag: dif.ref_tag,
            ref_remap: dif.ref_remap,
            app_escape: dif.app_escape,
            ref_escape: dif.ref_escape,
            apptag_check_mask: dif.apptag_check_mask,
        }
    }
}

impl Domain {
    fn guard(&self, data: &[u8]) -> u16 {
        if self.bg_type == bindings::IB_T10DIF_CRC {
            // SAFETY: The pointer and the length are those of a slice.
            return unsafe { bindings::crc_t10dif_update(self.bg, data.as_ptr(), data.len()) };
        }
        // The IP checksum, which the iSER initiator has in memory.
        let words = data.chunks_exact(2);
        let words = words.map(|word| u16::from_be_bytes([word[0], word[1]]));
        !words.fold(self.bg, |sum, word| {
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        })
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub(crate) memory: Option<Domain>,
    pub(crate) wire: Option<Domain>,
    /// A bit for each byte of a tuple, the highest for the first.
    pub(crate) check_mask: u8,
}

#[derive(Clone, Copy)]
struct Tuple {
    guard: u16,
    application: u16,
    reference: u32,
}

impl Tuple {
    fn from_bits(bits: u64) -> Self {
        Self {
            guard: (bits >> 48) as u16,
            application: (bits >> 32) as u16,
            reference: bits as u32,
        }
    }

    fn to_bits(self) -> u64 {
        (u64::from(self.guard) << 48)
            | (u64::from(self.application) << 32)
            | u64::from(self.reference)
    }

    /// The bits that `check_mask` selects.
    fn mask(check_mask: u8) -> Self {
        let selected = (0..TUPLE).filter(|byte| check_mask & (1 << byte) != 0);
        Self::from_bits(selected.map(|byte| 0xff << (8 * byte)).sum())
    }

    fn of(domain: &Domain, block: u64, data: &[u8]) -> Self {
        let step = if domain.ref_remap { block as u32 } else { 0 };
        Self {
            guard: domain.guard(data),
            application: domain.app_tag,
            reference: domain.ref_tag.wrapping_add(step),
        }
    }

    /// Whether it carries the values that turn checking off for its block.
    fn escapes(&self, domain: &Domain) -> bool {
        self.application == u16::MAX
            && match domain.ref_escape {
                true => self.reference == u32::MAX,
                false => domain.app_escape,
            }
    }
}

pub(crate) struct Signature {
    settings: Settings,
    interval: usize,
    interleaved: bool,
    key: u32,
    /// The block that is passing, and then its tuple.
    block: KVec<u8>,
    /// The first bad block since the consumer last asked.
    pub(crate) error: Option<bindings::ib_sig_err>,
    /// Whether a registration was posted since then.
    pub(crate) unchecked: bool,
}

impl Signature {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            settings: Settings::default(),
            interval: MAX_INTERVAL,
            interleaved: false,
            key: 0,
            block: KVec::from_elem(0, MAX_INTERVAL + TUPLE, GFP_KERNEL)?,
            error: None,
            unchecked: false,
        })
    }

    /// Takes a registration's settings, and gives the MR's length on the wire.
    pub(super) fn configure(
        &mut self,
        settings: &Settings,
        layout: &Layout,
        key: u32,
    ) -> Result<u64, Rule> {
        let mut domains = [settings.memory, settings.wire].into_iter().flatten();
        let interval = domains.clone().next().map(|domain| domain.pi_interval);
        let interval = interval.filter(|interval| matches!(interval, 512 | 4096));
        let interval = interval.ok_or(Rule::SignatureLayout)?;
        let supported = domains.all(|domain| domain.pi_interval == interval);

        let (data, metadata) = (layout.data.length(), layout.metadata.length());
        self.settings = *settings;
        self.interval = interval.into();
        self.interleaved = settings.memory.is_some() && metadata == 0;
        self.key = key;
        let blocks = data / self.memory_stride() as u64;
        let tuples = if self.has_metadata() { blocks } else { 0 };
        let fits = data % self.memory_stride() as u64 == 0 && metadata == tuples * TUPLE as u64;
        (supported && fits)
            .then_some(blocks * self.wire_stride() as u64)
            .ok_or(Rule::SignatureLayout)
    }

    fn has_metadata(&self) -> bool {
        self.settings.memory.is_some() && !self.interleaved
    }

    fn memory_stride(&self) -> usize {
        self.interval + if self.interleaved { TUPLE } else { 0 }
    }

    fn wire_stride(&self) -> usize {
        self.interval + self.settings.wire.map_or(0, |_| TUPLE)
    }

    pub(super) fn check_boundaries(&self, start: u64, end: u64) -> Result<(), Rule> {
        let stride = self.wire_stride() as u64;
        let whole = start % stride == 0 && end % stride == 0;
        whole.then_some(()).ok_or(Rule::PartialBlock)
    }

    /// The block at a wire offset, the offset in it, and how many of `wanted` bytes it has.
    fn locate(&self, offset: u64, wanted: usize) -> (u64, usize, usize) {
        let stride = self.wire_stride();
        let within = (offset % stride as u64) as usize;
        (offset / stride as u64, within, wanted.min(stride - within))
    }

    pub(super) fn read(
        &mut self,
        bus: &Bus,
        layout: &Layout,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<(), Rule> {
        let mut done = 0;
        while done < bytes.len() {
            let (block, within, length) = self.locate(offset + done as u64, bytes.len() - done);
            let stride = self.memory_stride();
            let data = &mut self.block[..stride];
            layout.data.read(bus, block * stride as u64, data)?;
            if self.has_metadata() {
                let tuple = &mut self.block[self.interval..][..TUPLE];
                layout.metadata.read(bus, block * TUPLE as u64, tuple)?;
            }
            self.convert(block, self.settings.memory, self.settings.wire);
            bytes[done..][..length].copy_from_slice(&self.block[within..][..length]);
            done += length;
        }
        Ok(())
    }

    /// A block reaches memory with its last byte, so the bytes must come in order.
    pub(super) fn write(
        &mut self,
        bus: &Bus,
        layout: &Layout,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), Rule> {
        let mut done = 0;
        while done < bytes.len() {
            let (block, within, length) = self.locate(offset + done as u64, bytes.len() - done);
            self.block[within..][..length].copy_from_slice(&bytes[done..][..length]);
            done += length;
            if within + length < self.wire_stride() {
                break;
            }
            self.convert(block, self.settings.wire, self.settings.memory);
            let stride = self.memory_stride();
            let data = &self.block[..stride];
            layout.data.write(bus, block * stride as u64, data)?;
            if self.has_metadata() {
                let tuple = &self.block[self.interval..][..TUPLE];
                layout.metadata.write(bus, block * TUPLE as u64, tuple)?;
            }
        }
        Ok(())
    }

    /// Checks the tuple in `self.block` against one domain, and makes it that of the other.
    fn convert(&mut self, block: u64, from: Option<Domain>, to: Option<Domain>) {
        let (data, rest) = self.block.split_at_mut(self.interval);
        let Some(bytes) = rest.first_chunk_mut::<TUPLE>() else {
            return;
        };
        let found = Tuple::from_bits(u64::from_be_bytes(*bytes));
        let expected = from.map(|from| Tuple::of(&from, block, data));
        if let Some(to) = to {
            let mut made = Tuple::of(&to, block, data);
            // Where the domains agree a field passes as it is, so that damage stays visible.
            if let (Some(from), Some(expected)) = (from, expected) {
                if (to.bg_type, to.bg) == (from.bg_type, from.bg) {
                    made.guard = found.guard;
                }
                if made.application == expected.application {
                    made.application = found.application;
                }
                if made.reference == expected.reference {
                    made.reference = found.reference;
                }
            }
            *bytes = made.to_bits().to_be_bytes();
        }
        if let (Some(from), Some(expected), None) = (from, expected, &self.error) {
            self.error = self.compare(&from, block, expected, found);
        }
    }

    fn compare(
        &self,
        domain: &Domain,
        block: u64,
        expected: Tuple,
        found: Tuple,
    ) -> Option<bindings::ib_sig_err> {
        let mut mask = Tuple::mask(self.settings.check_mask);
        mask.application &= domain.apptag_check_mask;
        let wrong = Tuple::from_bits((expected.to_bits() ^ found.to_bits()) & mask.to_bits());
        let (err_type, field): (_, fn(Tuple) -> u32) = if found.escapes(domain) {
            return None;
        } else if wrong.guard != 0 {
            (bindings::IB_SIG_BAD_GUARD, |tuple| tuple.guard.into())
        } else if wrong.reference != 0 {
            (bindings::IB_SIG_BAD_REFTAG, |tuple| tuple.reference)
        } else if wrong.application != 0 {
            (bindings::IB_SIG_BAD_APPTAG, |tuple| {
                tuple.application.into()
            })
        } else {
            return None;
        };
        Some(bindings::ib_sig_err {
            err_type,
            expected: field(expected),
            actual: field(found),
            // iSER's two ends divide this by the size of a block with its tuple.
            sig_err_offset: block * (self.interval + TUPLE) as u64,
            key: self.key,
        })
    }
}
