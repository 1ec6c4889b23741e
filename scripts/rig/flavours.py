# SPDX-License-Identifier: GPL-2.0
"""Debian's kernels with Rust, and those that the rig builds. To run on another, add it here."""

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

    @property
    def roots(self) -> tuple[root.Root, ...]:
        """Those that it takes to build modules and to boot a guest."""
        return self.toolchain, self.machine.qemu_in, self.machine.userland.system


@dataclass(frozen=True)
class Recipe:
    """A kernel that Debian does not have."""

    fragment: Path
    """What it adds to tinyconfig."""
    like: Flavour
    """It has this one's toolchain and machine."""
    image: str
    """Where the build leaves what QEMU boots."""
    minutes: int
    """How long the build takes on two cores."""
    make_flags: tuple[str, ...] = ()
    kasan_ignorelist: Path | None = None
    patched: tuple[patches.Patch, ...] = ()
    """Every guest gets these in place of those of Debian's source."""


_CROSS = ("ARCH=arm64", "CROSS_COMPILE=aarch64-linux-gnu-")
FLAVOURS = {
    "stock": Flavour("amd64"),
    "rt": Flavour("rt-amd64", patched=(patches.NVME_HOST,)),
    "arm64": Flavour("arm64", archive.ARM64, root.FOR_ARM64, machines.ARM64, _CROSS),
    "arm64-16k": Flavour("arm64-16k", archive.ARM64, root.FOR_ARM64, machines.ARM64, _CROSS),
    "sid": Flavour("amd64", archive.SID, root.SID, cache=CACHE / "sid"),
}
STOCK = FLAVOURS["stock"]

_HERE = Path(__file__).parent
RECIPES = {
    "debug": Recipe(
        _HERE / "debug.config",
        STOCK,
        "arch/x86/boot/bzImage",
        minutes=35,
        make_flags=("LLVM=-19",),
        kasan_ignorelist=_HERE / "kasan-ignorelist",
        patched=(patches.ISER_TARGET,),
    ),
    "arm64-64k": Recipe(
        _HERE / "arm64-64k.config", FLAVOURS["arm64"], "arch/arm64/boot/Image", minutes=15
    ),
}
