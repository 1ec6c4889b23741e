# SPDX-License-Identifier: GPL-2.0
"""Finds the consumer that a name stands for, as people type it."""

import re

from . import AdminError
from .rebind import CONSUMERS

ALIASES = {
    "nvmet": "nvmet-rdma",
    "nfsd": "rpcrdma",
    "svcrdma": "rpcrdma",
    "xprtrdma": "rpcrdma",
    "isert": "ib_isert",
    "srpt": "ib_srpt",
}


def _plain(name: str) -> str:
    return re.sub(r"\.ko(\.(gz|xz|zst))?$", "", name.strip().lower()).replace("-", "_")


def consumer(name: str) -> str:
    known = {_plain(each): each for each in CONSUMERS} | ALIASES
    if _plain(name) not in known:
        raise AdminError(f"{name.strip() or 'an empty name'} is not one of {', '.join(CONSUMERS)}")
    return known[_plain(name)]
