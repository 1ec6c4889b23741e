# SPDX-License-Identifier: GPL-2.0
"""Finds what the kernel complained of in a guest's console log."""

import re

_REPORT = re.compile(
    r"WARNING:|\bBUG:|kernel BUG|Oops|general protection fault|Kernel panic|UBSAN:"
    r"|rust_kernel: panicked|INFO: task .* blocked|rcu: INFO:|INFO: trying to register"
    r"|kmemleak: .*new suspected|kmemleak: Kernel memory leak detector disabled"
    r"|DMA-API: .*disabl|Disabling lock debugging|turning off the locking correctness"
)
_LINES_SHOWN = 70
# nvmet closes a port's cm_id under nvmet_config_sem, and a connect that overtakes the ESTABLISHED
# event takes the two the other way round. The library has no part in it.
_NVMET_LOCKS = {"&id_priv->handler_mutex", "nvmet_config_sem"}


def _is_nvmets_lock_order(lines: list[str]) -> bool:
    """Whether `lines` start with that report: a circle of those two locks and no other."""
    if "possible circular locking" not in lines[0]:
        return False
    # lockdep prints a line in pieces, and other CPUs' messages can come between any two of them.
    # So nothing here may match across pieces, or count lines.
    two_locks, _, chain = "\n".join(lines).partition("-> #")
    links_count_down_from_one = re.match(r"1\b", chain) is not None
    return links_count_down_from_one and set(re.split(r"[\s()]", two_locks)) >= _NVMET_LOCKS


def _is_smbdirects_fresh_mapping(lines: list[str], number: int) -> bool:
    """Whether that line reports a sync of what smbdirect itself has just mapped.

    dma_unmap_phys() frees an address before its debugging record. If a Send gets the address in
    between, its sync finds two records, and DMA API debugging takes that for none.
    """
    cause, trace = lines[max(number - 1, 0)], "\n".join(lines[number : number + _LINES_SHOWN])
    caller = r"__dma_sync_single_for_device\+.*\n.*\] +smbdirect_connection_post_send_io\+"
    is_sync = "tries to sync DMA memory it has not allocated" in cause
    return is_sync and re.search(caller, trace.partition("</TASK>")[0]) is not None


def first_report(console: str) -> str | None:
    """The first warning, oops, sanitizer report or stall, with the lines that follow it."""
    lines = console.splitlines()
    for number, line in enumerate(lines):
        if _REPORT.search(line) and not (
            _is_nvmets_lock_order(lines[number:]) or _is_smbdirects_fresh_mapping(lines, number)
        ):
            return "\n".join(lines[max(number - 2, 0) : number + _LINES_SHOWN])
    return None


def lockdep_fault(console: str, statistics: str) -> str | None:
    """Whether lockdep had stopped when it gave `statistics`, even if the console does not show it.

    It stops after any report, so also after the one that is excused.
    """
    if re.search(r"^ *debug_locks: +1$", statistics, re.MULTILINE):
        return None
    lines = console.splitlines()
    starts = (number for number, line in enumerate(lines) if _REPORT.search(line))
    if any(_is_nvmets_lock_order(lines[number:]) for number in starts):
        return None
    return "lockdep has switched itself off, so the locks were not checked to the end"
