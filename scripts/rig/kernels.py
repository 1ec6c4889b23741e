# SPDX-License-Identifier: GPL-2.0
"""The guests' kernels: Debian's own binaries, and small ones that are built from source."""

import lzma
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import patches, releases, root
from .cache import CACHE, digest, fresh_directory, step
from .flavours import FLAVOURS, RECIPES, STOCK, Flavour, Recipe
from .progress import RigError
from .releases import Release

USUAL = ("stock", "debug")
"""Those of `make test`."""
OTHERS = tuple(name for name in (*FLAVOURS, *RECIPES) if name not in USUAL)
NAMES = USUAL + OTHERS
# Drivers for hardware that no guest has would only slow depmod down.
_DEBIAN_MODULES = """
    arch crypto fs lib net drivers/block drivers/infiniband/core drivers/infiniband/sw
    drivers/infiniband/ulp drivers/nvme drivers/scsi/*.xz drivers/target drivers/virtio drivers/md
    drivers/net/*.xz drivers/char/*.xz drivers/cdrom drivers/usb/common
""".split()


@dataclass(frozen=True)
class Kernel:
    name: str
    source: Path
    directory: Path
    make_flags: tuple[str, ...]
    flavour: Flavour = STOCK

    @property
    def build(self) -> Path:
        return self.directory / "build"

    @property
    def image(self) -> Path:
        return self.directory / "binary/vmlinuz"

    @property
    def config(self) -> Path:
        return self.build / ".config"

    @property
    def modules(self) -> Path:
        return self.directory / "binary/modules"

    @property
    def added_modules(self) -> Path:
        """In-tree modules that are built here, since `modules` lacks them or they need patching."""
        return self.directory / "added"

    @property
    def release(self) -> str:
        return (self.build / "include/config/kernel.release").read_text().strip()

    def make_command(self, *arguments: str) -> list[str]:
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        return ["make", jobs, "-C", root.inside(self.build), *self.make_flags, *arguments]

    def kbuild(self, title: str, arguments: Sequence[str], log: Path, *shares: Path) -> None:
        argv = self.make_command(*arguments)
        root.run(title, argv, log, system=self.flavour.toolchain, shares=shares)

    def make(self, title: str, *arguments: str) -> None:
        # Until it is configured, the output directory has no Makefile.
        makefile = ["-f", f"{root.inside(self.source)}/Makefile"]
        self.kbuild(title, [*arguments, *makefile], self.directory / "make.log")


def _unpack_tarball(tarball: Path, into: Path) -> None:
    fresh_directory(into)
    argv = ["tar", "-xf", str(tarball), "--strip-components=1", "--no-same-owner"]
    root.run("unpack", [*argv, "-C", root.inside(into)], into.parent / "tar.log", shares=[tarball])


def debian_source(release: Release) -> Path:
    source = release.directory / "source"

    def fetch() -> None:
        package = fresh_directory(release.directory / "source-package")
        release.unpack([f"linux-source-{release.series}"], package)
        _unpack_tarball(package / f"usr/src/linux-source-{release.series}.tar.xz", source)
        shutil.rmtree(package)

    step(source, release.package_version, "Fetching the kernel's source (about 1 minute)", fetch)
    return source


def _user_source(given: Path) -> Path:
    source = CACHE / f"linux-user-{digest(str(given))}/source"
    if not (given.is_file() or (given / "Kbuild").exists()):
        raise RigError(f"RDMA_RW_RS_LINUX: {given} is neither a kernel tree nor a tarball")

    def copy() -> None:
        if given.is_file():
            _unpack_tarball(given, source)
            return
        ignore = shutil.ignore_patterns(".git")
        shutil.copytree(given, fresh_directory(source), True, ignore, dirs_exist_ok=True)
        clean = ["make", "-C", root.inside(source), "mrproper"]
        root.run("mrproper", clean, source.parent / "mrproper.log")

    step(source, str(given.stat().st_mtime_ns), f"Copying {given}", copy)
    return source


def _fetch_binary(kernel: Kernel, release: Release) -> None:
    binary = fresh_directory(kernel.image.parent)
    packages = binary / "packages"
    release.unpack([f"linux-{part}-{release.name}" for part in releases.PARTS], packages)
    shutil.copy(next(p for p in packages.rglob("vmlinuz*") if p.is_file()), kernel.image)
    for name in (".config", "Module.symvers"):
        shutil.copy(packages / f"usr/src/linux-headers-{release.name}/{name}", binary)

    installed = packages / f"usr/lib/modules/{release.name}"
    for pattern in _DEBIAN_MODULES:
        for match in (installed / "kernel").glob(pattern):
            for packed in match.rglob("*.ko.xz") if match.is_dir() else [match]:
                # Unpacked here, since an emulated guest is slow at it.
                module = kernel.modules / packed.relative_to(installed).with_suffix("")
                module.parent.mkdir(parents=True, exist_ok=True)
                module.write_bytes(lzma.decompress(packed.read_bytes()))
    for index in installed.glob("modules.*"):
        shutil.copy(index, kernel.modules)
    shutil.rmtree(packages)


def _rustc_of(config: Path) -> str:
    found = re.search(r'^CONFIG_RUSTC_VERSION_TEXT="(.*)"', config.read_text(), re.MULTILINE)
    return found[1] if found else "no rustc"


def _make_metadata(kernel: Kernel) -> None:
    """Debian's headers lack the Rust metadata; the same compiler makes the same again."""
    kernel.build.mkdir(exist_ok=True)
    debians = kernel.image.parent / ".config"
    shutil.copy(debians, kernel.build)
    kernel.make("configure", "olddefconfig")
    wanted, found = map(_rustc_of, (debians, kernel.config))
    if wanted != found:
        raise RigError(
            f"Debian built the {kernel.name} kernel with {wanted}, but "
            f"{kernel.flavour.toolchain.path} has {found}. If the archive has a pair that matches "
            f"by now, remove that directory and {kernel.flavour.cache}/release-* to get it."
        )
    kernel.make("Rust metadata", "modules_prepare")
    shutil.copy(kernel.image.parent / "Module.symvers", kernel.build)


def _add_module(kernel: Kernel, directory: str, settings: Sequence[str]) -> None:
    """Builds one directory of the kernel's source as if `settings` were in its configuration."""
    output = kernel.added_modules / Path(directory).name
    defines = " ".join(
        f"-D{setting[:-2]}{'_MODULE' if setting.endswith('=m') else ''}=1" for setting in settings
    )
    arguments = [
        f"M={root.inside(kernel.source / directory)}",
        f"MO={root.inside(output)}",
        f"KCFLAGS=-g0 {defines}",
        *settings,
        "modules",
    ]

    def build() -> None:
        output.mkdir(exist_ok=True)
        kernel.kbuild(directory, arguments, kernel.directory / "make.log")

    step(output, " ".join(settings), f"Building {directory}", build)


def add_smb_direct(kernel: Kernel) -> None:
    """Debian's SMB client and server come without it, and take minutes to build again."""
    if "CONFIG_SMBDIRECT=m" in kernel.config.read_text().splitlines():
        return
    if kernel.name not in FLAVOURS:
        raise RigError(f"the {kernel.name} kernel has no SMB")
    settings = ["CONFIG_SMBDIRECT=m", "CONFIG_CIFS_SMB_DIRECT=y", "CONFIG_SMB_SERVER_SMBDIRECT=y"]
    _add_module(kernel, "fs/smb", settings)


def _patched(kernel: Kernel, patch: patches.Patch, directory: Path) -> Path:
    def build() -> None:
        source = kernel.source / patch.directory
        shutil.copytree(source, fresh_directory(directory), dirs_exist_ok=True)
        for name, pattern, replacement in patch.edits:
            text, found = re.subn(pattern, replacement, (source / name).read_text())
            if found != 1:
                raise RigError(f"{source / name} has changed; see whether it still needs patching")
            (directory / name).write_text(text)
        arguments = [f"M={root.inside(directory)}", *patch.settings, "modules"]
        kernel.kbuild(patch.module, arguments, kernel.directory / "make.log")

    inputs = f"{patch} {kernel.image.stat().st_mtime_ns}"
    step(directory, inputs, f"Building a patched {patch.module}", build)
    return directory / f"{patch.module}.ko"


def patched_siw(kernel: Kernel) -> Path:
    """Only the guests that ask for it load it."""
    return _patched(kernel, patches.SIW, kernel.directory / "patched-siw")


def _debian(name: str, flavour: Flavour) -> Kernel:
    root.prepare(*flavour.roots)
    release = releases.chosen(flavour)
    flags = (f"KERNELRELEASE={release.name}", *flavour.make_flags)
    kernel = Kernel(name, debian_source(release), release.directory / name, flags, flavour)
    version = release.package_version
    title = f"Fetching Debian's kernel {release.name} (about 1 minute)"
    step(kernel.image.parent, f"{version} {_DEBIAN_MODULES}", title,
         lambda: _fetch_binary(kernel, release))  # fmt: skip
    title = "Preparing it for Rust modules (about 3 minutes)"
    step(kernel.build, version, title, lambda: _make_metadata(kernel))
    _add_module(kernel, "drivers/infiniband/sw/siw", ["CONFIG_RDMA_SIW=m"])
    _add_module(kernel, "drivers/scsi/device_handler", [])
    for patch in flavour.patched:
        _patched(kernel, patch, kernel.added_modules / patch.module)
    return kernel


def _configure(kernel: Kernel, wanted: Sequence[str]) -> None:
    config = kernel.config
    kernel.make("configure", "tinyconfig")
    config.write_text(config.read_text() + "\n".join(wanted) + "\n")
    kernel.make("configure", "olddefconfig")
    got = set(config.read_text().splitlines())
    lost = [line for line in wanted if line.startswith("CONFIG_") and line not in got]
    lost += [line for line in wanted if line.startswith("# ") and f"{line.split()[1]}=y" in got]
    if lost:
        raise RigError("this kernel did not accept:\n  " + "\n  ".join(lost))


def _build(kernel: Kernel, recipe: Recipe, wanted: Sequence[str]) -> None:
    kernel.build.mkdir(exist_ok=True)
    _configure(kernel, wanted)
    arguments = [Path(recipe.image).name, "modules"]
    if recipe.kasan_ignorelist:
        ignorelist = root.inside(Path(shutil.copy(recipe.kasan_ignorelist, kernel.directory)))
        arguments.append(f"KCFLAGS=-fsanitize-ignorelist={ignorelist}")
    kernel.make(f"{kernel.name} kernel", *arguments)
    binary = fresh_directory(kernel.image.parent)
    shutil.copy(kernel.build / recipe.image, kernel.image)
    kernel.make("install", "modules_install", f"INSTALL_MOD_PATH={root.inside(binary)}")
    (binary / "lib/modules" / kernel.release).rename(kernel.modules)


def _from_source(name: str, recipe: Recipe) -> Kernel:
    flavour = recipe.like
    root.prepare(*flavour.roots)
    given = os.environ.get("RDMA_RW_RS_LINUX")
    source = _user_source(Path(given).resolve()) if given else debian_source(releases.chosen())
    flags = (*flavour.make_flags, *recipe.make_flags)
    kernel = Kernel(name, source, source.parent / name, flags, flavour)
    lines = recipe.fragment.read_text().splitlines()
    wanted = [line for line in lines if line.startswith(("CONFIG_", "# CONFIG_"))]
    ignorelist = recipe.kasan_ignorelist.read_text() if recipe.kasan_ignorelist else ""
    ignored = re.findall(r"(?m)^\w.*", ignorelist)
    inputs = f"{wanted} {ignored} {source.with_name('source.done').read_text()}"
    title = f"Building the {name} kernel (about {recipe.minutes} minutes on 2 cores)"
    step(kernel.build, inputs, title, lambda: _build(kernel, recipe, wanted))
    for patch in () if given else recipe.patched:
        _patched(kernel, patch, kernel.added_modules / patch.module)
    return kernel


def prepare(name: str) -> Kernel:
    return _debian(name, FLAVOURS[name]) if name in FLAVOURS else _from_source(name, RECIPES[name])
