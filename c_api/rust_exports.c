// SPDX-License-Identifier: GPL-2.0
/* Exports the crate's Rust symbols, which rustc cannot do itself. */

#include <linux/export.h>

#define EXPORT_RUST(symbol) extern char symbol; EXPORT_SYMBOL_GPL(symbol)

#include "c_api/rust_exports_generated.h"
