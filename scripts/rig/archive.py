# SPDX-License-Identifier: GPL-2.0
"""Debian's packages. apt checks each one against the archive's signature."""

import argparse
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import root
from .cache import CACHE, digest, fresh_directory, locked, step
from .progress import run_logged


@dataclass(frozen=True)
class Archive:
    """The packages of one suite and architecture."""

    directory: Path
    """For apt's lists."""
    system: root.Root
    """Gives the architecture, and what is installed already."""
    apt_in: root.Root
    """Gives apt, and the suite."""

    def _command(self, program: str, arguments: Sequence[str], cwd: str = "/") -> list[str]:
        options = [
            f"-oDir::State::lists={root.inside(self.directory)}/lists",
            f"-oDir::State::status={root.inside(self.system.path)}/var/lib/dpkg/status",
            f"-oDir::Cache={root.inside(self.directory)}",
            f"-oAPT::Architecture={self.system.architecture}",
            f"-oAPT::Architectures={self.system.architecture}",
            "-oAPT::Sandbox::User=root",
            "-oAcquire::Retries=3",
        ]
        argv = [program, *options, *arguments]
        return root.command(argv, system=self.apt_in, cwd=cwd, network=True)

    def _apt_get(self, arguments: Sequence[str], cwd: str = "/") -> None:
        argv = self._command("apt-get", arguments, cwd)
        run_logged(f"apt-get {arguments[0]}", argv, CACHE / "logs/apt.log")

    def update(self) -> None:
        """Fetches the lists. The archive drops most versions as soon as it has the next."""
        with locked(self.directory):
            (self.directory / "lists/partial").mkdir(parents=True, exist_ok=True)
            self._apt_get(["update", "--error-on=any"])

    def versions(self, pattern: str) -> dict[str, list[str]]:
        """Of each package whose name matches, by the last update. The newest come first."""
        argv = self._command("apt-cache", ["show", f"?name({pattern})"])
        shown = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
        found: dict[str, list[str]] = {}
        for name, version in re.findall(r"(?ms)^Package: (\S+).*?^Version: (\S+)", shown):
            found.setdefault(name, []).append(version)
        return found

    def unpack(self, packages: Sequence[str], into: Path) -> None:
        """The files of these packages alone, by the last update."""
        downloads = fresh_directory(into.with_name(f"{into.name}.debs"))
        self._apt_get(["download", *packages], cwd=root.inside(downloads))
        for deb in downloads.iterdir():
            extract = ["dpkg-deb", "-x", root.inside(deb), root.inside(into)]
            root.run("unpack", extract, CACHE / "logs/unpack.log")
            deb.unlink()
        downloads.rmdir()

    def _fetch_layer(self, packages: Sequence[str], directory: Path) -> None:
        downloads = fresh_directory(directory.with_suffix(".debs"))
        (downloads / "partial").mkdir()
        options = ["--download-only", "--no-install-recommends", "-y", "-oDebug::NoLocking=1"]
        options += [f"-oDir::Cache::archives={root.inside(downloads)}"]
        self.update()
        self._apt_get(["install", *options, *packages])
        fresh_directory(directory)
        # A directory of one of these names would hide the root's link.
        for name in ("bin", "sbin", "lib", "lib64"):
            (directory / "usr" / name).mkdir(parents=True)
            (directory / name).symlink_to(f"usr/{name}")
        script = (
            'dpkg-deb --fsys-tarfile "$1" | tar -x --no-same-owner --keep-directory-symlink -C "$2"'
        )
        for deb in downloads.glob("*.deb"):
            argv = ["bash", "-o", "pipefail", "-c", script, "-"]
            argv += map(root.inside, (deb, directory))
            root.run("unpack", argv, CACHE / "logs/unpack.log")
        shutil.rmtree(downloads)

    def layer(self, packages: Sequence[str]) -> Path:
        """The files of these packages and of all that `system` lacks for them, to lay over it."""
        wanted = sorted(set(packages))
        directory = self.directory / "layers" / digest(*wanted)
        made_for = self.system.path.with_suffix(".done").stat().st_mtime_ns
        title = f"Fetching {', '.join(wanted)}"
        step(directory, str(made_for), title, lambda: self._fetch_layer(wanted, directory))
        return directory


MAIN = Archive(CACHE / "apt", root.MAIN, root.MAIN)
ARM64 = Archive(CACHE / "apt-arm64", root.ARM64, root.MAIN)
SID = Archive(CACHE / "apt-sid", root.SID, root.SID)


def package_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]+([/=][\w.+:~-]+)?", text):
        raise argparse.ArgumentTypeError(f"{text} is not the name of a Debian package")
    return text
