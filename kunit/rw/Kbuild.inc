# SPDX-License-Identifier: GPL-2.0

ifeq ($(CONFIG_KUNIT),y)
obj-m += rdma_rw_tests.o
rdma_rw_tests-y := kunit/rw/lib.o

RUSTFLAGS_kunit/rw/lib.o = $(use_fixture) --crate-name rdma_rw_tests
$(obj)/kunit/rw/lib.o: $(obj)/kunit/fixture/lib.o
endif
