# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest: the kernel's NFS server, with RDMA on port 20049 of every address.

nfsd_control=/proc/fs/nfsd

# nfsd_start [BLOCK]: loads the server and starts it, rpcbind and mountd. Also undoes nfsd_stop.
# shellcheck disable=SC2120 # the argument is optional
nfsd_start() {
	if [ ! -e $nfsd_control/threads ]; then
		modprobe -a nfsd rpcrdma
		mount -t nfsd nfsd $nfsd_control
	fi
	if [ ! -e /run/rpcbind.lock ]; then
		mkdir -p /run/rpcbind /var/lib/nfs/v4recovery
		touch /var/lib/nfs/{etab,rmtab}
		# rdma_cm picks an ephemeral port without asking TCP, and siw fails if TCP has it.
		echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets
		echo 4045 >/proc/sys/fs/nfs/nlm_tcpport
		rpcbind
		rpc.mountd --port 20048
	fi
	echo "${1:-1048576}" >$nfsd_control/max_block_size
	# NFSv4 refuses to open files for this long after a start.
	echo 10 >$nfsd_control/nfsv4gracetime
	echo "rdma 20049" >$nfsd_control/portlist
	echo "tcp 2049" >$nfsd_control/portlist
	echo 4 >$nfsd_control/threads
}

# nfsd_stop: stops the kernel's threads, which closes every connection. The exports stay.
nfsd_stop() {
	echo 0 >$nfsd_control/threads
}

# nfsd_unload: stops the server and unloads it, so that the library has one user fewer.
nfsd_unload() {
	nfsd_stop
	exportfs -ua
	# mountd holds files of the module open.
	pkill -KILL -x rpc.mountd
	pkill -KILL -x rpcbind
	pidwait -x 'rpc.mountd|rpcbind' || true
	rm /run/rpcbind.lock
	umount $nfsd_control
	rmmod rpcrdma nfsd
}

# nfsd_export DIR [SIZE [OPTIONS]]: exports a new tmpfs at DIR to every client.
nfsd_export() {
	mkdir -p "$1"
	mount -t tmpfs -o "size=${2:-512m},mode=755" export "$1"
	exportfs -o "fsid=$(stat -c %d "$1"),no_subtree_check,${3:-rw,no_root_squash}" "*:$1"
}
