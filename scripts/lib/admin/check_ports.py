# SPDX-License-Identifier: GPL-2.0
"""The RDMA ports to check, and the address by which each connects to itself."""

import errno
import ipaddress
import json
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from . import AdminError
from .check_device import Device

_DEVICES = Path("/sys/class/infiniband")

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass
class Port:
    device: str
    number: int
    address: Address | None = None
    # What the module says of it, if it has an address.
    facts: dict[str, str] = field(default_factory=dict)

    def attribute(self, path: str) -> str | None:
        """One of the device's files in sysfs. Which there are depends on the driver."""
        try:
            return (_DEVICES / self.device / path).read_text().strip() or None
        except OSError:
            return None

    @property
    def is_active(self) -> bool:
        return (self.attribute(f"ports/{self.number}/state") or "").endswith(" ACTIVE")


def parse_address(text: str) -> Address:
    """Also as `ip address` shows it, with a prefix length, or in brackets."""
    try:
        address = ipaddress.ip_address(text.partition("/")[0].removeprefix("[").removesuffix("]"))
    except ValueError:
        raise AdminError(
            f"{text!r} is not an IP address; name one that this machine has on an RDMA port,"
            " without a port number"
        ) from None
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address.is_link_local and not address.scope_id and not address.ipv4_mapped:
        raise AdminError(f"{address} is link-local; add its interface, as in {address}%eth0")
    return address.ipv4_mapped or address


def for_kernel(address: Address) -> str:
    if isinstance(address, ipaddress.IPv4Address):
        return f"{address}:0"
    host, _, zone = str(address).partition("%")
    try:
        index = int(zone or 0) if not zone or zone.isdecimal() else socket.if_nametoindex(zone)
    except OSError:
        raise AdminError(f"{address}: this machine has no interface {zone}") from None
    return f"[{host}%{index}]:0"


def _own_addresses() -> list[Address]:
    """IPv4 first. A link-local address is no sign that anyone has set a port up."""
    links = json.loads(subprocess.check_output(["ip", "-json", "address", "show"]))
    entries = [entry for link in links for entry in link.get("addr_info", [])]
    found = [ipaddress.ip_address(e["local"]) for e in entries if not e.get("tentative")]
    usable = [address for address in found if address.version == 4 or not address.is_link_local]
    return sorted(usable, key=lambda address: address.version)


def _port_at(module: Device, address: Address) -> Port:
    facts = module.describe(for_kernel(address))
    return Port(facts["device"], int(facts["port"]), address, facts)


def named(module: Device, addresses: list[Address]) -> list[Port]:
    ports = []
    for address in dict.fromkeys(addresses):
        try:
            ports.append(_port_at(module, address))
        except OSError as error:
            cause = {
                errno.EADDRNOTAVAIL: "is not an address of this machine",
                errno.ENODEV: "is not on an RDMA port; `rdma link` lists those",
            }.get(error.errno or 0, f"cannot be used: {error.strerror}")
            raise AdminError(f"{address} {cause}") from None
    return ports


def every(module: Device) -> list[Port]:
    """rdma_cm says which port an address leads to, also through a VLAN, a bond or IPoIB."""
    places = [(path.parts[-3], int(path.name)) for path in _DEVICES.glob("*/ports/*")]
    ports = {place: Port(*place) for place in sorted(places)}
    for address in reversed(_own_addresses()):
        try:
            port = _port_at(module, address)
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.EADDRNOTAVAIL):
                raise
        else:
            ports[port.device, port.number] = port
    return list(ports.values())
