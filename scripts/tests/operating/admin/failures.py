# SPDX-License-Identifier: GPL-2.0
"""A command is killed, or the system fails it."""

import contextlib
import errno
import itertools
import os
import signal
from pathlib import Path

from support.tap import expect, run, succeeds

from .interruption import EVERY_CHANGE, interrupted
from .system import (
    CHOSEN,
    LIBRARY,
    NAMES,
    OTHER,
    RUNNING,
    TOOL,
    bound,
    copy,
    depmod,
    expect_bound,
    expect_files,
    fails,
    files,
    original,
    program,
    refuses,
    reset,
    scenario,
    status,
    write,
)


def before(command):
    if command == "unbind":
        succeeds(TOOL, "bind")
    elif command == "refresh":
        for name in NAMES:
            write(CHOSEN / name, "")


def ends(command):
    """The files before and after it."""
    before(command)
    start = files()
    succeeds(TOOL, command)
    end = files()
    reset()
    before(command)
    return start, end


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def survives_a_kill(command):
    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    before(command)
    for step in itertools.count():
        if interrupted([command], EVERY_CHANGE, step, kill) is None:
            break
        assert all(bound(tree) in (set(), {*NAMES}) for tree in (RUNNING, OTHER)), step
        expect(status(NAMES[0])["next_load"], "rdma_rw_rs" if bound() else "ib_core")
        succeeds(TOOL, "refresh")
        chosen = os.listdir(CHOSEN) if CHOSEN.exists() else []
        assert set(chosen) in (set(), {*NAMES}), (step, chosen)
        expect_bound(*chosen)
        expect([path for path in files() if path.endswith(("new", "old", "changing"))], [])
        reset()
        before(command)


def does_all_or_nothing(command, trouble):
    start, end = ends(command)
    for step in itertools.count():
        code = interrupted([command], EVERY_CHANGE, step, trouble)
        if code is None:
            return expect_files(end)
        if code == 0:
            # It could not clear up, which the next command does.
            succeeds(TOOL, "refresh")
        if files() == end:
            assert code != 1, step
            reset()
            before(command)
        else:
            assert code not in (0, 99), (step, code)
            expect_files(start)


def outlasts_a_depmod(script, text, command):
    before(command)
    program("depmod", f'case "$*" in *{OTHER.name}*) {script};; esac\nexec /usr/sbin/depmod "$@"')
    refuses(text, command)


def outlasts_a_full_disk(command):
    before(command)
    with contextlib.suppress(OSError), (OTHER / "filler").open("wb", 0) as filler:
        while filler.write(bytes(4096)):
            pass
    refuses("No space left", command)
    (OTHER / "filler").unlink()
    succeeds(TOOL, command)
    expect_bound(*([] if command == "unbind" else NAMES))


def refuses_a_damaged_consumer():
    original("nvme-rdma", OTHER).unlink()
    write(original("nvme-rdma", OTHER), "")
    refuses(f"nvme-rdma for {OTHER.name}", "bind")


def lets_go_of_one_kernel_though_another_fails():
    succeeds(TOOL, "bind")
    for tree in (RUNNING, OTHER):
        (tree / LIBRARY).unlink()
    program("depmod", f'case "$*" in *{RUNNING.name}*) exit 1;; esac\nexec /usr/sbin/depmod "$@"')
    fails("depmod", "refresh")
    expect(bound(OTHER), set())
    # As DKMS does next, when it has removed the library.
    depmod()
    expect_bound()


def mends(damage):
    succeeds(TOOL, "bind")
    damage()
    expect(status("nvmet-rdma")["next_load"], "broken")
    succeeds(TOOL, "refresh")
    expect_bound(*NAMES)
    expect(status("nvmet-rdma"), {"next_load": "rdma_rw_rs", "now": None})


def needs_no_path(path):
    setting = ["-u", "PATH"] if path is None else [f"PATH={path}"]
    for command, names in (("bind", NAMES), ("status", NAMES), ("unbind", ())):
        succeeds("env", *setting, TOOL, command)
        expect_bound(*names)
    program("modprobe", 'echo "$@" >/run/asked')
    _, output = run("env", *setting, "scripts/frwr", "roundtrip", "192.0.2.1")
    assert "is rdma_frwr.ko loaded?" in output, output
    expect(Path("/run/asked").read_text(), "rdma_frwr\n")


def ignores_the_umask():
    succeeds("sh", "-c", f"umask 077; {TOOL} bind")
    made = [copy("nvmet-rdma"), copy("nvmet-rdma").parent, RUNNING / "modules.dep.bin", CHOSEN]
    expect([path.stat().st_mode & 0o777 for path in made], [0o644, 0o755, 0o644, 0o755])


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def at_each_step():
    for command in ("bind", "unbind", "refresh"):
        scenario(f"{command} is killed at each step", survives_a_kill, command)
        scenario(f"{command} fails at each step", does_all_or_nothing, command, no_space)
    scenario("bind gets SIGTERM at each step", does_all_or_nothing, "bind", terminate)


def checks():
    # On a full disk depmod puts a truncated index in place. If it can create none, it succeeds.
    truncating = "trap '' XFSZ; ulimit -f 8"
    for command in ("bind", "unbind", "refresh"):
        scenario(f"{command} with a full disk", outlasts_a_full_disk, command)
        scenario(f"{command} as depmod truncates", outlasts_a_depmod, truncating, "depmod", command)
    scenario("unbind as depmod writes nothing", outlasts_a_depmod, "exit 0", "depmod", "unbind")
    scenario("another kernel's consumer is damaged", refuses_a_damaged_consumer)
    scenario("a kernel is let go though another fails", lets_go_of_one_kernel_though_another_fails)
    ours = copy("nvmet-rdma")
    for what, damage in [
        ("an empty copy", lambda: write(ours, "")),
        ("a copy without its end", lambda: write(ours, ours.read_bytes()[:-9])),
        ("a missing copy", ours.unlink),
        ("an empty index", lambda: write(RUNNING / "modules.dep.bin", "")),
    ]:
        scenario(f"status sees {what}, and refresh mends it", mends, damage)
    for path in ("/usr/bin:/bin", "/nowhere", "", None):
        scenario(f"the commands work with a PATH of {path!r}", needs_no_path, path)
    scenario("the caller's umask has no effect", ignores_the_umask)
