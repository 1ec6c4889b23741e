# SPDX-License-Identifier: GPL-2.0
"""The cost on rxe and siw of init, _wrs and destroy of one transfer that is never posted."""

from dataclasses import dataclass, field
from statistics import geometric_mean

from . import lines_from_guest, table

_GUESTS = [
    ("", {"rxe0": "rxe", "siw0": "siw"}),
    ("--force-mr", {"rxe0": "rxe, force_mr"}),
]
LONG_LIST = 2560


@dataclass(frozen=True)
class Shape:
    device: str
    direction: str
    source: str
    pages: int
    layout: str

    @property
    def size(self) -> str:
        return f"{self.pages} adjacent" if self.layout == "adjacent" else str(self.pages)

    @property
    def is_headline(self) -> bool:
        """One of the 30 shapes, for each direction, over which the mean is taken."""
        return self.source in ("sg", "bvec") and self.pages < LONG_LIST


@dataclass
class Cost:
    instructions: int = 0
    nanoseconds: int = 0
    wrs: int = 0
    allocations: int = 0
    bytes_held: int = 0


@dataclass
class Pair:
    c: Cost = field(default_factory=Cost)
    rust: Cost = field(default_factory=Cost)

    @property
    def ratio(self) -> float:
        return self.rust.instructions / self.c.instructions

    def both(self, name: str) -> str:
        return f"{getattr(self.c, name):,} / {getattr(self.rust, name):,}"


def measure(timed: bool) -> dict[Shape, Pair]:
    results: dict[Shape, Pair] = {}
    for flags, devices in _GUESTS:
        for icount in (True, False) if timed else (True,):
            # A counted batch repeats exactly, but a timed one must outlast the clock's grain.
            command = ["scripts/guest/bench-layer", "64" if icount else "2048", *devices]
            for line in lines_from_guest(f"{flags} {'--icount' * icount}", command):
                device, code, direction, source, pages, layout, *figures = line
                shape = Shape(devices[device], direction, source, int(pages), layout)
                cost: Cost = getattr(results.setdefault(shape, Pair()), code)
                time, cost.wrs, cost.allocations, cost.bytes_held = map(int, figures)
                setattr(cost, "instructions" if icount else "nanoseconds", time)
    return results


def report(results: dict[Shape, Pair]) -> str:
    header = [
        "device",
        "list",
        "pages",
        "instructions",
        "ratio",
        "ns",
        "allocations",
        "bytes",
        "WRs",
    ]
    sections = []
    for direction in ("read", "write"):
        shapes = [s for s in results if s.direction == direction and s.source != "mr"]
        shapes.sort(key=lambda s: (s.device, s.source, s.layout == "adjacent", s.pages))
        rows = [
            [s.device, s.source, s.size, results[s].both("instructions"), f"{results[s].ratio:.2f}"]
            + [
                results[s].both(name)
                for name in ("nanoseconds", "allocations", "bytes_held", "wrs")
            ]
            for s in shapes
        ]
        headline = [results[shape] for shape in shapes if shape.is_headline]
        ratios = [pair.ratio for pair in headline]
        summary = (
            f"{direction.upper()}, C / Rust. Over {len(ratios)} shapes, Rust takes "
            f"{geometric_mean(ratios):.3f} of C's instructions (geometric mean), "
            f"and at most {max(ratios):.3f}."
        )
        if all(pair.c.nanoseconds and pair.rust.nanoseconds for pair in headline):
            times = [pair.rust.nanoseconds / pair.c.nanoseconds for pair in headline]
            summary += f" It takes {geometric_mean(times):.2f} of C's time."
        sections.append(f"{summary}\n\n{table(header, rows)}")
    mrs = [[s.device, s.pages, p.rust.bytes_held] for s, p in results.items() if s.source == "mr"]
    sections.append(table(["one MR on", "depth", "bytes"], mrs))
    return "\n".join(sections)
