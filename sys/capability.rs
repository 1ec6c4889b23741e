// SPDX-License-Identifier: GPL-2.0

//! Capability checks, which the kernel crate does not offer to safe code.

use crate::prelude::*;
use kernel::bindings;

/// A privilege, as `capabilities(7)` describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// `CAP_SYS_ADMIN`.
    SysAdmin,
}

impl Capability {
    /// Fails with `EPERM` unless the current task has it in the initial user namespace.
    pub fn require(self) -> Result {
        let number = match self {
            Self::SysAdmin => bindings::CAP_SYS_ADMIN,
        };
        // SAFETY: The number is that of a capability.
        if !unsafe { bindings::capable(number as c_int) } {
            return Err(EPERM);
        }
        Ok(())
    }
}
