# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced by tests: named checks, and the KUnit modules' results.

tap_count=0
tap_failed=0

# check NAME COMMAND...: runs COMMAND in a subshell that stops at its first failure.
check() {
	local name=$1 status
	shift
	# Not `if` or `||`, under which bash would ignore set -e.
	set +e
	(
		set -eE -o pipefail
		trap 'echo "# failed: $BASH_COMMAND" >&2' ERR
		"$@"
	)
	status=$?
	set -e
	tap_count=$((tap_count + 1))
	if [ $status = 0 ]; then
		echo "ok $name"
	else
		tap_failed=$((tap_failed + 1))
		echo "not ok $name"
	fi
}

finish() {
	echo "1..$tap_count"
	[ $tap_failed = 0 ]
}

# fails_with TEXT COMMAND...: COMMAND exits non-zero and says TEXT.
fails_with() {
	local text=$1 output
	shift
	if output=$("$@" 2>&1); then
		echo "# succeeded, but should have failed: $*"
		return 1
	fi
	[[ $output == *"$text"* ]] || {
		echo "# expected \"$text\" in: $output"
		return 1
	}
}

# run_kunit SUITES MODULE [PARAMETER...]: the suites that match a glob run while the module loads.
run_kunit() {
	# Holding back siw's packets exposes a test that takes a completed WRITE or SEND for one
	# that has arrived. An emulated debug kernel is so slow that 10 ms would hide some.
	tc qdisc replace dev lo root netem delay 100ms
	echo -n "$1" >/sys/module/kunit/parameters/filter_glob
	shift
	dmesg --clear
	modprobe "$@"
	mkdir -p "$RESULTS/${0##*/}"
	dmesg >"$RESULTS/${0##*/}/$1.ktap"
	rmmod "$1"
}

# reload_library PARAMETER...: these also hold for later loads.
reload_library() {
	echo "options rdma_rw_rs $*" >/etc/modprobe.d/library.conf
	[ ! -e /sys/module/rdma_rw_rs ] || rmmod rdma_rw_rs
	modprobe rdma_rw_rs
}

# allow_allocation_faults: lets a task's fail_nth strike, quietly, even where it may sleep. Only
# kmalloc() may fail: DMA API debugging has caches of its own, and gives up if they do.
allow_allocation_faults() {
	local cache
	for cache in /sys/kernel/slab/kmalloc-*; do
		echo 1 >"$cache/failslab"
	done
	echo Y >/sys/kernel/debug/failslab/cache-filter
	echo N >/sys/kernel/debug/failslab/ignore-gfp-wait
	echo 0 >/sys/kernel/debug/failslab/verbose
	# Or a slab's refill, which comes now and then and has a fall-back, would use the fault up.
	echo 32 >/sys/kernel/debug/fail_page_alloc/min-order
}

# add_strict_net: a netdev with 192.0.2.3 and 2001:db8::3, where rdma_cm reaches a strict device.
add_strict_net() {
	[ ! -e /sys/class/net/strict-net ] || return 0
	printf '%s\n' "link add strict-net up type dummy" "address add 192.0.2.3/32 dev strict-net" \
		"address add 2001:db8::3/128 dev strict-net nodad" | ip -batch -
}

# counter NAME: one of the library's counters.
counter() {
	local name value
	while read -r name value; do
		if [ "$name" = "$1" ]; then
			echo "$value"
			return
		fi
	done <<<"$(</sys/kernel/debug/rdma_rw_rs/stats)"
	echo "no counter $1" >&2
	return 1
}
