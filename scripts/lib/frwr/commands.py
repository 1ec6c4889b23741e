# SPDX-License-Identifier: GPL-2.0
"""put, get, ls and roundtrip."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator

from . import FrwrError, about, device, local, mount, process
from .arguments import Options, TextWanted, UsageError
from .terminal import Progress, printable, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")

BLOCK = 1 << 20
ATTEMPTS = 3
# How long an interrupted put waits to hear that its temporary file is gone.
GRACE_SECONDS = 3

# For the device's errors, where the system's own words would mislead.
CAUSES = {
    errno.EBADMSG: "the bytes that arrived are not those that were sent",
    errno.EBADR: "the server could not use the registered memory (RDMA_ERROR)",
    errno.ECONNREFUSED: "connection refused: no NFS server listens for RDMA there; see --port",
    errno.ECONNRESET: "the server keeps closing the connection; a larger --mr-depth may help",
    errno.EKEYEXPIRED: "the device honoured a key after its invalidation",
    errno.ELOOP: "a symbolic link, which frwr does not follow on the server",
    errno.EMLINK: local.HARD_LINKED,
    errno.EMSGSIZE: "its ACL is too long to give to its replacement; remove it first",
    errno.ENETRESET: "the server restarted and may have lost data that it had not committed",
    errno.ENODEV: "no RDMA device leads to that address",
    errno.ENXIO: "not a regular file",
    errno.EOPNOTSUPP: "the RDMA device lacks fast registration (IB_DEVICE_MEM_MGT_EXTENSIONS)",
    errno.EOWNERDEAD: local.OWNER_LOST,
    errno.EPROTO: "the server broke the protocol",
    errno.EPROTONOSUPPORT: "the server does not offer NFS version 3 on RPC-over-RDMA version 1",
    errno.ETIMEDOUT: "the server does not answer; --timeout waits longer",
}


def at_any_address(host: str, attempt: Callable[[str], T]) -> T:
    with about(host):
        addresses = mount.resolve(host)
    failures = []
    for address in addresses:
        try:
            return attempt(address)
        except FrwrError as error:
            failures.append(error)
    # That comes from a server which was reached, and is about the path.
    if refusal := next((each for each in failures if isinstance(each, mount.Refused)), None):
        raise refusal
    raise FrwrError("; ".join(map(str, failures)))


def connect(options: Options, directory: str) -> device.Session:
    def attempt(address: str) -> None:
        handle = mount.directory_handle(address, directory.rstrip("/") or "/", options.timeout)
        with about(f"{address} port {options.port}", CAUSES):
            limits = options.requests, options.mr_depth, options.timeout
            session.connect(address, options.port, handle, *limits)

    with contextlib.ExitStack() as on_failure:
        session = on_failure.enter_context(device.Session())
        at_any_address(options.remote.server, attempt)
        on_failure.pop_all()
    return session


def connect_to_parent(options: Options) -> device.Session | None:
    """None if the path can only be a directory: an export's parent is not exported."""
    if options.remote.may_be_file:
        with contextlib.suppress(mount.Refused):
            return connect(options, options.remote.directory)
    return None


def show_statistics(options: Options, session: device.Session) -> None:
    if options.statistics:
        say(" ".join(f"{name}={value}" for name, value in session.statistics().items()))


def blocks(source: int, name: str, causes: dict[int, str] | None = None) -> Iterator[memoryview]:
    block = memoryview(bytearray(BLOCK))
    while True:
        with about(name, causes):
            count = os.readv(source, [block])
        if not count:
            return
        yield block[:count]


def copy(source: Iterator[memoryview], target: int, progress: Progress) -> None:
    for rest in source:
        while rest:
            written = os.write(target, rest)
            rest = rest[written:]
            progress.add(written)


@contextlib.contextmanager
def discarding(session: device.Session) -> Iterator[None]:
    """Removes the temporary file if the block fails."""
    try:
        yield
    except BaseException as failure:
        silent = getattr(failure, "errno", None) in (errno.ETIMEDOUT, errno.ECONNRESET)
        hurried = silent or not isinstance(failure, Exception)
        try:
            with process.time_limit(GRACE_SECONDS if hurried else 0):
                session.discard()
        except (TimeoutError, ConnectionError):
            say(f"frwr: the server does not answer, so {session.temporary} may stay behind")
        except OSError:
            # It was never created, for the reason that is about to be told.
            pass
        raise


def upload(session: device.Session, name: str, source: int, source_name: str) -> bool:
    """Returns False, having read nothing, if `name` is a directory."""
    status, start = os.fstat(source), None
    with contextlib.suppress(OSError):
        start = os.lseek(source, 0, os.SEEK_CUR)
    with discarding(session):
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                session.create(name, local.mode_for(status))
            except IsADirectoryError:
                return False
            progress = Progress(name, status.st_size)
            try:
                copy(blocks(source, source_name), session.fileno(), progress)
                session.publish(name)
                break
            except OSError as error:
                if error.errno != errno.ENETRESET or not attempts_left or start is None:
                    raise
                os.lseek(source, start, os.SEEK_SET)
    progress.show("\n")
    return True


def put(options: Options) -> None:
    remote = options.remote
    standard = options.local == local.STANDARD
    source_name = "standard input" if standard else options.local

    def send(session: device.Session, name: str, text: str) -> bool:
        with session, about(text, CAUSES):
            if sent := upload(session, name, source.fileno(), source_name):
                show_statistics(options, session)
        return sent

    with about(source_name), open(os.dup(0) if standard else options.local, "rb", 0) as source:
        if (parent := connect_to_parent(options)) and send(parent, remote.name, remote.text):
            return
        with connect(options, remote.path) as session:
            if standard:
                raise FrwrError(f"{remote.text}: the path must end in a file's name")
            name = os.path.basename(options.local)
            text = os.path.join(remote.text, name)
            if not send(session, name, text):
                raise FrwrError(f"{text}: {os.strerror(errno.EISDIR)}")


def get(options: Options) -> None:
    remote = options.remote
    if not remote.may_be_file:
        raise FrwrError(f"{remote.text}: the path must end in a file's name")
    target = local.Target(options.local, remote.name)
    if not (session := connect_to_parent(options)):
        connect(options, remote.path).close()
        raise FrwrError(f"{remote.text}: an export, not a file in one")
    with session:
        with about(remote.text, CAUSES):
            size, mode = session.open(remote.name)
        with target.open(mode & 0o777) as descriptor:
            progress = Progress(remote.name, size, quiet=os.isatty(descriptor))
            copy(blocks(session.fileno(), remote.text, CAUSES), descriptor, progress)
        progress.show("\n")
        show_statistics(options, session)


def list_directory(options: Options) -> None:
    with connect(options, options.remote.path) as session, about(options.remote.text, CAUSES):
        names = sorted(set(session.names()) - {b".", b".."})
        show_statistics(options, session)
    if sys.stdout.isatty():
        names = [os.fsencode(printable(os.fsdecode(name))) for name in names]
    show(b"".join(name + b"\n" for name in names))


def show(output: bytes) -> None:
    with about("standard output"):
        sys.stdout.buffer.write(output)
        sys.stdout.flush()


def round_trip(options: Options) -> None:
    elsewhere = "not an address of a local RDMA device"
    causes = CAUSES | dict.fromkeys([errno.EADDRNOTAVAIL, errno.ENODEV], elsewhere)
    # There is no server here, and no option.
    for number in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EMSGSIZE, errno.ETIMEDOUT):
        del causes[number]

    def attempt(address: str) -> tuple[int, ...]:
        with about(address, causes):
            return session.round_trip(address)

    with device.Session() as session:
        read, written, mrs, refused = at_any_address(options.address, attempt)
    moved = f"the peer read {read} and wrote {written} bytes through {mrs} MRs"
    show(os.fsencode(f"{options.address}: {moved}; {refused} stale keys refused\n"))


def run(argv: list[str]) -> None:
    try:
        options = Options(argv)
    except TextWanted as wanted:
        show(f"{wanted}\n".encode())
        return
    commands = {"put": put, "get": get, "ls": list_directory, "roundtrip": round_trip}
    try:
        commands[options.command](options)
    except mount.Refused as refusal:
        raise FrwrError(f"{options.remote.text}: {refusal}") from None


def main(argv: list[str]) -> int:
    try:
        run(argv)
    except UsageError as error:
        for line in (*error.usage, f"frwr: {error}"):
            say(line)
        return 2
    except FrwrError as error:
        if error.number == errno.EPIPE:
            raise process.Signalled(signal.SIGPIPE) from None
        say(f"frwr: {error}")
        return 1
    return 0
