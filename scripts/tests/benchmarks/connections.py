# SPDX-License-Identifier: GPL-2.0
"""What the consumers' connections take, on ib_core and on the library."""

from . import lines_from_guest, table

_PROTOCOLS = {"nfs": "NFS", "nvme": "NVMe-oF"}
_STATES = {"idle": "idle", "busy": "after 32 writes at once on each", "rested": "a minute later"}


def _measure(flags: str) -> dict[str, list[int]]:
    lines = lines_from_guest(f"--icount {flags}", ["scripts/guest/bench-connections"])
    return {
        " ".join(word for word in line if word.isalpha()): [
            int(word) for word in line if not word.isalpha()
        ]
        for line in lines
    }


def report() -> str:
    both = _measure("--c"), _measure("")

    def compare(key: str, index: int = 0, unit: int = 1) -> list[str]:
        base, ours = (each[key][index] / unit for each in both)
        return [f"{base:,.0f}", f"{ours:,.0f}", f"{ours / base:.2f}"]

    rows = []
    for protocol, name in _PROTOCOLS.items():
        for state, words in _STATES.items():
            rows.append([f"{name}, {words}", "MRs", *compare(f"{protocol} {state}")])
            rows.append(["", "MiB", *compare(f"{protocol} {state}", 1, 1 << 20)])
        instructions = compare(f"{protocol} connect", unit=10**6)
        rows.append([f"{name}, to connect", "million instructions", *instructions])
    rows.append(["NFS, on a device with 4,096 MRs", "connections", *compare("limit")])
    return table(["100 connections on siw, both ends", "", "ib_core", "library", "ratio"], rows)
