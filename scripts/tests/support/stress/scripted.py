# SPDX-License-Identifier: GPL-2.0
"""The client against the server of kunit/modules/peer.rs, and against faults of its device."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from lib.frwr.device import Session

from ..guest import numbers_in, shell, wait_until

STRICT, PORT = "192.0.2.3", 20050
ADDRESSES = {"strict": STRICT, "rxe": "192.0.2.1", "siw": "192.0.2.2"}
BLOCKS = [bytes([number]) * 1000 for number in range(4)]
FILE = b"".join(BLOCKS)
_DEVICE = Path("/sys/kernel/debug/rdma_strict/strict0")

# The file that the server misbehaves for, and the error that ends the download, if one must.
MISBEHAVIOUR: dict[str, tuple[str, int | None]] = {
    "a grant of no credits": ("zero", None),
    "a grant of 2^32 - 1 credits": ("huge", None),
    "a short read": ("short", None),
    "a lost connection": ("hang-up", None),
    "a new connection whose first call is overlooked": ("deaf", None),
    "a write after the invalidation": ("late", None),
    "RDMA_ERROR": ("error", errno.EBADR),
    "an empty message": ("empty", errno.EPROTO),
    "a truncated header": ("truncated", errno.EPROTO),
    "an unknown XID": ("xid-unknown", errno.EPROTO),
    "a duplicate reply": ("duplicate", errno.EPROTO),
    "a segment longer than the one offered": ("long", errno.EPROTO),
    "a count beyond the segment": ("overlong", errno.EPROTO),
    "the key of another call is invalidated": ("crossed", errno.EPROTO),
    "a call that is never answered": ("mute", errno.ETIMEDOUT),
}


def start(dma: str = "direct") -> None:
    shell(f"add_strict_net; modprobe rdma_strict devices=cxgb4:{dma}:strict-net")
    shell("modprobe -a rdma_frwr rdma_frwr_peer")


def stop() -> None:
    shell("rmmod rdma_frwr_peer rdma_strict")


def device_counts() -> dict[str, int]:
    return numbers_in(_DEVICE)


def holds_nothing() -> None:
    """Teardown follows the close a little later."""
    held = ("pds", "cqs", "qps", "mrs", "mappings", "stray_unmaps")
    wait_until(lambda: not any(map(device_counts().get, held)), "the device holds nothing")


def connect(session: Session, address: str = STRICT, seconds: int = 60, requests: int = 8) -> None:
    session.connect(address, PORT, b"root", requests, 256, seconds)


@contextlib.contextmanager
def connected(address: str = STRICT, seconds: int = 60, requests: int = 8) -> Iterator[Session]:
    with Session() as session:
        connect(session, address, seconds, requests)
        yield session


def download(session: Session, name: str = "good") -> None:
    """Whatever arrives before an error must be right too."""
    session.open(name)
    received = b""
    while block := session.read(4096):
        received += block
        assert FILE.startswith(received), "the client returned bytes that are not the file's"
    assert received == FILE, "the download ended early"


def upload(session: Session) -> None:
    session.create("good", 0o644)
    for block in BLOCKS:
        assert session.write(block) == len(block)
    session.publish("good")


def listing(session: Session) -> None:
    assert list(session.names()) == [b"good"]


def error_of(step: Callable[..., object], *arguments: object) -> int | None:
    try:
        step(*arguments)
    except OSError as error:
        return error.errno
    return None


def withstands(address: str, what: str) -> None:
    name, expected = MISBEHAVIOUR[what]
    with connected(address, 6 if name == "mute" else 60) as session:
        error = error_of(download, session, name)
        assert error == expected, f"error {error}, not {expected}"
        if error:
            assert error_of(session.read, 1) == error, "the failed stream went on"
        download(session)
        statistics = session.statistics()
    assert statistics["most_in_flight"] <= 8, statistics
    assert statistics["connections"] >= {"hang-up": 2, "late": 2, "deaf": 3}.get(name, 1)
    holds_nothing()


def with_fault(fault: str, passes: int, step: Callable[[], None]) -> bool:
    """Runs `step` with one fault, which is `kmalloc` or one of the device's. Says if it struck."""
    if fault == "kmalloc":
        with open("/proc/thread-self/fail-nth", "r+b", buffering=0) as countdown:
            countdown.write(b"%d" % (passes + 1))
            error = error_of(step)
            struck = int(os.pread(countdown.fileno(), 16, 0)) == 0
            countdown.write(b"0")
    else:
        before = device_counts()["faults"]
        _DEVICE.write_text(f"{fault} {passes}")
        error = error_of(step)
        _DEVICE.write_text(f"{fault} off")
        struck = device_counts()["faults"] > before
    assert error is None or (struck and error != errno.ETIMEDOUT), (fault, passes, error)
    return struck
