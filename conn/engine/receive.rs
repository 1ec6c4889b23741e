// SPDX-License-Identifier: GPL-2.0

//! The receive queue: a ring of buffers, and the two ways in which a caller sees a message.

use super::qp::{Domain, OwnedQp};
use crate::{
    bindings::ib_sge,
    conn::{buffer::Buffer, config::Config},
    prelude::*,
    sys::alloc::{NoIo, Table},
    sys::dma::SyncFor,
    verbs::{
        cq::{Arrival, Tag},
        kept::clip,
        mapped::{MappedPages, MessageBuffer},
        wr, Direction,
    },
};
use core::{mem, ops::Deref};
use kernel::{fmt, page::PAGE_SIZE, sync::Arc};

/// The most bytes that a [`Message`] holds without an allocation: two NVMe commands.
const SHORT_MESSAGE: usize = 128;

/// # Invariants
///
/// While `domain` is `Some`, `header` and `payload` are mapped for its device, and `sges` names
/// both. The buffer is posted only while it is in the ring and has no `arrival`.
pub(crate) struct ReceiveBuffer {
    header: MessageBuffer,
    header_len: usize,
    pages: MappedPages,
    /// Maps the pages that replace a payload, before that is given up.
    next_pages: MappedPages,
    sges: KVec<ib_sge>,
    arrival: Option<Arrival>,
    /// This and `domain` are dropped after the mappings.
    payload: Buffer,
    domain: Option<Arc<Domain>>,
}

impl ReceiveBuffer {
    fn new(domain: &Arc<Domain>, config: &Config<'_>) -> Result<KBox<Self>> {
        let (device, header_len) = (domain.pd.device(), config.max_message);
        let this = Self {
            // SAFETY: `domain` keeps the device for as long as this is mapped.
            header: unsafe { MessageBuffer::new(device, header_len, Direction::Read)? },
            header_len,
            pages: MappedPages::default(),
            next_pages: MappedPages::default(),
            sges: KVec::with_capacity(1 + config.max_payload.div_ceil(PAGE_SIZE), GFP_KERNEL)?,
            arrival: None,
            payload: Buffer::default(),
            domain: Some(domain.clone()),
        };
        let mut this = KBox::new(this, GFP_KERNEL)?;
        this.replace_payload(Buffer::default(), config.max_payload)?;
        Ok(this)
    }

    /// Makes `fresh` `len` bytes long, puts it in place of the payload, and returns that. The
    /// buffer must not be posted.
    fn replace_payload(&mut self, mut fresh: Buffer, len: usize) -> Result<Buffer> {
        let Some(Domain { pd, kept, .. }) = self.domain.as_deref() else {
            return Ok(mem::take(&mut self.payload));
        };
        fresh.resize(len)?;
        // In a steady stream of pools' buffers, only one address changes.
        if let (Some(&[(address, _)]), [_, sge]) =
            (fresh.contents().use_on(&kept.0), &mut *self.sges)
        {
            self.pages.unmap();
            sge.addr = address;
            fresh.contents().pass_charge_to(self.payload.contents());
            return Ok(mem::replace(&mut self.payload, fresh));
        }
        // A hole would take an SGE too many.
        if fresh.chunks().len() > len.div_ceil(PAGE_SIZE) {
            fresh = Buffer::new(len)?;
        }
        let is_mapped = fresh.contents().use_on(&kept.0).is_some();
        if !is_mapped && !fresh.is_empty() {
            let (pages, chunks) = (&mut self.next_pages, fresh.chunks());
            // SAFETY: `domain` keeps the device. The chunks become `payload`, which is handed out
            // only after it is unmapped.
            unsafe { pages.map(pd.device(), chunks.len(), chunks, Direction::Read)? };
        }
        mem::swap(&mut self.pages, &mut self.next_pages);
        self.next_pages.unmap();
        fresh.contents().pass_charge_to(self.payload.contents());
        let old = mem::replace(&mut self.payload, fresh);
        // INVARIANT: There is room for an SGE for each page. At most one of the loops has any.
        self.sges.clear();
        let mut add = |range| self.sges.push_within_capacity(pd.sge(range));
        add(self.header.range(self.header_len))?;
        for range in self.pages.ranges() {
            add(range)?;
        }
        for range in clip(
            self.payload.contents().use_on(&kept.0).unwrap_or_default(),
            0..len,
        ) {
            add(range)?;
        }
        Ok(old)
    }

    /// Shows the message, if one has arrived.
    #[inline]
    pub(crate) fn open(&mut self) -> Option<Received<'_>> {
        let arrival = self.arrival?;
        let len = (arrival.len as usize).min(self.header_len);
        let payload_len = (arrival.len as usize - len).min(self.payload.len());
        self.header.sync(len, SyncFor::Cpu);
        // INVARIANT: A buffer with an arrival is not posted, and the bytes were just synced.
        Some(Received {
            buffer: self,
            len,
            payload_len,
            arrival,
        })
    }
}

/// The receives complete in order, and are posted again as their messages are taken.
#[derive(Default)]
pub(crate) struct ReceiveRing {
    ring: Table<KBox<ReceiveBuffer>>,
    oldest: usize,
    /// How many buffers of the ring have an arrival.
    pub(crate) unread: usize,
    /// Changes places with a buffer that a callback is to look at.
    pub(crate) spare: Option<KBox<ReceiveBuffer>>,
}

impl ReceiveRing {
    /// Allocates and posts the receives.
    ///
    /// # Safety
    ///
    /// The ring must be new or released, with no message. Even if this fails, it must be kept until the QP is destroyed.
    pub(crate) unsafe fn fill(&mut self, qp: &OwnedQp, config: &Config<'_>, spare: bool) -> Result {
        let allocate = || ReceiveBuffer::new(&qp.domain, config);
        self.spare = spare.then(allocate).transpose()?;
        self.ring.reserve(config.receives as usize, GFP_KERNEL)?;
        for index in 0..config.receives as usize {
            self.ring.push_within_capacity(allocate()?)?;
            // SAFETY: The buffer is new.
            unsafe { self.post(qp, index)? };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `qp` must be that of [`Self::fill`]. The buffer must have no arrival, and not be posted.
    unsafe fn post(&mut self, qp: &OwnedQp, index: usize) -> Result {
        let cqe = qp.domain.cq.cqe(Tag::Receive, index);
        // SAFETY: The buffer stays untouched until it gets its arrival, from this request alone.
        unsafe { wr::post_receive(qp.as_qp(), &mut self.ring[index].sges, cqe) }
    }

    /// # Safety
    ///
    /// The receive that was posted for `index` must have succeeded, with `arrival`.
    pub(crate) unsafe fn complete(&mut self, index: usize, arrival: Arrival) {
        if let Some(buffer) = self.ring.get_mut(index) {
            buffer.arrival = Some(arrival);
            self.unread += 1;
        }
    }

    /// The buffer with the oldest message, which the caller may exchange for the spare.
    pub(crate) fn oldest(&mut self) -> Option<&mut KBox<ReceiveBuffer>> {
        let oldest = self.ring.get_mut(self.oldest);
        oldest.filter(|buffer| buffer.arrival.is_some())
    }

    /// Moves on to the next message. If there is a `qp`, posts the oldest buffer to it.
    ///
    /// # Safety
    ///
    /// `qp` must be that of [`Self::fill`], and [`Self::oldest`] must have found a buffer.
    pub(crate) unsafe fn advance(&mut self, qp: Option<&OwnedQp>) -> Result {
        let (index, next) = (self.oldest, self.oldest + 1);
        self.ring[index].arrival = None;
        self.unread -= 1;
        self.oldest = if next < self.ring.len() { next } else { 0 };
        // SAFETY: The buffer had an arrival or was the spare, so it is not posted.
        qp.map_or(Ok(()), |qp| unsafe { self.post(qp, index) })
    }

    /// Lets go of the device, and keeps the messages that nobody has taken.
    ///
    /// # Safety
    ///
    /// Unless `leak` is set, the QP must be destroyed.
    pub(crate) unsafe fn release(&mut self, leak: bool) {
        if leak {
            return mem::forget(mem::take(self));
        }
        for buffer in Iterator::chain(self.ring.iter_mut(), &mut self.spare) {
            buffer.header.unmap();
            buffer.pages.unmap();
            buffer.domain = None;
        }
        self.ring.rotate_left(mem::take(&mut self.oldest));
        let unread = self.ring.iter().take_while(|entry| entry.arrival.is_some());
        self.unread = unread.count();
        self.ring.truncate(self.unread);
    }
}

/// A message in the memory that it arrived in. It dereferences to its bytes, up to
/// [`Config::max_message`] of them; any further ones are its payload.
///
/// # Invariants
///
/// `buffer` is not posted, and the first `len` bytes of its header are synced for the CPU.
pub struct Received<'a> {
    buffer: &'a mut ReceiveBuffer,
    len: usize,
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
    ///
    /// A spare from the connection's [`BufferCache`](crate::conn::BufferCache) also saves mapping
    /// them. While it waits in a receive, it does not count against its pool's limit.
    pub fn swap_payload(&mut self, spare: Buffer) -> Result<Buffer> {
        if self.payload_len == 0 {
            return Ok(Buffer::default());
        }
        let _no_io = NoIo::enter();
        let len = self.buffer.payload.len();
        let mut payload = self.buffer.replace_payload(spare, len)?;
        // What follows is left over from earlier messages.
        payload.truncate(mem::take(&mut self.payload_len));
        Ok(payload)
    }

    /// Copies the bytes and the payload into a message that is still empty.
    #[inline(always)]
    pub(crate) fn copy_to(mut self, message: &mut Message) -> Result {
        message.arrival = self.arrival;
        match message.short.get_mut(..self.len()) {
            Some(place) if self.payload_len == 0 => {
                place.copy_from_slice(&self);
                message.short_len = self.len();
            }
            _ => message.long = Some(self.copy_all()?),
        }
        Ok(())
    }

    fn copy_all(&mut self) -> Result<KVec<u8>> {
        let (_no_io, len) = (NoIo::enter(), self.len() + self.payload_len);
        let mut bytes = KVec::with_capacity(len, GFP_KERNEL | __GFP_NOWARN)?;
        bytes.extend_from_slice(self, GFP_KERNEL)?;
        if self.payload_len > 0 {
            for chunk in self.take_payload()?.chunks() {
                bytes.extend_from_slice(chunk, GFP_KERNEL)?;
            }
        }
        Ok(bytes)
    }
}

impl fmt::Debug for Received<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Received")
            .field("len", &self.len)
            .field("payload_len", &self.payload_len)
            .finish_non_exhaustive()
    }
}

impl Deref for Received<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: By the type invariant.
        unsafe { self.buffer.header.bytes(self.len) }
    }
}

impl Drop for Received<'_> {
    fn drop(&mut self) {
        self.buffer.header.sync(self.len, SyncFor::Device);
    }
}

/// A copy of a received message, with its payload. It dereferences to its bytes.
pub struct Message {
    short: [u8; SHORT_MESSAGE],
    short_len: usize,
    /// Has the bytes instead. Even an empty `KVec` would call the allocator when it is dropped.
    long: Option<KVec<u8>>,
    arrival: Arrival,
}

impl Message {
    #[inline]
    pub(crate) fn empty() -> Self {
        Self {
            short: [0; SHORT_MESSAGE],
            short_len: 0,
            long: None,
            arrival: Arrival::default(),
        }
    }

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
        match &self.long {
            Some(bytes) => bytes,
            None => self.short.get(..self.short_len).unwrap_or_default(),
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Message")
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
