# SPDX-License-Identifier: GPL-2.0

strict := kunit/strict

obj-m += rdma_strict.o
rdma_strict-y := $(addprefix $(strict)/,lib.o shims.o exports.o)

# It takes types from the library's bindings, but no symbol.
RUSTFLAGS_$(strict)/lib.o := $(use_library) --crate-name rdma_strict \
	--emit=metadata=$(obj)/librdma_strict.rmeta
$(obj)/$(strict)/lib.o: $(obj)/lib.o $(obj)/$(strict)/shims_generated.rs

$(obj)/$(strict)/shims_generated.rs: private bindgen_flags := \
	--allowlist-function 'strict_.*|crc_t10dif_update|tracepoint_probe_(un)?register' \
	--allowlist-type 'pt_iommu(_ops|_info)?|iommu_iotlb_gather' \
	--opaque-type 'pt_iommu(_info)?|iommu_iotlb_gather'
$(obj)/$(strict)/shims_generated.rs: $(src)/$(strict)/shims.h FORCE
	$(call if_changed_dep,bindgen)
targets += $(strict)/shims_generated.rs

$(eval $(call export_rust,$(strict)/exports,$(strict)/lib.o))
