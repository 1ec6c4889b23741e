// SPDX-License-Identifier: GPL-2.0

//! Choices, read from a fuzzer's bytes. Past their end every byte is zero.

pub(crate) struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn rest(&mut self) -> &'a [u8] {
        core::mem::take(&mut self.0)
    }

    pub(crate) fn byte(&mut self) -> u8 {
        let (&first, rest) = self.0.split_first().unwrap_or((&0, &[]));
        self.0 = rest;
        first
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    pub(crate) fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == chances - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Mostly small, or next to a boundary.
    pub(crate) fn word(&mut self) -> u32 {
        match self.below(4) {
            0 => self.byte().into(),
            1 => u32::from_le_bytes([(); 4].map(|()| self.byte())),
            _ => {
                const PAGE: u32 = crate::page::PAGE_SIZE as u32;
                let boundary: u32 = self.pick(&[0, 512, PAGE, 2 * PAGE, 1 << 20, 1 << 31]);
                boundary.wrapping_add_signed(self.pick(&[0, 1, -1, 4]))
            }
        }
    }
}
