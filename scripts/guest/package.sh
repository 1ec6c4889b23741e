# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sourced by the parts of scripts/test-package, in their containers and guests.
# shellcheck disable=SC2034 # for the scripts that source this one

export DEBIAN_FRONTEND=noninteractive
trees=(/lib/modules/*)
tree=${trees[0]}
release=${tree##*/}
example=/usr/share/doc/rdma-rw-rs-dkms/examples/template

# says TEXT COMMAND...: COMMAND succeeds, and says TEXT.
says() {
	"${@:2}" >/tmp/output 2>&1 && grep -qF -- "$1" /tmp/output && return
	cat /tmp/output
	return 1
}

apt_get() {
	apt-get -y -qq --no-install-recommends -o APT::Sandbox::User=root \
		-o DPkg::Options::=--force-unsafe-io "$@"
}

# reuse_build package|released MODULE: gives DKMS an earlier build, so that it only installs it.
# In the run that makes that build, and with --cold, there is none, and DKMS compiles.
reuse_build() {
	[ -d "compiled-$1" ] || return 0
	mkdir -p "/var/lib/dkms/$2"
	cp -a "compiled-$1/$2"/[0-9]* "/var/lib/dkms/$2"
	cp -a --update=none "compiled-$1"/mok.* /var/lib/dkms
}

# As docs/building.md has it.
install_template() {
	cp -r $example /usr/src/rdma-template-1.0
	dkms install rdma-template/1.0 -k "$release"
}
