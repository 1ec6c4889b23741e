# SPDX-License-Identifier: GPL-2.0
"""The ways in which people write a server and a path."""

from pathlib import Path

from lib.frwr.arguments import Options
from support.tap import check, expect

from .harness import EXPORT, SIW, fails, frwr, run

SIW6 = "2001:db8::2"
READ_AS = {
    "host:/a/b": ("host", 20049, "/a/b"),
    "nfs:/a": ("nfs", 20049, "/a"),
    "host:7:/a:/b%20": ("host", 7, "/a:/b%20"),
    "2001:db8::1:/a": ("2001:db8::1", 20049, "/a"),
    "[2001:db8::1]:7:/a": ("2001:db8::1", 7, "/a"),
    "[fe80::1%lo]:/a": ("fe80::1%lo", 20049, "/a"),
    "NFS://Host": ("Host", 20049, "/"),
    "nfs://host:/a": ("host", 20049, "/a"),
    "nfs://host:7//a%20b/%FF/": ("host", 7, "/a b/\udcff/"),
    "nfs://[fe80::1%25lo]/a": ("fe80::1%lo", 20049, "/a"),
}
REFUSED = {
    "host/a": "not of the form SERVER:/PATH or nfs://SERVER/PATH",
    "host:a": "not of the form",
    "nfs4://host/a": "no nfs4:// URL",
    "nfs:///a": "name or address is missing",
    "root@host:/a": "no user name",
    "host:nfs:/a": "the port nfs is not a number",
    "nfs://host:65536/a": "the port 65536 is not a number",
    "nfs://host/a?version=3": "no query",
    "nfs://host/a%00": "cannot contain %00",
    "192.0.2.300:/a": "192.0.2.300 is not an IPv4 address",
    "2001:db8::1:20049:/a": "a port goes after brackets",
    "[2001:db8::1:/a": "brackets go around the address alone",
    "[fe80::1]:/a": "name its interface: [fe80::1%INTERFACE]",
    "[fe80::1%absent]:/a": "no interface absent",
    "[2001:db8::1%lo]:/a": "not link-local",
}


def are_read():
    for text, meaning in READ_AS.items():
        options = Options(["ls", text])
        expect((text, options.remote.server, options.port, options.remote.path), (text, *meaning))


def refuses(cause, *argv):
    status, _, err = run(argv)
    assert status == 2 and cause in err, (status, err)


def copies_by_url():
    Path("/tmp/by url").write_text("by url\n")
    frwr("put", "/tmp/by url", f"nfs://{SIW}{EXPORT}")
    assert "by url" in frwr("ls", f"{SIW}:20049:{EXPORT}").splitlines()
    frwr("get", f"nfs://[{SIW6}]:20049{EXPORT}/by%20url", "/tmp/back")
    expect(Path("/tmp/back").read_text(), "by url\n")
    (EXPORT / "by url").unlink()
    fails("port 2: connection refused", "ls", f"nfs://{SIW}:2{EXPORT}")


def checks():
    check("the forms of a remote path", are_read)
    check("put, ls and get by URL, and with a port", copies_by_url)
    for text, cause in REFUSED.items():
        check(f"says what is wrong with {text}", refuses, cause, "ls", text)
    check("two ports", refuses, "but --port names 8", "ls", "nfs://host:7/a", "--port", 8)
    check("roundtrip with a port", refuses, f"write {SIW}", "roundtrip", f"{SIW}:20049")
    check("roundtrip without a zone", refuses, "name its interface", "roundtrip", "fe80::1")
