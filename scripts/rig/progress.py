# SPDX-License-Identifier: GPL-2.0
"""Errors for the user, and long commands that show that they are alive."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NoReturn

_children: set["subprocess.Popen[bytes]"] = set()


class RigError(Exception):
    """A failure whose message is all that the user needs."""


def say(message: str) -> None:
    # One write, so that the lines of two threads do not mix.
    print(f"{message}\n", end="", file=sys.stderr, flush=True)


def _interrupt(*_: object) -> NoReturn:
    """Only the main thread unwinds, so the children of the others are stopped here."""
    for process in _children.copy():
        process.terminate()
    raise KeyboardInterrupt


def run_main(main: Callable[[], int]) -> NoReturn:
    """Runs a script's main function, so that a signal unwinds it and stops its children."""
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        sys.exit(main())
    except RigError as error:
        say(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        say("\ninterrupted; run the same command again to resume")
        sys.exit(130)


@contextlib.contextmanager
def child(
    command: Sequence[str], stdin: int | None, output: IO[bytes] | None
) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that does not outlive the block."""
    process = subprocess.Popen(command, stdin=stdin, stdout=output, stderr=output)
    _children.add(process)
    try:
        yield process
    finally:
        _children.remove(process)
        process.terminate()
        process.wait()


def last_lines(log: Path, count: int) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-count:])


def run_logged(title: str, command: Sequence[str], log: Path) -> None:
    """Runs a command into a log, showing its latest line, and the log's end if it fails."""
    terminal = sys.stderr.isatty()
    log.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with log.open("wb") as output, child(command, subprocess.DEVNULL, output) as process:
        while True:
            try:
                status = process.wait(1 if terminal else 60)
                break
            except subprocess.TimeoutExpired:
                minutes, seconds = divmod(int(time.monotonic() - start), 60)
                line = f"  {title} [{minutes}:{seconds:02}] {last_lines(log, 1).strip()}"[:79]
                print(f"\r\033[K{line}" if terminal else f"{line}\n", end="", file=sys.stderr)
                sys.stderr.flush()
    if terminal:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
    if status != 0:
        raise RigError(f"{title} failed:\n{last_lines(log, 150)}\nThe whole log is {log}")
