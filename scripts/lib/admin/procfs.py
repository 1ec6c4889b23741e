# SPDX-License-Identifier: GPL-2.0
"""Reads what the library in memory shows in /proc/driver/rdma_rw_rs."""

import re
from pathlib import Path

from . import LIBRARY, AdminError

_DIRECTORY = Path("/proc/driver", LIBRARY)
_DEBUGFS_STATS = Path("/sys/kernel/debug", LIBRARY, "stats")
LIFETIME = (
    "The counters go with the library, which `modprobe -r` of its last consumer unloads too;"
    " `rmmod` leaves it."
)
GAUGES = ("mrs_in_use", "mrs_held", "qp_mrs_peak", "cache_size")

Counters = dict[str, int]


def is_older() -> bool:
    """After an upgrade, the library in memory can be one that has only its file in debugfs."""
    return Path("/sys/module", LIBRARY).exists() and not _DIRECTORY.exists()


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError as error:
        if is_older():
            raise AdminError(
                "the library in memory is older than this command, and shows only its totals, to"
                f" root and with debugfs mounted; reboot, or stop its users and reload {LIBRARY}"
            ) from None
        cause = f"is {LIBRARY}.ko loaded?"
        raise AdminError(f"{path}: {error.strerror}; {cause} {LIFETIME}") from None


def _unescaped(word: str) -> str:
    raw = re.sub(rb"\\x(..)", lambda byte: bytes([int(byte[1], 16)]), word.encode())
    return raw.decode(errors="backslashreplace")


def records(name: str) -> list[dict[str, str]]:
    """The `key=value` words of each line."""
    lines = ([word.partition("=") for word in line.split()] for line in _lines(_DIRECTORY / name))
    return [{key: _unescaped(value) for key, _, value in words} for words in lines]


def totals() -> Counters:
    lines = _lines(_DEBUGFS_STATS if is_older() else _DIRECTORY / "stats")
    return {name: int(value) for name, value in map(str.split, lines)}


def devices() -> dict[str, Counters]:
    return {
        record["device"]: {key: int(value) for key, value in record.items() if key != "device"}
        for record in records("devices")
    }
