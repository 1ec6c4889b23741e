# SPDX-License-Identifier: GPL-2.0
"""Finds what the kernel complained of in a guest's console log."""

import re

_REPORT = re.compile(
    r"WARNING:|\bBUG:|kernel BUG|Oops|general protection fault|Kernel panic|UBSAN:"
    r"|rust_kernel: panicked|INFO: task .* blocked|rcu: INFO:|INFO: trying to register"
    r"|kmemleak: .*new suspected|kmemleak: Kernel memory leak detector disabled"
    r"|DMA-API: .*disabl"
)
_LINES_SHOWN = 70


def first_report(console: str) -> str | None:
    """The first warning, oops, sanitizer report or stall, with the lines that follow it."""
    lines = console.splitlines()
    for number, line in enumerate(lines):
        if _REPORT.search(line):
            return "\n".join(lines[max(number - 2, 0) : number + _LINES_SHOWN])
    return None
