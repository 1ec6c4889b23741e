# SPDX-License-Identifier: GPL-2.0
"""The strict device as a site: mlx5's profile, behind a lazy IOMMU."""

from pathlib import Path

from ..guest import numbers_in, shell, wait_until

_DEVICE = Path("/sys/kernel/debug/rdma_strict/strict0")


def add() -> None:
    shell('. scripts/guest/iommu.sh; iommu_set lazy "$(iommu_functions | head -n 1)"')
    shell("add_strict_net; modprobe rdma_strict devices=mlx5:iommu:strict-net")


def remove() -> None:
    saw_no_misuse()
    shell("rmmod rdma_strict")


def connections() -> int:
    """How many it has made."""
    return numbers_in(_DEVICE)["connections"]


def fail_connections() -> None:
    _DEVICE.write_text("fatal")


def fail_a_work_request(passes: int) -> None:
    """Lets so many execute, and waits until the next has failed."""
    before = numbers_in(_DEVICE)["faults"]
    _DEVICE.write_text(f"execution {passes}")
    wait_until(lambda: numbers_in(_DEVICE)["faults"] > before, "a work request fails")


def saw_no_misuse() -> None:
    counts = numbers_in(_DEVICE)
    assert counts["violations"] + counts["stray_unmaps"] == 0, _DEVICE.read_text()


def holds_nothing() -> None:
    held = ("qps", "srqs", "mrs", "mappings")
    wait_until(lambda: not any(map(numbers_in(_DEVICE).get, held)), "the adapter holds nothing")
