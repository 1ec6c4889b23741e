# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest that has --iommu: the PCI functions that test devices map for.

# iommu_functions: their names, in the order that the strict device takes them.
iommu_functions() {
	local device
	for device in /sys/bus/pci/devices/*; do
		[ "$(<"$device/vendor"):$(<"$device/device")" != 0x1234:0x11e8 ] || echo "${device##*/}"
	done
}

# iommu_set lazy|strict FUNCTION: whether unmapping queues the IOTLB's flush, or waits for it.
iommu_set() {
	local type=DMA
	[ "$1" = strict ] || type=DMA-FQ
	echo $type >"/sys/bus/pci/devices/$2/iommu_group/type"
	[ "$(<"/sys/bus/pci/devices/$2/iommu_group/type")" = $type ]
}
