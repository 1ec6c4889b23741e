# SPDX-License-Identifier: GPL-2.0
"""In a guest: the modules and the choice are on ext4, which is shut down as by a power cut."""

import contextlib
import fcntl
import itertools
import os
import signal
import struct
from pathlib import Path

from support.guest import shell
from support.tap import check, expect, succeeds

from .interruption import SWITCHES, interrupted

TOOL = "scripts/rdma-rw"
TREE = Path("/lib/modules", os.uname().release)
STATE = Path("/var/lib/rdma-rw-rs")
EXT4_IOC_SHUTDOWN = 0x8004587D
# Five seconds after a write, ext4 has committed the file's name, but not yet its data.
AFTER_A_COMMIT, AT_ONCE = 1, 2
# Two file systems, since a flush on one would also commit the other's changes.
MOUNT = f"mount -o loop /tmp/tree.img {TREE}; mount -o loop /tmp/state.img {STATE}"
UNMOUNT = f"umount {TREE} {STATE}"


@contextlib.contextmanager
def on_disks():
    shell(f"""
        modprobe -a ext4 loop; modprobe -r nvmet-rdma; mkdir -p {STATE}
        cp -a {TREE}/. /tmp/tree; cp -L {TREE}/updates/rdma_rw_rs.ko /tmp
        mkfs.ext4 -q -d /tmp/tree /tmp/tree.img 64M; rm -r /tmp/tree
        mkfs.ext4 -q -d {STATE} /tmp/state.img 8M; {MOUNT}
    """)
    try:
        yield
    finally:
        shell(f"{UNMOUNT}; rm /tmp/tree.img /tmp/state.img")


def cut(when):
    for disk in (TREE, STATE):
        descriptor = os.open(disk, os.O_RDONLY)
        fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", when))
        os.close(descriptor)


def loads_bound():
    shell("modprobe nvmet-rdma")
    is_bound = Path("/sys/module/rdma_rw_rs/holders/nvmet_rdma").exists()
    shell("rmmod nvmet-rdma; [ ! -e /sys/module/rdma_rw_rs ] || rmmod rdma_rw_rs")
    return is_bound


def is_chosen():
    return (STATE / "bound/nvmet-rdma").exists()


def outlasts_a_cut(when):
    with on_disks():
        shell(f"{TOOL} unbind; sync")
        # As DKMS leaves the library: not yet on the disk.
        shell(f"cp --remove-destination /tmp/rdma_rw_rs.ko {TREE}/updates")
        for command in ("bind", "unbind"):
            succeeds(TOOL, command, "nvmet-rdma")
            cut(when)
            shell(f"{UNMOUNT}; {MOUNT}")
            expect((loads_bound(), is_chosen()), (command == "bind",) * 2)


def outlasts_a_cut_at_each_step(command, opposite):
    def die():
        cut(AFTER_A_COMMIT)
        os.kill(os.getpid(), signal.SIGKILL)

    with on_disks():
        for step in itertools.count():
            succeeds(TOOL, opposite, "nvmet-rdma")
            if interrupted([command, "nvmet-rdma"], SWITCHES, step, die) is None:
                return
            shell(f"{UNMOUNT}; {MOUNT}")
            loads_bound()
            succeeds(TOOL, "refresh")
            expect(loads_bound(), is_chosen())


def checks():
    check("bind and unbind outlast a power cut", outlasts_a_cut, AFTER_A_COMMIT)


def slow_checks():
    check("also one before the journal's next commit", outlasts_a_cut, AT_ONCE)
    for pair in itertools.permutations(("bind", "unbind")):
        check(f"the power is cut at each step of {pair[0]}", outlasts_a_cut_at_each_step, *pair)
