# SPDX-License-Identifier: GPL-2.0
# Builds the modules that Kbuild names into build/, against rdma_rw_rs.

KERNELRELEASE ?= $(shell uname -r)
# The library as the package built it for that kernel. A checkout's build/ serves as well.
RDMA_RW_RS ?= /var/lib/dkms/rdma-rw-rs/kernel-$(KERNELRELEASE)-$(shell uname -m)/module

library = $(abspath $(RDMA_RW_RS))
# Only the kernel that the library was built against will do.
kdir = $(realpath $(library)/kdir)
kbuild = $(MAKE) -C $(kdir) M=$(CURDIR) MO=$(CURDIR)/build \
	KBUILD_EXTRA_SYMBOLS=$(library)/Module.symvers \
	KRUSTFLAGS="-L $(library) --extern rdma_rw_rs $(KRUSTFLAGS)"

.PHONY: modules rust-analyzer clean ready

modules: ready
	+$(kbuild) modules

rust-analyzer: ready
	+$(kbuild) rust-analyzer
	$(library)/source/scripts/rust-project $(library) --module build >rust-project.json

clean:
	rm -rf build rust-project.json

ready:
	$(if $(kdir),,$(error $(library) has no built rdma_rw_rs. Install rdma-rw-rs-dkms for \
		$(KERNELRELEASE), or name the build directory of a checkout with RDMA_RW_RS=))
	@$(library)/source/scripts/check-kernel $(kdir)
	@mkdir -p build
