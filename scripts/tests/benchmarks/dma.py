# SPDX-License-Identifier: GPL-2.0
"""The cost of init, post and destroy with real DMA, on a device that does nothing else."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from . import lines_from_guest, table

KINDS = {"direct": "Direct", "lazy": "IOMMU, lazy", "strict": "IOMMU, strict"}
LONG_LIST = 10 << 20
_PAGE = 4096


@dataclass(frozen=True)
class Shape:
    dma: str
    profile: str
    direction: str
    source: str
    layout: str
    size: int

    @property
    def memory(self) -> str:
        for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
            if self.size >= unit:
                return f"{self.size // unit} {name} {self.layout}"
        return f"{self.size} B {self.layout}"

    def __str__(self) -> str:
        return f"{self.profile}, {self.direction}, {self.source}, {self.memory}"


@dataclass(frozen=True)
class Cost:
    instructions: int
    wrs: int
    allocations: int
    """In 256 contexts, as are the waits; -1 where they were not counted."""
    waits: int


@dataclass(frozen=True)
class Pair:
    c: Cost
    rust: Cost

    @property
    def ratio(self) -> float:
        return self.rust.instructions / self.c.instructions


Results = dict[Shape, Pair]


def parse(lines: Iterable[Sequence[str]]) -> Results:
    """Leaves out the shapes that ib_core refused."""
    costs: dict[Shape, dict[str, Cost]] = {}
    for dma, profile, code, direction, source, size, layout, *figures in lines:
        shape = Shape(dma, profile, direction, source, layout, int(size))
        costs.setdefault(shape, {})[code] = Cost(*map(int, figures))
    return {shape: Pair(**both) for shape, both in costs.items() if "c" in both}


def measure() -> Results:
    return parse(lines_from_guest("--iommu --icount", ["scripts/guest/bench-dma", *KINDS]))


def select(results: Results, wanted: Callable[[Shape], bool]) -> Results:
    """Never the long list, which is there only to show how the cost scales."""
    return {s: pair for s, pair in results.items() if s.size < LONG_LIST and wanted(s)}


def mean(results: Results) -> float:
    return geometric_mean(pair.ratio for pair in results.values())


def _summary(results: Results, dma: str) -> list[object]:
    shapes = select(results, lambda s: s.dma == dma)
    apart = select(shapes, lambda s: s.layout != "adjacent")
    worst = max(shapes, key=lambda s: shapes[s].ratio)
    means = [f"{mean(shapes):.3f}", f"{mean(apart):.3f}"]
    return [KINDS[dma], len(shapes), *means, f"{shapes[worst].ratio:.3f}", worst]


def _per_page(results: Results, long: Shape) -> list[object]:
    short = Shape(long.dma, long.profile, long.direction, long.source, long.layout, long.size // 10)
    each = [results[s].rust.instructions / (s.size // _PAGE) for s in (short, long)]
    figures = [f"{each[0]:.1f}", f"{each[1]:.1f}", f"{each[1] / each[0]:.3f}"]
    return [long.dma, long.profile, long.direction, long.source, *figures]


def report(results: Results) -> str:
    def row(shape: Shape, *names: str) -> list[object]:
        c, rust = results[shape].c, results[shape].rust
        pairs = [f"{getattr(c, name):,} / {getattr(rust, name):,}" for name in names]
        return [shape.dma, shape.profile, shape.direction, shape.source, shape.memory, *pairs]

    where = ["DMA", "profile", "op", "list"]
    kinds = [dma for dma in KINDS if any(shape.dma == dma for shape in results)]
    sections = {
        "Instructions for one context, C / Rust.": table(
            [*where, "memory", "instructions", "WRs", "ratio"],
            ([*row(s, "instructions", "wrs"), f"{p.ratio:.2f}"] for s, p in results.items()),
        ),
        "Rust's instructions for each page.": table(
            [*where, "1 MiB", "10 MiB", "ratio"],
            (_per_page(results, shape) for shape in results if shape.size == LONG_LIST),
        ),
        "Events in 256 contexts, C / Rust.": table(
            [*where, "memory", "IOTLB waits", "allocations"],
            (row(s, "waits", "allocations") for s, p in results.items() if p.rust.waits >= 0),
        ),
        "Rust's share of C's instructions, as geometric means.": table(
            ["DMA", "shapes", "all", "not adjacent", "worst", "which"],
            (_summary(results, dma) for dma in kinds),
        ),
    }
    return "\n".join(f"{title}\n\n{rows}" for title, rows in sections.items())
