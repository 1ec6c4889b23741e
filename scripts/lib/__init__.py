# SPDX-License-Identifier: GPL-2.0
"""The code behind the commands that the package installs. It imports nothing of the rig."""
