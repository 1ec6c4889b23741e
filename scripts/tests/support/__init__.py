# SPDX-License-Identifier: GPL-2.0
"""What the tests that are written in Python share."""
