# SPDX-License-Identifier: GPL-2.0
"""Debian roots: the toolchains under bubblewrap, and the guests' file systems."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import host
from .cache import CACHE, fresh_directory, step
from .progress import run_logged

_PACKAGES = """
    rustc rust-src rust-clippy rustfmt bindgen clang-19 lld-19 llvm-19 gcc libc6-dev make flex
    bison bc libelf-dev libssl-dev libdw-dev pahole kmod cpio xz-utils zstd python3 perl
    qemu-system-x86 busybox-static iproute2 fio nvme-cli nfs-kernel-server rpcbind open-iscsi
    ksmbd-tools cifs-utils shellcheck mypy procps util-linux mount
"""
_TO_BUILD = """
    rustc rust-src rust-clippy rustfmt bindgen gcc libc6-dev make flex bison bc libelf-dev
    libssl-dev libdw-dev pahole python3 perl
"""
_TO_TEST = """
    ?essential mawk kmod xz-utils zstd python3 busybox-static iproute2 fio nvme-cli
    nfs-kernel-server rpcbind open-iscsi ksmbd-tools cifs-utils procps mount
"""
_PROXY_SETTINGS = ("http_proxy", "https_proxy", "no_proxy")


@dataclass(frozen=True)
class Root:
    path: Path
    packages: str
    suite: str = "trixie"
    architecture: str = "amd64"

    @property
    def foreign(self) -> bool:
        return self.architecture != MAIN.architecture


MAIN = Root(CACHE / "root", _PACKAGES)
"""All that the stock and debug kernels need, to be built and to run."""
ROOT = MAIN.path
SID = Root(CACHE / "root-sid", _TO_BUILD, suite="sid")
FOR_ARM64 = Root(CACHE / "root-for-arm64", f"{_TO_BUILD} gcc-aarch64-linux-gnu qemu-system-arm")
ARM64 = Root(CACHE / "root-arm64", _TO_TEST, architecture="arm64")


def bootstrap(system: Root, options: Sequence[str] = ()) -> None:
    host.require(host.TO_BOOTSTRAP)
    backports = (
        f'sed -n "1s/ {MAIN.suite} / {MAIN.suite}-backports /p" "$1/etc/apt/sources.list"'
        ' > "$1/etc/apt/sources.list.d/backports.list"'
    )
    mirror = os.environ.get("RDMA_RW_RS_MIRROR")
    make = [
        "mmdebstrap",
        f"--variant={'extract' if system.foreign else 'apt'}",
        f"--architectures={system.architecture}",
        "--format=tar",
        *(f"--include={package}" for package in system.packages.split()),
        *(f"--aptopt={setting}" for setting in host.mirror_settings()),
        *options,
        f"--setup-hook={backports}",
        system.suite,
        "-",
        *([mirror] if mirror else []),
    ]
    # Through tar, so that the files belong to the user and `rm -r` can remove the cache.
    into = fresh_directory(system.path)
    unpack = ["tar", "-x", "--no-same-owner", "--exclude=./dev/*", "-C", str(into)]
    pipeline = f"{shlex.join(make)} | {shlex.join(unpack)}"
    log = CACHE / f"logs/{into.name}.log"
    run_logged("Debian root", ["bash", "-o", "pipefail", "-c", pipeline], log)
    if system.foreign:
        _configure_like_main(into)


def _configure_like_main(into: Path) -> None:
    """A foreign package's scripts cannot run here. Their work is the same on every architecture."""
    for name in ("etc", "var"):
        shutil.rmtree(into / name)
        shutil.copytree(ROOT / name, into / name, symlinks=True)
    # So that apt takes no package for installed that is only in the main root.
    (into / "var/lib/dpkg/status").write_text("")
    for link in ROOT.glob("usr/*bin/*"):
        if link.is_symlink() and link.readlink().is_relative_to("/etc/alternatives"):
            (into / link.relative_to(ROOT)).symlink_to(link.readlink())
    compile_all = ["python3", "-m", "compileall", "-q", "-s", inside(into), "-p", "/"]
    libraries = map(inside, into.glob("usr/lib/python3.*"))
    run("Python's library", [*compile_all, *libraries], CACHE / f"logs/{into.name}.log")


def prepare(*others: Root) -> None:
    """Makes the main root, and any others."""
    host.require(host.TO_RUN)
    if os.geteuid() != 0:
        host.require_user_namespaces()
    for system in dict.fromkeys((MAIN, *others)):
        title = f"Making a Debian root in {system.path} (about 3 minutes)"
        step(system.path, " ".join(system.packages.split()), title, partial(bootstrap, system))


def inside(path: Path) -> str:
    """The name of a cached file inside a root. It is fixed, so the cache can be moved."""
    return str(Path("/cache") / path.relative_to(CACHE))


def as_root() -> list[str]:
    """bubblewrap's arguments for that."""
    return [] if os.geteuid() == 0 else ["--unshare-user", "--uid", "0", "--gid", "0"]


def with_network(system: Path) -> list[str]:
    """bubblewrap's arguments for the host's name resolution and proxies."""
    arguments = []
    for name in ("/etc/resolv.conf", "/etc/hosts"):
        (system / name.lstrip("/")).touch()
        arguments += ["--ro-bind-try", name, name]
    for name in os.environ.keys() & _PROXY_SETTINGS:
        arguments += ["--setenv", name, os.environ[name]]
    return arguments


def mounted(system: Root, at: str = "") -> list[str]:
    """bubblewrap's arguments for a root's files, with the cache among them."""
    arguments = []
    for name in ("usr", "etc", "var"):
        arguments += ["--ro-bind", str(system.path / name), f"{at}/{name}"]
    for name in ("bin", "sbin", "lib", "lib64"):
        arguments += ["--symlink", f"usr/{name}", f"{at}/{name}"]
    return [*arguments, "--tmpfs", f"{at}/var/tmp", "--bind", str(CACHE), f"{at}/cache"]


def command(
    argv: Sequence[str],
    *,
    system: Root = MAIN,
    shares: Sequence[Path] = (),
    mounts: Sequence[str] = (),
    cwd: str = "/",
    network: bool = False,
) -> list[str]:
    """Wraps a command so that it runs inside a root, with `shares` at their own paths."""
    wrapper = ["bwrap", "--die-with-parent", "--unshare-pid", "--clearenv", *as_root()]
    wrapper += [*mounted(system), *mounts, "--tmpfs", "/tmp"]
    wrapper += ["--proc", "/proc", "--dev", "/dev", "--dev-bind-try", "/dev/kvm", "/dev/kvm"]
    settings = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/tmp", "LC_ALL": "C.UTF-8"}
    wrapper += with_network(system.path) if network else ["--unshare-net"]
    for name, value in settings.items():
        wrapper += ["--setenv", name, value]
    for share in sorted(shares):
        wrapper += ["--bind", str(share), str(share)]
    return [*wrapper, "--chdir", cwd, *argv]


def run(
    title: str, argv: Sequence[str], log: Path, *, system: Root = MAIN, shares: Sequence[Path] = ()
) -> None:
    run_logged(title, command(argv, system=system, shares=shares), log)
