# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest, after tap.sh: the kernel's servers and their hosts, on the strict device.
#
# `with_service NAME DEVICE COMMAND...` runs COMMAND while a host of that service is connected.
# What is written to $remote is then stored in $stored.
# shellcheck disable=SC2034 # for the scripts that source this one
. scripts/guest/traffic.sh
. scripts/guest/strict.sh
. scripts/guest/lio.sh
. scripts/guest/nfsd.sh
. scripts/guest/nvme.sh
. scripts/guest/iser.sh
. scripts/guest/srp.sh
. scripts/guest/smb.sh
. scripts/guest/sample-target.sh

nvme_host_options=queue_size=128,nr_io_queues=1,reconnect_delay=1

# services_start NAME...: loads their servers.
services_start() {
	add_strict_net
	mkdir -p /tmp/mount
	[[ $* != *srp* && $* != *iser* ]] || lio_start
	[[ $* != *nvme* ]] || nvme_target_start 192
	[[ $* != *srp* ]] || srp_start
	[[ $* != *iser* ]] || iser_start
	[[ $* != *smb* ]] || smb_start
	if [[ $* == *nfs* ]]; then
		nfsd_start
		nfsd_export /tmp/export 128m rw,no_root_squash,fsid=0
		nfsd_stop
	fi
	# The SRP target would take the strict device's port for this one, which has the same name.
	rdma link delete siw0
}

nvme_up() {
	nvme_connect "$strict_address" ${nvme_inline:+"$nvme_inline"}
	remote=$nvme_disk stored=/dev/ram0
}

nvme_down() {
	nvme_disconnect
}

nvme-srq_up() {
	rmmod nvmet-rdma
	modprobe nvmet-rdma use_srq=1 srq_size=256
	nvme_up
	(($(strict_count srqs) > 0))
}

nvme-srq_down() {
	nvme_down
}

# Nothing but the sample itself can read what it stored.
sample_up() {
	modprobe nvme-rdma
	modprobe rdma_nvme_target mib=4
	sample_connect "$strict_address" --nr-io-queues=1
	remote=$sample_disk stored=$sample_disk
}

sample_down() {
	sample_disconnect
	rmmod rdma_nvme_target
}

# rdma_frwr.ko has no file system, so $remote is a name for scripts/frwr.
client_up() {
	nfsd_start
	remote=$strict_address:/tmp/export/file stored=/tmp/export/file
}

client_down() {
	nfsd_stop
}

# nfs_up VERSION PATH
nfs_up() {
	nfsd_start
	mount -t nfs -o "vers=$1,proto=rdma,port=20049,nolock" "$strict_address:$2" /tmp/mount
	remote=/tmp/mount/file stored=/tmp/export/file
	: >$stored
}

nfs3_up() {
	nfs_up 3 /tmp/export
}

nfs4.2_up() {
	nfs_up 4.2 /
}

nfs3_down() {
	umount /tmp/mount
	nfsd_stop
}

nfs4.2_down() {
	nfs3_down
}

iser_up() {
	iser_connect strict "$strict_address"
	remote=$lio_disk stored=/dev/ram0
}

iser_down() {
	local name=iqn.2014-08.org.example:strict
	iser_remove_disk
	iscsiadm -m node -T $name -I iser --logout
	iscsiadm -m node -T $name -I iser -o delete
	lio_remove_target "$lio/iscsi/$name/tpgt_1"
}

srp_up() {
	# The target listens on the IPv6 wildcard.
	local address=2001:0db8:0000:0000:0000:0000:0000:0003
	srp_add_target strict $address
	[ -z "${srp_sq_size-}" ] || echo "$srp_sq_size" >"$(srp_target_of strict)/attrib/srp_sq_size"
	srp_log_in strict "[$address]" 64
	# A host that is to outlast a lost connection, as without multipath.
	echo off | tee /sys/class/srp_remote_ports/*/fast_io_fail_tmo >/dev/null
	echo 1 | tee /sys/class/srp_remote_ports/*/reconnect_delay >/dev/null
	wait_until lio_find_disk
	remote=$lio_disk stored=/dev/ram0
}

srp_down() {
	srp_log_out
	lio_remove_target "$(srp_target_of strict)"
}

smb_up() {
	remote=/tmp/mount/file stored=/tmp/share/file
	: >$stored
	local port=445
	[[ $(</sys/class/infiniband/strict0/node_type) != *RNIC ]] || port=$smb_iwarp_port
	smb_mount "$strict_address" "$port" /tmp/mount hard
}

smb_down() {
	umount /tmp/mount
}

with_service() {
	modprobe --first-time rdma_strict "devices=$2:strict-net"
	"$1_up"
	"${@:3}"
	"$1_down"
	strict_expect_clean
	rmmod rdma_strict
	[[ $1 != nvme* || $GUEST_KERNEL != debug ]] || nvme_remove_port
	if [ "$1" = nvme-srq ]; then
		rmmod nvmet-rdma
		modprobe nvmet-rdma
	fi
}

# write_at_once COUNT SIZE
write_at_once() {
	# shellcheck disable=SC2046 # COUNT words
	scripts/guest/write-burst "$remote" "$stored" $(seq "$1" | sed "s/.*/$2/")
}

# overlapping_writes: eight of 64 KiB, more cheaply than write_at_once and without huge pages.
overlapping_writes() {
	local block writers=() writer
	head -c 512k /dev/urandom >/tmp/sent
	for block in {0..7}; do
		dd if=/tmp/sent of="$remote" bs=64k skip="$block" seek="$block" count=1 oflag=direct conv=notrunc status=none &
		writers+=($!)
	done
	for writer in "${writers[@]}"; do
		wait "$writer"
	done
	dd if="$stored" bs=512k count=1 iflag=direct status=none | cmp - /tmp/sent
}

# holding_reads 'UNTIL' COMMAND...: runs COMMAND, whose READs all wait until UNTIL has returned.
holding_reads() {
	local command status=0
	strict_traffic pause-reads
	"${@:2}" &
	command=$!
	$1 || status=$?
	strict_traffic resume
	wait $command
	return $status
}

# began_or_one_failed COUNT: of the transfers through MRs since `counting` began.
began_or_one_failed() {
	(($(counter mr_contexts) - counters_before[mr_contexts] >= $1)) ||
		(($(counter errors_no_mr) > counters_before[errors_no_mr])) ||
		(($(counter errors_no_memory) > counters_before[errors_no_memory]))
}

# The SCSI target lacks a mode page that a host asks each new disk for. Through bounce buffers,
# every such refusal costs iSER its session, and the host asks again after each login.
skip_scsi_io_hints() {
	modprobe scsi_mod
	echo $((1 << 34)) >/sys/module/scsi_mod/parameters/default_dev_flags
}
