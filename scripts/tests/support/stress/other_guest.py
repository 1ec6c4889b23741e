# SPDX-License-Identifier: GPL-2.0
"""The guest without the library: serves NFS, and runs the load that the first guest asks for."""

import time
from pathlib import Path

from ..guest import shell
from .sites import EXPORT, ON_THE_WIRE, WIRE, Initiators, remove_leftovers


def main() -> None:
    (WIRE / "running").write_text("none")
    # nfsd keeps its default max_requests here. With the first guest's 8, ib_core's fixed pool is
    # too small for the client's calls, and nfsd hangs up amid READs that siw never completes.
    shell(f"nfsd_start; nfsd_export {EXPORT}; modprobe nvme-rdma")
    assert not Path("/sys/module/rdma_rw_rs").exists()
    wanted = WIRE / "wanted"
    while not wanted.exists():
        time.sleep(1)
    gentle = (WIRE / "gentle").read_text() == "1"
    sites = {site.name: Initiators(site, gentle) for site in ON_THE_WIRE}
    while True:
        time.sleep(0.3)
        if (name := wanted.read_text()) not in sites:
            continue
        initiators = sites[name]
        (WIRE / "running").write_text(name)
        initiators.connect()
        for load in (initiators.disk, initiators.file):
            load.start()
        while wanted.read_text() == name:
            time.sleep(0.3)
        for load in (initiators.disk, initiators.file):
            load.kill()
        remove_leftovers()
        (WIRE / "running").write_text("none")
