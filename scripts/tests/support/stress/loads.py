# SPDX-License-Identifier: GPL-2.0
"""Processes that write and check data until they are killed. Errors are fine; wrong bytes not."""

import abc
import contextlib
import mmap
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from lib.frwr import FrwrError, mount
from lib.frwr.device import Session

from ..guest import wait_until
from .ledger import ACKNOWLEDGED, ATTEMPTED, READ_ONLY, VERIFIED, WRONG, Ledger, content

STRIDE = 128 << 10
STORAGE_BYTES = 4 * STRIDE


class Load(abc.ABC):
    slots: range

    def __init__(self, ledger: Ledger, gentle: bool) -> None:
        """The debug kernel needs a gentle load, or nothing else gets to run."""
        self.ledger = ledger
        self._gentle = gentle
        self._process: int | None = None

    @abc.abstractmethod
    def _work(self, slot: int) -> None:
        """Goes on until an error."""

    @abc.abstractmethod
    def audit(self, storage: Path) -> None:
        """Checks the server's own copy, while the load is stopped."""

    def _record(self, slot: int, right: bool) -> None:
        self.ledger.advance(slot, VERIFIED if right else WRONG)

    def _turns(self) -> Iterator[None]:
        while True:
            start = time.monotonic()
            yield
            if self._gentle:
                time.sleep(min(2 * (time.monotonic() - start), 1))

    def _persist(self, slot: int) -> NoReturn:
        while True:
            try:
                self._work(slot)
            except (OSError, FrwrError) as error:
                Path("/tmp", f"{self.ledger.name}.error").write_text(f"{error}\n")
                time.sleep(1 if self._gentle else 0.2)
            except Exception:
                traceback.print_exc()
                self._record(slot, False)
                os._exit(1)

    def start(self) -> None:
        self._process = os.fork()
        if self._process == 0:
            os.nice(10)
            for slot in self.slots:
                threading.Thread(target=self._persist, args=[slot]).start()
            while True:
                signal.pause()

    def pause(self) -> None:
        if process := self._process:
            os.kill(process, signal.SIGSTOP)
            os.waitpid(process, os.WUNTRACED)

    def resume(self) -> None:
        if self._process:
            os.kill(self._process, signal.SIGCONT)

    def allow_writes(self, allowed: bool) -> None:
        for slot in self.slots:
            self.ledger.set(slot, READ_ONLY, not allowed)

    def kill(self) -> None:
        if process := self._process:
            os.kill(process, signal.SIGKILL)
            wait_until(lambda: os.waitpid(process, os.WNOHANG)[0], f"{self.ledger.name} is dead")
        self._process = None

    def progress(self) -> list[int]:
        wrong = [slot for slot in self.slots if self.ledger.get(slot, WRONG)]
        assert not wrong, f"{self.ledger.name} read wrong bytes in slots {wrong}"
        return [self.ledger.get(slot, VERIFIED) for slot in self.slots]


def _await_checks(load: Load, goals: Sequence[int]) -> None:
    def advanced() -> bool:
        return all(now >= goal for now, goal in zip(load.progress(), goals, strict=True))

    wait_until(advanced, f"{load.ledger.name} makes progress")


def await_checks(loads: Sequence[Load], count: int) -> None:
    """Until each thread has made so many more. The second is of a write that began later."""
    for load, before in [(load, load.progress()) for load in loads]:
        _await_checks(load, [done + count for done in before])


class Blocks(Load):
    """Direct I/O on a disk or a file, with a thread for each size."""

    def __init__(self, ledger: Ledger, find: Callable[[], Path], gentle: bool) -> None:
        super().__init__(ledger, gentle)
        self._find = find
        self._sizes = [kib << 10 for kib in ((4, 36) if gentle else (4, 20, 128))]
        self.slots = range(len(self._sizes))

    def _work(self, slot: int) -> None:
        size, place, path = self._sizes[slot], slot * STRIDE, self._find()
        with contextlib.ExitStack() as stack:
            # On NFS this waits for the direct writes that a killed process left in flight.
            with path.open("rb", buffering=0) as buffered:
                buffered.read(1)
            file = os.open(path, os.O_RDWR | os.O_DIRECT | os.O_SYNC)
            stack.callback(os.close, file)
            pages = stack.enter_context(mmap.mmap(-1, size))
            for _ in self._turns():
                pages[:] = bytes(size)
                _whole(os.preadv(file, [pages], place), size)
                self._record(slot, self.ledger.allows(slot, pages[:]))
                if self.ledger.get(slot, READ_ONLY):
                    continue
                generation = self.ledger.advance(slot, ATTEMPTED)
                pages[:] = content(slot, generation, size)
                _whole(os.pwritev(file, [pages], place), size)
                self.ledger.set(slot, ACKNOWLEDGED, generation)

    def audit(self, storage: Path) -> None:
        with open(os.open(storage, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            for slot, size in enumerate(self._sizes):
                with mmap.mmap(-1, size) as pages:
                    _whole(os.preadv(file.fileno(), [pages], slot * STRIDE), size)
                    assert self.ledger.allows(slot, pages[:]), f"{storage} lost slot {slot}"


class Copies(Load):
    """rdma_frwr.ko puts a file, and gets it back."""

    slots = range(1)

    def __init__(self, ledger: Ledger, server: str, export: Path, gentle: bool) -> None:
        super().__init__(ledger, gentle)
        self._server, self._export = server, export
        self._longest = 50_000 if gentle else 150_000

    def _version(self, generation: int) -> bytes:
        return content(0, generation, generation * 60_013 % self._longest)

    def _work(self, slot: int) -> None:
        handle = mount.directory_handle(self._server, str(self._export), 10)
        with Session() as session:
            # With a page in each MR, a call can take more than the server has in reserve.
            session.connect(self._server, 20049, handle, 2, 1, 15)
            for _ in self._turns():
                if not self.ledger.get(slot, READ_ONLY):
                    self._put(session, slot)
                session.open(self.ledger.name)
                received = b"".join(iter(lambda: session.read(1 << 20), b""))
                self._record(slot, self._is_current(received))

    def _put(self, session: Session, slot: int) -> None:
        generation = self.ledger.advance(slot, ATTEMPTED)
        rest = self._version(generation)
        session.create(self.ledger.name, 0o644)
        while rest:
            rest = rest[session.write(rest) :]
        session.publish(self.ledger.name)
        self.ledger.set(slot, ACKNOWLEDGED, generation)

    def _is_current(self, found: bytes) -> bool:
        return found in map(self._version, self.ledger.candidates(0))

    def audit(self, storage: Path) -> None:
        assert self._is_current(storage.read_bytes()), f"{storage} is no file that was sent"


def _whole(done: int, size: int) -> None:
    if done != size:
        raise OSError("a transfer was cut short")
