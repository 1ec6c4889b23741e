# SPDX-License-Identifier: GPL-2.0
"""Joins a guest to a second one, its peer, as `--peer` asks."""

import argparse
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import guest, project, root
from .guest import Outcome, Variation
from .progress import last_lines

# rxe frees packets under a lock with interrupts off, and can deadlock if they are a page pool's.
# virtio_net has none for large frames in buffers that are not merged.
_NO_PAGE_POOL = "mrg_rxbuf=off,host_mtu=4200"


def _end(wire: Path, end: int, dies_when: Callable[[], bool]) -> Variation:
    """A NIC for each provider, joined to the other guest's by a Unix socket; and a directory."""
    devices = guest.share("wire", root.inside(wire))
    role = "server=on" if end == 1 else "server=off,reconnect-ms=200"
    for name in ("rxe", "siw"):
        socket = f"addr.type=unix,addr.path={root.inside(wire)}/{name}.socket"
        devices += ["-netdev", f"stream,id={name},{role},{socket}"]
        mac = f"52:54:00:00:0{int(name == 'siw')}:0{end}"
        devices += ["-device", f"virtio-net-pci,netdev={name},mac={mac},romfile=,{_NO_PAGE_POOL}"]
    return Variation(devices, {"wire_end": str(end)}, dies_when=dies_when)


def _run_peer(
    build: project.Build, command: Sequence[str], wire: Path, over: threading.Event
) -> str | None:
    """Boots the peer anew whenever the first guest has it killed. Returns what went wrong."""
    kill = wire / "kill"
    variation = _end(wire, 2, lambda: over.is_set() or kill.exists())
    options = guest.parse(["--c", "--timeout", "0"])
    while not over.is_set():
        outcome = guest.run(build, options, command, variation, echo=False)
        if outcome.status != 0:
            return outcome.fault or last_lines(outcome.directory / "stderr", 20) or "it failed"
        if not kill.exists():
            break
        kill.unlink()
    return None


def run(
    build: project.Build,
    options: argparse.Namespace,
    command: Sequence[str],
    *,
    terminal: bool = False,
    echo: bool = True,
) -> Outcome:
    """Like `guest.run`. A peer that fails ends the run at once."""
    if not options.peer:
        return guest.run(build, options, command, terminal=terminal, echo=echo)
    stock, wire, over = guest.prepare(guest.parse([])), guest.new_directory(), threading.Event()
    with ThreadPoolExecutor() as pool:
        peer = pool.submit(_run_peer, stock, options.peer, wire, over)
        try:
            first = _end(wire, 1, lambda: peer.done() and peer.result() is not None)
            outcome = guest.run(build, options, command, first, terminal=terminal, echo=echo)
        finally:
            over.set()
    if fault := peer.result():
        return Outcome(1, f"{outcome.fault or ''}\nIn the peer: {fault}".strip(), outcome.directory)
    return outcome
