# SPDX-License-Identifier: GPL-2.0
"""The parts of scripts/rdma-rw, which the package installs."""


class AdminError(Exception):
    """A failure whose message is all that the user needs."""
