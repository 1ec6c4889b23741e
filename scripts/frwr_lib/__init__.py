# SPDX-License-Identifier: GPL-2.0
"""The parts of scripts/frwr that talk to the module and to mountd."""


class FrwrError(Exception):
    """A failure whose message is all that the user needs."""

    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.number = number
