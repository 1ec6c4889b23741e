# SPDX-License-Identifier: GPL-2.0
"""Throughput of whole protocols, with C and Rust taking turns in one guest."""

from collections import defaultdict
from statistics import median

from . import lines_from_guest, table


def _spread(samples: list[float]) -> str:
    return f"{median(samples):.1f} ({min(samples):.1f} to {max(samples):.1f})"


def report(rounds: int) -> str:
    lines = lines_from_guest("--timeout 7200", ["scripts/guest/bench-end-to-end", str(rounds)])
    samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _, job, provider, code, kib in (line for line in lines if line[:1] == ["sample"]):
        samples[job, provider][code].append(int(kib) / 1024)
    rows = [
        [*key, _spread(by["c"]), _spread(by["rust"]), f"{median(by['rust']) / median(by['c']):.2f}"]
        for key, by in sorted(samples.items())
    ]
    mrs = [line[1:] for line in lines if line[:1] == ["mrs"]]
    return (
        f"MiB/s, median (least to most) of {rounds} rounds. For put and get, C is the kernel's "
        "NFS client and Rust is scripts/frwr.\n\n"
        f"{table(['job', 'provider', 'C', 'Rust', 'ratio'], rows)}\n"
        f"{table(['one NFS connection on siw', 'MRs'], mrs)}"
    )
