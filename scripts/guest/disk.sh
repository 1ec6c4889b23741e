# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest: disks in memory.

nullb=/sys/kernel/config/nullb

# null_disk NAME SETTING=VALUE...: makes /dev/NAME with null_blk.
null_disk() {
	local name=$1 setting
	shift
	modprobe null_blk nr_devices=0
	mkdir "$nullb/$name"
	for setting in "$@" power=1; do
		echo "${setting#*=}" >"$nullb/$name/${setting%%=*}"
	done
}

# add_kunit_disks: those that kunit/disk/rig.rs describes.
add_kunit_disks() {
	null_disk small size=8 memory_backed=1 irqmode=2 badblocks=+12288-12288
	null_disk large size=2048 memory_backed=1 blocksize=4096 discard=1 irqmode=0
}

remove_null_disks() {
	rmdir $nullb/*/
	rmmod null_blk
}
