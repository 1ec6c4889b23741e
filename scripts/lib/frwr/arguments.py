# SPDX-License-Identifier: GPL-2.0
"""The command line. argparse and getopt both load re, which costs more than a small copy."""

from ..version import version
from .address import Remote, local_host

COMMANDS = {
    "put": ("LOCAL SERVER:/EXPORT[/NAME]", "copy a file, or - for standard input, to the server"),
    "get": ("SERVER:/EXPORT/NAME LOCAL", "copy to a file, a directory, or - for standard output"),
    "ls": ("SERVER:/EXPORT", "list a directory"),
    "roundtrip": ("ADDRESS", "check registration on a local device, without a server"),
}
WITH_OPTIONS = ("put", "get", "ls")
STATISTICS_HELP = "print counters at the end"
# The default, the largest value and the meaning of each.
NUMBERS = {
    "port": (20049, 65535, "the server's RDMA port"),
    "timeout": (60, 86400, "seconds that the server may be silent or away"),
    "requests": (8, 128, "the most calls in flight"),
    "mr-depth": (256, 256, "the most pages in an MR"),
}


def _usage() -> list[str]:
    lines: list[str] = []
    for name, (operands, _) in COMMANDS.items():
        options = "[OPTION...] " if name in WITH_OPTIONS else ""
        lines.append(f"{'' if lines else 'usage:':6} frwr {name} {options}{operands}")
    return lines


class UsageError(Exception):
    @property
    def usage(self) -> list[str]:
        return _usage()


def help_text() -> str:
    lines = [*_usage(), "", "Copies files to and from an NFS/RDMA server. Needs root.", ""]
    lines += [f"  {name:16}{meaning}" for name, (_, meaning) in COMMANDS.items()]
    lines += ["", "SERVER:/PATH may also be SERVER:PORT:/PATH, or nfs://SERVER[:PORT]/PATH."]
    lines += ["Put an IPv6 address in brackets, a link-local one as in [fe80::1%eth0]."]
    lines += ["", "Options:"]
    for name, (default, _, meaning) in NUMBERS.items():
        lines.append(f"  --{name + ' N':14}{meaning} (default: {default})")
    lines += [f"  --statistics    {STATISTICS_HELP}", "  --version       print the version"]
    return "\n".join(lines)


class TextWanted(Exception):
    """Its message is the help or the version, which is all that the command is to print."""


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
            raise TextWanted(help_text())
        if "version" in given:
            raise TextWanted(f"frwr {version()}")
        self.command = words.pop(0) if words else ""
        self.statistics = "statistics" in given
        self.port, self.timeout = _number(given, "port"), _number(given, "timeout")
        self.requests, self.mr_depth = _number(given, "requests"), _number(given, "mr-depth")
        match self.command, words:
            case ("put", [local, remote]) | ("get", [remote, local]):
                self.local = local
                self._take_remote(remote, "port" in given)
            case "ls", [remote]:
                self._take_remote(remote, "port" in given)
            case "roundtrip", [address] if not given:
                self.address = local_host(address)
            case command, _ if command in COMMANDS:
                raise ValueError(f"wrong arguments for {command}")
            case _:
                raise ValueError(f"the command must be one of {', '.join(COMMANDS)}")

    def _take_remote(self, text: str, has_port_option: bool) -> None:
        self.remote = Remote(text)
        if has_port_option and self.remote.port not in (None, self.port):
            raise ValueError(f"{text} names port {self.remote.port}, but --port names {self.port}")
        self.port = self.remote.port or self.port


def _split(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """The options by their full names, and the other words. The rules are getopt_long()'s."""
    given: dict[str, str] = {}
    words: list[str] = []
    names = ("help", "version", "statistics", *NUMBERS)
    rest = iter(argv)
    for word in rest:
        if word == "--":
            words += rest
        elif word == "-" or not word.startswith("-"):
            words.append(word)
        else:
            flag, has_value, value = ("--help" if word == "-h" else word).partition("=")
            match [name for name in names if f"--{name}".startswith(flag)]:
                case [name] if name in NUMBERS:
                    given[name] = value if has_value else next(rest, "")
                case [name] if not has_value:
                    given[name] = ""
                case _:
                    raise ValueError(f"{word} is not an option")
    return given, words


def _number(given: dict[str, str], name: str) -> int:
    default, most, _ = NUMBERS[name]
    text = given.get(name, str(default))
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise ValueError(f"--{name}: {text} is not a number from 1 to {most}")
    return int(text)
