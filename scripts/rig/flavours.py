# SPDX-License-Identifier: GPL-2.0
"""The kernels that Debian builds with Rust. To run on another, add it here."""

from dataclasses import dataclass
from pathlib import Path

from . import archive, machines, patches, root
from .cache import CACHE


@dataclass(frozen=True)
class Flavour:
    suffix: str
    """How its release ends."""
    origin: archive.Archive = archive.MAIN
    toolchain: root.Root = root.MAIN
    """Has the compilers that Debian built it with."""
    machine: machines.Machine = machines.X86
    make_flags: tuple[str, ...] = ()
    patched: tuple[patches.Patch, ...] = ()
    """Every guest gets these in place of Debian's."""
    cache: Path = CACHE
    """The flavours of one suite share their source there."""


_CROSS = ("ARCH=arm64", "CROSS_COMPILE=aarch64-linux-gnu-")
FLAVOURS = {
    "stock": Flavour("amd64"),
    "rt": Flavour("rt-amd64", patched=(patches.NVME_HOST,)),
    "arm64": Flavour("arm64", archive.ARM64, root.FOR_ARM64, machines.ARM64, _CROSS),
    "arm64-16k": Flavour("arm64-16k", archive.ARM64, root.FOR_ARM64, machines.ARM64, _CROSS),
    "sid": Flavour("amd64", archive.SID, root.SID, cache=CACHE / "sid"),
}
STOCK = FLAVOURS["stock"]
