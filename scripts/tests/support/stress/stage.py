# SPDX-License-Identifier: GPL-2.0
"""The servers of the guest with the library, and one round of trouble under load."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..guest import DEBUG, counters, shell, wait_until, works
from . import nvme
from .ledger import Ledger
from .loads import STORAGE_BYTES, Copies, Load, await_checks
from .sites import EXPORT, WIRE, Initiators, Site, remove_leftovers

WITH_LIBRARY = os.environ.get("GUEST_CONSUMERS") == "rust"
"""Under `scripts/vm --c` nothing uses it, which shows whose fault a failure is."""
_SIW_IS_PATCHED = bool(os.environ.get("GUEST_PATCHED_SIW"))


class Scene:
    """One site's servers and loads. On the wire, the other guest runs those of `initiators`."""

    def __init__(self, site: Site, disk: Path) -> None:
        self.site = site
        self.target = nvme.Target(site.address, disk)
        self.initiators = Initiators(site, DEBUG)
        (EXPORT / site.name).write_bytes(bytes(STORAGE_BYTES))
        ledger = Ledger(Path("/tmp", f"copies-{site.name}"))
        self.copies = Copies(ledger, site.peer or site.address, EXPORT, DEBUG)
        self._loads: list[Load] = [self.initiators.disk, self.initiators.file]
        self._own_loads = [] if site.peer else self._loads.copy()
        if WITH_LIBRARY:
            self._loads.append(self.copies)
            self._own_loads.append(self.copies)

    def start(self) -> None:
        if self.site.peer:
            (WIRE / "wanted").write_text(self.site.name)
        else:
            self.initiators.connect()
        for load in self._own_loads:
            load.start()

    def kill(self) -> None:
        for load in self._own_loads:
            load.kill()
        if self.site.peer:
            (WIRE / "wanted").write_text("none")
            wait_until(lambda: (WIRE / "running").read_text() == "none", "the peer stops its load")

    def await_checks(self, count: int) -> None:
        await_checks(self._loads, count)

    @contextlib.contextmanager
    def server_may_hang_up(self) -> Iterator[None]:
        """siw never completes a READ that is outstanding then, so its loads stop writing."""
        held = self._loads if self.site.provider == "siw" and not _SIW_IS_PATCHED else []
        for load in held:
            load.allow_writes(False)
        if held:
            self.await_checks(2)
        yield
        for load in held:
            load.allow_writes(True)

    def audit(self) -> None:
        self.initiators.disk.audit(self.target.disk)
        self.initiators.file.audit(EXPORT / self.site.name)
        if WITH_LIBRARY and not self.site.peer:
            self.copies.audit(EXPORT / self.copies.ledger.name)
        remove_leftovers()

    def checks(self) -> int:
        return sum(sum(load.progress()) for load in self._loads)


class Stage:
    def __init__(self, sites: Sequence[Site]) -> None:
        # Pools then shrink all the time, in the midst of every trouble.
        shell("reload_library mr_idle_ms=20")
        shell(f"modprobe brd rd_nr={len(sites)} rd_size={STORAGE_BYTES >> 10}; modprobe nvmet")
        _start_nfsd()
        shell(f"nfsd_export {EXPORT}")
        if any(site.peer for site in sites):
            (WIRE / "gentle").write_text(str(int(DEBUG)))
        self.scenes = [Scene(site, Path(f"/dev/ram{n}")) for n, site in enumerate(sites)]
        self._open_ports()

    def _open_ports(self) -> None:
        shell(f"modprobe -a nvmet-rdma nvme-rdma {'rdma_frwr' * WITH_LIBRARY}")
        for scene in self.scenes:
            scene.target.open_port()

    def round(self, scene: Scene, trouble: "Callable[[Stage, Scene], int]") -> int:
        """Returns how many connections under load the trouble cut."""
        scene.start()
        try:
            scene.await_checks(1)
            cut = trouble(self, scene)
            scene.await_checks(2)
        finally:
            scene.kill()
        scene.audit()
        return cut

    def unload(self) -> None:
        """Takes the library out of the kernel, which fails if anything of it has leaked."""
        if WITH_LIBRARY:
            shell("rmmod rdma_frwr")
        for scene in self.scenes:
            scene.initiators.disconnect()
            scene.target.close_port()
        shell("nfsd_stop")
        for module in ("nvmet-rdma", "nvme-rdma", "rpcrdma"):
            _remove(module)
        wait_until(lambda: counters()["mrs_in_use"] == 0, "every MR is back")
        assert counters()["mrs_held"] == 0, counters()
        _remove("rdma_rw_rs")

    def reload(self) -> None:
        shell("modprobe rdma_rw_rs")
        _start_nfsd()
        self._open_ports()


def _start_nfsd() -> None:
    # With fewer requests a connection allocates less, and so comes back sooner.
    shell("modprobe rpcrdma; echo 8 >/proc/sys/sunrpc/svc_rdma/max_requests; nfsd_start")


def _remove(module: str) -> None:
    wait_until(lambda: works(f"rmmod {module}"), f"{module} unloads")
