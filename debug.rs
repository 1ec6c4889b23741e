// SPDX-License-Identifier: GPL-2.0

//! `Debug` for the public wrappers of C objects. It shows only their names, since their fields are
//! kernel addresses, or can change while they are read.

use crate::{mr_pool, rw, verbs};
use kernel::fmt;

macro_rules! by_name {
    ($($layer:ident::$name:ident $(<$lifetime:lifetime>)?),* $(,)?) => {$(
        impl fmt::Debug for $layer::$name $(<$lifetime>)? {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

by_name! {
    verbs::Device, verbs::Port<'_>, verbs::Qp, verbs::Mr,
    mr_pool::MrPool<'_>, mr_pool::MrLease<'_>, mr_pool::MappedList<'_>,
    rw::RawCtx, rw::SgList<'_>, rw::Bvecs<'_>, rw::Provision<'_>,
}
