# SPDX-License-Identifier: GPL-2.0
"""What each consumer runs on, and what modprobe would give it next."""

import json
import re
from pathlib import Path
from typing import Any

from . import LIBRARY, AdminError, choice, fallback, parameters, rebind, signing
from .kernel import Kernel, module_name, require_of_loaded_library, running
from .plan import original_to_bind, require_exports, require_fit

BROKEN = "broken"
_REFRESH = "run `rdma-rw refresh`"

State = dict[str, Any]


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
        require_fit(kernel)
        require_exports(kernel, copy)
        if not takes_library:
            raise AdminError("depmod's index lacks the library")
        if signing.is_enforced() and not signing.is_signed(copy):
            raise AdminError("this machine loads only signed modules, and the copy is not signed")
    return LIBRARY if takes_library else "ib_core"


def _require_loadable(copy: Path, commands: list[str]) -> None:
    """Raises the reason if a setting keeps a sound copy from loading."""
    for command in commands:
        if command.startswith("insmod"):
            parameters.configured(command)
        elif command.startswith("install") and not re.search("modprobe|insmod", command):
            raise AdminError(f"modprobe.d has this done in place of a load: {command}")
    for banned in re.findall(r"\bmodule[_-]blacklist=(\S+)", Path("/proc/cmdline").read_text()):
        if names := {LIBRARY, module_name(copy)} & set(banned.split(",")):
            raise AdminError(f"the kernel's command line has {min(names)} in module_blacklist")


def _require_as_chosen(kernel: Kernel, name: str, load: list[Path], commands: list[str]) -> None:
    loads_it = any(line.startswith("insmod") and load[-1].name in line for line in commands)
    if not loads_it and not any(map(fallback.is_ours, commands)):
        raise AdminError(f"modprobe.d has this done instead: {'; '.join(commands[-1:]).strip()}")
    is_bound, is_chosen = load[-1] == kernel.copy(name), name in choice.read()
    if is_chosen:
        require_fit(kernel)
        original_to_bind(kernel, name)
    if is_bound != is_chosen:
        mismatch = "bound, but not chosen" if is_bound else "chosen, but not bound"
        raise AdminError(f"it is {mismatch}; {_REFRESH}")


def _state(kernel: Kernel, name: str) -> State:
    load = kernel.indexed(name)
    state: State = {"next_load": BROKEN, "now": _now(name)}
    try:
        next_load = _next_load(kernel, name, load)
    except AdminError as error:
        return state | {"problem": f"{error}; {_REFRESH}"}
    if not load:
        return state | {"next_load": next_load}
    commands = parameters.load_commands(kernel, name)
    try:
        if load[-1] == kernel.copy(name):
            _require_loadable(load[-1], commands)
            if any(map(fallback.is_ours, commands)):
                # That stands only if the next line raises.
                state["next_load"] = "ib_core"
            require_of_loaded_library(rebind.library_imports(load[-1].read_bytes()))
        state["next_load"] = next_load
        _require_as_chosen(kernel, name, load, commands)
    except AdminError as error:
        state["problem"] = str(error)
    return state


def _print_table(states: dict[str, State], notes: list[str]) -> None:
    print(f"{'CONSUMER':12}{'NEXT LOAD':15}NOW")
    for name, state in states.items():
        then, now = state["next_load"], state["now"]
        switches = now and then not in (None, BROKEN, now)
        hint = "; reload it to switch" if switches else ""
        print(f"{name:12}{then or 'not installed':15}{now or 'not loaded'}{hint}")
    for name, state in states.items():
        if "problem" in state:
            print(f"{name}: {state['problem']}")
    for note in notes:
        print(note)


def show(names: list[str], as_json: bool) -> bool:
    """Of all consumers, if none is named. Returns whether every bound one could load."""
    kernel = running()
    states = {name: _state(kernel, name) for name in names or rebind.CONSUMERS}
    if as_json:
        current = parameters.in_force()
        for state in states.values():
            if current and LIBRARY in (state["now"], state["next_load"]):
                state["parameters"] = current
        print(json.dumps(states))
    else:
        _print_table(states, parameters.notes(kernel))
    broken = (name for name, state in states.items() if state["next_load"] == BROKEN)
    return not any(name in choice.read() or kernel.copy(name).exists() for name in broken)
