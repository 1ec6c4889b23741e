# SPDX-License-Identifier: GPL-2.0
"""The rig: a Debian root, two kernels and QEMU guests, all kept in one cache."""
