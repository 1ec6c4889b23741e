# SPDX-License-Identifier: GPL-2.0
"""Starts and ends the process as a Unix command should, whatever its streams and signals."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class Signalled(BaseException):
    """Unwinds the program, which then dies of this signal."""

    def __init__(self, number: int) -> None:
        self.number = number


def _unwind(number: int, _frame: object) -> NoReturn:
    # A hang-up often comes twice, and the second must not cut the cleaning up short.
    for each in _ENDING:
        signal.signal(each, lambda *_: None)
    raise Signalled(number)


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """Raises TimeoutError in the block after `seconds`; 0 is for never."""

    def expire(*_: object) -> NoReturn:
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def _occupy_closed_streams() -> None:
    """Or the device would get the number, and messages would go into the copy."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # The wrong way round, so that using it still fails.
            os.open(os.devnull, os.O_RDONLY if number else os.O_WRONLY)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))


def run(main: Callable[[list[str]], int]) -> NoReturn:
    _occupy_closed_streams()
    try:
        for number in _ENDING:
            # nohup's choice stands.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _unwind)
        # Python would try once more, and aloud, to flush a stream that has failed.
        os._exit(main(sys.argv[1:]))
    except Signalled as ending:
        signal.signal(ending.number, signal.SIG_DFL)
        signal.raise_signal(ending.number)
        os._exit(128 + ending.number)
