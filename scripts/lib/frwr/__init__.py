# SPDX-License-Identifier: GPL-2.0
"""The parts of scripts/frwr.

Imports take most of a small copy's time. So nothing here loads argparse, re or typing, and the
modules that need a name from typing define TYPE_CHECKING themselves.
"""

import contextlib
from collections.abc import Iterator, Mapping


class FrwrError(Exception):
    """A failure whose message is all that the user needs."""

    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.number = number


@contextlib.contextmanager
def about(subject: str, causes: Mapping[int, str] | None = None) -> Iterator[None]:
    """Turns a system error into a message about `subject`. `causes` has better words for some."""
    try:
        yield
    except OSError as error:
        cause = (causes or {}).get(error.errno or 0, error.strerror or str(error))
        raise FrwrError(f"{subject}: {cause}", error.errno) from None
