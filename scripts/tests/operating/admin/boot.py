# SPDX-License-Identifier: GPL-2.0
"""When rdma-rw has an initramfs made again. scripts/test-package does it with the real tools."""

import json
import os
import subprocess
from pathlib import Path

from support.tap import expect, succeeds

from .system import (
    LIBRARY,
    OTHER,
    RUNNING,
    TOOL,
    copy,
    expect_bound,
    fails,
    original,
    program,
    says,
    scenario,
    write,
)

MADE = Path("/run/made")
# An image is here the list of its files, and holds nvmet-rdma.
MAKE = f"""echo making; echo $3 >>{MADE}
/usr/sbin/modprobe -S $3 --show-depends nvmet-rdma | cut -d' ' -f2 >/boot/initrd.img-$3"""


def image(tree):
    return Path(f"/boot/initrd.img-{tree.name}")


def with_images(test, *arguments):
    program("lsinitramfs", 'cat "$1"')
    program("update-initramfs", MAKE)
    write(image(RUNNING), f"init\n{original('nvmet-rdma')}\n")
    write(image(OTHER), f"init\n{original('ib_core', OTHER)}\n")
    test(*arguments)


def made_by(*argv):
    write(MADE, "")
    succeeds(TOOL, *argv)
    return MADE.read_text().split()


def follows_the_binding():
    expect(made_by("bind", "nvme-rdma"), [])
    expect(made_by("bind", "nvmet-rdma"), [RUNNING.name])
    assert str(copy("nvmet-rdma")) in image(RUNNING).read_text()
    expect(made_by("refresh"), [])
    expect(made_by("unbind"), [RUNNING.name])
    assert "updates" not in image(RUNNING).read_text()


def follows_the_library():
    succeeds(TOOL, "bind")
    made = image(RUNNING).stat().st_mtime_ns
    os.utime(RUNNING / LIBRARY, ns=(made + 1, made + 1))
    expect(made_by("refresh"), [RUNNING.name])


def keeps_json_apart():
    output = subprocess.run([TOOL, "bind", "--json"], capture_output=True, check=True).stdout
    assert MADE.exists() and json.loads(output)


def tells_of_a_failure(tool, script):
    path = Path("/usr/local/sbin", tool)
    working = path.read_text()
    program(tool, script)
    fails(image(RUNNING), "bind", "nvmet-rdma")
    expect_bound("nvmet-rdma")
    says(image(RUNNING), "refresh")
    path.write_text(working)
    expect(made_by("refresh"), [RUNNING.name])


def checks():
    for title, *test in [
        ("only an initramfs that holds a changed consumer is made again", follows_the_binding),
        ("so is one with an earlier library", follows_the_library),
        ("the tool's output stays out of the JSON", keeps_json_apart),
        ("update-initramfs fails", tells_of_a_failure, "update-initramfs", "exit 1"),
        ("update-initramfs is told to do nothing", tells_of_a_failure, "update-initramfs", ":"),
        ("an initramfs cannot be read", tells_of_a_failure, "lsinitramfs", "exit 1"),
    ]:
        scenario(title, with_images, *test)
