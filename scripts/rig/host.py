# SPDX-License-Identifier: GPL-2.0
"""The little that the rig needs from the host."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from .cache import CACHE
from .progress import RigError, run_logged, say

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
TO_RUN = {"bwrap": "bubblewrap"}
TO_BOOTSTRAP = {"mmdebstrap": "mmdebstrap", _KEYRING: "debian-archive-keyring"}
if os.geteuid() != 0:
    TO_BOOTSTRAP["newuidmap"] = "uidmap"


def require(needs: dict[str, str]) -> None:
    if platform.machine() != "x86_64":
        raise RigError("the rig needs an x86-64 host; elsewhere, build with make KDIR=...")
    install(needs)


def install(needs: dict[str, str]) -> None:
    """Checks for commands or files, which map to their packages; root installs the missing."""
    missing = [
        package
        for need, package in needs.items()
        if not (Path(need).exists() if need.startswith("/") else shutil.which(need))
    ]
    if not missing:
        return
    command = ["apt-get", "install", "-y", "--no-install-recommends", *missing]
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise RigError(
            f"this host lacks {', '.join(missing)}. On Debian or Ubuntu, run:\n"
            f"  sudo {' '.join(command)}"
        )
    say(f"Installing {', '.join(missing)}")
    log = CACHE / "logs/host.log"
    run_logged("apt-get update", ["apt-get", "update"], log)
    run_logged("apt-get install", ["env", "DEBIAN_FRONTEND=noninteractive", *command], log)


def mirror_settings() -> list[str]:
    """The host's word on expired lists, if it has one: a snapshot of the archive has only those."""
    argv = ["apt-config", "dump", "Acquire::Check-Valid-Until"]
    return subprocess.check_output(argv, text=True).splitlines()


def require_user_namespaces() -> None:
    probe = ["bwrap", "--unshare-user", "--ro-bind", "/", "/", "true"]
    result = subprocess.run(probe, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RigError(
            f"the rig needs user namespaces, which this host refuses: {result.stderr.strip()}\n"
            "Allow them (sysctl user.max_user_namespaces, kernel.unprivileged_userns_clone, "
            "kernel.apparmor_restrict_unprivileged_userns) or run as root."
        )
