# SPDX-License-Identifier: GPL-2.0
"""Has the distribution's tool make an initramfs again, if it holds consumers that are out of date.

Debian's default one holds nvme-rdma. What it loads at boot stays loaded.
"""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import AdminError, rebind
from .kernel import Kernel, module_name

_BOOT = Path("/boot")
_IMAGES = ("initrd.img-{}", "initramfs-{}.img")


@dataclass(frozen=True)
class _Image:
    path: Path
    kernel: Kernel
    lister: str
    maker: list[str]

    def is_stale(self) -> bool:
        kernel = self.kernel
        listing = subprocess.run([self.lister, self.path], capture_output=True, errors="replace")
        if listing.returncode != 0:
            raise AdminError(f"{self.lister} cannot read {self.path}: {listing.stderr.strip()}")
        held = re.findall(r"(?m)\S+\.ko(?:\.\w+)?$", listing.stdout)
        for name in rebind.CONSUMERS:
            files = [Path(path) for path in held if module_name(path) == module_name(name)]
            copy = kernel.copy(name)
            if files and any(f.parent.name == copy.parent.name for f in files) != copy.exists():
                return True
            if files and copy.exists() and self._is_older_than(copy, *kernel.libraries):
                return True
        return False

    def _is_older_than(self, *paths: Path) -> bool:
        return any(path.stat().st_mtime_ns > self.path.stat().st_mtime_ns for path in paths)


def _images(kernel: Kernel) -> list[_Image]:
    images = []
    for path in filter(Path.exists, (_BOOT / name.format(kernel.release) for name in _IMAGES)):
        if shutil.which("update-initramfs") and shutil.which("lsinitramfs"):
            tools = "lsinitramfs", ["update-initramfs", "-u", "-k", kernel.release]
        elif shutil.which("dracut"):
            tools = "lsinitrd", ["dracut", "--force", str(path), kernel.release]
        else:
            continue
        images.append(_Image(path, kernel, *tools))
    return images


def update(kernel: Kernel) -> None:
    """Call it once the copies and the indexes are in place."""
    for image in _images(kernel):
        if not image.is_stale():
            continue
        # Standard output may be for JSON. The tool also succeeds when it is told to do nothing.
        if subprocess.call(image.maker, stdout=2) != 0 or image.is_stale():
            raise AdminError(
                f"{image.path} still has the earlier consumers, and the next boot may load them;"
                f" see why `{shlex.join(image.maker)}` does not replace them"
            )
