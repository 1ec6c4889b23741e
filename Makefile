# SPDX-License-Identifier: GPL-2.0
# The commands for people. Kbuild says how the modules are built.

KDIR ?= /lib/modules/$(shell uname -r)/build
BUILD ?= $(CURDIR)/build

kbuild = $(MAKE) -C $(KDIR) M=$(CURDIR) MO=$(abspath $(BUILD))

.PHONY: modules clean demo test bench lint help

modules: ## Build the modules into build/, for the kernel in KDIR
	@scripts/check-kernel $(KDIR)
	@mkdir -p $(BUILD)
	$(kbuild) modules

clean: ## Remove build/
	rm -rf $(CURDIR)/build

demo: ## Run NVMe-oF, the FRWR round trip and an NFS copy on the library, in a guest
	@scripts/vm -- scripts/guest/demo

test: ## Run every test, or those in ONLY=suite; JOBS=N runs N guests at a time
	@scripts/run-tests $(if $(JOBS),--jobs $(JOBS)) $(ONLY)

bench: ## Measure the library beside ib_core; results go to build/bench/
	@scripts/bench

lint: ## Run the linters and type checkers
	@scripts/lint

help: ## List these targets
	@sed -n 's/^\([a-z_-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18
