# SPDX-License-Identifier: GPL-2.0
"""Debian's kernels and other packages. apt checks each one against the archive's signature."""

import argparse
import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from . import root
from .cache import CACHE, digest, fresh_directory, step
from .progress import RigError, run_logged

SERIES = os.environ.get("RDMA_RW_RS_SERIES", "7.3")
_APT = CACHE / "apt"
_APT_OPTIONS = [
    f"-oDir::State::lists={root.inside(_APT)}/lists",
    f"-oDir::Cache={root.inside(_APT)}",
    "-oAPT::Sandbox::User=root",
    "-oAcquire::Retries=3",
]


@dataclass(frozen=True)
class Release:
    """A point release for which the source, the headers and the binary all exist."""

    name: str
    package_version: str

    @property
    def directory(self) -> Path:
        return CACHE / f"linux-{self.name.split('+')[0]}"

    def unpack(self, packages: Sequence[str], into: Path) -> None:
        try:
            unpack([f"{package}={self.package_version}" for package in packages], into)
        except RigError as error:
            raise RigError(
                f"{error}\nIf Debian has dropped {self.name}, remove {_choice()} to pick again."
            ) from None


def unpack(packages: Sequence[str], into: Path) -> None:
    # That also fetches apt's lists.
    release()
    downloads = fresh_directory(into.with_name(f"{into.name}.debs"))
    _apt_get(["download", *packages], cwd=root.inside(downloads))
    for deb in downloads.iterdir():
        extract = ["dpkg-deb", "-x", root.inside(deb), root.inside(into)]
        root.run("unpack", extract, CACHE / "logs/unpack.log")
        deb.unlink()
    downloads.rmdir()


def package_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]+([/=][\w.+:~-]+)?", text):
        raise argparse.ArgumentTypeError(f"{text} is not the name of a Debian package")
    return text


def layer(packages: Sequence[str]) -> Path:
    """The files of these packages and of all that the root lacks for them, to lay over it."""
    wanted = sorted(set(packages))
    directory = CACHE / "layers" / digest(*wanted)

    def fetch() -> None:
        release()
        downloads = fresh_directory(directory.with_suffix(".debs"))
        (downloads / "partial").mkdir()
        options = [f"-oDir::Cache::archives={root.inside(downloads)}", "-oDebug::NoLocking=1"]
        # The archive drops a version as soon as it has the next.
        _apt_get(["update", "--error-on=any"])
        _apt_get(["install", "--download-only", "--no-install-recommends", "-y", *options, *wanted])
        fresh_directory(directory)
        # A directory of one of these names would hide the root's link.
        for name in ("bin", "sbin", "lib", "lib64"):
            (directory / "usr" / name).mkdir(parents=True)
            (directory / name).symlink_to(f"usr/{name}")
        script = (
            'dpkg-deb --fsys-tarfile "$1" | tar -x --no-same-owner --keep-directory-symlink -C "$2"'
        )
        for deb in downloads.glob("*.deb"):
            argv = [
                "bash",
                "-o",
                "pipefail",
                "-c",
                script,
                "-",
                *map(root.inside, (deb, directory)),
            ]
            root.run("unpack", argv, CACHE / "logs/unpack.log")
        shutil.rmtree(downloads)

    made_for = root.ROOT.with_name("root.done").stat().st_mtime_ns
    step(directory, str(made_for), f"Fetching {', '.join(wanted)}", fetch)
    return directory


def _choice() -> Path:
    return CACHE / f"release-{SERIES}.json"


def _apt_get(arguments: Sequence[str], cwd: str = "/") -> None:
    argv = root.command(["apt-get", *_APT_OPTIONS, *arguments], cwd=cwd, network=True)
    run_logged(f"apt-get {arguments[0]}", argv, CACHE / "logs/apt.log")


def _versions(package: str) -> list[str]:
    argv = root.command(["apt-cache", *_APT_OPTIONS, "show", package])
    shown = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
    return re.findall(r"^Version: (\S+)", shown, re.MULTILINE)


def _choose() -> None:
    (_APT / "lists/partial").mkdir(parents=True, exist_ok=True)
    _apt_get(["update", "--error-on=any"])
    # apt-cache lists the newest first.
    for version in _versions(f"linux-source-{SERIES}"):
        name = f"{version.split('-')[0]}+deb13-amd64"
        parts = ("headers", "modules", "binary-unsigned")
        if all(version in _versions(f"linux-{part}-{name}") for part in parts):
            _choice().write_text(json.dumps(asdict(Release(name, version))))
            return
    raise RigError(
        f"Debian's backports have no complete Linux {SERIES}. Name another series in "
        "RDMA_RW_RS_SERIES, or a kernel tree or tarball in RDMA_RW_RS_LINUX."
    )


def release() -> Release:
    step(_choice(), SERIES, f"Looking for Linux {SERIES} in Debian's backports", _choose)
    return Release(**json.loads(_choice().read_text()))
