# SPDX-License-Identifier: GPL-2.0
"""The report of rdma-rw check for people, printed as its parts become known."""

from typing import Any

Record = dict[str, Any]


def _size(size: int) -> str:
    return f"{size // 1024:,} KiB" if size >= 1024 else f"{size} bytes"


def _microseconds(nanoseconds: int | None) -> str:
    return f"{nanoseconds / 1000:,.2f}" if nanoseconds else "-"


class Text:
    def __init__(self, is_silent: bool) -> None:
        self._is_silent = is_silent
        self._gap = ""

    def _say(self, line: str) -> None:
        if not self._is_silent:
            print(line.rstrip(), flush=True)

    def port(self, port: Record, address: object) -> None:
        at = f", at {address}" if address else ""
        self._say(f"{self._gap}{port['device']} port {port['port']}{at}")
        self._gap = "\n"
        if "limits" not in port:
            return
        driver = [port["driver"] or "unknown", port["transport"], port["pci_id"]]
        limits = [f"{name} {value}" for name, value in port["limits"].items()]
        self._say(f"  driver    {', '.join(filter(None, driver))}")
        self._say(f"  firmware  {port['firmware'] or 'none'}")
        self._say(f"  limits    {', '.join(limits[:3])},\n            {', '.join(limits[3:])}")
        self._say(f"  mapping   {port['mapping']}; MRs for {port['mrs_for']}")

    def check(self, check: Record) -> None:
        word, detail = "ok", _size(check["bytes"]) if check.get("bytes") else ""
        if check["result"] == "failed":
            word, detail = "FAILED", check["reason"]
        elif check["result"] != "passed":
            word, detail = "-", "the device does not offer it"
        elif check["mrs"]:
            detail += f", {check['mrs']} MR{'s at once' if check['mrs'] > 1 else ''}"
        self._say(f"  {word:8}{check['name']:26}{detail}")

    def _row(self, title: str, *cells: str) -> None:
        self._say(f"  {title:26}" + "".join(f" {cell:>9}" for cell in cells))

    def _timing(self, rows: list[Record]) -> None:
        self._row("median, in microseconds", "time", "ib_core", "CPU", "ib_core", "rounds")
        for row in rows:
            ours, theirs = row["library"], row["ib_core"]
            costs = ours["time_ns"], theirs["time_ns"], ours["cpu_ns"], theirs["cpu_ns"]
            title = f"{_size(row['bytes'])} {row['list']} {row['direction']}"
            self._row(title, *map(_microseconds, costs), str(row["rounds"]))

    def conclusion(self, port: Record) -> None:
        if port["timing"]:
            self._timing(port["timing"])
        if strangers := port["strangers_rejected"]:
            self._say(f"  connection requests of others that were rejected: {strangers}")
        reason = f": {port['reason']}" if "reason" in port else ""
        self._say(f"{port['device']} port {port['port']} {port['result']}{reason}")
