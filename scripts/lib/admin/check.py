# SPDX-License-Identifier: GPL-2.0
"""rdma-rw check: has rdma_rw_check.ko connect each RDMA port to itself, and reports on that."""

import errno
import json
import os
import platform
import re
from collections.abc import Iterator
from typing import Any

from ..version import version
from . import AdminError, check_device, check_ports, check_text
from .check_device import Device, Reply
from .check_ports import Port

Record = dict[str, Any]

_LIMITS = ("max_send_sge", "max_sge_rd", "max_sgl_rd", "max_qp_wr", "max_mr", "max_mr_pages")
_NO_ADDRESS = (
    "no IP address leads to this port. Give its interface one, or name the addresses of the ports"
    " to check. Where two RDMA devices share an interface, only the first is reached"
)
_NO_FAST_REGISTRATION = (
    "the device lacks fast registration (IB_DEVICE_MEM_MGT_EXTENSIONS), so the check could"
    " reach its memory only with a key to all of memory, which it never makes"
)


def _registration(facts: dict[str, str]) -> str:
    if facts["force_mr"] == "1":
        return "every transfer (force_mr)"
    if facts["iwarp"] == "1":
        return "every READ"
    if facts["max_sgl_rd"] != "0":
        return f"READs of more than {facts['max_sgl_rd']} ranges"
    return "no transfer"


def _described(port: Port) -> Record:
    facts, vendor = port.facts, port.attribute("device/vendor")
    link = port.attribute(f"ports/{port.number}/link_layer")
    record: Record = {
        "device": port.device,
        "port": port.number,
        "driver": facts.get("driver"),
        "firmware": port.attribute("fw_ver"),
        "pci_id": vendor and f"{vendor}:{port.attribute('device/device')}".replace("0x", ""),
    }
    if facts:
        other = "RoCE" if link == "Ethernet" else link
        record |= {
            "transport": "iWARP" if facts["iwarp"] == "1" else other,
            "limits": {name: int(facts[name]) for name in _LIMITS},
            "t10_pi": facts["t10_pi"] == "1",
            "mapping": facts["mapping"],
            "mrs_for": _registration(facts),
        }
    return record


def _obstacle(port: Port) -> tuple[str, str] | None:
    """The result and its reason, for a port that cannot be checked."""
    if not port.address:
        if port.is_active:
            return "not checked", _NO_ADDRESS
        return "unused", "the port is down, and no IP address leads to it"
    if not port.is_active:
        return "not checked", "the port is down"
    if port.facts["max_mr_pages"] == "0":
        return "not checked", _NO_FAST_REGISTRATION
    return None


def _check(reply: Reply) -> Record:
    fields = dict(reply)
    record: Record = {"name": fields["name"], "result": fields["result"]}
    record |= {name: int(fields[name]) for name in ("bytes", "mrs") if name in fields}
    if fields["result"] == "failed":
        cause = fields.get("wrong") or f"{fields['step']}: {os.strerror(int(fields['errno']))}"
        record["reason"] = f"{fields['way']}: {cause}" if "way" in fields else cause
    return record


def _costs(reply: Reply) -> Iterator[Record]:
    for value in (value for name, value in reply if name == "cost"):
        form, direction, *numbers = value.split()
        size, rounds, our_time, our_cpu, their_time, their_cpu = map(int, numbers)
        yield {
            "list": form,
            "direction": direction,
            "bytes": size,
            "rounds": rounds,
            "library": {"time_ns": our_time, "cpu_ns": our_cpu or None},
            "ib_core": {"time_ns": their_time, "cpu_ns": their_cpu or None},
        }


def _ends_the_run(reply: Reply) -> bool:
    """Whether every later check would fail too, and perhaps wait as long to do so."""
    fields = dict(reply)
    is_silent = fields.get("errno") == str(errno.ETIMEDOUT)
    return fields["result"] == "failed" and (fields["name"] == "connection" or is_silent)


def _run(module: Device, address: str, record: Record, text: check_text.Text) -> None:
    def add(reply: Reply) -> Record:
        record["strangers_rejected"] += int(dict(reply).get("strangers", 0))
        return _check(reply)

    for reply in module.checks(address):
        record["checks"].append(add(reply))
        text.check(record["checks"][-1])
        if _ends_the_run(reply):
            break
    if any(check["result"] == "failed" for check in record["checks"]):
        return
    for reply in module.timings(address):
        record["timing"] += _costs(reply)
        if (check := add(reply))["result"] == "failed":
            record["checks"].append(check)
            text.check(check)
            return


def _check_port(module: Device, port: Port, text: check_text.Text) -> Record:
    record = _described(port) | {"checks": [], "timing": [], "strangers_rejected": 0}
    text.port(record, port.address)
    if obstacle := _obstacle(port):
        record["result"], record["reason"] = obstacle
    elif port.address:
        try:
            _run(module, check_ports.for_kernel(port.address), record, text)
        except OSError as error:
            # The device or its address has gone.
            record["reason"] = f"the run ended early: {error.strerror}"
        failed = [check["name"] for check in record["checks"] if check["result"] == "failed"]
        if failed:
            record["reason"] = ", ".join(failed)
        record["result"] = "failed" if "reason" in record else "passed"
    text.conclusion(record)
    return record


def _anonymous(record: Record) -> Record:
    """udev can name a device after its GUID or MAC address, and an operator after the host."""
    name, host = record["device"].lower(), platform.node().partition(".")[0].lower()
    tells = re.search(r"[0-9a-f]{12}|\d+\.\d+", name) or (host and host in name)
    return record | {"device": None} if tells else record


def run(addresses: list[str], as_json: bool) -> int:
    """Returns the exit status."""
    wanted = [check_ports.parse_address(address) for address in addresses]
    if os.geteuid() != 0:
        raise AdminError("only root may check")
    text = check_text.Text(is_silent=as_json)
    with check_device.opened() as module:
        ports = check_ports.named(module, wanted) if wanted else check_ports.every(module)
        records = [_check_port(module, port, text) for port in ports]
    results = [record["result"] for record in records if record["result"] != "unused"]
    passed = set(results) == {"passed"}
    if as_json:
        report = {
            "passed": passed,
            "version": version(),
            "kernel": platform.release(),
            "machine": platform.machine(),
            "page_size": os.sysconf("SC_PAGE_SIZE"),
            "ports": list(map(_anonymous, records)),
        }
        print(json.dumps(report, indent=2))
    if not results:
        raise AdminError(
            "no RDMA port is up and has an IP address"
            if records
            else "this machine has no RDMA device; is its driver loaded?"
        )
    return 0 if passed else 1
