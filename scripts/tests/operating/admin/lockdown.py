# SPDX-License-Identifier: GPL-2.0
"""In a guest: what a real kernel says of a key. A lockdown lasts, so these checks come last."""

import os
from pathlib import Path

from support.guest import shell
from support.tap import check, expect, run, succeeds

TOOL = "scripts/rdma-rw"
TREE = Path("/lib/modules", os.uname().release)
LOCKDOWN = "/sys/kernel/security/lockdown"
KEY, CERTIFICATE = "/var/lib/dkms/mok.key", "/var/lib/dkms/mok.pub"


def sign_the_library():
    (TREE / "build").symlink_to(Path(f"/boot/config-{TREE.name}").resolve().parent)
    shell(f"""
        mkdir -p /var/lib/dkms; mount -t securityfs securityfs /sys/kernel/security
        openssl req -config /dev/null -new -x509 -nodes -subj /CN=site -keyout {KEY} \\
            -outform DER -out {CERTIFICATE} 2>/dev/null
        cd {TREE}/updates; cp --remove-destination "$(realpath rdma_rw_rs.ko)" .
        ../build/scripts/sign-file sha256 {KEY} {CERTIFICATE} rdma_rw_rs.ko
    """)


def binds_with_an_accepted_key():
    # No key can be enrolled here. So the kernel accepts any, and only rdma-rw sees a lockdown.
    shell(f"echo '[integrity]' >/tmp/lockdown; mount --bind /tmp/lockdown {LOCKDOWN}")
    try:
        succeeds(TOOL, "bind", "nvmet-rdma")
    finally:
        shell(f"umount {LOCKDOWN}")
    shell("modprobe -r nvmet-rdma; modprobe nvmet-rdma")
    expect(shell("modinfo -F signer nvmet-rdma"), "site\n")
    assert Path("/sys/module/rdma_rw_rs/holders/nvmet_rdma").exists()


def refuses_an_unknown_key():
    shell(f"rmmod nvmet-rdma; echo integrity >{LOCKDOWN}")
    status, output = run(TOOL, "bind", "nvme-rdma")
    assert status == 1 and f"does not trust {CERTIFICATE}" in output, output
    assert not Path("/var/lib/rdma-rw-rs/bound/nvme-rdma").exists()
    succeeds(TOOL, "refresh")
    shell("modprobe -a nvmet-rdma nvme-rdma")


def checks():
    sign_the_library()
    check("a copy with a key that the kernel accepts loads", binds_with_an_accepted_key)
    check("under lockdown, an unknown key leaves both on ib_core", refuses_an_unknown_key)
