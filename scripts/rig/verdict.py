# SPDX-License-Identifier: GPL-2.0
"""Finds what the kernel complained of in a guest's console log."""

import re

_REPORT = re.compile(
    r"WARNING:|\bBUG:|kernel BUG|Oops|general protection fault|Kernel panic|UBSAN:"
    r"|rust_kernel: panicked|INFO: task .* blocked|rcu: INFO:|INFO: trying to register"
    r"|kmemleak: .*new suspected|kmemleak: Kernel memory leak detector disabled"
    r"|DMA-API: .*disabl"
)
_LINES_SHOWN = 70
# nvmet closes a port's cm_id under nvmet_config_sem, and a connect that overtakes the ESTABLISHED
# event takes the two the other way round. The library has no part in it.
_NVMET_LOCKS = {"&id_priv->handler_mutex", "nvmet_config_sem"}


def _is_nvmets_lock_order(report: str) -> bool:
    """The first link that lockdep lists says how long the circle is."""
    locks = re.findall(r"\((\S+)\)\{.*, at: ", report)[:2]
    links = re.findall(r"-> #(\d+) ", report)[:1]
    is_circle = "possible circular locking" in report.partition("\n")[0]
    return is_circle and set(locks) == _NVMET_LOCKS and links == ["1"]


def first_report(console: str) -> str | None:
    """The first warning, oops, sanitizer report or stall, with the lines that follow it."""
    lines = console.splitlines()
    for number, line in enumerate(lines):
        if _REPORT.search(line) and not _is_nvmets_lock_order(
            "\n".join(lines[number : number + 20])
        ):
            return "\n".join(lines[max(number - 2, 0) : number + _LINES_SHOWN])
    return None
