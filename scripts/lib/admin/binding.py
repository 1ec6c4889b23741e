# SPDX-License-Identifier: GPL-2.0
"""Keeps bound copies of the chosen consumers in updates/, where modprobe prefers them.

A kernel has the copies only while it has the library, so that its consumers always load.
"""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import AdminError, rebind, signing

LIBRARY = "rdma_rw_rs"
_MODULES = Path("/lib/modules")
_CHOSEN = Path("/var/lib/rdma-rw-rs/bound")
"""An empty file for each consumer that is to be bound."""
_LOCK = Path("/run/rdma-rw.lock")


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Waits until no other process is changing the choice or the copies."""
    # Only root may open it, so no user can hold an upgrade up.
    with open(os.open(_LOCK, os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _name(path: str) -> str:
    """modprobe takes a dash for an underscore."""
    return Path(path).name.partition(".")[0].replace("-", "_")


def consumer(name: str) -> str:
    for known in rebind.CONSUMERS:
        if _name(known) == name.replace("-", "_"):
            return known
    raise AdminError(f"{name} is not one of {', '.join(rebind.CONSUMERS)}")


@dataclass(frozen=True)
class Kernel:
    tree: Path

    @property
    def copies(self) -> Path:
        return self.tree / "updates/rdma-rw-rs"

    def _outside_its_own_tree(self, name: str) -> list[Path]:
        found = (path for top in ("updates", "extra") for path in (self.tree / top).rglob("*.ko*"))
        return [p for p in found if _name(p.name) == _name(name) and p.parent != self.copies]

    def has_library(self) -> bool:
        return bool(self._outside_its_own_tree(LIBRARY))

    def original(self, name: str) -> Path | None:
        """The kernel's own module, unless another package has replaced it."""
        order = self.tree / "modules.order"
        listed = order.read_text().split() if order.exists() else []
        for path in (self.tree / path for path in listed if _name(path) == _name(name)):
            if not self._outside_its_own_tree(name):
                return next(path.parent.glob(f"{path.name}*"), None)
        return None

    def _write_copy(self, name: str, original: Path) -> bool:
        copy = self.copies / f"{name}.ko"
        bound = rebind.rebind(rebind.read_module(original))
        # A signature follows the module's own bytes.
        if copy.exists() and copy.read_bytes().startswith(bound):
            return False
        self.copies.mkdir(parents=True, exist_ok=True)
        unfinished = copy.with_suffix(".new")
        try:
            unfinished.write_bytes(bound)
            signing.sign(unfinished, self.tree)
            unfinished.rename(copy)
        finally:
            unfinished.unlink(missing_ok=True)
        return True

    def follow(self, chosen: Iterable[str]) -> list[str]:
        """Makes the copies those of `chosen`. Returns why any of them stays on ib_core."""
        kept, problems, changed = set(), [], False
        for name in sorted(chosen) if self.has_library() else []:
            try:
                if original := self.original(name):
                    changed |= self._write_copy(name, original)
                    kept.add(f"{name}.ko")
            except (AdminError, OSError) as error:
                problems.append(f"cannot bind {name} for {self.tree.name}: {error}")
        for copy in self.copies.glob("*"):
            if copy.name not in kept:
                copy.unlink()
                changed = True
        for directory in (self.copies, self.copies.parent):
            with contextlib.suppress(OSError):
                directory.rmdir()
        # An earlier run may have been interrupted before depmod.
        index = self.tree / "modules.dep"
        if index.exists() and (changed or self._indexed(index) != kept):
            subprocess.check_call(["depmod", self.tree.name])
        return problems

    def _indexed(self, index: Path) -> set[str]:
        paths = (self.tree / line.partition(":")[0] for line in index.read_text().splitlines())
        return {path.name for path in paths if path.parent == self.copies}


def _running() -> Kernel:
    return Kernel(_MODULES / os.uname().release)


def _chosen() -> set[str]:
    return {name for name in rebind.CONSUMERS if (_CHOSEN / name).exists()}


def refresh(chosen: set[str] | None = None) -> None:
    """Brings every installed kernel in line with the choice."""
    names = _chosen() if chosen is None else chosen
    problems = [line for tree in sorted(_MODULES.glob("*")) for line in Kernel(tree).follow(names)]
    if problems:
        raise AdminError("\n".join(problems))


def bind(names: list[str]) -> None:
    kernel = _running()
    # A library that cannot load, as with a key that is not enrolled, would take them down too.
    if not kernel.has_library() or subprocess.call(["modprobe", LIBRARY]) != 0:
        raise AdminError(f"{LIBRARY}.ko is not installed for {kernel.tree.name}, or does not load")
    if absent := [name for name in names if not kernel.original(name)]:
        raise AdminError(f"{', '.join(absent)}: not a module of this kernel's own")
    _CHOSEN.mkdir(parents=True, exist_ok=True)
    for name in names or filter(kernel.original, rebind.CONSUMERS):
        (_CHOSEN / name).touch()
    refresh()


def unbind(names: list[str]) -> None:
    for name in names or rebind.CONSUMERS:
        (_CHOSEN / name).unlink(missing_ok=True)
    refresh()


def status() -> dict[str, dict[str, str | None]]:
    """For each consumer, the code that its next load gets, and the code that it runs on now."""
    kernel = _running()

    def on_next_load(name: str) -> str | None:
        if (kernel.copies / f"{name}.ko").exists():
            return LIBRARY
        return "ib_core" if kernel.original(name) else None

    def now(name: str) -> str | None:
        if Path("/sys/module", LIBRARY, "holders", _name(name)).exists():
            return LIBRARY
        return "ib_core" if Path("/sys/module", _name(name)).exists() else None

    return {name: {"next_load": on_next_load(name), "now": now(name)} for name in rebind.CONSUMERS}
