# SPDX-License-Identifier: GPL-2.0
"""Lets a consumer load while the library in memory lacks a function that its copy needs.

That can be so from an upgrade until the library is unloaded. A rule then has modprobe take the
original if the copy fails. The rule is in /run, so it does not outlast the boot.
"""

import shlex
from pathlib import Path

from . import AdminError, rebind
from .kernel import require_of_loaded_library
from .plan import Plan, original_to_bind
from .transaction import Transaction, remove_spares

# modprobe takes the first rule for a module, in the order of the files' names. A site's own wins.
_RULES = Path("/run/modprobe.d/zz-rdma-rw-rs.conf")
_TRY_THE_COPY = "/sbin/modprobe --quiet --ignore-install"


def is_ours(command: str) -> bool:
    """Of a line from `modprobe --show-depends`."""
    return command.startswith(f"install {_TRY_THE_COPY} ") and "|| /sbin/insmod " in command


def _rule(running: Plan, name: str) -> str:
    try:
        require_of_loaded_library(rebind.library_imports(running.copies[name]))
        return ""
    except AdminError:
        original = shlex.quote(str(original_to_bind(running.kernel, name)))
        # $CMDLINE_OPTS has the options of modprobe.d too, which insmod does not read.
        commands = f"{_TRY_THE_COPY} {name} $CMDLINE_OPTS || /sbin/insmod {original} $CMDLINE_OPTS"
        return f"install {name} {commands}\n"


def write(running: Plan, changes: Transaction) -> None:
    """Call it before the plan's own changes, so that no copy is ever without its rule."""
    remove_spares(_RULES.parent)
    if rules := "".join(_rule(running, name) for name in sorted(running.copies)):
        changes.write(_RULES, rules.encode())
    elif _RULES.exists():
        changes.remove(_RULES)
