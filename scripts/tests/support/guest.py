# SPDX-License-Identifier: GPL-2.0
"""Commands, counters and waiting, for a test that runs in a guest."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

DEBUG = os.environ.get("GUEST_KERNEL") == "debug"
# Longer than any consumer's own time-out, so that only a hang reaches it.
PATIENCE_SECONDS = 200
_DESCRIBE_THE_HANG = """
    grep -s . /tmp/*.error /sys/class/nvme/*/state /sys/kernel/debug/sunrpc/rpc_clnt/*/tasks
    grep -s '^state' /sys/kernel/debug/sunrpc/rpc_xprt/*/info
    rdma resource show qp
    for task in $(grep -l '^State:.D' /proc/[0-9]*/task/*/status); do
        cat "${task%/*}/comm" "${task%/*}/stack"
    done
"""


def shell(command: str) -> str:
    """Runs it with the guest's shell libraries at hand."""
    script = f". scripts/guest/tap.sh; . scripts/guest/nfsd.sh; {command}"
    return subprocess.check_output(["bash", "-ec", script], text=True, timeout=PATIENCE_SECONDS)


def works(command: str) -> bool:
    quiet = subprocess.DEVNULL
    return subprocess.call(command.split(), stderr=quiet, timeout=PATIENCE_SECONDS) == 0


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            subprocess.call(["bash", "-c", _DESCRIBE_THE_HANG])
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.25 if DEBUG else 0.05)


def numbers_in(path: Path) -> dict[str, int]:
    """Reads a debugfs file with a name and a value on each line."""
    pairs = map(str.split, path.read_text().splitlines())
    return {name: int(value) for name, value in pairs if value.isdecimal()}


def counters() -> dict[str, int]:
    return numbers_in(Path("/sys/kernel/debug/rdma_rw_rs/stats"))
