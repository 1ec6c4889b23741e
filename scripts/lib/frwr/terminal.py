# SPDX-License-Identifier: GPL-2.0
"""Messages and progress. Neither can fail a copy, and no name in them can drive the terminal."""

import contextlib
import sys
import time

_MIB = 1 << 20
_CLEAR_LINE = "\r\033[K"


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(line: str, end: str = "\n") -> None:
    with contextlib.suppress(OSError):
        start = _CLEAR_LINE if sys.stderr.isatty() else ""
        print(f"{start}{printable(line)}", end=end, file=sys.stderr, flush=True)


class Progress:
    """One line on a terminal, and nothing elsewhere."""

    def __init__(self, name: str, total: int, quiet: bool = False) -> None:
        self.name, self.total, self.done = name, total, 0
        self.quiet = quiet or not sys.stderr.isatty()
        self.start = self.shown = time.monotonic()

    def add(self, count: int) -> None:
        self.done += count
        if time.monotonic() - self.shown > 0.2:
            self.show("")

    def show(self, end: str) -> None:
        self.shown = time.monotonic()
        if not self.quiet:
            share = f" {min(100, 100 * self.done // self.total)}%" if self.total else ""
            rate = self.done / _MIB / max(self.shown - self.start, 1e-6)
            say(f"{self.name}:{share} {self.done / _MIB:.1f} MiB, {rate:.1f} MiB/s", end)
