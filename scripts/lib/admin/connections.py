# SPDX-License-Identifier: GPL-2.0
"""Each QP that the library provisions: what the library knows of it, and what `rdma` does."""

import errno
import json
import subprocess
import sys
import time
from typing import Any

from . import AdminError, procfs
from .kernel import module_name
from .rebind import CONSUMERS

_NUMBERS = ("mrs_held", "mrs_in_use", "mrs_peak", "mrs_ceiling", "errors")
_TITLES = "CONSUMER DEVICE QP STATE PEER HELD USED PEAK CEILING ERRORS LAST-ERROR".split()

Connection = dict[str, Any]
Resources = dict[tuple[int, int], dict[str, Any]]


def _resources(kind: str) -> Resources:
    """By the index of the device and the number of the QP."""
    argv = ["rdma", "--json", "resource", "show", kind]
    try:
        # rdma leaves most control characters of a name as they are.
        output = subprocess.check_output(argv, errors="replace")
        found = json.loads(output.strip() or "[]", strict=False)
    except FileNotFoundError:
        raise AdminError("this needs the `rdma` command; install iproute2") from None
    except (subprocess.CalledProcessError, json.JSONDecodeError):
        # It asks each adapter's firmware, and a dead adapter is when this list matters most.
        print(f"rdma-rw: going on without `{' '.join(argv)}`, which failed", file=sys.stderr)
        return {}
    return {(each["ifindex"], each["lqpn"]): each for each in found if "lqpn" in each}


def _address(text: str | None) -> str | None:
    """rdma puts no brackets around an IPv6 address."""
    host, _, port = (text or "").rpartition(":")
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else text


def _last_error(record: dict[str, str]) -> dict[str, Any] | None:
    if "error" not in record:
        return None
    number = -int(record["error"])
    # Python knows this number by its other name, ENOTSUP, which the kernel does not use.
    names = {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP"}
    return {
        "error": names.get(number, f"error {number}"),
        "during": record["during"],
        "time": time.time() - int(record["age_ms"]) / 1000,
    }


def listed() -> list[Connection]:
    """Those that have failed come last, where a long list leaves them in sight."""
    records = procfs.records("connections")
    errors = list(map(_last_error, records))
    qps, ids = (_resources(kind) if records else {} for kind in ("qp", "cm_id"))
    consumers = {module_name(name): name for name in CONSUMERS}
    connections = []
    for record, error in zip(records, errors, strict=True):
        key = int(record["index"]), int(record["qp"])
        # Another QP may have the number of one that has ended.
        is_open = record["ended"] == "0"
        peer = record.get("peer") or _address(ids.get(key, {}).get("dst-addr") if is_open else None)
        connections.append(
            {
                "consumer": consumers.get(record["consumer"], record["consumer"]),
                "device": record["device"],
                "qp": key[1],
                "state": qps.get(key, {}).get("state") if is_open else "ended",
                "peer": peer,
                **{name: int(record[name]) for name in _NUMBERS},
                "last_error": error,
            }
        )
    return sorted(connections, key=_order)


def _order(connection: Connection) -> tuple[float, str, str, int]:
    failed_at = connection["last_error"]["time"] if connection["last_error"] else 0
    return failed_at, connection["consumer"], connection["device"], connection["qp"]


def _cells(connection: Connection) -> list[str]:
    *values, last = connection.values()
    if last:
        when = time.strftime("%F %T", time.localtime(last["time"]))
        last = f"{last['error']} in {last['during']}, {when}"
    cells = ("-" if value is None else str(value) for value in (*values, last))
    return [cell if cell.isprintable() else ascii(cell) for cell in cells]


def show(as_json: bool) -> None:
    connections = listed()
    if as_json:
        print(json.dumps(connections))
        return
    rows = [_TITLES, *map(_cells, connections)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
