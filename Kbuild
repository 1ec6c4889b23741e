# SPDX-License-Identifier: GPL-2.0

# Where the crates find their generated bindings.
export RDMA_RW_RS_OBJ := $(abspath $(obj))

ccflags-y := -I$(src) -I$(src)/include -I$(obj)

include $(src)/sys/compat/Kbuild.inc

obj-m += rdma_rw_rs.o
rdma_rw_rs-y := lib.o verbs/shims.o observe/counters.o c_api/exports.o c_api/rust_exports.o
rdma_rw_rs-y += sys/shims.o sys/parameters.o observe/events.o

RUSTFLAGS_lib.o := --crate-name rdma_rw_rs --emit=metadata=$(obj)/librdma_rw_rs.rmeta
# The version goes into every Rust symbol's name. So the loader refuses a module that was compiled
# against another version's types, also on a kernel without MODVERSIONS.
RUSTFLAGS_lib.o += -Cmetadata=$(shell sed -n 's/^PACKAGE_VERSION=//p' $(src)/packaging/dkms.conf)
$(obj)/lib.o: $(obj)/bindings_generated.rs

# For a crate that uses the library. Its object must also depend on lib.o.
use_library := -L $(obj) --extern rdma_rw_rs

obj-m += rdma_frwr.o
rdma_frwr-y := frwr.o
RUSTFLAGS_frwr.o := --crate-name rdma_frwr $(use_library)
$(obj)/frwr.o: $(obj)/lib.o

obj-m += rdma_rw_check.o
rdma_rw_check-y := check.o
RUSTFLAGS_check.o := --crate-name rdma_rw_check $(use_library)
$(obj)/check.o: $(obj)/lib.o

include $(src)/scripts/Kbuild.rust

$(eval $(call export_rust,c_api/rust_exports,lib.o verbs/shims.o sys/shims.o observe/counters.o observe/events.o))

# What the kernel crate does not bind: the RDMA headers, and the types that they embed.
# bindgen gets the layout of ib_user_mad_reg_req wrong, and nothing here uses it.
$(obj)/bindings_generated.rs: private bindgen_flags := $(compat_bindgen_flags) \
	--allowlist-file '.*/include/(uapi/)?rdma/.*' --allowlist-file '$(src)/.*' \
	--allowlist-type 'ifla_vf_.*|tph_mem_type|irq_poll(_fn)?|iphdr|dim(_.*)?' \
	--allowlist-type 'rdma_cgroup|rdmacg_device' --blocklist-type ib_user_mad_reg_req
$(obj)/bindings_generated.rs: $(src)/bindings_helper.h FORCE
	$(call if_changed_dep,bindgen)
targets += bindings_generated.rs

# The tests and their device, which no production build has.
ifeq ($(RDMA_RW_RS_TESTS),y)
include $(src)/kunit/Kbuild.inc
endif

ifneq ($(RDMA_RW_RS_TESTS)$(RDMA_RW_RS_DOC),)
include $(src)/docs/Kbuild.inc
endif
