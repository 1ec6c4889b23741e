# SPDX-License-Identifier: GPL-2.0
"""The paths that a load can take, and the initiators' side of each."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..guest import shell, wait_until
from . import nvme
from .ledger import Ledger
from .loads import Blocks

EXPORT = Path("/srv/export")
WIRE = Path("/run/wire")
"""A directory that two guests share."""


@dataclass(frozen=True)
class Site:
    name: str
    provider: str
    device: str
    netdev: str
    address: str
    """Where the guest with the library serves."""
    peer: str | None = None
    """The other guest, for a site on the wire."""


LOCAL = [
    Site("rxe", "rxe", "rxe0", "rxe-net", "192.0.2.1"),
    Site("siw", "siw", "siw0", "siw-net", "192.0.2.2"),
]
MLX5 = Site("mlx5", "strict", "strict0", "strict-net", "192.0.2.3")
"""It needs a guest of its own, since the scripted server also loads the strict device."""
ON_THE_WIRE = [
    Site("rxe-wire", "rxe", "rxe1", "eth0", "192.0.2.17", "192.0.2.18"),
    Site("siw-wire", "siw", "siw1", "eth1", "192.0.2.21", "192.0.2.22"),
]


def remove_leftovers() -> None:
    """A client that was killed cannot remove its temporary file."""
    for temporary in EXPORT.glob(".frwr-*"):
        temporary.unlink(missing_ok=True)


def _redirect(dstaddr: Path, address: str) -> bool:
    """Gives up if sunrpc leaves the writer asleep.

    The write waits for the transport's lock. The end of a connection, or of an attempt at one,
    wakes it, but an RPC that releases the lock does not.
    """
    try:
        command = ["dd", f"of={dstaddr}", "status=none"]
        subprocess.run(command, input=address, text=True, check=True, timeout=5)
    except subprocess.TimeoutExpired:
        return False
    return True


class Initiators:
    """The kernel's NVMe host and NFS client on a site, each with a load."""

    def __init__(self, site: Site, gentle: bool) -> None:
        self.site = site
        self.host = nvme.Host(site.address)
        self._mount = Path("/mnt", site.name)
        books = WIRE if site.peer else Path("/tmp")
        self.disk = Blocks(Ledger(books / f"nvme-{site.name}"), self.host.disk, gentle)
        self.file = Blocks(Ledger(books / f"nfs-{site.name}"), self._path, gentle)

    def _path(self) -> Path:
        return self._mount / self.site.name

    def _is_mounted(self) -> bool:
        return f" {self._mount} " in Path("/proc/mounts").read_text()

    def connect(self) -> None:
        self.host.connect()
        if not self._is_mounted():
            self._mount.mkdir(exist_ok=True)
            options = "vers=3,proto=rdma,port=20049,nolock,timeo=100"
            shell(f"mount -t nfs -o {options} {self.site.address}:{EXPORT} {self._mount}")

    @contextlib.contextmanager
    def nfs_cut_off(self) -> Iterator[None]:
        """Breaks the NFS client's connection, and has it call where nothing is meanwhile."""
        paths = Path("/sys/kernel/sunrpc/xprt-switches").glob("*/xprt-*-rdma/dstaddr")
        (server,) = (path for path in paths if path.read_text().strip() == self.site.address)
        wait_until(lambda: _redirect(server, "192.0.2.99"), "the NFS client is cut off")
        try:
            yield
        finally:
            server.write_text(self.site.address)

    def disconnect(self) -> None:
        self.host.disconnect()
        if self._is_mounted():
            shell(f"umount {self._mount}")
