// SPDX-License-Identifier: GPL-2.0

//! The memory of one receive, and the two ways in which a caller sees what arrived in it.

use super::{
    buffer::Buffer,
    mapping::{MappedPages, MessageBuffer},
    queues::Domain,
};
use crate::{
    bindings::ib_sge,
    prelude::*,
    sys::alloc::NoIo,
    verbs::{cq::Arrival, Direction},
};
use core::{mem, ops::Deref};
use kernel::{page::PAGE_SIZE, sync::Arc};

/// # Invariants
///
/// While `domain` is `Some`, `header` and `payload` are mapped for its device, and `sges` names
/// both. Whoever posts them keeps this value, untouched, until the device is done with it.
pub(super) struct ReceiveBuffer {
    header: MessageBuffer,
    header_len: usize,
    payload: Buffer,
    pages: MappedPages,
    /// Maps the pages that replace a payload, before that is given up.
    next_pages: MappedPages,
    sges: KVec<ib_sge>,
    domain: Option<Arc<Domain>>,
}

impl ReceiveBuffer {
    pub(super) fn new(domain: &Arc<Domain>, header: usize, payload: usize) -> Result<KBox<Self>> {
        let place = KBox::new_uninit(GFP_KERNEL)?;
        let sges = KVec::with_capacity(1 + payload.div_ceil(PAGE_SIZE), GFP_KERNEL)?;
        let this = Self {
            header: MessageBuffer::new(domain.device(), header, Direction::Read)?,
            header_len: header,
            payload: Buffer::default(),
            pages: MappedPages::default(),
            next_pages: MappedPages::default(),
            sges,
            domain: Some(domain.clone()),
        };
        let mut this = KBox::write(place, this);
        this.replace_payload(Buffer::default(), payload)?;
        Ok(this)
    }

    pub(super) fn sges(&mut self) -> &mut [ib_sge] {
        &mut self.sges
    }

    /// Makes `fresh` `len` bytes long, puts it in place of the payload, and returns that.
    fn replace_payload(&mut self, mut fresh: Buffer, len: usize) -> Result<Buffer> {
        let Some(domain) = &self.domain else {
            return Ok(mem::take(&mut self.payload));
        };
        let device = domain.device();
        fresh.resize(len)?;
        // A hole would take an SGE too many.
        if fresh.chunks().len() > len.div_ceil(PAGE_SIZE) {
            fresh = Buffer::new(len)?;
        }
        if !fresh.is_empty() {
            let chunks = fresh.chunks();
            // SAFETY: `next_pages` is never left mapped. The buffer becomes `payload`, which is
            // handed out only after it is unmapped.
            unsafe {
                self.next_pages
                    .map(device, chunks.len(), chunks, Direction::Read)?
            };
        }
        mem::swap(&mut self.pages, &mut self.next_pages);
        // SAFETY: By the type invariant, `&mut self` means that the receive is not posted.
        unsafe { self.next_pages.unmap(device) };
        let old = mem::replace(&mut self.payload, fresh);
        // INVARIANT: There is room for an SGE for each page.
        self.sges.clear();
        self.sges
            .push_within_capacity(domain.sge(self.header.range(self.header_len)))?;
        for range in self.pages.ranges() {
            self.sges.push_within_capacity(domain.sge(range))?;
        }
        Ok(old)
    }

    /// Shows the message that came with `arrival`.
    ///
    /// # Safety
    ///
    /// The buffer's receive must have succeeded with `arrival`, and not be posted again yet.
    pub(super) unsafe fn open(&mut self, arrival: Arrival) -> Received<'_> {
        let len = (arrival.len as usize).min(self.header_len);
        let payload_len = (arrival.len as usize - len).min(self.payload.len());
        if let Some(domain) = &self.domain {
            // SAFETY: By the type invariant, it is the mapping's device.
            unsafe { self.header.sync_for_cpu(domain.device(), len) };
        }
        // SAFETY: The receive is over, and the bytes were just synced.
        let bytes = core::ptr::NonNull::from(unsafe { self.header.bytes(len) });
        // INVARIANT: The bytes are the header's.
        Received {
            buffer: self,
            bytes,
            payload_len,
            arrival,
        }
    }

    /// Lets go of the device, and keeps the bytes.
    ///
    /// # Safety
    ///
    /// The device must be done with the buffer.
    pub(super) unsafe fn unmap(&mut self) {
        if let Some(domain) = self.domain.take() {
            // SAFETY: By the type invariant it is the mappings' device, and it is done with them.
            unsafe {
                self.header.unmap(domain.device());
                self.pages.unmap(domain.device());
            }
        }
    }
}

impl Drop for ReceiveBuffer {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, it is not dropped while the device may use it.
        unsafe { self.unmap() }
    }
}

/// A message in the memory that it arrived in. It dereferences to its bytes, up to
/// [`Config::max_message`](super::Config::max_message) of them; any further ones are its payload.
///
/// # Invariants
///
/// `bytes` are in the header of `buffer`, which the CPU owns and nothing changes.
pub struct Received<'a> {
    buffer: &'a mut ReceiveBuffer,
    bytes: core::ptr::NonNull<[u8]>,
    payload_len: usize,
    arrival: Arrival,
}

impl Received<'_> {
    /// The key of ours that the peer invalidated with this message.
    ///
    /// The connection has taken note, so this is only for checking the peer's protocol.
    pub fn invalidated(&self) -> Option<u32> {
        self.arrival.invalidated
    }

    /// The immediate data of the Send. That of a WRITE comes as a message with no bytes.
    pub fn immediate(&self) -> Option<u32> {
        self.arrival.immediate
    }

    /// How many bytes [`Self::take_payload`] would give.
    pub fn payload_len(&self) -> usize {
        self.payload_len
    }

    /// Takes the pages that the payload landed in, and gives the connection new ones. Sleeps.
    pub fn take_payload(&mut self) -> Result<Buffer> {
        self.swap_payload(Buffer::default())
    }

    /// Like [`Self::take_payload`], and gives the connection the pages of `spare` as far as they
    /// serve, which saves allocating and zeroing others. No payload shows what they held.
    pub fn swap_payload(&mut self, spare: Buffer) -> Result<Buffer> {
        if self.payload_len == 0 {
            return Ok(Buffer::default());
        }
        let _no_io = NoIo::enter();
        let mut payload = self
            .buffer
            .replace_payload(spare, self.buffer.payload.len())?;
        // What follows is left over from earlier messages.
        payload.truncate(mem::take(&mut self.payload_len));
        Ok(payload)
    }

    /// Copies the bytes and the payload.
    pub(super) fn into_message(mut self) -> Result<Message> {
        let mut bytes =
            KVec::with_capacity(self.len() + self.payload_len, GFP_KERNEL | __GFP_NOWARN)?;
        bytes.extend_from_slice(&self, GFP_KERNEL)?;
        if self.payload_len > 0 {
            for chunk in self.take_payload()?.chunks() {
                bytes.extend_from_slice(chunk, GFP_KERNEL)?;
            }
        }
        let arrival = self.arrival;
        Ok(Message { bytes, arrival })
    }
}

impl Deref for Received<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: By the type invariant.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for Received<'_> {
    fn drop(&mut self) {
        if let Some(domain) = &self.buffer.domain {
            // SAFETY: By the buffer's invariant, it is the mapping's device.
            unsafe {
                self.buffer
                    .header
                    .sync_for_device(domain.device(), self.len())
            };
        }
    }
}

/// A copy of a received message, with its payload. It dereferences to its bytes.
pub struct Message {
    bytes: KVec<u8>,
    arrival: Arrival,
}

impl Message {
    /// The key of ours that the peer invalidated with this message.
    ///
    /// The connection has taken note, so this is only for checking the peer's protocol.
    pub fn invalidated(&self) -> Option<u32> {
        self.arrival.invalidated
    }

    /// The immediate data of the Send. That of a WRITE comes as a message with no bytes.
    pub fn immediate(&self) -> Option<u32> {
        self.arrival.immediate
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
