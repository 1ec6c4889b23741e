# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest: verified I/O, and the counters that show who carried it.

# shellcheck disable=SC2034 # for the scripts that source this one
declare -A address_of=([rxe]=192.0.2.1 [siw]=192.0.2.2)
declare -A counters_before moved

# The debug kernel is some 25 times slower.
# shellcheck disable=SC2034
traffic_mib=$([ "$GUEST_KERNEL" = debug ] && echo 2 || echo 8)

# wait_until COMMAND...: polls for up to two minutes.
wait_until() {
	local deadline=$((SECONDS + 120))
	until "$@"; do
		if ((SECONDS > deadline)); then
			echo "# gave up waiting for: $*"
			return 1
		fi
		sleep 0.2
	done
}

# counting COMMAND...: runs it, and leaves in `moved` how far each counter moved.
# The file is read at once: `read` seeks back after each line, and a counter may have grown a digit.
counting() {
	local name value stats=/sys/kernel/debug/rdma_rw_rs/stats
	while read -r name value; do
		counters_before[$name]=$value
	done <<<"$(<$stats)"
	"$@"
	while read -r name value; do
		moved[$name]=$((value - counters_before[$name]))
	done <<<"$(<$stats)"
}

# expect_carried PROVIDER BYTES: of what `counting` saw, at least BYTES went through the library,
# by the strategies that the provider calls for. With the original consumers, none did.
expect_carried() {
	local direct=$((moved[single_bytes] + moved[multi_bytes])) registered=${moved[mr_bytes]}
	echo "# $1: $direct bytes direct, $registered through MRs"
	if [ "$GUEST_CONSUMERS" = c ]; then
		((direct + registered == 0))
		return
	fi
	((direct + registered >= $2))
	((moved[errors_invalid] + moved[errors_too_big] + moved[errors_other] == 0))
	if [ "$GUEST_FORCE_MR" = 1 ]; then
		((direct == 0))
	elif [ "$1" = siw ]; then
		((direct > 0 && registered > 0))
	else
		((registered == 0))
	fi
}

# copy_and_compare TARGET BACKING: writes through the initiator, compares what the server
# stored, and reads it back. Comparing both ends catches a fault that a round trip would undo.
copy_and_compare() {
	local bytes=$((traffic_mib << 20))
	head -c $bytes /dev/urandom >/tmp/sent
	dd if=/tmp/sent of="$1" bs=1M oflag=direct conv=fsync status=none
	dd if="$2" bs=1M count="$traffic_mib" iflag=direct status=none | cmp - /tmp/sent
	dd if="$1" bs=1M count="$traffic_mib" iflag=direct status=none | cmp - /tmp/sent
}

# fio_verify TARGET: writes of mixed sizes, many at a time, read back and checked.
fio_verify() {
	fio --name=verify --filename="$1" --size="${traffic_mib}m" --direct=1 --ioengine=libaio \
		--iodepth=8 --rw=write --bssplit=512/15:4k/25:20k/25:128k/25:512k/10 \
		--verify=crc32c --verify_fatal=1 \
		--verify_state_save=0 --fallocate=none --thread --output=/tmp/fio.log || {
		cat /tmp/fio.log
		return 1
	}
}

# exercise PROVIDER TARGET BACKING: verified I/O both ways that the library must have carried.
exercise() {
	counting copy_and_compare "$2" "$3"
	# Initiators may send the start of a write along with its command.
	expect_carried "$1" $((traffic_mib * 3 << 19))
	if [ "$GUEST_KERNEL" != debug ]; then
		counting fio_verify "$2"
		expect_carried "$1" $((traffic_mib << 20))
	fi
}
