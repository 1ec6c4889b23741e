# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest, after lio.sh: the kernel's iSER target, and its initiator.

iser_initiator=iqn.2014-08.org.example:initiator

iser_start() {
	lio_start
	modprobe ib_isert
	modprobe ib_iser max_sectors=16384 ${iser_pi:+pi_enable=1}
	mkdir "${lio:?}/iscsi"
	echo "InitiatorName=$iser_initiator" >/etc/iscsi/initiatorname.iscsi
	# No pings, which an emulated guest on a busy host could answer too late.
	printf 'node.conn[0].timeo.%s\n' "noop_out_interval = 0" "noop_out_timeout = 0" \
		"login_timeout = 60" >/etc/iscsi/iscsid.conf
	iscsid
}

# iser_connect PROVIDER ADDRESS: opens a portal there and logs in. Sets lio_disk.
iser_connect() {
	local portal=$2:3260 name=iqn.2014-08.org.example:$1
	local target=$lio/iscsi/$name/tpgt_1 node=(iscsiadm -m node -T "$name" -p "$portal" -I iser)
	mkdir -p "$target/np/$portal"
	# A portal also listens on TCP, and siw needs that very port for itself.
	[ "$1" != siw ] || ss --kill --listening --tcp src "$portal" >/dev/null
	[ -z "${iser_pi-}" ] || echo 1 >"$target/attrib/t10_pi"
	echo 1 >"$target/np/$portal/iser"
	lio_add_lun "$target" $iser_initiator
	echo 0 >"$target/attrib/authentication"
	echo 1 >"$target/enable"

	"${node[@]}" -o new
	"${node[@]}" --login
	wait_until lio_find_disk
}

# No logout: ib_isert warns if the initiator hangs up before the answer's send has completed.
iser_remove_disk() {
	# shellcheck disable=SC2154 # lio.sh sets it
	echo 1 >"/sys/block/${lio_disk##*/}/device/delete"
	wait_until lio_disk_is_gone
}
