# SPDX-License-Identifier: GPL-2.0

# $(call conn_module,NAME,SOURCE): a module of one file, which needs only the library.
define conn_module
obj-m += $1.o
$1-y := $2.o
RUSTFLAGS_$2.o := $(use_library) --crate-name $1
$(obj)/$2.o: $(obj)/lib.o
endef

$(eval $(call conn_module,rdma_frwr_peer,kunit/conn/peer))
$(eval $(call conn_module,rdma_conn_races,kunit/conn/races))

ifeq ($(CONFIG_KUNIT),y)
obj-m += rdma_conn_tests.o
rdma_conn_tests-y := kunit/conn/lib.o

RUSTFLAGS_kunit/conn/lib.o = $(use_fixture) --crate-name rdma_conn_tests
$(obj)/kunit/conn/lib.o: $(obj)/kunit/fixture/lib.o
else
$(eval $(call conn_module,rdma_conn_probe,kunit/conn/probe))
$(eval $(call conn_module,rdma_conn_bench,kunit/conn/bench/safe))

obj-m += rdma_conn_bench_verbs.o
rdma_conn_bench_verbs-y := kunit/conn/bench/verbs.o kunit/conn/bench/loopback.o
endif
