# SPDX-License-Identifier: GPL-2.0
obj-m += rdma_swiotlb_hog.o
rdma_swiotlb_hog-y := kunit/swiotlb/hog.o
