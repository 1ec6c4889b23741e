# SPDX-License-Identifier: GPL-2.0

obj-m += rdma_frwr_peer.o
rdma_frwr_peer-y := kunit/conn/peer.o

RUSTFLAGS_kunit/conn/peer.o := $(use_library) --crate-name rdma_frwr_peer
$(obj)/kunit/conn/peer.o: $(obj)/lib.o

ifeq ($(CONFIG_KUNIT),y)
obj-m += rdma_conn_tests.o
rdma_conn_tests-y := kunit/conn/lib.o

RUSTFLAGS_kunit/conn/lib.o = $(use_fixture) --crate-name rdma_conn_tests
$(obj)/kunit/conn/lib.o: $(obj)/kunit/fixture/lib.o
endif
