# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced in a guest, after traffic.sh: a strict device that the kernel's consumers reach.

# shellcheck disable=SC2034 # for the scripts that source this one
strict_address=192.0.2.3

# strict_count NAME: one of the device's counts.
strict_count() {
	local name value
	while read -r name value; do
		[ "$name" != "$1" ] || echo "$value"
	done <<<"$(</sys/kernel/debug/rdma_strict/strict0)"
}

# strict_traffic pause|pause-reads|resume|fatal|'FAULT N'
strict_traffic() {
	echo "$1" >/sys/kernel/debug/rdma_strict/strict0
}

strict_holds_nothing() {
	(($(strict_count qps) + $(strict_count srqs) + $(strict_count mrs) + $(strict_count mappings) == 0))
}

# strict_expect_clean: once its users are gone, nothing is left mapped and no rule was broken.
strict_expect_clean() {
	wait_until strict_holds_nothing
	echo "# $(xargs </sys/kernel/debug/rdma_strict/strict0)"
	(($(strict_count maps) > 0))
	(($(strict_count violations) + $(strict_count stray_unmaps) == 0))
}
