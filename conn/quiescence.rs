// SPDX-License-Identifier: GPL-2.0

//! What proves that the peer's access to a registration has ended.
//!
//! An adapter completes an invalidation only once no access through the key is under way. A
//! software driver merely clears a flag, while another CPU may be past its check of that flag and
//! still copying. `docs/safety.md` has the argument for each driver.

use super::region::Access;
use crate::{bindings, verbs::driver::Driver};

/// What it takes, beyond an invalidation.
#[derive(Clone, Copy)]
pub(super) struct Quiescence {
    /// The peer's invalidation proves nothing, since the receiving side of the driver carries it
    /// out while the sending side answers a READ. A LOCAL_INV runs after that answer.
    pub(super) local_invalidation: bool,
    /// After a LOCAL_INV, destroying the MR. A copy holds a reference that this waits for.
    pub(super) new_mr: bool,
    /// After a LOCAL_INV, an RCU grace period. A WRITE is placed under a spinning lock.
    pub(super) grace_period: bool,
}

impl Quiescence {
    pub(super) fn of(driver: Driver, access: Access) -> Self {
        let like_rxe = matches!(driver, Driver::Rxe | Driver::Software);
        let like_siw = matches!(driver, Driver::Siw | Driver::Software);
        Self {
            local_invalidation: like_siw && access == Access::Read,
            new_mr: like_rxe,
            grace_period: like_siw && access == Access::Write,
        }
    }
}

/// Sleeps.
pub(super) fn await_grace_period() {
    // SAFETY: No requirements. A thread is waiting for its buffer, so the usual kind is too slow.
    unsafe { bindings::synchronize_rcu_expedited() }
}
