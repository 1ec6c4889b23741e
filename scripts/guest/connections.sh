# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest: many connections of the kernel's NFS client to one local server.

# mrs_on DEVICE: how many MRs exist there, whoever holds them.
mrs_on() {
	rdma resource show "$1" | grep -oP ' mr \K\d+'
}

# nfs_add_addresses NETDEV COUNT: the client makes one connection for each address of a server.
nfs_add_addresses() {
	local n
	for ((n = 1; n <= $2; n++)); do
		echo "address add 198.18.$((n / 256)).$((n % 256))/32 dev $1"
	done | ip -batch -
	seq -f /mnt/%g "$2" | xargs mkdir -p
}

# nfs_connect N [OPTIONS]: mounts /srv/export at /mnt/N, through the Nth of those addresses.
nfs_connect() {
	local server=198.18.$(($1 / 256)).$(($1 % 256))
	mount --internal-only --no-mtab -t nfs "$server:/srv/export" "/mnt/$1" \
		-o "vers=3,proto=rdma,port=20049,nolock,noacl,addr=$server,mountproto=tcp${2:+,$2}"
}

nfs_disconnect_all() {
	umount --internal-only --no-mtab --all --types nfs
}
