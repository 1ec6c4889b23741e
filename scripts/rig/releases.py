# SPDX-License-Identifier: GPL-2.0
"""Chooses a release of one of Debian's kernels, and keeps to it."""

import functools
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .cache import step
from .flavours import STOCK, Flavour
from .progress import RigError, say

SUPPORTED = ("7.3", "7.2")
"""Newest first. scripts/check-kernel knows them too."""
PARTS = ("base", "binary-unsigned", "modules", "headers")


@dataclass(frozen=True)
class Release:
    """A point release for which the source and every one of `PARTS` exist."""

    flavour: Flavour
    name: str
    package_version: str

    @property
    def series(self) -> str:
        return ".".join(re.findall(r"\d+", self.name)[:2])

    @property
    def directory(self) -> Path:
        return self.flavour.cache / f"linux-{self.name.split('+')[0]}"

    def unpack(self, packages: Sequence[str], into: Path) -> None:
        try:
            self.flavour.origin.unpack([f"{p}={self.package_version}" for p in packages], into)
        except RigError as error:
            choices = self.flavour.cache / "release-*"
            raise RigError(
                f"{error}\nIf Debian has dropped {self.name}, remove {choices} to pick again."
            ) from None


def _numbers(series: str) -> list[int]:
    return [int(number) for number in series.split(".")]


def _whole(flavour: Flavour) -> dict[str, Release]:
    """The newest release of each series that the archive has all of."""
    offers = flavour.origin.versions(r"^linux-.*-[0-9]+\.[0-9]")
    found: dict[str, Release] = {}
    pattern = rf"linux-headers-([^-]+-{re.escape(flavour.suffix)})"
    names = [match[1] for package in offers if (match := re.fullmatch(pattern, package))]
    for source in filter(re.compile(r"linux-source-\d+\.\d+").fullmatch, offers):
        for version, name in itertools.product(offers[source], names):
            if all(version in offers.get(f"linux-{part}-{name}", []) for part in PARTS):
                found.setdefault(source.rpartition("-")[2], Release(flavour, name, version))
    return found


def _best_series(whole: Mapping[str, Release]) -> str | None:
    """The newest that is supported; failing that, the nearest of the newer ones."""
    newer = [each for each in whole if _numbers(each) > _numbers(SUPPORTED[0])]
    ranked = [*SUPPORTED, *sorted(newer, key=_numbers)]
    return next((each for each in ranked if each in whole), None)


@functools.cache
def chosen(flavour: Flavour = STOCK) -> Release:
    """The choice is kept, since a new one means new builds."""
    prefix = "release" if flavour.suffix == STOCK.suffix else f"release-{flavour.suffix}"

    @functools.cache
    def whole() -> dict[str, Release]:
        flavour.origin.update()
        return _whole(flavour)

    def lacking(what: str) -> RigError:
        return RigError(
            f"Debian has no complete {what} for {flavour.suffix}; it has "
            f"{', '.join(sorted(whole(), key=_numbers)) or 'none'}. Name a series in "
            "RDMA_RW_RS_SERIES, or a kernel tree or tarball in RDMA_RW_RS_LINUX."
        )

    def choose_series() -> None:
        if not (best := _best_series(whole())):
            raise lacking(f"Linux {SUPPORTED[-1]} or later")
        series_file.write_text(best)

    def choose_release() -> None:
        if not (release := whole().get(series)):
            raise lacking(f"Linux {series}")
        fields = {"name": release.name, "package_version": release.package_version}
        release_file.write_text(json.dumps(fields))

    if not (series := os.environ.get("RDMA_RW_RS_SERIES", "")):
        series_file = flavour.cache / f"{prefix}-series"
        step(series_file, str(SUPPORTED), "Looking for Debian's kernels", choose_series)
        series = series_file.read_text()
    release_file = flavour.cache / f"{prefix}-{series}.json"
    step(release_file, series, f"Choosing a release of Linux {series}", choose_release)
    if series not in SUPPORTED:
        say(f"Linux {series} is untested, unlike {' and '.join(SUPPORTED)}. Trying it anyway.")
    return Release(flavour, **json.loads(release_file.read_text()))
