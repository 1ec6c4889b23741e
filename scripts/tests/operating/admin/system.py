# SPDX-License-Identifier: GPL-2.0
"""A system with two kernels in the sandbox, and what its modprobe makes of them."""

import functools
import json
import os
import re
import shutil
from pathlib import Path

from lib.admin.rebind import rebind
from support.tap import check, expect, run, succeeds

from .sandbox import OTHER_RELEASE

TOOL = "scripts/rdma-rw"
NAMES = ("nvmet-rdma", "nvme-rdma")
RUNNING, OTHER = (Path("/lib/modules", name) for name in (os.uname().release, OTHER_RELEASE))
CHOSEN = Path("/var/lib/rdma-rw-rs/bound")
LIBRARY = "updates/dkms/rdma_rw_rs.ko"
_STOCK = Path(os.environ["STOCK_TREE"])


def write(path, contents):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def program(path, script):
    """A bare name comes before the system's program of that name."""
    path = write(Path("/usr/local/sbin", path), f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@functools.cache
def _stock_paths():
    """Of the two consumers, and all that they need."""
    lines = [line.split() for line in (_STOCK / "modules.dep").read_text().splitlines()]
    paths = {path.rstrip(":") for line in lines if Path(line[0]).stem in NAMES for path in line}
    return {Path(path).stem: path for path in paths}


@functools.cache
def library():
    succeeds("strip", "-g", "-o", "/tmp/library.ko", _STOCK / "updates/rdma_rw_rs.ko")
    return Path("/tmp/library.ko").read_bytes()


def original(name, tree=RUNNING):
    return tree / _stock_paths()[name]


def stock(name):
    return original(name, _STOCK).read_bytes()


def copy(name, tree=RUNNING):
    return tree / f"updates/rdma-rw-rs/{name}.ko"


def depmod():
    for tree in (RUNNING, OTHER):
        succeeds("/usr/sbin/depmod", tree.name)


def reset():
    for top in ("/boot", "/etc", "/run", "/sys", "/usr/local", "/var/lib", RUNNING, OTHER):
        for path in Path(top).glob("*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for tree in (RUNNING, OTHER):
        for path in _stock_paths().values():
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).symlink_to(_STOCK / path)
        write(tree / "modules.order", "".join(f"{path}\n" for path in _stock_paths().values()))
        write(tree / "modules.builtin", "")
        write(tree / "modules.builtin.modinfo", "")
        write(tree / LIBRARY, library())
    program("modprobe", 'exec /usr/sbin/modprobe --dry-run "$@"')
    program("openssl", f'exec {os.environ["OPENSSL"]} "$@"')
    depmod()


def scenario(title, test, *arguments):
    check(title, lambda: (reset(), test(*arguments)))


def files():
    """All that the commands may change."""
    paths = (path for top in ("/lib/modules", "/var/lib") for path in Path(top).rglob("*"))
    return {str(p): not p.is_symlink() and p.is_file() and p.read_bytes() for p in paths}


def expect_files(before):
    now = files()
    expect([path for path in now | before if now.get(path) != before.get(path)], [])


def next_load(name, tree=RUNNING):
    """The file that modprobe takes, which must be fit to load."""
    listing = succeeds("/usr/sbin/modprobe", "-S", tree.name, "--show-depends", name)
    paths = [Path(path) for path in re.findall(r"insmod (\S+)", listing)]
    assert all(path.stat().st_size for path in paths), listing
    if paths[-1] == copy(name, tree):
        assert tree / LIBRARY in paths, listing
        assert paths[-1].read_bytes().startswith(rebind(stock(name)))
    return paths[-1]


def bound(tree=RUNNING):
    return {name for name in NAMES if next_load(name, tree) == copy(name, tree)}


def expect_bound(*names):
    expect((bound(RUNNING), bound(OTHER)), ({*names}, {*names}))


def status(name):
    code, output = run(TOOL, "status", "--json", name)
    state = json.loads(output)[name]
    expect(code, int(state["next_load"] == "broken"))
    return state


def says(text, *argv):
    output = succeeds(TOOL, *argv)
    assert str(text) in output, output


def fails(text, *argv):
    code, output = run(TOOL, *argv)
    assert code == 1 and str(text) in output and "Traceback" not in output, output


def refuses(text, *argv):
    before = files()
    fails(text, *argv)
    expect_files(before)
