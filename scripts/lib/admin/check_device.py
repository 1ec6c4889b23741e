# SPDX-License-Identifier: GPL-2.0
"""The commands of /dev/rdma_rw_check, as check/control.rs defines them."""

import contextlib
import fcntl
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from . import LIBRARY, AdminError
from .transaction import ENDING_SIGNALS

_MODULE = "rdma_rw_check"
_LOCK = "/run/rdma-rw-check.lock"
_EXCHANGE_BYTES = 1024
_DESCRIBE, _CHECK, _TIME = 0x40, 0x41, 0x42

# Each line of a reply has a name and a value. Only `cost` comes more than once.
Reply = list[tuple[str, str]]


class Device:
    """An address is as Rust parses it: 192.0.2.1:0, or [fe80::1%2]:0."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def _ask(self, command: int, number: int, address: str) -> Reply:
        exchange = bytearray(f"{number} {address}".encode().ljust(_EXCHANGE_BYTES, b"\0"))
        read_and_write = 3
        request = read_and_write << 30 | _EXCHANGE_BYTES << 16 | 0xF7 << 8 | command
        fcntl.ioctl(self._descriptor, request, exchange)
        lines = exchange.rstrip(b"\0").decode().splitlines()
        return [line.partition(" ")[::2] for line in lines]

    def _each(self, command: int, address: str) -> Iterator[Reply]:
        replies = (self._ask(command, number, address) for number in itertools.count())
        return itertools.takewhile(bool, replies)

    def describe(self, address: str) -> dict[str, str]:
        """The port that has the address. Sends nothing."""
        return dict(self._ask(_DESCRIBE, 0, address))

    def checks(self, address: str) -> Iterator[Reply]:
        return self._each(_CHECK, address)

    def timings(self, address: str) -> Iterator[Reply]:
        return self._each(_TIME, address)


def _is_loaded(module: str) -> bool:
    return Path("/sys/module", module).exists()


def _hold_signals_back() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)


def _unwind(number: int, _frame: object) -> NoReturn:
    # A second Ctrl-C must not cut the cleaning up short.
    _hold_signals_back()
    sys.exit(128 + number)


def _unwind_at_signals(stack: contextlib.ExitStack) -> None:
    """A reader that leaves, as `head` does, ends the process only after the stack has unwound."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            stack.callback(signal.signal, number, signal.signal(number, _unwind))


def _unload(modules: list[str]) -> None:
    """rmmod refuses a module that has found a user meanwhile."""
    _hold_signals_back()
    for module in filter(_is_loaded, modules):
        subprocess.run(["rmmod", module], stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def opened() -> Iterator[Device]:
    """Loads the module, and the library, for as long as they are needed."""
    with contextlib.ExitStack() as stack:
        _unwind_at_signals(stack)
        lock = stack.enter_context(open(os.open(_LOCK, os.O_WRONLY | os.O_CREAT, 0o600), "w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AdminError("another check is running") from None
        stack.callback(_unload, [name for name in (_MODULE, LIBRARY) if not _is_loaded(name)])
        if not _is_loaded(_MODULE):
            _load()
        yield Device(stack.enter_context(open(f"/dev/{_MODULE}", "rb", buffering=0)).fileno())


def _load() -> None:
    was_loaded = _is_loaded(LIBRARY)
    loading = subprocess.run(["modprobe", _MODULE], stderr=subprocess.PIPE, text=True)
    if loading.returncode == 0:
        return
    hint = ""
    if was_loaded and "not found" not in loading.stderr:
        hint = (
            "\nAfter an upgrade the library in memory is older than this module;"
            f" reboot, or stop its users and run: rmmod {LIBRARY}"
        )
    raise AdminError(f"cannot load {_MODULE}.ko: {loading.stderr.strip()}{hint}")
