# SPDX-License-Identifier: GPL-2.0
# The commands for people. Kbuild says how the modules are built.

KDIR ?= /lib/modules/$(shell uname -r)/build
BUILD ?= $(CURDIR)/build

kbuild = $(MAKE) -C $(KDIR) M=$(CURDIR) MO=$(abspath $(BUILD))
run_tests = scripts/run-tests $(if $(JOBS),--jobs $(JOBS)) $(if $(KEEP_GOING),--keep-going)

.PHONY: modules modules_install deb clean demo test test-all test-kernels soak fuzz bench lint doc rust-analyzer help

modules: ## Build the modules into build/, for the kernel in KDIR
	@scripts/check-kernel $(KDIR)
	@mkdir -p $(BUILD)
	@ln -sfn $(abspath $(KDIR)) $(BUILD)/kdir
	+$(kbuild) modules

modules_install: ## Install what `make` built, under INSTALL_MOD_PATH if that is set
	@test -f $(BUILD)/modules.order || { echo "error: nothing is built; run make first." >&2; exit 1; }
	+$(kbuild) modules_install

deb: ## Write the DKMS package for Debian 13 to dist/
	@packaging/make-deb

clean: ## Remove build/, dist/ and rust-project.json
	rm -rf $(CURDIR)/build $(CURDIR)/dist $(CURDIR)/rust-project.json

demo: ## Run NVMe-oF, the FRWR round trip and an NFS copy on the library, in a guest
	@scripts/vm --iommu -- scripts/guest/demo

test: ## Run the tests, or those in ONLY=suite; JOBS=N runs N guests at a time
	@$(run_tests) $(ONLY)

test-all: ## The same, with the runs that are too slow for `make test`
	@$(run_tests) --all $(ONLY)

test-kernels: ## Run the main checks on other kernels, or those in KERNELS="rt sid"
	@$(run_tests) --kernels $(KERNELS)

soak: ## Mix all faults under load for MINUTES=20 on each kernel and kind of device; SEED=N repeats a run
	@scripts/soak $(if $(MINUTES),--minutes $(MINUTES)) $(if $(SEED),--seed $(SEED))

fuzz: ## Fuzz the wire parsers and the planner, guided by coverage, for MINUTES=5 each
	@scripts/fuzz $(if $(MINUTES),--minutes $(MINUTES))

bench: ## Measure the library beside ib_core; results go to build/bench/
	@scripts/bench

lint: ## Run the linters and type checkers
	@scripts/lint

doc: ## Compile the examples, and write rustdoc's pages to build/doc/
rust-analyzer: ## Write rust-project.json

# Unless KDIR names a kernel, these two use that of the guests.
ifeq ($(origin KDIR),file)
doc rust-analyzer:
	@scripts/make-on-stock $@
else
doc: modules
	+$(kbuild) RDMA_RW_RS_DOC=$(CURDIR)/build/doc modules
	@echo $(CURDIR)/build/doc/rdma_rw_rs/index.html

rust-analyzer: modules
	+$(kbuild) rust-analyzer
	scripts/rust-project $(BUILD) >rust-project.json
endif

help: ## List these targets
	@sed -n 's/^\([a-z_-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18
