# SPDX-License-Identifier: GPL-2.0
"""Builds this checkout against a kernel, and lays out the modules that a guest sees."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from lib.admin import rebind

from . import root
from .cache import CACHE, CHECKOUT, digest, fresh_directory, locked
from .kernels import OTHERS, Kernel

# `make lint` does not see what another compiler or architecture warns of.
_NO_WARNINGS = ("KRUSTFLAGS=-Dwarnings", "KCFLAGS=-Werror", "CONFIG_OBJTOOL_WERROR=y")


@dataclass(frozen=True)
class Build:
    kernel: Kernel

    @property
    def directory(self) -> Path:
        return self.kernel.directory / "checkouts" / digest(str(CHECKOUT))

    @property
    def output(self) -> Path:
        return self.directory / "build"

    def module_root(self, original_consumers: bool) -> Path:
        """A directory with lib/modules/RELEASE below it, as `modprobe -d` takes."""
        return self.directory / ("original" if original_consumers else "bound")

    def make(self, title: str, output: Path, *arguments: str) -> None:
        output.mkdir(parents=True, exist_ok=True)
        ours = [f"M={CHECKOUT}", f"MO={root.inside(output)}", "RDMA_RW_RS_TESTS=y"]
        self.kernel.kbuild(title, [*ours, *arguments], self.directory / "make.log", CHECKOUT)


def _link(link: Path, target: Path) -> None:
    link.symlink_to(os.path.relpath(target, link.parent))


def _lay_out(build: Build, ours: list[Path], added: list[Path], original_consumers: bool) -> None:
    kernel = build.kernel
    top = fresh_directory(build.module_root(original_consumers))
    tree = top / "lib/modules" / kernel.release
    # depmod prefers what is in updates/.
    updates = fresh_directory(tree / "updates")
    # Real directories and files, since test suites look for modules with find(1).
    shutil.copytree(kernel.modules / "kernel", tree / "kernel", copy_function=os.link)
    known = {module.stem: module for module in kernel.modules.rglob("*.ko")}
    beside = fresh_directory(tree / "kernel/added")
    for module in added:
        if module.stem not in known:
            os.link(module, beside / module.name)
    for index in ("modules.order", "modules.builtin", "modules.builtin.modinfo"):
        shutil.copy(kernel.modules / index, tree)
    for module in ours + added:
        _link(updates / module.name, module)
    if not original_consumers:
        known |= {module.stem: module for module in added}
        for name in known.keys() & rebind.CONSUMERS:
            bound = updates / f"{name}.ko"
            bound.unlink(missing_ok=True)
            bound.write_bytes(rebind.rebind(known[name].read_bytes()))
    argv = ["depmod", "-b", root.inside(top), kernel.release]
    root.run("depmod", argv, CACHE / "logs/depmod.log")


def build(kernel: Kernel) -> Build:
    """Builds whatever is stale."""
    result = Build(kernel)
    with locked(result.directory):
        flags = _NO_WARNINGS if kernel.name in OTHERS else ()
        result.make(f"modules for the {kernel.name} kernel", result.output, *flags, "modules")
        objects = (result.output / "modules.order").read_text().split()
        ours = [(result.output / name).with_suffix(".ko") for name in objects]
        added = sorted(kernel.added_modules.rglob("*.ko"))
        # Our modules are linked, not copied, so only what depmod reads of them can go stale.
        exports = (result.output / "Module.symvers").read_text().splitlines()
        copied = [*added, kernel.image, Path(rebind.__file__), Path(__file__)]
        inputs = digest(
            *(line.partition("\t")[2] for line in exports if "\t_R" not in line),
            *(f"{module} {rebind.dependencies(module.read_bytes())}" for module in ours),
            *(f"{path} {path.stat().st_mtime_ns}" for path in copied),
        )
        stamp = result.directory / "modules.done"
        if not stamp.exists() or stamp.read_text() != inputs:
            stamp.unlink(missing_ok=True)
            for original_consumers in (False, True):
                _lay_out(result, ours, added, original_consumers)
            stamp.write_text(inputs)
    return result
