// SPDX-License-Identifier: GPL-2.0

//! The C exports: adapters from the kernel's signatures to [`crate::rw`] and [`crate::mr_pool`].

/// Fails the build unless each export has the signature of the kernel's function.
macro_rules! same_signatures {
    ($($export:ident: $original:ident,)*) => {
        // The arms of an `if` must coerce to one function pointer type.
        const _: () = {
            $(let _ = if true { $export } else { $crate::bindings::$original };)*
        };
    };
}

mod mr_pool;
mod qp;
mod rw;
