# SPDX-License-Identifier: GPL-2.0
"""Where the rig keeps things, and set-up steps that are safe to interrupt."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from .progress import say

CHECKOUT = Path(__file__).resolve().parents[2]
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("RDMA_RW_RS_CACHE") or _USER_CACHE / "rdma_rw_rs").resolve()

_thread_locks: dict[Path, threading.Lock] = {}


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def fresh_directory(path: Path) -> Path:
    if path.exists():
        shutil.rmtree(path)
    path.mkdir(parents=True)
    return path


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other threads, and other runs of the rig, away from `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # flock() alone would take a thread of this run for another run.
    thread_lock = _thread_locks.setdefault(path, threading.Lock())
    with thread_lock, path.with_name(f"{path.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another run that is working on {path}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def step(target: Path, inputs: str, title: str, make: Callable[[], None]) -> None:
    """Calls `make`, unless an earlier call finished `target` from the same inputs."""
    stamp = target.with_name(f"{target.name}.done")
    with locked(target):
        if target.exists() and stamp.exists() and stamp.read_text() == digest(inputs):
            return
        stamp.unlink(missing_ok=True)
        say(title)
        make()
        stamp.write_text(digest(inputs))
