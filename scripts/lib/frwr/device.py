# SPDX-License-Identifier: GPL-2.0
"""The commands of /dev/rdma_frwr, as frwr/control.rs defines them."""

import errno
import fcntl
import io
import os
import socket
import struct
from collections.abc import Iterator

from ..programs import search_path
from . import FrwrError

PATH = "/dev/rdma_frwr"
MAX_NAME = 255
MAX_GROUPS = 16
STATISTICS = """connections calls most_in_flight most_mrs registered invalidated_locally
    invalidated_by_server""".split()

_IN, _OUT = 1, 2
_CONNECT = struct.Struct(f"=64s64sQ6I{MAX_GROUPS}III")
_ENTRY = struct.Struct("=256sQII")
_STATISTICS = struct.Struct(f"={len(STATISTICS)}Q")
_ROUND_TRIP = struct.Struct("=64s4Q")
_HINTS: dict[int | None, str] = {
    errno.ENOENT: "; is rdma_frwr.ko loaded? Only root can load it, and after an upgrade only once"
    " the earlier rdma_rw_rs is unloaded",
    errno.EACCES: "; run as root",
    errno.EPERM: "; it needs CAP_SYS_ADMIN, so run as root",
}


def _socket_address(address: str, port: int) -> bytes:
    host, _, zone = address.partition("%")
    if zone:
        host += f"%{zone if zone.isdecimal() else socket.if_nametoindex(zone)}"
    return (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()


def _entry(name: str, mode: int = 0) -> bytes:
    encoded = os.fsencode(name)
    if len(encoded) > MAX_NAME:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    return _ENTRY.pack(encoded, 0, mode, 0)


class Session(io.FileIO):
    """The open device. Reading and writing it move the data of the stream that is open."""

    def __init__(self) -> None:
        if not os.path.exists(PATH):
            environment = os.environ | {"PATH": search_path()}
            os.spawnlpe(os.P_WAIT, "modprobe", "modprobe", "rdma_frwr", environment)
        try:
            super().__init__(os.open(PATH, os.O_RDWR), "r+")
        except OSError as error:
            raise FrwrError(f"{PATH}: {error.strerror}{_HINTS.get(error.errno, '')}") from None
        self._nonce = int.from_bytes(os.urandom(8), "little")

    @property
    def temporary(self) -> str:
        """The name that an upload has until it is whole."""
        return f".frwr-{self._nonce:016x}"

    def command(self, number: int, direction: int = 0, argument: bytes = b"") -> bytes:
        request = direction << 30 | len(argument) << 16 | 0xF7 << 8 | number
        buffer = bytearray(argument)
        fcntl.ioctl(self, request, buffer)
        return bytes(buffer)

    def connect(
        self, address: str, port: int, handle: bytes, requests: int, mr_depth: int, seconds: int
    ) -> None:
        numbers = len(handle), os.geteuid(), os.getegid(), requests, mr_depth, seconds * 1000
        groups = [group for group in os.getgroups() if group != os.getegid()][:MAX_GROUPS]
        unused = [0] * (MAX_GROUPS - len(groups))
        fields = _socket_address(address, port), handle, self._nonce, *numbers, *groups, *unused
        self.command(9, _IN, _CONNECT.pack(*fields, len(groups), 0))

    def open(self, name: str) -> tuple[int, int]:
        """Starts a download, and returns the file's size and mode."""
        _, size, mode, _ = _ENTRY.unpack(self.command(2, _IN | _OUT, _entry(name)))
        return size, mode

    def names(self) -> Iterator[bytes]:
        self.command(3)
        rest = b""
        while block := os.read(self.fileno(), 1 << 16):
            *whole, rest = (rest + block).split(b"\0")
            yield from whole

    def create(self, name: str, mode: int) -> None:
        self.command(4, _IN, _entry(name, mode))

    def publish(self, name: str) -> None:
        self.command(5, _IN, _entry(name))

    def discard(self) -> None:
        self.command(6)

    def statistics(self) -> dict[str, int]:
        values = _STATISTICS.unpack(self.command(7, _OUT, bytes(_STATISTICS.size)))
        return dict(zip(STATISTICS, values, strict=True))

    def round_trip(self, address: str) -> tuple[int, ...]:
        """Returns the bytes read and written, the MRs registered and the stale keys refused."""
        argument = _ROUND_TRIP.pack(_socket_address(address, 0), 0, 0, 0, 0)
        return _ROUND_TRIP.unpack(self.command(8, _IN | _OUT, argument))[1:]
