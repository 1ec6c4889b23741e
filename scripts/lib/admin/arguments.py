# SPDX-License-Identifier: GPL-2.0
"""The command line of rdma-rw. Its manual page and completion are generated from parser()."""

import argparse
import sys

from ..version import version
from . import names, procfs
from .rebind import CONSUMERS

_JSON_HELP = "print JSON"
_CONSUMER_HELP = (
    f"one of {', '.join(CONSUMERS)}, in any letter case, or one of the other names"
    f" {', '.join(names.ALIASES)} (default: all)"
)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    if not 0 < int(text) <= sys.maxsize:
        raise ValueError(text)
    return int(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="rdma-rw",
        description="Binds the kernel's RDMA consumers to rdma_rw_rs.ko, a replacement for"
        " ib_core's RDMA READ/WRITE API and MR pool, and shows what it carries.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"rdma-rw {version()}")
    top.add_argument("--json", action="store_true", help=_JSON_HELP)
    commands = top.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def add(name: str, summary: str, details: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        command = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        # A default here would overwrite a --json that came before the command.
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help=_JSON_HELP
        )
        return command

    def take_consumers(command: argparse.ArgumentParser) -> None:
        command.add_argument("consumers", nargs="*", metavar="CONSUMER", help=_CONSUMER_HELP)

    command = add(
        "check",
        "prove the library on this machine's own RDMA ports",
        "It connects each port to itself, moves verified data in every shape that the consumers"
        " use, and times the library beside ib_core. It needs no peer and no bound consumer, and"
        " is safe on a busy server. The JSON has no address or host name. Exits with 0 only if"
        " all was right. Needs root.",
    )
    command.add_argument(
        "addresses",
        nargs="*",
        metavar="ADDRESS",
        help="an IP address of this machine, on the port to check (default: one for each port)",
    )

    command = add(
        "bind",
        "have consumers use the library from their next load on",
        "It installs a bound copy of each where modprobe prefers it, for every kernel that has"
        " the library, and stores the choice. It unloads nothing. Needs root.",
    )
    take_consumers(command)

    command = add(
        "unbind",
        "have consumers use ib_core from their next load on",
        "It removes their bound copies, and stores the choice. It unloads nothing. Needs root.",
    )
    take_consumers(command)

    command = add(
        "refresh",
        "bind again after a kernel or the library has changed",
        "It brings every installed kernel in line with the stored choice. The package does this"
        " by itself. Needs root.",
    )
    command.add_argument("--none", action="store_true", help="unbind all, but keep the choice")

    command = add(
        "status",
        "show which consumers are bound, and the parameters in force",
        "For each consumer it shows what it runs on now, and what its next load takes. It exits"
        " with 1, and names the cause, if a bound consumer could not load.",
    )
    take_consumers(command)

    add(
        "connections",
        "list each QP that the library provisions",
        "Each has its consumer, device, number, state and peer, the MRs of its pools, and its last"
        " error. Those that failed come last, and the latest 32 stay listed after they have ended.",
    )

    command = add("stat", "show the counters' totals, or their rates", procfs.LIFETIME)
    command.add_argument(
        "interval",
        type=seconds,
        nargs="?",
        metavar="INTERVAL",
        help="show rates, a line every INTERVAL seconds",
    )
    command.add_argument(
        "count", type=count, nargs="?", metavar="COUNT", help="stop after COUNT lines"
    )
    command.add_argument("--device", help="show this RDMA device, and not the sum of all")
    command.add_argument(
        "--prometheus",
        action="store_true",
        help="print each device's totals in the text format of Prometheus, for node_exporter",
    )
    return top


def parse(argv: list[str]) -> argparse.Namespace:
    # A script that was saved with CRLF leaves a CR on the last word of a line.
    words = [word.strip() for word in argv]
    # argparse takes no option between two positional arguments, so --json moves to the front.
    top = parser()
    options = top.parse_args(sorted(words, key=lambda word: word != "--json"))
    if getattr(options, "prometheus", False) and (options.json or options.interval):
        top.error("--prometheus goes with neither --json nor an INTERVAL")
    return options
