// SPDX-License-Identifier: GPL-2.0

//! XDR (RFC 4506): big-endian words, and byte strings padded to a word.

use super::{Result, WireError};

/// The bytes that follow a string of `len` bytes.
pub(crate) fn padding(len: usize) -> usize {
    len.wrapping_neg() % 4
}

pub(crate) struct Encoder<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    pub(crate) fn written(&self) -> &[u8] {
        self.buffer.get(..self.len).unwrap_or_default()
    }

    /// Appends bytes as they are, with neither length nor padding.
    pub(crate) fn raw(&mut self, bytes: &[u8]) -> Result {
        let free = self.buffer.get_mut(self.len..).unwrap_or_default();
        let target = free.get_mut(..bytes.len()).ok_or(WireError::TooLong)?;
        target.copy_from_slice(bytes);
        self.len += bytes.len();
        Ok(())
    }

    pub(crate) fn words(&mut self, words: &[u32]) -> Result {
        words.iter().try_for_each(|w| self.raw(&w.to_be_bytes()))
    }

    pub(crate) fn u64(&mut self, value: u64) -> Result {
        self.raw(&value.to_be_bytes())
    }

    pub(crate) fn length(&mut self, len: usize) -> Result {
        self.words(&[len.try_into().map_err(|_| WireError::TooLong)?])
    }

    pub(crate) fn opaque(&mut self, bytes: &[u8]) -> Result {
        self.length(bytes.len())?;
        self.raw(bytes)?;
        self.raw(&[0; 3][..padding(bytes.len())])
    }
}

#[derive(Clone)]
pub(crate) struct Decoder<'a> {
    rest: &'a [u8],
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let taken;
        (taken, self.rest) = self
            .rest
            .split_at_checked(len)
            .ok_or(WireError::Malformed)?;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| WireError::Malformed)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub(crate) fn bool(&mut self) -> Result<bool> {
        match self.u32()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(WireError::Malformed),
        }
    }

    /// Takes a word that has only one legal value.
    pub(crate) fn expect(&mut self, word: u32) -> Result {
        require(self.u32()? == word)
    }

    pub(crate) fn opaque(&mut self, max_len: usize) -> Result<&'a [u8]> {
        let len = self.u32()? as usize;
        require(len <= max_len)?;
        let bytes = self.take(len)?;
        self.take(padding(len))?;
        Ok(bytes)
    }

    /// Skips an optional item of `len` bytes.
    pub(crate) fn skip_optional(&mut self, len: usize) -> Result {
        if self.bool()? {
            self.take(len)?;
        }
        Ok(())
    }
}

/// Calls the message malformed unless `rule` holds.
pub(crate) fn require(rule: bool) -> Result {
    rule.then_some(()).ok_or(WireError::Malformed)
}
