# SPDX-License-Identifier: GPL-2.0
obj-m += rdma_rw_bench.o
rdma_rw_bench-y := kunit/bench/bench.o

obj-m += rdma_rw_bench_dma.o
rdma_rw_bench_dma-y := kunit/bench/dma.o kunit/bench/null_device.o
