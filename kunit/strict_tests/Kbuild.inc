# SPDX-License-Identifier: GPL-2.0

ifeq ($(CONFIG_KUNIT),y)
obj-m += rdma_strict_tests.o
rdma_strict_tests-y := kunit/strict_tests/lib.o

RUSTFLAGS_kunit/strict_tests/lib.o = $(use_fixture) --crate-name rdma_strict_tests
$(obj)/kunit/strict_tests/lib.o: $(obj)/kunit/fixture/lib.o
endif
