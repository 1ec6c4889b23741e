# SPDX-License-Identifier: GPL-2.0
"""Tells a guest that has stopped making progress from one that is slow or quiet."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

# Of one core. Timers alone take less.
_WORKING = 0.1
_LOOKS = 5
"""How often in a stall the guest's work is measured."""


def _cpu_seconds(ancestor: int) -> float:
    """Of a process and its descendants: QEMU is a grandchild of bubblewrap."""
    ticks: dict[int, int] = {}
    parents: dict[int, int] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            pid, fields = int(stat.parent.name), stat.read_bytes().rpartition(b")")[2].split()
            parents[pid], ticks[pid] = int(fields[1]), int(fields[11]) + int(fields[12])
    family = [ancestor]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return sum(ticks.get(pid, 0) for pid in family) / os.sysconf("SC_CLK_TCK")


class Watchdog:
    def __init__(self, pid: int, outputs: Sequence[Path], timeout: int | None, stall: int) -> None:
        self._pid, self._outputs = pid, outputs
        self._timeout, self._stall = timeout, 0 if timeout == 0 else stall
        self._start = self._looked = self._progressed = time.monotonic()
        self._written, self._worked = 0, 0.0

    def hang(self) -> str | None:
        """Why the guest is taken to hang, if it is."""
        now = time.monotonic()
        if self._timeout and now - self._start > self._timeout:
            return f"no result in {self._timeout} s"
        if not self._stall or now - self._looked < self._stall / _LOOKS:
            return None
        written = sum(path.stat().st_size for path in self._outputs)
        worked = _cpu_seconds(self._pid)
        if written > self._written or worked - self._worked > _WORKING * (now - self._looked):
            self._progressed = now
        self._written, self._worked, self._looked = written, worked, now
        return (
            f"silent and idle for {self._stall} s" if now - self._progressed > self._stall else None
        )
