# SPDX-License-Identifier: GPL-2.0
"""Boots a guest, runs one command in it and judges the outcome."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from . import archive, kernels, machines, project, root, verdict
from .cache import CACHE, CHECKOUT, step
from .progress import RigError, child, last_lines
from .watchdog import Watchdog

_GUEST_SCRIPTS = CHECKOUT / "scripts/guest"
_RUNS = CACHE / "runs"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_KVM = ["-accel", "kvm", "-cpu", "max"]
_KEEP_RUNS_SECONDS = 3 * 24 * 3600
_GUEST_ROOT = "/guest"
"""Where QEMU finds it."""
# After any of these the run is red, and going on would only end in time-outs.
_END_AT_ONCE = """panic=-1 oops=panic hung_task_panic=1 kasan.fault=panic
    sysctl.kernel.softlockup_panic=1 sysctl.kernel.panic_on_rcu_stall=1""".split()


@dataclass(frozen=True)
class Outcome:
    status: int
    """The command's exit status."""
    fault: str | None
    """What went wrong with the kernel or the guest, whatever the command made of it."""
    directory: Path
    """Holds console.log and whatever the command left in $RESULTS."""


@dataclass(frozen=True)
class Variation:
    """What sets a guest apart from the usual one."""

    devices: Sequence[str] = ()
    """More of QEMU's arguments."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """More for the job file, or other values."""
    system: Path | None = None
    """Another root file system, in the cache."""
    dies_when: Callable[[], bool] = lambda: False
    """QEMU is then killed, which is no fault."""


_USUAL = Variation()


def _directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return Path(os.path.abspath(text))


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kernel", choices=kernels.NAMES, default="stock", help="default: stock")
    add("--force-mr", action="store_true", help="load ib_core with force_mr=1")
    add("--icount", action="store_true", help="one CPU, on which a nanosecond is an instruction")
    add("--cpus", type=int, choices=range(1, 9), default=2, metavar="N", help="default: 2")
    add("--c", action="store_true", help="modprobe gives the original consumers")
    add("--iommu", action="store_true", help="add an IOMMU, and PCI functions behind it")
    add("--smb-direct", action="store_true", help="build SMB with SMB Direct, if not yet built")
    add("--patch-siw", action="store_true", help="a siw without its two bugs in flushing")
    add("--append", action="append", default=[], metavar="PARAMETERS",
        help="more for the kernel's command line; it overrides the rig's own")  # fmt: skip
    add("--with", type=archive.package_name, action="append", default=[], dest="packages",
        metavar="PACKAGE", help="add a Debian package, with its dependencies")  # fmt: skip
    add("--qemu", type=shlex.split, action="extend", default=[], metavar="ARGUMENTS",
        help="more for QEMU; its files must be in the checkout or a share")  # fmt: skip
    add("--share", type=_directory, action="append", default=[], metavar="DIR",
        help="make DIR visible and writable at the same path")  # fmt: skip
    add("--peer", type=shlex.split, metavar="COMMAND",
        help="run COMMAND in a second guest, which has no library")  # fmt: skip
    add("--stall", type=int, default=1800, metavar="SECONDS",
        help="call it a hang once silent and idle for this long (default: 1800)")  # fmt: skip
    add("--timeout", type=int, metavar="SECONDS",
        help="call it a hang after this long, even if it works; 0 for no hang at all")  # fmt: skip


def parse(flags: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add_options(parser)
    return parser.parse_args(flags)


def prepare(options: argparse.Namespace) -> project.Build:
    """Builds whatever is stale of what such a guest needs."""
    kernel = kernels.prepare(options.kernel)
    if options.smb_direct:
        kernels.add_smb_direct(kernel)
    if options.patch_siw:
        kernels.patched_siw(kernel)
    if options.packages:
        kernel.flavour.machine.userland.layer(options.packages)
    return project.build(kernel)


def _initramfs(build: project.Build) -> Path:
    kernel = build.kernel
    image = build.directory / "initramfs.cpio"
    scripts = [_GUEST_SCRIPTS / "make-initramfs", _GUEST_SCRIPTS / "init"]
    busybox = kernel.flavour.machine.userland.system.path / "usr/bin/busybox"
    argv = [str(scripts[0]), root.inside(busybox), root.inside(build.module_root(True))]
    inputs = f"{[script.read_text() for script in scripts]} {kernel.image.stat().st_mtime_ns}"

    def make() -> None:
        log = build.directory / "initramfs.log"
        root.run("initramfs", [*argv, kernel.release, root.inside(image)], log, shares=[CHECKOUT])

    step(image, inputs, f"Making the {kernel.name} kernel's initramfs", make)
    return image


def _kvm_works(kernel: kernels.Kernel) -> bool:
    """/dev/kvm can exist and still not run a kernel, as under some nested hypervisors."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    answer = CACHE / "kvm"

    def probe() -> None:
        argv = ["timeout", "20", *_machine(kernel, _KVM), "-serial", "stdio"]
        argv += ["-append", "console=ttyS0 panic=-1"]
        result = subprocess.run(
            root.command(argv), stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        answer.write_text("yes" if b"Unable to mount root" in result.stdout else "no")

    step(answer, _BOOT_ID.read_text(), "Trying KVM", probe)
    return answer.read_text() == "yes"


def _tsc_khz() -> int:
    """A guest that measures this on a busy host can be wrong thirtyfold, and so is its clock."""
    answer = CACHE / "tsc-khz"

    def measure() -> None:
        script = 'gcc -o /tmp/measure "$1" && /tmp/measure >"$2"'
        argv = ["sh", "-c", script, "-", str(CHECKOUT / "scripts/rig/tsc_khz.c")]
        root.run("tsc", [*argv, root.inside(answer)], CACHE / "logs/tsc.log", shares=[CHECKOUT])

    step(answer, _BOOT_ID.read_text(), "Measuring the host's clock", measure)
    return int(answer.read_text())


def _machine(kernel: kernels.Kernel, accelerator: Sequence[str]) -> list[str]:
    return [
        *kernel.flavour.machine.qemu.split(),
        *"-m 2G -nodefaults -nic none -display none".split(),
        *accelerator,
        *["-no-reboot", "-kernel", root.inside(kernel.image)],
    ]


def _processors(kernel: kernels.Kernel, options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """QEMU's arguments, and the kernel's parameters that go with them."""
    machine = kernel.flavour.machine
    emulated = ["-accel", "tcg", "-cpu", machine.emulated_cpu]
    cpus = ["-smp", str(options.cpus)]
    if options.icount:
        return [*emulated, "-icount", "shift=0,sleep=off"], []
    # Only a guest of the host's own architecture can have KVM, or reads the host's clock.
    if machine is not machines.X86:
        return [*emulated, *cpus], []
    if _kvm_works(kernel):
        return [*_KVM, *cpus], []
    emulated[-1] += ",la57=off"
    return [*emulated, *cpus], [f"tsc_early_khz={_tsc_khz()}"]


def share(tag: str, path: str) -> list[str]:
    return ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none,multidevs=remap"]


def _qemu(
    build: project.Build,
    options: argparse.Namespace,
    run: str,
    terminal: bool,
    variation: Variation,
) -> list[str]:
    machine = build.kernel.flavour.machine
    processors, parameters = _processors(build.kernel, options)
    argv = _machine(build.kernel, processors)
    parameters += [machine.parameters, "loglevel=5 printk.devkmsg=on pty.legacy_count=0"]
    if options.iommu:
        argv += [*machine.iommu.split(), "-device", "edu", "-device", "edu"]
        argv += ["-object", "memory-backend-ram,id=bar,size=16M"]
        argv += ["-device", "ivshmem-plain,memdev=bar"]
        parameters += [machine.iommu_parameters, "iommu.strict=1"]
    # Of two values for one parameter, the kernel takes the later.
    parameters += [*_END_AT_ONCE, *options.append]
    argv += ["-initrd", root.inside(_initramfs(build)), "-append", " ".join(parameters)]
    argv += ["-serial", f"file:{run}/console.log"]
    system = root.inside(variation.system) if variation.system else _GUEST_ROOT
    argv += [*share("root", f"{system},readonly=on"), *share("host", "/"), *share("run", run)]
    if options.packages:
        layer = machine.userland.layer(options.packages)
        argv += share("packages", f"{root.inside(layer)},readonly=on")
    argv += ["-device", "virtio-serial-pci", *variation.devices, *options.qemu]
    if terminal:
        return [*argv, "-chardev", "stdio,id=tty,signal=off", "-device", "virtconsole,chardev=tty"]
    for name in ("stdout", "stderr"):
        argv += ["-chardev", f"file,id={name},path={run}/{name}"]
        argv += ["-device", f"virtserialport,chardev={name},name={name}"]
    return argv


def _has_lockdep(kernel: kernels.Kernel) -> bool:
    return "CONFIG_LOCKDEP=y" in kernel.config.read_text().splitlines()


def _job(
    build: project.Build, options: argparse.Namespace, command: Sequence[str], variation: Variation
) -> str:
    """The settings that scripts/guest/boot reads."""
    size = shutil.get_terminal_size()
    settings = {
        "checkout": str(CHECKOUT),
        "modules": root.inside(build.module_root(options.c)),
        "force_mr": str(int(options.force_mr)),
        "patched_siw": root.inside(kernels.patched_siw(build.kernel)) if options.patch_siw else "",
        "consumers": "c" if options.c else "rust",
        "kernel": build.kernel.name,
        "config": root.inside(build.kernel.config),
        "packages": " ".join(options.packages),
        "shares": "\n".join(map(str, sorted([CHECKOUT, *options.share]))),
        "terminal_size": f"rows {size.lines} cols {size.columns}",
        "TERM": os.environ.get("TERM", "dumb"),
        "wire_end": "",
        **variation.settings,
    }
    if _has_lockdep(build.kernel):
        # The trap lets the shell outlive a Ctrl-C that ends the command.
        then_look = 'trap : INT; "$@"; s=$?; cat /proc/lockdep_stats >/run/rig/lockdep; exit $s'
        command = ["/bin/busybox", "sh", "-c", then_look, "-", "/usr/bin/env", "--", *command]
    lines = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    return "\n".join([*lines, f"set -- {shlex.join(command)}", ""])


def new_directory() -> Path:
    _RUNS.mkdir(exist_ok=True)
    for old in _RUNS.iterdir():
        if time.time() - old.stat().st_mtime > _KEEP_RUNS_SECONDS:
            shutil.rmtree(old, ignore_errors=True)
    run = Path(tempfile.mkdtemp(dir=_RUNS, prefix=time.strftime("%m%d-%H%M%S-")))
    for name in ("console.log", "stdout", "stderr", "lockdep"):
        (run / name).touch()
    (run / "results").mkdir()
    return run


def _watch(
    argv: Sequence[str],
    run: Path,
    options: argparse.Namespace,
    terminal: bool,
    echo: bool,
    stop: Callable[[], bool],
) -> str | None:
    """Runs QEMU until it ends or `stop` says so, and relays the output. Returns any hang."""
    with (
        (run / "stdout").open("rb") as out,
        (run / "stderr").open("rb") as err,
        child(argv, None if terminal else subprocess.DEVNULL, None) as qemu,
    ):
        streams: list[tuple[IO[bytes], IO[bytes]]] = [
            (out, sys.stdout.buffer),
            (err, sys.stderr.buffer),
        ]
        outputs = [run / name for name in ("console.log", "stdout", "stderr")]
        watchdog = Watchdog(qemu.pid, outputs, options.timeout, options.stall)
        while not (hang := watchdog.hang()):
            ended = qemu.poll() is not None or stop()
            for source, sink in streams if echo else []:
                sink.write(source.read())
                sink.flush()
            if ended:
                break
            time.sleep(0.1)
    return hang


def run(
    build: project.Build,
    options: argparse.Namespace,
    command: Sequence[str],
    variation: Variation = _USUAL,
    *,
    terminal: bool = False,
    echo: bool = True,
) -> Outcome:
    for path in options.share:
        if path == Path("/") or path.parts[1] in ("usr", "etc", "proc", "sys", "dev", "cache"):
            raise RigError(f"cannot share {path}: the guest has its own")
    directory = new_directory()
    (directory / "job").write_text(_job(build, options, command, variation))
    if terminal:
        (directory / "terminal").touch()
    qemu = _qemu(build, options, root.inside(directory), terminal, variation)
    machine = build.kernel.flavour.machine
    mounts = root.mounted(machine.userland.system, _GUEST_ROOT)
    shares = [CHECKOUT, *options.share]
    argv = root.command(qemu, system=machine.qemu_in, shares=shares, mounts=mounts)
    hang = _watch(argv, directory, options, terminal, echo, variation.dies_when)

    console = directory / "console.log"
    log = console.read_text(errors="replace")
    fault = verdict.first_report(log)
    status = directory / "status"
    if hang:
        fault = f"hang: {hang}\n{fault or last_lines(console, 20)}"
    elif not fault and variation.dies_when():
        return Outcome(0, None, directory)
    elif not fault and not status.exists():
        fault = f"the guest stopped early\n{last_lines(console, 20)}"
    elif not fault and _has_lockdep(build.kernel):
        fault = verdict.lockdep_fault(log, (directory / "lockdep").read_text())
    if fault:
        return Outcome(1, f"{fault}\nThe whole kernel log is {console}", directory)
    return Outcome(int(status.read_text()), None, directory)
