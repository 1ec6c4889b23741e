# SPDX-License-Identifier: GPL-2.0
"""The command as a process: its streams, its signals and its privileges."""

import contextlib
import ctypes
import os
import signal
import struct
import subprocess
from pathlib import Path

from lib.frwr.terminal import Progress
from support.guest import shell, wait_until
from support.tap import check, expect

from .harness import EXPORT, MIB, SIW, data, fork, frwr, run, session, status_of

HERE = f"{SIW}:{EXPORT}"
SAID = Path("/tmp/said")
CAP_SYS_ADMIN = 21


def redirect(number, path, flags):
    os.dup2(os.open(path, flags | os.O_CREAT), number)


def listen():
    redirect(2, SAID, os.O_WRONLY | os.O_TRUNC)


def appends_to(target):
    log = Path("/tmp/log")
    log.write_text("earlier\n")
    with log.open("a") as appending:
        target = target.format(pid=os.getpid(), fd=appending.fileno())
        copy = fork("get", f"{HERE}/small", target, first=lambda: os.dup2(appending.fileno(), 1))
        expect(status_of(copy), 0)
        appending.write("later\n")
    expect(log.read_text(), "earlier\nsmall\nlater\n")


def shares_the_offset():
    with open("/tmp/log", "wb", 0) as log:
        log.write(b"earlier\n")
        frwr("get", f"{HERE}/small", f"/dev/fd/{log.fileno()}")
        log.write(b"later\n")
    expect(Path("/tmp/log").read_text(), "earlier\nsmall\nlater\n")


def takes_no_descriptor_of_its_own_for_the_users():
    def close_the_rest():
        listen()
        os.closerange(3, 100)

    expect(status_of(fork("get", f"{HERE}/small", "/dev/fd/3", first=close_the_rest)), 1)
    assert Path("/dev/rdma_frwr").is_char_device()


def needs_no_standard_error():
    script = f"echo piped | scripts/frwr put - {HERE}/piped --statistics >&- 2>&-"
    subprocess.run(["sh", "-c", script], check=True)
    expect((EXPORT / "piped").read_text(), "piped\n")


def is_quiet_about_a_closed_pipe(*argv):
    def close_the_pipe():
        listen()
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)

    expect(status_of(fork(*argv, first=close_the_pipe)), -signal.SIGPIPE)
    expect(SAID.read_text(), "")


def temporaries(directory):
    return list(directory.glob(".frwr-*"))


@contextlib.contextmanager
def stalled_put(*options, first=lambda: None):
    """A put whose source has not ended. Gives its process and the pipe's other end."""
    reader, writer = os.pipe()

    def prepare():
        listen()
        os.dup2(reader, 0)
        os.close(writer)
        first()

    pid = fork("put", "-", f"{HERE}/stalled", *options, first=prepare)
    os.close(reader)
    with open(writer, "wb", 0) as pipe:
        pipe.write(b"begun")
        wait_until(lambda: any(path.stat().st_size for path in temporaries(EXPORT)), "it writes")
        yield pid, pipe


def put_cleans_up(number):
    with stalled_put() as (pid, _):
        os.kill(pid, number)
        expect(status_of(pid), -number)
    wait_until(lambda: not temporaries(EXPORT), "the temporary file is gone")
    assert not (EXPORT / "stalled").exists()


def get_cleans_up():
    def hang_up_midway():
        Progress.add = lambda *_: signal.raise_signal(signal.SIGHUP)

    expect(status_of(fork("get", f"{HERE}/small", "/tmp/x", first=hang_up_midway)), -signal.SIGHUP)
    assert not temporaries(Path("/tmp")) and not Path("/tmp/x").exists()


def honours_nohup():
    with stalled_put(first=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as (pid, _):
        os.kill(pid, signal.SIGHUP)
    expect((status_of(pid), (EXPORT / "stalled").read_text()), (0, "begun"))


def ends_while_the_server_is_away():
    """With a day's time-out, only giving up early can end it."""
    with stalled_put("--timeout", 86400) as (pid, _):
        shell("nfsd_stop")
        try:
            os.kill(pid, signal.SIGINT)
            wait_until(
                lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), "it ends"
            )
        finally:
            os.kill(pid, signal.SIGKILL)
            shell("nfsd_start")
    (left,) = temporaries(EXPORT)
    left.unlink()
    expect(status_of(pid), -signal.SIGINT)
    assert f"{left.name} may stay behind" in SAID.read_text(), SAID.read_text()


def become(uid, capabilities):
    libc, keep_capabilities, version_3 = ctypes.CDLL(None), 8, 0x20080522
    listen()
    libc.prctl(keep_capabilities, 1)
    os.setuid(uid)
    sets = struct.pack("6I", capabilities, capabilities, 0, 0, 0, 0)
    assert libc.capset(struct.pack("2I", version_3, 0), sets) == 0


def asks_for_a_capability():
    os.chmod("/dev/rdma_frwr", 0o666)
    admin = 1 << CAP_SYS_ADMIN
    expect(status_of(fork("roundtrip", SIW, first=lambda: become(0, 0xFFFFFFFF ^ admin))), 1)
    assert "CAP_SYS_ADMIN" in SAID.read_text()
    expect(status_of(fork("roundtrip", SIW, first=lambda: become(1000, admin))), 0)


def charges_the_callers_cgroup():
    top = Path("/sys/fs/cgroup")
    shell(f"mount -t cgroup2 cgroup {top}; echo +memory >{top}/cgroup.subtree_control")
    (top / "copy").mkdir()
    (EXPORT / "large").write_bytes(data(9 * MIB))

    def charged():
        return int(dict(map(str.split, (top / "copy/memory.stat").open()))["kernel"])

    (top / "copy/cgroup.procs").write_text("0")
    try:
        with session(SIW, EXPORT) as client:
            client.open("large")
            client.read(1)
            assert charged() > 6 * MIB, charged()
    finally:
        (top / "cgroup.procs").write_text("0")


def sends_supplementary_groups():
    path = Path("/srv/squashed/shared")
    path.write_text("shared")
    os.chown(path, 1000, 2015)
    path.chmod(0o040)
    argv = "get", f"{SIW}:{path}", "/tmp/shared"
    expect(status_of(fork(*argv, first=listen)), 1)
    expect(status_of(fork(*argv, first=lambda: os.setgroups(range(2000, 2020)))), 0)
    expect(Path("/tmp/shared").read_text(), "shared")
    path.unlink()


def imports_little():
    argv = ["env", "PYTHONPROFILEIMPORTTIME=1", "scripts/frwr", "get", f"{HERE}/small", "-"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert done.stdout == "small\n" and "lib.frwr.device" in imported, done
    dear = "argparse dataclasses encodings.idna locale pathlib re shutil site subprocess typing"
    expect(imported & set(dear.split()), set())


def reads_its_command_line():
    expect(frwr("get", "--requests=2", f"{HERE}/small", "--time", 9, "--", "/tmp/-x"), "")
    for argv in (["--help"], ["put", "-h"]):
        assert "--mr-depth N" in frwr(*argv)
    settings = Path("packaging/dkms.conf").read_text()
    assert frwr("--version").replace("frwr ", "\nPACKAGE_VERSION=") in settings
    for text, *argv in [
        ("one of put, get",),
        ("one of put, get", "copy", "a", "b"),
        ("wrong arguments for get", "get", f"{HERE}/small"),
        ("wrong arguments for roundtrip", "roundtrip", SIW, "--port", 1),
        ("129 is not a number from 1 to 128", "ls", HERE, "--requests", 129),
        ("--fast is not an option", "ls", HERE, "--fast"),
    ]:
        status, out, err = run(tuple(argv))
        assert (status, out) == (2, "") and text in err and "usage: frwr" in err, (status, err)


def checks():
    (EXPORT / "small").write_text("small\n")
    for target in ("-", "/dev/stdout", "/proc/{pid}/fd/{fd}"):
        check(f"get to {target} appends", appends_to, target)
    check("get to a descriptor goes on at its offset", shares_the_offset)
    check("get to a closed descriptor", takes_no_descriptor_of_its_own_for_the_users)
    check("put from a pipe, with the other streams closed", needs_no_standard_error)
    check("ls into a closed pipe", is_quiet_about_a_closed_pipe, "ls", HERE)
    check("get into a closed pipe", is_quiet_about_a_closed_pipe, "get", f"{HERE}/small", "-")
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        check(f"put cleans up after {number.name}", put_cleans_up, number)
    check("get cleans up after SIGHUP", get_cleans_up)
    check("nohup", honours_nohup)
    check("Ctrl-C while the server is away", ends_while_the_server_is_away)
    check("a capability counts, and not the user", asks_for_a_capability)
    check("buffers are charged to the caller", charges_the_callers_cgroup)
    check("supplementary groups", sends_supplementary_groups)
    check("a get imports nothing dear", imports_little)
    check("options, help and bad usage", reads_its_command_line)
