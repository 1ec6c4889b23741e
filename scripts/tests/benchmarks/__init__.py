# SPDX-License-Identifier: GPL-2.0
"""What `make bench` measures, and how it shows the results."""

import shlex
from collections.abc import Iterable, Sequence

from rig import guest
from rig.progress import RigError, say


def lines_from_guest(flags: str, command: Sequence[str]) -> list[list[str]]:
    options = guest.parse(shlex.split(flags))
    say(f"scripts/vm {flags} -- {' '.join(command)}")
    outcome = guest.run(guest.prepare(options), options, command, echo=False)
    if outcome.status != 0:
        raise RigError(outcome.fault or (outcome.directory / "stderr").read_text())
    return [line.split() for line in (outcome.directory / "stdout").read_text().splitlines()]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown that also reads well in a terminal."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    padded = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "".join(f"| {row} |\n" for row in padded)
