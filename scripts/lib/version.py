# SPDX-License-Identifier: GPL-2.0
"""The project's version, which packaging/dkms.conf holds."""

import os


def version() -> str:
    with open(os.path.join(os.path.dirname(__file__), "../../packaging/dkms.conf")) as settings:
        return settings.read().partition("\nPACKAGE_VERSION=")[2].split()[0]
