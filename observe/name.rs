// SPDX-License-Identifier: GPL-2.0

//! The name of a device or a module, as one word of a line.

use kernel::fmt;

/// A copy of the name, which outlives its owner. It is shown with `\xNN` for each byte that is a
/// space, a backslash or not printable ASCII: whoever names a device may use those.
#[derive(Clone, Copy)]
pub(super) struct Name([u8; 64]);

impl Name {
    /// The name ends at the first NUL, if there is one.
    pub(super) fn new(name: &[u8]) -> Self {
        Self(core::array::from_fn(|at| {
            name.get(at).copied().unwrap_or(0)
        }))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = self.0.iter().take_while(|&&byte| byte != 0);
        bytes.try_for_each(|&byte| match byte.is_ascii_graphic() && byte != b'\\' {
            true => write!(f, "{}", char::from(byte)),
            false => write!(f, "\\x{byte:02x}"),
        })
    }
}
