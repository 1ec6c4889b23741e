# SPDX-License-Identifier: GPL-2.0
"""scripts/frwr, run inside the test, since Python is slow to start in a guest."""

import contextlib
import io
import runpy
from collections.abc import Callable
from pathlib import Path

from support.tap import expect

from frwr_lib import device, mount

_tool = runpy.run_path("scripts/frwr")


def _run(argv: tuple[object, ...], stderr: str | None = None) -> tuple[object, str, str]:
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(out))
        terminal = stack.enter_context(open(stderr, "w")) if stderr else None
        stack.enter_context(contextlib.redirect_stderr(terminal or err))
        try:
            status = _tool["main"]([str(word) for word in argv])
        except SystemExit as usage:
            status = usage.code
    out.seek(0)
    return status, out.read(), err.getvalue()


def frwr(
    *argv: object, stderr: str | None = None, progress: Callable[..., None] | None = None
) -> str:
    """Returns what a successful command prints. `progress` runs after each block of a copy."""
    usual = _tool["Progress"].add
    _tool["Progress"].add = progress or usual
    try:
        status, out, err = _run(argv, stderr)
    finally:
        _tool["Progress"].add = usual
    expect((status, err), (0, ""))
    return out


def statistics(*argv: object) -> dict[str, int]:
    status, _, err = _run((*argv, "--statistics"))
    assert status == 0, err
    return {name: int(value) for name, value in (pair.split("=") for pair in err.split())}


def fails(text: str, *argv: object) -> None:
    status, _, err = _run(argv)
    assert status != 0 and text in err, (status, err)


def session(
    server: str | None = None, export: Path | None = None, requests: int = 8, seconds: int = 60
) -> device.Session:
    result = device.Session()
    if server:
        handle = mount.directory_handle(server, str(export), 60)
        result.connect(server, 20049, handle, requests, 256, seconds)
    return result
