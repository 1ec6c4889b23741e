# SPDX-License-Identifier: GPL-2.0
# The build's share of what differs between kernels; compat.rs has the rest.

ifeq ($(VERSION).$(PATCHLEVEL),7.2)
rustflags-y += --cfg linux_7_2
compat_bindgen_flags := --allowlist-type 'possible_net_t|netdevice_tracker'
# The test suites use more of 7.3's kernel crate than the library does.
compat_without_suites := y
endif
