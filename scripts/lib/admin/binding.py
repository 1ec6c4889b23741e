# SPDX-License-Identifier: GPL-2.0
"""Keeps bound copies of the chosen consumers in updates/, where modprobe prefers them.

A command plans for every kernel, and only then changes the choice and the kernels, in that order
and in one transaction. So the next command finishes one that was cut short.
"""

import contextlib
import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from . import LIBRARY, AdminError, Unsuitable, choice, fallback, initramfs, kernel, rebind
from .kernel import Kernel
from .plan import Plan, original_to_bind, require_fit
from .transaction import transaction

_LOCK = Path("/run/rdma-rw.lock")


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Waits until no other process is changing the choice or the copies."""
    # Only root may open it, so no user can hold an upgrade up.
    with open(os.open(_LOCK, os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _say(message: str) -> None:
    print(f"rdma-rw: {message}", file=sys.stderr)


def _carry_out(plans: list[Plan], chosen: set[str]) -> None:
    with transaction() as changes:
        choice.write(chosen, changes)
        for plan in plans:
            if plan.kernel.release == kernel.running().release:
                fallback.write(plan, changes)
            plan.add_to(changes)


def _update_initramfs_images() -> list[str]:
    """Returns the failures. The binding stands all the same, and the next command tries again."""
    failures = []
    for each in kernel.installed():
        try:
            initramfs.update(each)
        except (AdminError, OSError) as error:
            failures.append(str(error))
    return failures


def _require_fresh_initramfs_images() -> None:
    if failures := _update_initramfs_images():
        raise AdminError(f"the change is made, but {'; '.join(failures)}")


def _tell_obstacles(plans: list[Plan]) -> None:
    for plan in plans:
        names_by_reason: dict[tuple[bool, str], list[str]] = {}
        for name, error in plan.obstacles.items():
            names_by_reason.setdefault((name in plan.copies, str(error)), []).append(name)
        for (is_bound, reason), names in names_by_reason.items():
            outcome = "keeping the old signature of" if is_bound else "not binding"
            _say(f"{outcome} {', '.join(names)} for {plan.kernel.release}: {reason}")


def _let_go(unfit: Kernel) -> None:
    if not unfit.libraries:
        # They cannot load as it is. With them gone, anyone's depmod mends that, should ours fail.
        for name in rebind.CONSUMERS:
            unfit.copy(name).unlink(missing_ok=True)
    _carry_out([Plan(unfit, [])], choice.read())


def _kernels_without_harmful_copies() -> list[Kernel]:
    """Those go first, for each kernel by itself, so that no other failure keeps them."""
    kernels, failures = kernel.installed(), []
    for each in kernels:
        if not any(each.copies.glob("*.ko")):
            continue
        try:
            require_fit(each)
        except AdminError as reason:
            try:
                _let_go(each)
                _say(f"the consumers of {each.release} go back to ib_core: {reason}")
            except (AdminError, OSError) as error:
                failures.append(f"cannot unbind {each.release}, though {reason}: {error}")
    if failures:
        raise AdminError("\n".join(failures))
    return kernels


def _follow(chosen: set[str], bound: set[str]) -> None:
    plans = [Plan(each, bound) for each in _kernels_without_harmful_copies()]
    _carry_out(plans, chosen)
    _tell_obstacles(plans)


def refresh(unbind_all: bool) -> None:
    """Brings every installed kernel in line with the choice, or unbinds all and keeps that."""
    chosen = choice.read()
    _follow(chosen, set() if unbind_all else chosen)
    # A stale image still boots, so it must not hold up the upgrade of a package.
    for failure in _update_initramfs_images():
        _say(failure)


def unbind(names: list[str]) -> None:
    chosen = choice.read() - set(names or rebind.CONSUMERS)
    _follow(chosen, chosen)
    _require_fresh_initramfs_images()


def _bindable(running: Kernel, names: list[str]) -> set[str]:
    """With no name, all that the kernel has and no other package has replaced."""
    # A library that cannot load, as with a key that is not enrolled, would take them down too.
    if not running.libraries or subprocess.call(["modprobe", LIBRARY]) != 0:
        raise AdminError(f"{LIBRARY}.ko is not installed for {running.release}, or does not load")
    found = set()
    for name in names or filter(running.has, rebind.CONSUMERS):
        try:
            original_to_bind(running, name)
            found.add(name)
        except Unsuitable as reason:
            if names:
                raise AdminError(f"{name}: {reason}") from None
            _say(f"not binding {name}: {reason}")
    if not found:
        raise AdminError(f"{running.release} has no consumer of its own")
    return found


def bind(names: list[str]) -> None:
    kernels, running = _kernels_without_harmful_copies(), kernel.running()
    running = next((each for each in kernels if each.tree == running.tree), running)
    try:
        running.require_own_ib_core()
    except Unsuitable as reason:
        raise AdminError(f"cannot bind for {running.release}: {reason}") from None
    wanted = _bindable(running, names)
    chosen, plans = choice.read() | wanted, []
    for each in kernels:
        plans.append(plan := Plan(each, chosen))
        for name, error in plan.obstacles.items():
            # How another kernel is set up must not keep this one from being bound.
            if name in wanted and (each is running or not isinstance(error, Unsuitable)):
                raise AdminError(f"cannot bind {name} for {each.release}: {error}")
        if each is running:
            imports = (rebind.library_imports(plan.copies[name]) for name in wanted)
            kernel.require_of_loaded_library(set().union(*imports))
    _carry_out(plans, chosen)
    _tell_obstacles(plans)
    _require_fresh_initramfs_images()
