# SPDX-License-Identifier: GPL-2.0
"""One Debian 13 root: the toolchain under bubblewrap, and every guest's file system."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from . import host
from .cache import CACHE, fresh_directory, step
from .progress import run_logged

ROOT = CACHE / "root"
_SUITE = "trixie"
_PACKAGES = """
    rustc rust-src rust-clippy rustfmt bindgen clang-19 lld-19 llvm-19 gcc libc6-dev make flex
    bison bc libelf-dev libssl-dev libdw-dev pahole kmod cpio xz-utils zstd python3 perl
    qemu-system-x86 busybox-static iproute2 fio nvme-cli nfs-kernel-server rpcbind open-iscsi
    ksmbd-tools cifs-utils shellcheck mypy procps util-linux mount
""".split()
_PROXY_SETTINGS = ("http_proxy", "https_proxy", "no_proxy")


def bootstrap(into: Path, packages: Sequence[str], options: Sequence[str] = ()) -> None:
    host.require(host.TO_BOOTSTRAP)
    backports = (
        f'sed -n "1s/ {_SUITE} / {_SUITE}-backports /p" "$1/etc/apt/sources.list"'
        ' > "$1/etc/apt/sources.list.d/backports.list"'
    )
    mirror = os.environ.get("RDMA_RW_RS_MIRROR")
    make = [
        "mmdebstrap",
        "--variant=apt",
        "--format=tar",
        f"--include={','.join(packages)}",
        *options,
        f"--setup-hook={backports}",
        _SUITE,
        "-",
        *([mirror] if mirror else []),
    ]
    # Through tar, so that the files belong to the user and `rm -r` can remove the cache.
    unpack = ["tar", "-x", "--no-same-owner", "--exclude=./dev/*", "-C", str(fresh_directory(into))]
    pipeline = f"{shlex.join(make)} | {shlex.join(unpack)}"
    run_logged("Debian root", ["bash", "-o", "pipefail", "-c", pipeline], CACHE / "logs/root.log")


def prepare() -> None:
    host.require(host.TO_RUN)
    if os.geteuid() != 0:
        host.require_user_namespaces()
    title = "Making a Debian root (about 3 minutes)"
    step(ROOT, " ".join(_PACKAGES), title, lambda: bootstrap(ROOT, _PACKAGES))


def inside(path: Path) -> str:
    """The name of a cached file inside the root. It is fixed, so the cache can be moved."""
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


def command(
    argv: Sequence[str], *, shares: Sequence[Path] = (), cwd: str = "/", network: bool = False
) -> list[str]:
    """Wraps a command so that it runs inside the root, with `shares` at their own paths."""
    wrapper = ["bwrap", "--die-with-parent", "--unshare-pid", "--clearenv", *as_root()]
    for name in ("usr", "etc", "var"):
        wrapper += ["--ro-bind", str(ROOT / name), f"/{name}"]
    for name in ("bin", "sbin", "lib", "lib64"):
        wrapper += ["--symlink", f"usr/{name}", f"/{name}"]
    wrapper += ["--proc", "/proc", "--dev", "/dev", "--dev-bind-try", "/dev/kvm", "/dev/kvm"]
    wrapper += ["--tmpfs", "/tmp", "--tmpfs", "/var/tmp", "--bind", str(CACHE), "/cache"]
    settings = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/tmp", "LC_ALL": "C.UTF-8"}
    wrapper += with_network(ROOT) if network else ["--unshare-net"]
    for name, value in settings.items():
        wrapper += ["--setenv", name, value]
    for share in sorted(shares):
        wrapper += ["--bind", str(share), str(share)]
    return [*wrapper, "--chdir", cwd, *argv]


def run(title: str, argv: Sequence[str], log: Path, *, shares: Sequence[Path] = ()) -> None:
    run_logged(title, command(argv, shares=shares), log)
