# SPDX-License-Identifier: GPL-2.0
# Builds the samples along with the tests. On its own, each is built by the Kbuild in its folder.

define sample
obj-m += rdma_$1.o
rdma_$1-y := samples/$1/rdma_$1.o
RUSTFLAGS_samples/$1/rdma_$1.o := $(use_library) --crate-name rdma_$1
$(obj)/samples/$1/rdma_$1.o: $(obj)/lib.o
endef

$(foreach name,nvme_target upper,$(eval $(call sample,$(name))))
