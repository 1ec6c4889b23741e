# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest: what the SRP and iSER tests share of the kernel's SCSI target.

lio=/sys/kernel/config/target
lio_store=$lio/core/iblock_0/ram

# lio_start MIB: makes /dev/ram0 a backing store.
lio_start() {
	[ ! -d $lio_store ] || return 0
	modprobe brd rd_nr=1 rd_size=$(($1 * 1024))
	modprobe -a target_core_iblock sd_mod
	mkdir -p $lio_store
	echo udev_path=/dev/ram0 >$lio_store/control
	echo 1 >$lio_store/enable
}

# lio_add_lun TPG INITIATOR: shows the store to that initiator.
lio_add_lun() {
	mkdir -p "$1/lun/lun_0" "$1/acls/$2/lun_0"
	ln -s $lio_store "$1/lun/lun_0/store"
	ln -s "$1/lun/lun_0" "$1/acls/$2/lun_0/lun"
}

# lio_find_disk: sets lio_disk to the initiator's only disk.
lio_find_disk() {
	for lio_disk in /dev/sd?; do
		[ -b "$lio_disk" ] && return
	done
	return 1
}

lio_disk_is_gone() {
	! lio_find_disk
}
