# SPDX-License-Identifier: GPL-2.0
"""Gets a directory's file handle over TCP: rpcbind (RFC 1833), then MOUNT version 3 (RFC 1813)."""

import errno
import os
import socket
import struct
from collections.abc import Iterator

from . import FrwrError

_RPCBIND_PORT = 111
_RPCBIND, _GETADDR = 100000, 3
_MOUNT, _MNT, _UMNT, _EXPORT = 100005, 1, 3, 5
_VERSION = 3
_AUTH_SYS = 1
_LAST_FRAGMENT = 1 << 31
_MAX_REPLY = 1 << 20
_MAX_PATH = 1024
_MAX_HANDLE = 64


class Refused(FrwrError):
    """mountd answers, but gives no handle. The message is only the cause."""


def _words(*words: int) -> bytes:
    return struct.pack(f">{len(words)}I", *words)


def _opaque(data: bytes) -> bytes:
    return _words(len(data)) + data + bytes(-len(data) % 4)


def _malformed() -> OSError:
    return OSError(errno.EPROTO, "its reply makes no sense")


class _Reply:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count + -count % 4
        if self.position > len(self.data):
            raise _malformed()
        return self.data[start : start + count]

    def word(self) -> int:
        return int.from_bytes(self.take(4), "big")

    def opaque(self) -> bytes:
        return self.take(self.word())


class _Service(socket.socket):
    def __init__(self, address: str, program: int) -> None:
        super().__init__(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.address, self.program = address, program

    def dial(self, port: int, seconds: int) -> None:
        self.settimeout(seconds)
        self.connect(socket.getaddrinfo(self.address.encode(), port, self.family)[0][4])

    def bind_reserved_port(self) -> bool:
        """mountd wants one, unless the export is marked `insecure`."""
        # No TIME_WAIT, which would use up the few that there are.
        self.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        for port in range(1023, 664, -1):
            try:
                self.bind(("", port))
                return True
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break
        return False

    def receive(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self.recv(count - len(data))):
                raise OSError(errno.ECONNRESET, "it closed the connection")
            data += more
        return data

    def call(self, procedure: int, arguments: bytes = b"") -> _Reply:
        xid = int.from_bytes(os.urandom(4), "big")
        credential = _opaque(_words(0, 0, os.geteuid(), os.getegid(), 0))
        header = _words(xid, 0, 2, self.program, _VERSION, procedure, _AUTH_SYS)
        message = header + credential + _words(0, 0) + arguments
        self.sendall(_words(_LAST_FRAGMENT | len(message)) + message)

        data, last = b"", 0
        while not last:
            last, length = divmod(int.from_bytes(self.receive(4), "big"), _LAST_FRAGMENT)
            if len(data) + length > _MAX_REPLY:
                raise _malformed()
            data += self.receive(length)
        reply = _Reply(data)
        if (reply.word(), reply.word()) != (xid, 1):
            raise _malformed()
        denied, _verifier_flavor = reply.word(), reply.word()
        if not denied:
            reply.opaque()
        if denied or reply.word():
            raise OSError(errno.EACCES, "it refused the call")
        return reply


def resolve(server: str) -> list[str]:
    """The addresses of a host, best first."""
    # As bytes, since a string would load the IDNA codec, which is slow.
    found = socket.getaddrinfo(os.fsencode(server), None, type=socket.SOCK_STREAM)
    numeric = socket.NI_NUMERICHOST
    addresses = (socket.getnameinfo(each[4], numeric)[0] for each in found)  # type: ignore[arg-type]
    return list(dict.fromkeys(addresses))


def _mountd_port(address: str, seconds: int) -> int:
    with _Service(address, _RPCBIND) as rpcbind:
        rpcbind.dial(_RPCBIND_PORT, seconds)
        network = _opaque(b"tcp6" if ":" in address else b"tcp")
        reply = rpcbind.call(_GETADDR, _words(_MOUNT, _VERSION) + network + _opaque(b"") * 2)
    try:
        *_, high, low = reply.opaque().split(b".")
        return int.from_bytes(bytes([int(high), int(low)]), "big")
    except ValueError:
        raise OSError(errno.ENOENT, "it knows no mountd for NFS version 3") from None


def _exports(mountd: _Service) -> Iterator[bytes]:
    reply = mountd.call(_EXPORT)
    while reply.word():
        yield reply.opaque()
        while reply.word():
            reply.opaque()


def _refusal(mountd: _Service, path: bytes, status: int, reserved_port: bool) -> str:
    """mountd says `permission denied` for a path that is in no export, too."""
    if not any((path + b"/").startswith(export.rstrip(b"/") + b"/") for export in _exports(mountd)):
        return "no such export"
    if status == 13 and not reserved_port:
        return "permission denied; the export may want a reserved port (CAP_NET_BIND_SERVICE)"
    known = {1: errno.EPERM, 2: errno.ENOENT, 13: errno.EACCES, 20: errno.ENOTDIR}
    return os.strerror(known[status]) if status in known else f"mountd fails with status {status}"


def directory_handle(address: str, directory: str, seconds: int) -> bytes:
    """The handle of an export, or of a directory in one."""
    path = os.fsencode(directory)
    if len(path) > _MAX_PATH:
        raise Refused(os.strerror(errno.ENAMETOOLONG))
    service = "rpcbind"
    try:
        port = _mountd_port(address, seconds)
        service = "mountd"
        with _Service(address, _MOUNT) as mountd:
            reserved = mountd.bind_reserved_port()
            mountd.dial(port, seconds)
            reply = mountd.call(_MNT, _opaque(path))
            if status := reply.word():
                raise Refused(_refusal(mountd, path, status, reserved))
            handle = reply.opaque()
            if not 0 < len(handle) <= _MAX_HANDLE:
                raise _malformed()
            # Nothing stays mounted, and the handle stays valid.
            mountd.call(_UMNT, _opaque(path))
            return handle
    except TimeoutError:
        raise FrwrError(f"{service} at {address} does not answer; --timeout waits longer") from None
    except OSError as error:
        cause = error.strerror or error
        raise FrwrError(f"no NFS server at {address}: {service}: {cause}") from None
