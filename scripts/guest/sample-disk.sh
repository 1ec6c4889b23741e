# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest, after traffic.sh: samples/nvme_target on a disk, and the kernel's NVMe host.

. scripts/guest/sample-target.sh

disk_nqn=nqn.2026-12.org.example:disk1
disk_settings=/sys/kernel/config/rdma_nvme_target/$disk_nqn

# serve_disk DEVICE ADDRESSES [SETTING=VALUE...]
serve_disk() {
	local setting
	modprobe rdma_nvme_target mib=0
	mkdir $disk_settings
	for setting in "device=$1" "addresses=$2" hosts=nqn.2026-12.org.example:host "${@:3}" enable=1; do
		echo "${setting#*=}" >"$disk_settings/${setting%%=*}"
	done
}

stop_serving() {
	rmdir $disk_settings
	rmmod rdma_nvme_target
}

# subsystem_of NQN: its directory in the host's sysfs.
subsystem_of() {
	local subsystem
	for subsystem in /sys/class/nvme-subsystem/*; do
		[ "$(cat "$subsystem/subsysnqn" 2>/dev/null)" != "$1" ] || echo "$subsystem"
	done
}

# find_served NQN: sets `served` to the host's disk, if there is just one.
find_served() {
	local disks=("$(subsystem_of "$1")"/nvme*n[0-9])
	served=/dev/${disks[0]##*/}
	((${#disks[@]} == 1)) && [ -b "$served" ]
}

# has_paths COUNT: to `served`.
has_paths() {
	(($(find "/sys/block/${served##*/}/multipath" -type l 2>/dev/null | wc -l) == $1))
}

# connect_to NQN ADDRESS [OPTION...]
connect_to() {
	modprobe nvme-rdma
	nvme connect -t rdma -s 4420 -n "$1" --keep-alive-tmo=120 --reconnect-delay=1 \
		--ctrl-loss-tmo=-1 "${sample_host[@]}" -a "${@:2}" >/dev/null
	wait_until find_served "$1"
}

# connect_disk ADDRESS [OPTION...]
connect_disk() {
	connect_to $disk_nqn "$@"
}

disconnect_disk() {
	nvme disconnect -n $disk_nqn >/dev/null
}
