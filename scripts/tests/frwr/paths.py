# SPDX-License-Identifier: GPL-2.0
"""The same sources and targets for cp, put and get: the same outcome, or a clean refusal."""

import contextlib
import os
import shutil
import stat
import struct
import subprocess
import threading
from pathlib import Path

from support.tap import check, expect

from .harness import EXPORT, SIW, fails, frwr, run

TREE = EXPORT / "tree"
ACL = "system.posix_acl_access"
# What put or get must say where it does not do as cp does. Where cp fails, both must.
LINK, SPECIAL, LINKED = "a symbolic link", "not a regular file", "other hard links"
DESCRIPTOR = "/dev/fd/50"
TABLE = [
    # source, target, put's refusal, get's refusal; ... if it cannot be said of a remote path
    ("a", "new", None, None),
    ("a", "private", None, None),
    ("a", "acl", None, None),
    ("a", "inheriting/plain", None, None),
    ("a", "dir", None, None),
    ("a", "dir/", None, None),
    ("a", "dir/.", None, None),
    ("a", "dir/../new", None, None),
    ("a", "dirlink/", None, None),
    ("a", "dirlink", LINK, None),
    ("a", "link", LINK, None),
    ("a", "fifo", SPECIAL, None),
    ("a", "hard", LINKED, LINKED),
    ("a", DESCRIPTOR, ..., None),
    ("link", "dir", None, LINK),
    ("source-fifo", "new", None, SPECIAL),
    (DESCRIPTOR, "dir", None, ...),
    ("a", "new/", "No such file", "No such file"),
    ("a", "private/", "Not a directory", "Not a directory"),
    ("a", "private/new", "Not a directory", "Not a directory"),
    ("a", "absent/new", "No such file", "No such file"),
    ("a", "absent/../new", "No such file", "No such file"),
    ("a", "taken", "taken/a: Is a directory", "taken/a: Is a directory"),
    ("a", "dangling", LINK, "dangling"),
    ("a", "loop", LINK, "Too many levels"),
    ("a", "/dev/fd/51", ..., "No such file"),
    ("absent", "new", "No such file", "No such file"),
    ("dir", "new", "Is a directory", "Is a directory"),
    ("a/", "new", "Not a directory", "must end in a file's name"),
    ("dangling", "new", "No such file", LINK),
]


def acl_for_user(uid):
    """The owner may write and that user read, but not the group, whatever the mode shows."""
    entries = [(1, 6, -1), (2, 4, uid), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def plant():
    for name in ("dir", "taken/a", "inheriting"):
        os.makedirs(name)
    for name in ("a", "private", "acl", "hard", "opened", "inheriting/plain"):
        Path(name).write_text("" if name == "opened" else f"the bytes of {name}")
        os.chmod(name, 0o640)
    os.chown("private", 1000, 1001)
    os.chmod("private", 0o600)
    os.setxattr("acl", ACL, acl_for_user(7))
    os.setxattr("inheriting", "system.posix_acl_default", acl_for_user(8))
    os.link("hard", "dir/hard")
    for name, to in {"link": "private", "dirlink": "dir", "dangling": "x", "loop": "loop"}.items():
        os.symlink(to, name)
    os.mkfifo("fifo")
    os.mkfifo("source-fifo")


def describe(path):
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path)
    content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
    acl = os.getxattr(path, ACL) if ACL in os.listxattr(path) else None
    return oct(status.st_mode), status.st_uid, status.st_gid, status.st_nlink, acl, content


def outcome(copy):
    """What `copy` returns, and all that is in a new tree afterwards."""
    TREE.mkdir()
    with contextlib.chdir(TREE), contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, TREE)
        plant()
        fifo = stack.enter_context(open(os.open("fifo", os.O_RDWR | os.O_NONBLOCK), "rb", 0))
        with open("opened", "r+") as opened:
            stack.callback(os.close, os.dup2(opened.fileno(), 50))
        writer = threading.Thread(target=Path("source-fifo").write_text, args=["piped"])
        writer.start()
        result = copy()
        with open(os.open("source-fifo", os.O_RDONLY | os.O_NONBLOCK)):
            writer.join()
        found = {str(path): describe(path) for path in Path().rglob("*")}
        return result, found | {"in the FIFO": fifo.read(100)}


def cp(source, target):
    return subprocess.run(["cp", source, target], pass_fds=[50], capture_output=True).returncode


def differences(first, second):
    return {
        k: (first.get(k), second.get(k)) for k in first | second if first.get(k) != second.get(k)
    }


def agrees(argv, refusal, by_cp, untouched):
    (status, _, said), tree = outcome(lambda: run(argv))
    if refusal:
        assert status == 1 and refusal in said, (status, said)
        expect(differences(tree, untouched), {})
    else:
        expect((status, said, by_cp[0]), (0, "", 0))
        assert by_cp[1] != untouched
        expect(differences(tree, by_cp[1]), {})


def into_an_export():
    Path("/tmp/a").write_text("a")
    for path in (f"{EXPORT}", f"{EXPORT}/"):
        frwr("put", "/tmp/a", f"{SIW}:{path}")
        expect((EXPORT / "a").read_text(), "a")
        (EXPORT / "a").unlink()


def keeps_what_it_may_not_replace():
    """The server takes root for nobody, who may write to the directory but to neither file."""
    directory = Path("/srv/squashed")
    for name, owner, mode, text in [
        ("another's", 1000, 0o666, "same owner and group"),
        ("read-only", 65534, 0o444, "Permission denied"),
    ]:
        path = directory / name
        path.write_text("old")
        os.chown(path, owner, owner)
        path.chmod(mode)
        before = describe(path)
        fails(text, "put", "LICENSE", f"{SIW}:{path}")
        expect((describe(path), os.listdir(directory)), (before, [name]))
        path.unlink()


def checks():
    _, untouched = outcome(lambda: None)
    for source, target, *refusals in TABLE:
        by_cp = outcome(lambda: cp(source, target))  # noqa: B023
        put, get = (
            ("put", source, f"{SIW}:{TREE}/{target}"),
            ("get", f"{SIW}:{TREE}/{source}", target),
        )
        for argv, refusal in zip((put, get), refusals, strict=True):
            if refusal is not ...:
                check(f"{argv[0]} {source} {target}", agrees, argv, refusal, by_cp, untouched)
    check("put to an export itself", into_an_export)
    check("put refuses what the caller may not replace", keeps_what_it_may_not_replace)
