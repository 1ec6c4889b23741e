# SPDX-License-Identifier: GPL-2.0
"""What a load has written and been told is safe, in a file that outlives its process and guest."""

import os
import random
import struct
from pathlib import Path

SECTOR = 512
LONGEST = 1 << 20
_NOISE = random.Random(0).randbytes(2 * LONGEST)
_WORD = struct.Struct("<I")
ATTEMPTED, ACKNOWLEDGED, VERIFIED, WRONG, READ_ONLY = _FIELDS = range(5)


def content(slot: int, generation: int, size: int) -> bytes:
    """Generation 0 is storage that was never written."""
    start = (generation * 7919 + slot * 104729) % LONGEST
    return _NOISE[start : start + size] if generation else bytes(size)


class Ledger:
    """A few numbers for each slot of the storage. Each number has only one writer."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._file = os.open(path, os.O_RDWR | os.O_CREAT)

    def get(self, slot: int, field: int) -> int:
        word = os.pread(self._file, _WORD.size, (slot * len(_FIELDS) + field) * _WORD.size)
        return int.from_bytes(word, "little")

    def set(self, slot: int, field: int, value: int) -> None:
        os.pwrite(self._file, _WORD.pack(value), (slot * len(_FIELDS) + field) * _WORD.size)

    def advance(self, slot: int, field: int) -> int:
        value = self.get(slot, field) + 1
        self.set(slot, field, value)
        return value

    def candidates(self, slot: int) -> range:
        """The last write that was acknowledged, and any that were tried after it."""
        return range(self.get(slot, ACKNOWLEDGED), self.get(slot, ATTEMPTED) + 1)

    def allows(self, slot: int, found: bytes) -> bool:
        """A write that was never acknowledged may have reached any of its sectors."""
        versions = [content(slot, number, len(found)) for number in self.candidates(slot)]
        return found in versions or all(
            any(version.startswith(found[at : at + SECTOR], at) for version in versions)
            for at in range(0, len(found), SECTOR)
        )
