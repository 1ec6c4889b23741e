// SPDX-License-Identifier: GPL-2.0

//! Fuzzers on the host, built from the modules' own source files by `scripts/rig/fuzz.py`.
//!
//! With `--cfg guided` libFuzzer drives the target in `$FUZZ_TARGET`. Otherwise the arguments are
//! a target, a seed and a number of inputs.

#![cfg_attr(guided, no_main)]

extern crate self as kernel;

mod input;
mod replies;
mod stand_ins;

use input::Input;
use stand_ins::{bindings, compat, page, prelude, verbs};

#[path = "../../../frwr/wire.rs"]
#[allow(dead_code)]
mod wire;

#[path = "../../../sys"]
mod sys {
    pub(crate) mod sg;

    pub(crate) use crate::stand_ins::verbs::page;

    pub(crate) fn cold() {}
}

#[path = "../../../mr_pool"]
#[allow(dead_code)]
mod mr_pool {
    mod keys;
    pub(crate) mod loader;
}

#[path = "../../../rw"]
#[allow(dead_code, unused_imports)]
mod rw {
    mod merge;
    mod policy;
    mod source;

    #[path = "../scripts/tests/fuzzers/planner.rs"]
    pub(crate) mod planner;
}

/// A target panics if a rule is broken, and says whether the code accepted the input.
fn target(name: &str) -> fn(&mut Input<'_>) -> bool {
    match name {
        "wire" => replies::fuzz,
        "planner" => rw::planner::fuzz,
        _ => panic!("no target {name}"),
    }
}

/// # Safety
///
/// `data` must point to `len` bytes.
#[cfg(guided)]
#[no_mangle]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, len: usize) -> i32 {
    static NAME: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| std::env::var("FUZZ_TARGET").unwrap_or_default());
    // SAFETY: The same requirement.
    let bytes = unsafe { std::slice::from_raw_parts(data, len) };
    target(&NAME)(&mut Input::new(bytes));
    0
}

#[cfg(not(guided))]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, name, seed, count] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: TARGET SEED COUNT".into());
    };
    let (fuzz, mut state, count) = (target(name), seed.parse::<u64>()?, count.parse::<u64>()?);
    let mut next_byte = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 56) as u8
    };
    let mut accepted = 0;
    for _ in 0..count {
        let bytes: Vec<u8> = (0..next_byte()).map(|_| next_byte()).collect();
        let outcome = std::panic::catch_unwind(|| fuzz(&mut Input::new(&bytes)));
        accepted += u64::from(outcome.map_err(|_| format!("the input was {bytes:?}"))?);
    }
    println!("{name}: {accepted} of {count} inputs accepted");
    // Otherwise the inputs do not reach what they are meant to test.
    assert!((count / 20..count - count / 20).contains(&accepted));
    Ok(())
}
