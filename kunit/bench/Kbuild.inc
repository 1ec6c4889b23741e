# SPDX-License-Identifier: GPL-2.0
obj-m += rdma_rw_bench.o
rdma_rw_bench-y := kunit/bench/bench.o
