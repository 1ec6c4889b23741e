# SPDX-License-Identifier: GPL-2.0
"""Servers and remote paths as people write them. A ValueError says what is wrong with one."""

import os
import socket

_SCHEME = "nfs://"
_FORMS = "SERVER:/PATH or nfs://SERVER/PATH"


def _check_ipv6(text: str) -> None:
    address, has_zone, zone = text.partition("%")
    try:
        packed = socket.inet_pton(socket.AF_INET6, address)
    except (OSError, ValueError):
        raise ValueError(f"{address} is not an IPv6 address; a port goes after brackets") from None
    is_link_local = packed[0] == 0xFE and packed[1] & 0xC0 == 0x80
    if is_link_local and not zone:
        raise ValueError(f"{address} is link-local, so name its interface: [{address}%INTERFACE]")
    if not has_zone:
        return
    if not is_link_local:
        raise ValueError(f"{address} is not link-local, so it takes no %{zone}")
    if not any(zone in (str(index), name) for index, name in socket.if_nameindex()):
        raise ValueError(f"this machine has no interface {zone}")


def _check_host(host: str) -> None:
    if not host:
        raise ValueError("the server's name or address is missing")
    if "@" in host:
        raise ValueError("NFS takes no user name; frwr acts as the user who runs it")
    if ":" in host:
        _check_ipv6(host)
    elif host.replace(".", "").isdecimal():
        try:
            socket.inet_aton(host)
        except (OSError, ValueError):
            raise ValueError(f"{host} is not an IPv4 address") from None


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise ValueError(f"the port {text} is not a number from 1 to 65535")
    return int(text)


def _host_and_port(text: str) -> tuple[str, int | None]:
    """Of HOST, HOST:PORT, IPV6, [IPV6] or [IPV6]:PORT."""
    host, port = text.strip(), ""
    if host.startswith("["):
        host, closed, rest = host[1:].partition("]")
        if not closed or rest[:1] not in ("", ":"):
            raise ValueError("brackets go around the address alone, as in [2001:db8::1]:20049")
        port = rest[1:]
    elif host.count(":") == 1:
        host, _, port = host.partition(":")
    _check_host(host)
    return host, _port(port) if port else None


def local_host(text: str) -> str:
    host, port = _host_and_port(text)
    if port:
        raise ValueError(f"roundtrip takes no port; write {host}")
    return host


def _split_url(url: str) -> tuple[str, str]:
    # Only here, since it loads re.
    from urllib.parse import unquote_to_bytes

    if "?" in url or "#" in url:
        raise ValueError("frwr takes no query or fragment; in a name, write ? as %3F and # as %23")
    server, _, path = url[len(_SCHEME) :].partition("/")
    path = os.fsdecode(unquote_to_bytes(os.fsencode(path)))
    if "\0" in path:
        raise ValueError("a path cannot contain %00")
    # RFC 6874 writes the % before a zone as %25. Some put a second slash before the path.
    return server.replace("%25", "%", 1), path.lstrip("/")


def _split_plain(text: str) -> tuple[str, str]:
    server, separator, path = text.partition(":/")
    if not separator:
        raise ValueError(f"not of the form {_FORMS}")
    if path.startswith("/") and server.lower() in ("nfs3", "nfs4", "nfs+rdma", "rdma", "smb"):
        raise ValueError(f"frwr knows no {server}:// URL; write {_FORMS}")
    return server, path


class Remote:
    """SERVER[:PORT]:/PATH or nfs://SERVER[:PORT]/PATH."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            is_url = text[: len(_SCHEME)].lower() == _SCHEME
            server, path = _split_url(text) if is_url else _split_plain(text)
            self.server, self.port = _host_and_port(server)
        except ValueError as error:
            raise ValueError(f"{text}: {error}") from None
        self.path = f"/{path}"
        self.directory, self.name = os.path.split(self.path)

    @property
    def may_be_file(self) -> bool:
        return self.name not in ("", ".", "..")
