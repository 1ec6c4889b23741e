# SPDX-License-Identifier: GPL-2.0
"""The sample NVMe-oF target beside nvmet on ib_core, on the same disks."""

from collections import defaultdict

from . import lines_from_guest, table
from .profile import demangled

_FLAGS = "--c --icount --iommu --append iommu.strict=0"
_DISK = "-drive if=none,id=disk,driver=null-co,size=64M -device nvme,drive=disk,serial=1"
_LEAST = 10

Job = tuple[str, str, str]


def _profile(steps: dict[str, float]) -> str:
    names, longest = demangled(steps), sorted(steps, key=steps.__getitem__, reverse=True)
    rows = [[names[name], f"{steps[name]:,.0f}"] for name in longest if steps[name] >= _LEAST]
    return table(["function", "instructions"], [*rows, ["All", f"{sum(steps.values()):,.0f}"]])


def report() -> str:
    costs: dict[Job, dict[str, float]] = defaultdict(dict)
    steps: dict[Job, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    lines = lines_from_guest(f"{_FLAGS} --qemu '{_DISK}'", ["scripts/guest/bench-target"])
    for code, disk, job, depth, count, what, value in lines:
        if what in ("work", "interrupts"):
            costs[disk, job, depth][f"{code} {what}"] = int(value) / int(count)
        else:
            steps[disk, job, depth][what] += int(value) / int(count)

    def row(job: Job, cost: dict[str, float]) -> list[str]:
        c, rust = (cost[f"{code} work"] + cost[f"{code} interrupts"] for code in ("c", "rust"))
        interrupts = f"{cost['c interrupts']:,.0f} / {cost['rust interrupts']:,.0f}"
        return [*job, f"{c:,.0f}", f"{rust:,.0f}", f"{rust / c:.2f}", interrupts]

    sections = {
        f"The sample's work items: {job[0]}, {job[1]}.": _profile(found)
        for job, found in steps.items()
    }
    header = ["disk", "job", "depth", "nvmet", "sample", "ratio", "of these, in interrupts"]
    rows = [row(*it) for it in costs.items()]
    sections["The target's own instructions for each I/O."] = table(header, rows)
    return "\n".join(f"{title}\n\n{rows}" for title, rows in sections.items())
