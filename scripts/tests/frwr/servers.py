# SPDX-License-Identifier: GPL-2.0
"""The kernel's server when it is slow, busy, changed or short of MRs."""

import contextlib
import fcntl
import os
import random
import re
import signal
import struct
from pathlib import Path

from lib.frwr import mount
from support.guest import shell, wait_until
from support.stress.scripted import STRICT
from support.tap import check, expect

from .harness import (
    EXPORT,
    MIB,
    RXE,
    SIW,
    data,
    fails,
    fork,
    frwr,
    read_all,
    session,
    statistics,
    status_of,
)

LOCAL, BACK = Path("/tmp/local"), Path("/tmp/back")
TRACING = Path("/sys/kernel/tracing")
CREDITS = Path("/proc/sys/sunrpc/svc_rdma/max_requests")
F_SETDELEG = 1040
NULL, READ, RENAME = 0, 6, 14


def served(procedure):
    line = re.search(r"^proc3 \d+ (.*)", Path("/proc/net/rpc/nfsd").read_text(), re.MULTILINE)
    return int(line[1].split()[procedure])


def waits_for_a_slow_disk():
    """At under 1 MiB/s, the COMMIT takes more than twice the time-out."""
    shell(
        "modprobe null_blk nr_devices=0; disk=/sys/kernel/config/nullb/slow; mkdir $disk /srv/slow;"
        "echo 64 >$disk/size; for on in memory_backed mbps power; do echo 1 >$disk/$on; done;"
        # null_blk never finishes a request that is longer than its budget for a tick.
        "echo 16 >/sys/block/slow/queue/max_sectors_kb;"
        "busybox mke2fs -b 4096 -i 1048576 /dev/slow >/dev/null; mount -t ext4 /dev/slow /srv/slow;"
        "exportfs -o fsid=99,no_subtree_check,rw,no_root_squash '*:/srv/slow'"
    )
    content, probes = data(12 * MIB), served(NULL)
    LOCAL.write_bytes(content)
    frwr("put", LOCAL, f"{SIW}:/srv/slow/file", "--timeout", 6, "--requests", 1)
    assert Path("/srv/slow/file").read_bytes() == content
    assert served(NULL) > probes, "the disk was not slow"


def gives_up_on_silence():
    """The one thread of the server waits for a frozen file system, so it answers no probe."""
    shell("echo 1 >/proc/fs/nfsd/threads; fsfreeze --freeze /srv/slow")
    try:
        fails("--timeout waits longer", "put", "LICENSE", f"{SIW}:/srv/slow", "--timeout", 2)
    finally:
        shell("fsfreeze --unfreeze /srv/slow; echo 4 >/proc/fs/nfsd/threads")


def retries_until_it_is_returned(command, argument, procedure, *argv):
    """The server says NFS3ERR_JUKEBOX for as long as someone holds on to the file."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    path, before = EXPORT / "held", served(procedure)
    path.unlink(missing_ok=True)
    path.write_text("old")
    LOCAL.write_text("new")
    with path.open() as held:
        fcntl.fcntl(held, command, argument)
        pid = fork(*argv, first=held.close)
        ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
        wait_until(
            lambda: served(procedure) > before + 2 or os.waitid(os.P_PID, pid, ended), "it retries"
        )
    expect(status_of(pid), 0)
    expect(path.read_text(), LOCAL.read_text())


def tries_each_address():
    with open("/etc/hosts", "a") as hosts:
        hosts.write(f"127.0.0.1 twice\n{SIW} twice\n")
    expect(mount.resolve("twice"), ["127.0.0.1", SIW])
    expect(frwr("ls", f"twice:{EXPORT}").split(), sorted(os.listdir(EXPORT)))
    assert "stale keys refused" in frwr("roundtrip", "twice")
    fails(f"; {SIW} port 1: connection refused", "ls", f"twice:{EXPORT}", "--port", 1)


def follows_a_smaller_block_size():
    content, blocks = data(3 * MIB), []
    LOCAL.write_bytes(content)
    (EXPORT / "file").write_bytes(content)

    def restart_once(_progress, count):
        blocks.append(count)
        if len(blocks) == 1:
            shell("nfsd_stop; nfsd_start 16384")

    # With 16 MRs in a call, the server refuses a READ's chunk too.
    with session(RXE, EXPORT, requests=2, depth=16) as client:
        client.open("file")
        start = client.read(1000)
        try:
            frwr("put", LOCAL, f"{SIW}:{EXPORT}/other", progress=restart_once)
            assert start + read_all(client) == content
        finally:
            shell("nfsd_stop; nfsd_start")
    assert (EXPORT / "other").read_bytes() == content and blocks[-1] <= 16384, blocks


@contextlib.contextmanager
def granting(credits):
    """ib_core gives each connection of the server only a few MRs for each credit."""
    usual = CREDITS.read_text()
    CREDITS.write_text(str(credits))
    try:
        yield
    finally:
        CREDITS.write_text(usual)


def backs_off():
    content = data(4 * MIB)
    LOCAL.write_bytes(content)
    with granting(16):
        counters = statistics(
            "put", LOCAL, f"{SIW}:{EXPORT}/file", "--mr-depth", 1, "--requests", 128
        )
    assert (EXPORT / "file").read_bytes() == content
    assert counters["connections"] <= 8, counters
    print("#", counters)


def fragment_bounce_buffers(holder, client):
    """Calls with unread replies hold half pages, so that a tail may get the other half."""
    holder.create("holder", 0o644)
    for number in range(56):
        holder.write(b"held")
        # That leaves a gap of whole pages, and one more half in every other.
        (EXPORT / "gap").write_bytes(bytes(3 * 4096 + number % 2))
        client.open("gap")
        read_all(client)


def finishes_with_bounced_tails(calls):
    """Each call fills the 16 MRs that are planned for it, and the last has a tail."""
    content = data(calls * 32 * 4096 - 4000)
    (EXPORT / "file").write_bytes(content)
    with (
        session(STRICT, EXPORT, requests=56) as holder,
        session(STRICT, EXPORT, requests=calls, depth=2) as client,
    ):
        fragment_bounce_buffers(holder, client)
        chance, rounds, tails = random.Random(0), 0, 0
        # About one round in 200 meets one.
        while rounds < 10_000 and not (tails and client.statistics()["most_mrs"] > calls * 16):
            # Without this the rounds fall into a cycle, which may miss every held half page.
            (EXPORT / "gap").write_bytes(bytes(chance.randrange(1, 32) * 4096))
            client.open("gap")
            read_all(client)
            before = client.statistics()["registered"]
            client.open("file")
            assert read_all(client) == content
            tails += client.statistics()["registered"] - before - calls * 16
            rounds += 1
        counters = client.statistics()
        holder.discard()
    print("#", rounds, counters)
    assert counters["most_mrs"] > calls * 16 and counters["connections"] == 1, counters


def leaves_room_for_padding():
    (EXPORT / "file").write_bytes(data(4097))
    event = TRACING / "events/rpcrdma/svcrdma_decode_wseg/enable"
    shell(f"mount -t tracefs tracefs {TRACING}; echo 1 >{event}")
    frwr("get", f"{RXE}:{EXPORT}/file", BACK)
    event.write_text("0")
    expect(set(re.findall(r" (\d+)@0x", (TRACING / "trace").read_text())), {"4100"})
    assert BACK.read_bytes() == data(4097)


def checks():
    held = f"{SIW}:{EXPORT}/held"
    delegation = struct.pack("IHH", 0, fcntl.F_RDLCK, 0)
    retries = retries_until_it_is_returned
    check("put over a delegation", retries, F_SETDELEG, delegation, RENAME, "put", LOCAL, held)
    check("get under a lease", retries, fcntl.F_SETLEASE, fcntl.F_WRLCK, READ, "get", held, LOCAL)
    check("a host with two addresses", tries_each_address)
    check("room for XDR padding", leaves_room_for_padding)
    check("the server restarts with a smaller block size", follows_a_smaller_block_size)
    check("the server drops a burst", backs_off)
    check("a slow disk is no time-out", waits_for_a_slow_disk)
    check("silence is", gives_up_on_silence)


def bounce_checks():
    shell("add_strict_net; modprobe rdma_strict devices=qedr-iwarp:direct:strict-net")
    shell("nfsd_stop; nfsd_start")
    check("a bounced tail, alone", finishes_with_bounced_tails, 1)
    check("a bounced tail behind another call", finishes_with_bounced_tails, 2)
