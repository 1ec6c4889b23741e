# SPDX-License-Identifier: GPL-2.0
"""Load, and what can go wrong under it. The faults suite and `make soak` run this in a guest."""
