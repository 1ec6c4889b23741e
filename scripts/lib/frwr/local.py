# SPDX-License-Identifier: GPL-2.0
"""The local end of a copy: what cp would open, or a refusal that changes nothing."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from . import FrwrError, about

STANDARD = "-"
HARD_LINKED = "it has other hard links, which would keep the old bytes; remove it first"
OWNER_LOST = "its replacement could not be given the same owner and group; remove it first"
_ACL = "system.posix_acl_access"
# These vouch for the old bytes.
_NOT_KEPT = {"security.capability", "security.ima", "security.evm"}
_MAX_LINKS = 40


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def mode_for(status: os.stat_result) -> int:
    """The permissions of a new copy of this source."""
    if stat.S_ISREG(status.st_mode):
        return status.st_mode & 0o777
    mask = os.umask(0)
    os.umask(mask)
    return 0o644 & ~mask


def _descriptor_link(path: str) -> tuple[str, int] | None:
    """The process and the number, if `path` leads through /proc/PID/fd, as /dev/stdout does."""
    for _ in range(_MAX_LINKS):
        if not os.path.islink(path):
            break
        directory, name = os.path.split(path)
        match os.path.realpath(directory).split("/"):
            case ["", "proc", process, "fd"] | ["", "proc", process, "task", _, "fd"]:
                return process, int(name)
        path = os.path.join(directory, os.readlink(path))
    return None


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        if os.path.islink(path):
            raise FrwrError(f"{path}: not writing through a dangling symbolic link") from None
        if os.path.basename(path) in ("", ".", ".."):
            raise
        return None


class Target:
    """Where a download goes. Make it before opening anything that /dev/fd/N could then mean."""

    def __init__(self, typed: str, name: str) -> None:
        self.name, self._descriptor, self._flags = "standard output", 1, 0
        if typed == STANDARD:
            return
        self.name = os.path.join(typed, name) if os.path.isdir(typed) else typed
        with about(self.name):
            self._old, link = _status(self.name), _descriptor_link(self.name)
            if not (self._old or os.path.isdir(os.path.dirname(self.name) or ".")):
                raise _error(errno.ENOENT)
            self._path = os.path.realpath(self.name)
            ours = link and link[0] == os.readlink("/proc/self")
        self._descriptor = link[1] if link and ours else -1
        if link:
            # Whoever opened it may have written to it, and may go on.
            self._flags = os.O_WRONLY | os.O_APPEND
        elif self._old and not stat.S_ISREG(self._old.st_mode):
            self._flags = os.O_WRONLY

    @contextlib.contextmanager
    def open(self, mode: int) -> Iterator[int]:
        """A regular file gets the descriptor's bytes only if the block succeeds."""
        with about(self.name):
            if self._descriptor >= 0:
                yield self._descriptor
            elif self._flags:
                with open(os.open(self.name, self._flags | os.O_NOCTTY), "wb", 0) as special:
                    yield special.fileno()
            else:
                yield from self._replace(mode)

    def _replace(self, mode: int) -> Iterator[int]:
        temporary = os.path.join(os.path.dirname(self._path), f".frwr-{os.urandom(8).hex()}")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with about(f"{self.name}: cannot create a file in its directory"):
                descriptor = os.open(temporary, flags, 0o600 if self._old else mode)
            with open(descriptor, "wb", 0):
                if self._old:
                    self._take_after(descriptor, self._old)
                yield descriptor
                os.fsync(descriptor)
            os.rename(temporary, self._path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    def _take_after(self, new: int, old: os.stat_result) -> None:
        """Takes over owner, group, attributes and mode, in an order that lets nobody else in."""
        if old.st_nlink > 1:
            raise FrwrError(f"{self.name}: {HARD_LINKED}")
        if not os.access(self.name, os.W_OK, effective_ids=True):
            raise _error(errno.EACCES)
        with about(self.name, {errno.EPERM: OWNER_LOST}):
            os.fchown(new, old.st_uid, old.st_gid)
        # The directory's default, which the old file may not have had.
        if _ACL in _attributes(new):
            os.removexattr(new, _ACL)
        for name in _attributes(self.name) - _NOT_KEPT:
            with about(f"{self.name}: cannot keep its {name}"):
                os.setxattr(new, name, os.getxattr(self.name, name))
        os.fchmod(new, old.st_mode & 0o777)


def _attributes(file: int | str) -> set[str]:
    try:
        return set(os.listxattr(file))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return set()
