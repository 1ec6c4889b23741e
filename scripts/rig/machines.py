# SPDX-License-Identifier: GPL-2.0
"""The computers that QEMU emulates, and the system that a guest finds on each."""

from dataclasses import dataclass

from . import archive, root


@dataclass(frozen=True)
class Machine:
    userland: archive.Archive
    """Its `system` is the guest's root, and `--with` takes packages from it."""
    qemu_in: root.Root
    qemu: str
    emulated_cpu: str
    parameters: str
    """For the kernel."""
    iommu: str
    """QEMU's arguments for one."""
    iommu_parameters: str = ""


X86 = Machine(
    archive.MAIN,
    root.MAIN,
    "qemu-system-x86_64 -M q35",
    # QEMU runs and counts a string instruction byte by byte, so the kernel should not prefer them.
    "max,-erms,-fsrm,-fsrs",
    # The clocksource watchdog spins until the other CPU answers, which one in stop_machine() does
    # not. Early in a boot its time-out counts jiffies, and those then stand still.
    "console=ttyS0 no_timer_check tsc=nowatchdog "
    # QEMU 10.0 can abort or hang if one CPU sizes PCI BARs while another takes interrupts. So
    # scripts/guest/init starts the other CPUs.
    "maxcpus=1",
    "-device intel-iommu",
    "intel_iommu=on",
)
ARM64 = Machine(
    archive.ARM64,
    root.FOR_ARM64,
    "qemu-system-aarch64 -M virt,gic-version=3",
    # It has every page size, and no pointer authentication, which is slow to emulate.
    "neoverse-n1",
    "console=ttyAMA0",
    "-M iommu=smmuv3",
)
