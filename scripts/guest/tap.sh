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

# run_kunit MODULE [PARAMETER...]: the suites run while the module loads.
run_kunit() {
	dmesg --clear
	modprobe "$@"
	dmesg >"$RESULTS/$1.ktap"
	rmmod "$1"
}

# counter NAME: one of the library's counters.
counter() {
	local name value
	while read -r name value; do
		if [ "$name" = "$1" ]; then
			echo "$value"
			return
		fi
	done </sys/kernel/debug/rdma_rw_rs/stats
	echo "no counter $1" >&2
	return 1
}
