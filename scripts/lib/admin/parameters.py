# SPDX-License-Identifier: GPL-2.0
"""The parameters that are in force, and those that modprobe would load a module with."""

import re
from pathlib import Path

from . import LIBRARY, AdminError, rebind
from .kernel import Kernel, module_name

_IN_FORCE = Path("/sys/module", LIBRARY, "parameters")
_TAKES = {"bool": "Y or N", "uint": f"a number from 0 to {2**32 - 1}"}


def in_force() -> dict[str, str]:
    """Empty if the library is not loaded, or is an older one that hides them."""
    return {path.name: path.read_text().strip() for path in sorted(_IN_FORCE.glob("*"))}


def _as_kernel_reads(kind: str, value: str | None) -> str | None:
    """As sysfs would show the value, or None if the kernel refuses it."""
    if kind == "bool":
        # Only the start of the word counts.
        if value is None or re.match("(?i)[1yte]|on", value):
            return "Y"
        return "N" if re.match("(?i)[0nfd]|of", value) else None
    for digits, base in (("0[xX][0-9a-fA-F]+", 16), ("0[0-7]*", 8), ("[1-9][0-9]{0,9}", 10)):
        if value and re.fullmatch(rf"\+?{digits}", value) and int(value, base) < 2**32:
            return str(int(value, base))
    return None


def configured(command: str) -> dict[str, str | None]:
    """What an `insmod` line of modprobe sets, with None for a name that the module lacks.

    Raises the reason if the kernel would refuse a value, and so the module.
    """
    _, path, *options = re.findall(r'(?:[^\s"]|"[^"]*"?)+', command)
    module = rebind.read_module(Path(path)) if options else b""
    kinds = {n.decode(): k.decode() for n, k in re.findall(rb"parmtype=(\w+):(\w+)", module)}
    settings: dict[str, str | None] = {}
    for option in options:
        name, has_value, value = option.replace('"', "").partition("=")
        name = name.replace("-", "_")
        if name not in kinds:
            settings[name] = None
        elif kinds[name] in _TAKES:
            settings[name] = _as_kernel_reads(kinds[name], value if has_value else None)
            if settings[name] is None:
                raise AdminError(
                    f"{module_name(path)} does not load with {option}, which is in modprobe.d or on"
                    f" the kernel's command line; {name} takes {_TAKES[kinds[name]]}"
                )
    return settings


def load_commands(kernel: Kernel, name: str) -> list[str]:
    """modprobe's, each in one piece, though a file with CRLF breaks its options into lines."""
    listing = "\n".join(kernel.modprobe(name))
    return [each.strip() for each in re.split(r"\n(?=(?:insmod|install|builtin) )", listing)]


def notes(kernel: Kernel) -> list[str]:
    """The library's parameters in force, and each setting that is not."""
    current = in_force()
    lines = []
    if current:
        lines.append(f"parameters: {' '.join(f'{n}={value}' for n, value in current.items())}")
    elif _IN_FORCE.parent.exists():
        lines.append("parameters: the library in memory is older, and does not show them")
    for command in load_commands(kernel, LIBRARY):
        if not re.match(rf"insmod \S*/{LIBRARY}\.ko", command):
            continue
        try:
            settings = configured(command)
        except (AdminError, OSError) as error:
            return [*lines, f"parameters: {error}"]
        for name, value in settings.items():
            if value is None:
                lines.append(f"parameters: {name} is set, but the library has none of that name")
            elif current.get(name, value) != value:
                lines.append(
                    f"parameters: {name}={value} is set for the library's next load;"
                    f" to have it now, run: echo {value} >{_IN_FORCE / name}"
                )
    return lines
