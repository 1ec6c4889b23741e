# SPDX-License-Identifier: GPL-2.0
"""What each consumer runs on, and what modprobe would give it next."""

from pathlib import Path

from . import LIBRARY, AdminError, choice, rebind, signing
from .kernel import Kernel, module_name, require_of_loaded_library, running
from .plan import original_to_bind, require_exports, require_fit

BROKEN = "broken"
_REFRESH = "run `rdma-rw refresh`"


def _now(name: str) -> str | None:
    if Path("/sys/module", LIBRARY, "holders", module_name(name)).exists():
        return LIBRARY
    return "ib_core" if Path("/sys/module", module_name(name)).exists() else None


def _next_load(kernel: Kernel, name: str, load: list[Path]) -> str | None:
    """Raises the reason if these files would not load."""
    if not load:
        if kernel.has(name):
            raise AdminError("depmod's index lacks it")
        return None
    for path in load:
        if not path.exists() or not path.stat().st_size:
            raise AdminError(f"{path} is missing or empty")
    takes_library = LIBRARY in map(module_name, load)
    if load[-1] == kernel.copy(name):
        copy = load[-1].read_bytes()
        require_exports(kernel, copy)
        if not takes_library:
            raise AdminError("depmod's index lacks the library")
        if signing.is_enforced() and not signing.is_signed(copy):
            raise AdminError("this machine loads only signed modules, and the copy is not signed")
    return LIBRARY if takes_library else "ib_core"


def _require_as_chosen(kernel: Kernel, name: str, load: list[Path]) -> None:
    commands = kernel.modprobe(name)
    if not any(line.startswith("insmod") and load[-1].name in line for line in commands):
        raise AdminError(f"modprobe.d has this done instead: {'; '.join(commands[-1:]).strip()}")
    is_bound, is_chosen = load[-1] == kernel.copy(name), name in choice.read()
    if is_chosen:
        require_fit(kernel)
        original_to_bind(kernel, name)
    if is_bound != is_chosen:
        mismatch = "bound, but not chosen" if is_bound else "chosen, but not bound"
        raise AdminError(f"it is {mismatch}; {_REFRESH}")
    if is_bound:
        require_of_loaded_library(rebind.library_imports(load[-1].read_bytes()))


def _state(kernel: Kernel, name: str) -> dict[str, str | None]:
    load = kernel.indexed(name)
    state = {"next_load": BROKEN, "now": _now(name)}
    try:
        state["next_load"] = _next_load(kernel, name, load)
    except AdminError as error:
        return state | {"problem": f"{error}; {_REFRESH}"}
    try:
        if load:
            _require_as_chosen(kernel, name, load)
    except AdminError as error:
        state["problem"] = str(error)
    return state


def of_consumers(names: list[str]) -> dict[str, dict[str, str | None]]:
    """Each one's `next_load` and `now`, and a `problem` if the first is not as it was chosen."""
    kernel = running()
    return {name: _state(kernel, name) for name in names or rebind.CONSUMERS}
