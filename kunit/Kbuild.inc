# SPDX-License-Identifier: GPL-2.0
# The test modules, the benchmarks and the samples. On its own, a sample is built by its Kbuild.

# $(call c_module,NAME,SOURCES)
define c_module
obj-m += rdma_$1.o
rdma_$1-y += $(2:%=kunit/%.o)
endef

# $(call rust_module,NAME,ROOT,USES): a crate that uses the library, and those in kunit/USES.
define rust_module
obj-m += rdma_$1.o
rdma_$1-y += $2.o
RUSTFLAGS_$2.o += --crate-name rdma_$1 $(use_library) $(3:%=--extern rdma_%)
$(obj)/$2.o: $(obj)/lib.o $(3:%=$(obj)/kunit/%/lib.o)
endef

# $(call support_module,NAME,USES): a crate for other crates.
define support_module
$(call rust_module,$1,kunit/$1/lib,$2)
rdma_$1-y += kunit/$1/exports.o
RUSTFLAGS_kunit/$1/lib.o += --emit=metadata=$(obj)/librdma_$1.rmeta
$(call export_rust,kunit/$1/exports,kunit/$1/lib.o)
endef

$(eval $(call support_module,strict))
rdma_strict-y += kunit/strict/shims.o
$(obj)/kunit/strict/lib.o: $(obj)/rdma_strict_shims.rs
$(obj)/rdma_strict_shims.rs: private bindgen_flags := --allowlist-function 'strict_.*' \
	--allowlist-function 'crc_t10dif_update|tracepoint_probe_(un)?register' \
	--allowlist-type 'pt_iommu(_ops|_info)?|iommu_iotlb_gather' \
	--opaque-type 'pt_iommu(_info)?|iommu_iotlb_gather'
$(obj)/rdma_strict_shims.rs: $(src)/kunit/strict/shims.h FORCE
	$(call if_changed_dep,bindgen)
targets += rdma_strict_shims.rs

$(eval $(call rust_module,nvme_target,samples/nvme_target/rdma_nvme_target))
$(eval $(call rust_module,upper,samples/upper/rdma_upper))
$(eval $(call rust_module,template_client,samples/template/rdma_template_client))
$(eval $(call rust_module,template_server,samples/template/rdma_template_server))

ifndef compat_without_suites
$(eval $(call rust_module,frwr_peer,kunit/modules/peer))
$(eval $(call rust_module,conn_races,kunit/modules/races,strict fixture))
$(eval $(call support_module,fixture,strict))

ifeq ($(CONFIG_KUNIT),y)
$(eval $(call rust_module,rw_tests,kunit/rw/lib,strict fixture))
$(eval $(call rust_module,conn_tests,kunit/conn/lib,strict fixture))
$(eval $(call rust_module,disk_tests,kunit/disk/lib,strict fixture))
$(eval $(call rust_module,strict_tests,kunit/strict/tests/lib,strict fixture))
endif

# These run only on a kernel without KUnit and its checks, but are linted with the others.
ifneq ($(CONFIG_KUNIT)$(CLIPPY),y)
$(eval $(call rust_module,conn_probe,kunit/modules/probe,strict fixture))
$(eval $(call rust_module,conn_bench,kunit/bench/safe))
$(eval $(call c_module,null_device,bench/null_device))
$(eval $(call c_module,conn_bench_verbs,bench/verbs))
$(eval $(call c_module,rw_bench,bench/bench))
$(eval $(call c_module,rw_bench_dma,bench/dma bench/steps))
$(eval $(call c_module,swiotlb_hog,modules/swiotlb_hog))
$(eval $(call c_module,mr_hog,modules/mr_hog))
ifeq ($(CONFIG_X86_64),y)
$(eval $(call c_module,meter,bench/meter))
$(eval $(call c_module,failing_alloc,modules/failing_alloc))
endif
endif

# Its test builds it as a user's module would be built.
ifdef CLIPPY
$(eval $(call rust_module,rping,scripts/tests/conn/rping_peer/rdma_rping))
endif
endif
