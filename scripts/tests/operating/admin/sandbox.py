# SPDX-License-Identifier: GPL-2.0
"""Runs a test of rdma-rw on the host, in the Debian root with its kmod and scratch directories."""

import os
import subprocess
import sys
import tempfile

from rig import archive, kernels, project, root
from rig.cache import CHECKOUT

SMALL_DISK_BYTES = 16 << 20
OTHER_RELEASE = "99.0.0-other"


def enter():
    """Starts the script again in there, where the call returns."""
    if "STOCK_TREE" in os.environ:
        return
    build = project.build(kernels.prepare("stock"))
    settings = {
        "STOCK_TREE": build.module_root(True) / "lib/modules" / build.kernel.release,
        "SIGN_FILE": build.kernel.build / "scripts/sign-file",
        "OPENSSL": archive.MAIN.layer(["openssl"]) / "usr/bin/openssl",
    }
    # Without capabilities, nothing in there can load a module into the host's kernel.
    options = ["--cap-drop", "ALL", "--tmpfs", "/usr/lib"]
    for path in (root.ROOT / "usr/lib").iterdir():
        if path.name != "modules":
            options += ["--ro-bind-try", str(path), f"/usr/lib/{path.name}"]
    for directory in ("/etc", "/run", "/sys", "/usr/local", "/var/lib"):
        options += ["--tmpfs", directory]
    options += ["--size", str(SMALL_DISK_BYTES), "--tmpfs", f"/usr/lib/modules/{OTHER_RELEASE}"]
    options += ["--setenv", "PATH", "/usr/local/sbin:/usr/sbin:/usr/bin"]
    for name, path in settings.items():
        options += ["--setenv", name, root.inside(path)]
    with tempfile.NamedTemporaryFile() as symbols:
        options += ["--bind", symbols.name, "/proc/kallsyms"]
        command = root.command([*options, *sys.argv], shares=[CHECKOUT], cwd=str(CHECKOUT))
        sys.exit(subprocess.call(command))
