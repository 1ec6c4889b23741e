# SPDX-License-Identifier: GPL-2.0
"""Where the instructions of one context go, function by function."""

import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rig import root

from . import lines_from_guest, table
from .dma import KINDS, Shape

_CONTEXTS = 8
_OWN = re.compile(r"rdma_rw_|ib_mr_pool_|rs_|_R")
_MODULES = re.compile(r"\w+\[\w+\]::(?:\w+::(?![<{]))*")
Profiles = dict[Shape, dict[str, Counter[str]]]


def _measure(arguments: Sequence[str]) -> Profiles:
    command = ["scripts/guest/bench-dma", *arguments, "by_function=1"]
    lines = lines_from_guest("--iommu --append log_buf_len=4M", command)
    profiles: Profiles = defaultdict(lambda: defaultdict(Counter))
    for dma, profile, code, direction, source, size, layout, function, count in lines:
        shape = Shape(dma, profile, direction, source, layout, int(size))
        profiles[shape][code][function] += int(count)
    return profiles


def demangled(symbols: Iterable[str]) -> dict[str, str]:
    names = sorted(set(symbols))
    plain = subprocess.check_output(root.command(["c++filt", *names]), text=True).splitlines()
    return dict(zip(names, (_MODULES.sub("", name) for name in plain), strict=True))


def _totals(profiles: Profiles) -> str:
    def row(shape: Shape, both: dict[str, Counter[str]]) -> list[object]:
        own = [sum(n for f, n in both[code].items() if _OWN.match(f)) for code in ("c", "rust")]
        whole = [both[code].total() for code in ("c", "rust")]
        pairs = (" / ".join(f"{n // _CONTEXTS:,}" for n in pair) for pair in (own, whole))
        return [shape.dma, shape, *pairs, f"{whole[1] / whole[0]:.2f}"]

    return table(["DMA", "shape", "own", "all", "ratio"], (row(*it) for it in profiles.items()))


def report() -> str:
    one_cpu = _measure(list(KINDS))
    two_cpus = _measure([*KINDS, "two_cpus=1", "only_bytes=16384"])
    names = demangled(function for both in one_cpu.values() for function in both["rust"])
    sections = {}
    for shape, both in one_cpu.items():
        c, rust = both["c"], both["rust"]
        rows = (
            [names.get(function, function), c[function] // _CONTEXTS, rust[function] // _CONTEXTS]
            for function, most in (c | rust).most_common()
            if most >= _CONTEXTS
        )
        sections[f"{KINDS[shape.dma]}: {shape}."] = table(["function", "C", "Rust"], rows)
    sections["Instructions for one context, C / Rust."] = _totals(one_cpu)
    sections["The same, if another CPU destroys it."] = _totals(two_cpus)
    return "\n".join(f"{title}\n\n{rows}" for title, rows in sections.items())
