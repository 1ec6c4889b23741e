# SPDX-License-Identifier: GPL-2.0
"""The command line. argparse and getopt both load re, which costs more than a small copy."""

import os

_COMMANDS = {
    "put": ("LOCAL SERVER:/EXPORT[/NAME]", "copy a file, or - for standard input, to the server"),
    "get": ("SERVER:/EXPORT/NAME LOCAL", "copy to a file, a directory, or - for standard output"),
    "ls": ("SERVER:/EXPORT", "list a directory"),
    "roundtrip": ("ADDRESS", "check registration on a local device, without a server"),
}
# The default, the largest value and the meaning of each.
_NUMBERS = {
    "port": (20049, 65535, "the server's RDMA port"),
    "timeout": (60, 86400, "seconds that the server may be silent or away"),
    "requests": (8, 128, "the most calls in flight"),
    "mr-depth": (256, 256, "the most pages in an MR"),
}


def _usage() -> list[str]:
    lines: list[str] = []
    for name, (operands, _) in _COMMANDS.items():
        options = "" if name == "roundtrip" else "[OPTION...] "
        lines.append(f"{'' if lines else 'usage:':6} frwr {name} {options}{operands}")
    return lines


class UsageError(Exception):
    @property
    def usage(self) -> list[str]:
        return _usage()


class HelpWanted(Exception):
    """Its message is the help."""

    def __str__(self) -> str:
        lines = [*_usage(), "", "Copies files to and from an NFS/RDMA server. Needs root.", ""]
        lines += [f"  {name:16}{meaning}" for name, (_, meaning) in _COMMANDS.items()]
        lines.append("")
        for name, (default, _, meaning) in _NUMBERS.items():
            lines.append(f"  --{name + ' N':14}{meaning} (default: {default})")
        return "\n".join([*lines, "  --statistics    print counters at the end"])


class Remote:
    """SERVER:/PATH, with brackets around an IPv6 address."""

    def __init__(self, text: str) -> None:
        server, separator, path = text.partition(":/")
        self.text, self.server, self.path = text, server.strip("[]"), f"/{path}"
        if not separator or not self.server:
            raise ValueError(f"{text} is not of the form SERVER:/PATH")
        self.directory, self.name = os.path.split(self.path)

    @property
    def may_be_file(self) -> bool:
        return self.name not in ("", ".", "..")


class Options:
    """A command's options, and those of the operands that it takes."""

    local: str
    remote: Remote
    address: str

    def __init__(self, argv: list[str]) -> None:
        try:
            self._parse(argv)
        except ValueError as error:
            raise UsageError(error) from None

    def _parse(self, argv: list[str]) -> None:
        given, words = _split(argv)
        if "help" in given:
            raise HelpWanted
        self.command = words.pop(0) if words else ""
        self.statistics = "statistics" in given
        self.port, self.timeout = _number(given, "port"), _number(given, "timeout")
        self.requests, self.mr_depth = _number(given, "requests"), _number(given, "mr-depth")
        match self.command, words:
            case ("put", [local, remote]) | ("get", [remote, local]):
                self.local, self.remote = local, Remote(remote)
            case "ls", [remote]:
                self.remote = Remote(remote)
            case "roundtrip", [address] if not given:
                self.address = address
            case command, _ if command in _COMMANDS:
                raise ValueError(f"wrong arguments for {command}")
            case _:
                raise ValueError(f"the command must be one of {', '.join(_COMMANDS)}")


def _split(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """The options by their full names, and the other words. The rules are getopt_long()'s."""
    given: dict[str, str] = {}
    words: list[str] = []
    names = ("help", "statistics", *_NUMBERS)
    rest = iter(argv)
    for word in rest:
        if word == "--":
            words += rest
        elif word == "-" or not word.startswith("-"):
            words.append(word)
        else:
            flag, has_value, value = ("--help" if word == "-h" else word).partition("=")
            match [name for name in names if f"--{name}".startswith(flag)]:
                case [name] if name in _NUMBERS:
                    given[name] = value if has_value else next(rest, "")
                case [name] if not has_value:
                    given[name] = ""
                case _:
                    raise ValueError(f"{word} is not an option")
    return given, words


def _number(given: dict[str, str], name: str) -> int:
    default, most, _ = _NUMBERS[name]
    text = given.get(name, str(default))
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise ValueError(f"--{name}: {text} is not a number from 1 to {most}")
    return int(text)
