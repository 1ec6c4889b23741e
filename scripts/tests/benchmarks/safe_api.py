# SPDX-License-Identifier: GPL-2.0
"""The safe API beside C on raw verbs."""

from . import lines_from_guest, table

# Each with the row that it is compared to.
_OPERATIONS = {
    "A 64-byte message, 8 in flight": ("message", "c message"),
    "A 64-byte round trip": ("round-trip", "c round-trip"),
    "Register, send, invalidate 4 KiB": ("registration", "c registration"),
    "A 4 KiB READ": ("read", "c read"),
    "The same with 32 threads in `receive`, against none": ("read-with-waiters", "rust read"),
    "`copy_to` of 16 bytes from 100 MiB, against 4 KiB": ("copy-large", "rust copy-small"),
}


def _measure(flags: str, script: str) -> dict[str, int]:
    lines = lines_from_guest(f"--icount {flags}", [f"scripts/guest/{script}"])
    return {" ".join(name): int(value) for *name, value in lines}


def _compare(base: int, ours: int) -> list[str]:
    return [f"{base:,}", f"{ours:,}", f"{ours / base:.2f}"]


def report() -> str:
    cost = _measure("", "bench-safe-api")
    rows = [
        [title, *_compare(cost[base], cost[f"rust {name}"])]
        for title, (name, base) in _OPERATIONS.items()
    ]
    return table(["instructions", "C", "safe API", "ratio"], rows)
