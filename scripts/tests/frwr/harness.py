# SPDX-License-Identifier: GPL-2.0
"""scripts/frwr, run inside the test, since Python is slow to start in a guest."""

import contextlib
import io
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path

from lib.frwr import commands, device, mount, process
from lib.frwr.terminal import Progress
from support.tap import expect

MIB = 1 << 20
EXPORT = Path("/srv/export")
RXE, SIW = "192.0.2.1", "192.0.2.2"
# A prime length, so that no block of a file repeats at a multiple of a page.
_NOISE = random.Random(1).randbytes(1_048_573)


def data(size: int) -> bytes:
    return (_NOISE * (size // len(_NOISE) + 2))[size % 251 :][:size]


def read_all(client: device.Session) -> bytes:
    return b"".join(iter(lambda: client.read(MIB), b""))


def fork(*argv: object, first: Callable[[], object] = lambda: None) -> int:
    """Starts the command as a process of its own, which calls `first`."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        first()
        sys.argv[1:] = map(str, argv)
        process.run(commands.main)
    finally:
        os._exit(99)


def status_of(pid: int) -> int:
    """The exit status, or the negated signal."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run(argv: tuple[object, ...], stderr: str | None = None) -> tuple[object, str, str]:
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(out))
        terminal = stack.enter_context(open(stderr, "w")) if stderr else None
        stack.enter_context(contextlib.redirect_stderr(terminal or err))
        status = commands.main([str(word) for word in argv])
    out.seek(0)
    return status, out.read(), err.getvalue()


def frwr(
    *argv: object, stderr: str | None = None, progress: Callable[..., None] | None = None
) -> str:
    """Returns what a successful command prints. `progress` runs after each block of a copy."""
    usual = Progress.add
    Progress.add = progress or usual
    try:
        status, out, err = run(argv, stderr)
    finally:
        Progress.add = usual
    expect((status, err), (0, ""))
    return out


def statistics(*argv: object) -> dict[str, int]:
    status, _, err = run((*argv, "--statistics"))
    assert status == 0, err
    return {name: int(value) for name, value in (pair.split("=") for pair in err.split())}


def fails(text: str, *argv: object) -> None:
    status, _, err = run(argv)
    assert status != 0 and text in err, (status, err)


def session(
    server: str | None = None,
    export: Path | None = None,
    requests: int = 8,
    seconds: int = 60,
    depth: int = 256,
) -> device.Session:
    result = device.Session()
    if server:
        handle = mount.directory_handle(server, str(export), 60)
        result.connect(server, 20049, handle, requests, depth, seconds)
    return result
