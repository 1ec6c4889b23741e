# SPDX-License-Identifier: GPL-2.0
"""Builds and runs scripts/tests/fuzzers on the host, with the kernel's own rustc."""

import subprocess
from collections.abc import Sequence
from typing import Literal

from . import archive, root
from .cache import CACHE, CHECKOUT, digest, fresh_directory, step
from .progress import RigError

TARGETS = ("wire", "planner")
SOURCE = CHECKOUT / "scripts/tests/fuzzers/main.rs"
_WORK = CACHE / "fuzz"
_COVERAGE = ("level=4", "inline-8bit-counters", "pc-table", "trace-compares")


def _run(argv: Sequence[str], failure: str) -> None:
    if subprocess.run(root.command(argv, shares=[CHECKOUT]), check=False).returncode != 0:
        raise RigError(failure)


def _build(name: str, flags: Sequence[str]) -> str:
    root.prepare()
    program = _WORK / f"{name}-{digest(str(CHECKOUT))}"
    argv = ["rustc", "--edition=2021", "-O", "-Cdebug-assertions", "-Coverflow-checks", *flags]
    argv += [str(SOURCE), "-o", root.inside(program)]
    folders = (SOURCE.parent, *(CHECKOUT / name for name in ("rw", "mr_pool", "verbs", "frwr")))
    sources = [path.read_text() for folder in folders for path in sorted(folder.rglob("*.rs"))]
    inputs = digest(*argv, *sources)
    step(program, inputs, "Building the fuzzers", lambda: _run(argv, "they do not compile"))
    return root.inside(program)


def seeded(target: str, seed: int, count: int, pages: Literal["4k", "64k"] = "4k") -> None:
    argv = [_build(f"seeded-{pages}", [f"--cfg=pages_{pages}"]), target, str(seed), str(count)]
    _run(argv, f"the {target} fuzzer failed with seed {seed}")


def _libfuzzer() -> str:
    root.prepare()
    runtime = _WORK / "libfuzzer"

    def fetch() -> None:
        archive.MAIN.update()
        archive.MAIN.unpack(["libclang-rt-19-dev"], fresh_directory(runtime))

    step(runtime, "19", "Fetching libFuzzer", fetch)
    return root.inside(next(runtime.rglob("libclang_rt.fuzzer-x86_64.a")))


def guided(target: str, seconds: int) -> None:
    """Goes on from the corpus of earlier runs."""
    flags = ["--cfg=guided", "-Cpanic=abort", "-Cpasses=sancov-module"]
    flags += [f"-Cllvm-args=-sanitizer-coverage-{option}" for option in _COVERAGE]
    flags += [f"-Clink-arg={argument}" for argument in (_libfuzzer(), "-lstdc++", "-lm", "-lc")]
    corpus = _WORK / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    argv = ["env", f"FUZZ_TARGET={target}", _build("guided", flags), root.inside(corpus)]
    argv += [f"-max_total_time={seconds}", "-max_len=512", "-timeout=20", "-verbosity=0"]
    argv += ["-print_final_stats=1", f"-artifact_prefix={root.inside(corpus)}/"]
    _run(argv, f"the {target} fuzzer failed; its input is now in {corpus}, and runs first")
