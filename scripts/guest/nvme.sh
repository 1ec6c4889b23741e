# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest: an NVMe-oF target on a RAM disk, and a host that connects to it.

nvmet=/sys/kernel/config/nvmet
nvme_nqn=nqn.2014-08.org.example:rdma-rw-rs

# nvme_target_start MIB: serves /dev/ram0.
nvme_target_start() {
	modprobe brd rd_nr=1 rd_size=$(($1 * 1024))
	nvme_serve /dev/ram0
}

# nvme_serve DISK: with its protection information, if nvme_pi is set.
nvme_serve() {
	local subsystem=$nvmet/subsystems/$nvme_nqn
	modprobe -a nvmet-rdma nvme-rdma
	mkdir $subsystem $subsystem/namespaces/1
	echo 1 >$subsystem/attr_allow_any_host
	[ -z "${nvme_pi-}" ] || echo 1 >$subsystem/attr_pi_enable
	echo -n "$1" >$subsystem/namespaces/1/device_path
	echo 1 >$subsystem/namespaces/1/enable
}

nvme_target_stop() {
	local subsystem=$nvmet/subsystems/$nvme_nqn
	rmdir $subsystem/namespaces/1 $subsystem
	rmmod nvme-rdma nvmet-rdma
}

# nvme_open_port ADDRESS [INLINE]: writes of up to INLINE bytes, by default a page, come with their
# command and bypass the library.
nvme_open_port() {
	nvme_port=$nvmet/ports/${1##*.}
	mkdir "$nvme_port"
	echo rdma >"$nvme_port/addr_trtype"
	echo ipv4 >"$nvme_port/addr_adrfam"
	echo "$1" >"$nvme_port/addr_traddr"
	echo 4420 >"$nvme_port/addr_trsvcid"
	[ $# = 1 ] || echo "$2" >"$nvme_port/param_inline_data_size"
	[ -z "${nvme_pi-}" ] || echo 1 >"$nvme_port/param_pi_enable"
	ln -s $nvmet/subsystems/$nvme_nqn "$nvme_port/subsystems/"
}

# nvme_connect_host ADDRESS [OPTIONS]: sets nvme_controller.
nvme_connect_host() {
	local fabrics reply
	exec {fabrics}<>/dev/nvme-fabrics
	# An emulated guest on a busy host can miss the default keep-alive of five seconds.
	echo "transport=rdma,traddr=$1,trsvcid=4420,nqn=$nvme_nqn,keep_alive_tmo=120,${nvme_host_options:-queue_size=16}${2:+,$2}" \
		>&$fabrics || return
	read -r -u $fabrics reply
	exec {fabrics}>&-
	reply=${reply#instance=}
	nvme_controller=/sys/class/nvme/nvme${reply%%,*}
}

# nvme_connect ADDRESS [INLINE]: opens a port there and connects to it. Sets nvme_disk.
nvme_connect() {
	nvme_open_port "$@"
	nvme_connect_host "$1"
	wait_until nvme_find_disk
}

nvme_find_disk() {
	for nvme_disk in /dev/nvme*n1; do
		[ -b "$nvme_disk" ] && return
	done
	return 1
}

nvme_disconnect() {
	echo 1 >"$nvme_controller/delete_controller"
	nvme_close_port
}

nvme_close_port() {
	# Closing a port takes a handler_mutex inside nvmet_config_sem, and a connect that overtakes
	# the ESTABLISHED event takes them the other way round. lockdep would report nvmet for it.
	[ "$GUEST_KERNEL" = debug ] || nvme_remove_port
}

# On the debug kernel, only for a port whose device is gone.
nvme_remove_port() {
	rm "$nvme_port/subsystems/$nvme_nqn"
	rmdir "$nvme_port"
}
