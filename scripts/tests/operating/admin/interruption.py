# SPDX-License-Identifier: GPL-2.0
"""Runs rdma-rw with something going wrong just before one of its changes to a file."""

import itertools
import os
import runpy
import sys
import traceback

SWITCHES = ("os.rename",)
"""The changes that modprobe can see, by the names of Python's audit events."""
EVERY_CHANGE = (*SWITCHES, "open", "os.link", "os.mkdir", "os.remove", "os.rmdir")


def interrupted(argv, events, step, trouble):
    """Returns the exit status, or None if the command succeeded with fewer steps."""
    steps = itertools.count()
    reached, tell = os.pipe()

    def watch(event, arguments):
        if event not in events or (event == "open" and not arguments[2] & os.O_WRONLY):
            return
        if str(arguments[0]).startswith(("/lib/modules", "/var/lib")) and next(steps) == step:
            os.write(tell, b"!")
            trouble()

    sys.stdout.flush()
    if not (pid := os.fork()):
        try:
            sys.argv[1:] = argv
            with open(os.devnull, "w") as sys.stdout, open(os.devnull, "w") as sys.stderr:
                sys.addaudithook(watch)
                runpy.run_path("scripts/rdma-rw")
        except SystemExit as end:
            os._exit(end.code)
        finally:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(99)
    os.close(tell)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with open(reached, "rb") as pipe:
        if pipe.read():
            return code
    assert code == 0 and step > 0, (code, step)
    return None
