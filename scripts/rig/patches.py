# SPDX-License-Identifier: GPL-2.0
"""Changes to the kernel's own modules, for faults that would keep a test from running.

docs/other-faults.md lists the faults.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Patch:
    module: str
    directory: str
    """In the kernel's source."""
    edits: tuple[tuple[str, str, str], ...]
    """A file, a pattern that it has once, and the replacement."""
    settings: tuple[str, ...] = ()
    """For make."""


SIW = Patch(
    "siw",
    "drivers/infiniband/sw/siw",
    (
        # Flush the send queue on every close.
        ("siw_qp.c", r"(if \()[^\n]*_IDLE(?=\) \{\s+[^\n]* = SIW_QP_STATE_CLOSING;)", r"\1false"),
        # Read a request's link before its completion can free it.
        (
            "siw_verbs.c",
            r"(?s)(static int siw_sq_flush_wr\(.*?while \(wr\) \{)(.*?wr = )wr->next",
            r"\1 const struct ib_send_wr *next = wr->next;\2next",
        ),
    ),
    ("CONFIG_RDMA_SIW=m",),
)
# With PREEMPT_RT, two tasks on one CPU can be in irq_poll's softirq, and corrupt its list.
NVME_HOST = Patch(
    "nvme-rdma",
    "drivers/nvme/host",
    (("rdma.c", "IB_POLL_SOFTIRQ", "IB_POLL_WORKQUEUE"),),
    tuple(
        f"CONFIG_{name}=" for name in "NVME_CORE BLK_DEV_NVME NVME_FABRICS NVME_FC NVME_TCP".split()
    ),
)
# It syncs a Send's header before it has mapped it. DMA API debugging reports only one error, so
# this one would hide any of the library's.
ISER_TARGET = Patch(
    "ib_isert",
    "drivers/infiniband/ulp/isert",
    (("ib_isert.c", r"ib_dma_sync_single_for_cpu(?=\(ib_dev, tx_desc->)[^;]*;", "(void)ib_dev;"),),
)
