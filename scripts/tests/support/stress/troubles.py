# SPDX-License-Identifier: GPL-2.0
"""What a round does to a running load. Each returns how many of the load's connections it cut."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..guest import shell, wait_until, works
from . import adapter
from .sites import MLX5, WIRE, Site
from .stage import WITH_LIBRARY, Scene, Stage

Trouble = Callable[[Stage, Scene], int]
_CLIENT = int(WITH_LIBRARY)


def disconnect(_: Stage, scene: Scene) -> int:
    with scene.initiators.nfs_cut_off():
        scene.initiators.host.disconnect()
    scene.initiators.host.connect()
    return 2


def remove_port(_: Stage, scene: Scene) -> int:
    with scene.server_may_hang_up():
        scene.target.close_port()
    scene.target.open_port()
    return 1


@contextlib.contextmanager
def _nfsd_stopped(scene: Scene) -> Iterator[None]:
    """svcrdma forgets a connection request that comes while it stops.

    So no client may reconnect just then. Pausing ours leaves its calls in flight.
    """
    with scene.server_may_hang_up(), scene.initiators.nfs_cut_off():
        scene.copies.pause()
        Path("/proc/fs/nfsd/threads").write_text("0\n")
        scene.copies.resume()
        yield
        shell("nfsd_start")


def restart_nfsd(_: Stage, scene: Scene) -> int:
    with _nfsd_stopped(scene):
        return 1 + _CLIENT


def _make_the_device_anew(scene: Scene) -> None:
    site = scene.site
    if site == MLX5:
        adapter.remove()
        adapter.add()
    else:
        shell(f"rdma link delete {site.device}")
        shell(f"rdma link add {site.device} type {site.provider} netdev {site.netdev}")
    # nvmet does not listen again by itself.
    scene.target.close_port()
    scene.target.open_port()


def delete_link(_: Stage, scene: Scene) -> int:
    with scene.server_may_hang_up():
        _make_the_device_anew(scene)
    scene.initiators.host.connect()
    return 2 + _CLIENT


def kill_the_users(_: Stage, scene: Scene) -> int:
    scene.kill()
    scene.audit()
    scene.start()
    return _CLIENT


def kill_the_client_while_it_waits(_: Stage, scene: Scene) -> int:
    with _nfsd_stopped(scene):
        time.sleep(0.5)
        scene.copies.kill()
    if WITH_LIBRARY:
        scene.copies.start()
    return 1 + _CLIENT


def remove_the_modules(stage: Stage, scene: Scene) -> int:
    for module in ("rdma_rw_rs", "nvmet-rdma", "rpcrdma") if WITH_LIBRARY else ():
        assert not works(f"rmmod {module}"), f"{module} was removed while in use"
    scene.kill()
    stage.unload()
    stage.reload()
    scene.start()
    return _CLIENT


def _revive_rxe(scene: Scene) -> None:
    """It can make no more connections once the network stack has refused one CM message."""
    if "GSI state ERR" in shell(f"rdma resource show qp link {scene.site.device}"):
        _make_the_device_anew(scene)


def lose_packets(_: Stage, scene: Scene) -> int:
    netdev = scene.site.netdev
    shell(f"tc qdisc add dev {netdev} root netem loss 10%")
    try:
        wait_until(lambda: _dropped(netdev) >= 5, "packets are lost")
    finally:
        shell(f"tc qdisc del dev {netdev} root")
    _revive_rxe(scene)
    return 0


def _dropped(netdev: str) -> int:
    report = shell(f"tc -s qdisc show dev {netdev}")
    return int(report.partition("dropped ")[2].partition(",")[0])


def flap_the_link(_: Stage, scene: Scene) -> int:
    shell(f"ip link set {scene.site.netdev} down; sleep 2; ip link set {scene.site.netdev} up")
    _revive_rxe(scene)
    return 0


def kill_the_peer(_: Stage, scene: Scene) -> int:
    request = WIRE / "kill"
    with scene.server_may_hang_up():
        # The host can remove it before 9p has looked it up again.
        with contextlib.suppress(FileNotFoundError):
            request.touch()
        wait_until(lambda: not request.exists(), "the peer is dead")
    return 2 + _CLIENT


CLOSE_A_PORT = (remove_port, remove_the_modules)
"""These can make lockdep report nvmet and then stop checking, so they should come late."""


def for_site(site: Site) -> list[Trouble]:
    if site.peer:
        return [lose_packets, flap_the_link, kill_the_peer, remove_port]
    return [
        *[flap_the_link] * (site == MLX5),
        disconnect,
        restart_nfsd,
        kill_the_users,
        kill_the_client_while_it_waits,
        delete_link,
        remove_port,
        remove_the_modules,
    ]


def title(trouble: Trouble) -> str:
    return trouble.__name__.replace("_", " ")
