# SPDX-License-Identifier: GPL-2.0
"""The safe API's callbacks under load: samples/nvme_target, beside a scene's own servers."""

import contextlib
import random
from collections.abc import Iterator
from pathlib import Path

from ..guest import DEBUG, shell
from . import nvme
from .ledger import Ledger
from .loads import Blocks, await_checks
from .sites import Site

_NQN = "nqn.2026-12.org.example:rdma-rw-rs"
_PORT = 4421


@contextlib.contextmanager
def serving(site: Site) -> Iterator[tuple[nvme.Host, Blocks]]:
    """Ends by unloading it under its load, which cuts the connection."""
    books = Path("/tmp/sample-target")
    books.unlink(missing_ok=True)
    host = nvme.Host(site.address, _NQN, _PORT)
    load = Blocks(Ledger(books), host.disk, DEBUG)
    shell(f"modprobe rdma_nvme_target port={_PORT} mib=1")
    host.connect()
    load.start()
    try:
        await_checks([load], 2)
        yield host, load
        shell("rmmod rdma_nvme_target")
        # Until its controller is gone, the host holds the load's requests.
        host.disconnect()
        load.progress()
    finally:
        load.kill()


def serve_and_cut(site: Site, chance: random.Random) -> int:
    """Returns how many times its connections were cut."""
    with serving(site) as (host, load):
        cuts = chance.choices([host.reset, host.reconnect], k=2)
        for cut in cuts:
            cut()
            await_checks([load], 2)
    return len(cuts) + 1
