/* SPDX-License-Identifier: GPL-2.0 */
/* A verbs device that moves no byte, so that what is left is this layer and the DMA API. */
#ifndef RDMA_RW_BENCH_NULL_DEVICE_H
#define RDMA_RW_BENCH_NULL_DEVICE_H

#include <rdma/ib_verbs.h>

#define NULL_QUEUE 512

struct null_profile {
	const char *name;
	bool iwarp;
	u32 max_send_sge;
	u32 max_sge_rd;
	u32 max_sgl_rd;
	u32 mr_depth;
};

struct null_mr {
	struct ib_mr ib;
	u32 depth;
	u32 pages;
	u64 page[];
};

struct null_qp {
	struct ib_qp ib;
	const struct ib_send_wr *last_chain;
	/* Only the loopback uses the rest. */
	struct null_qp *peer;
	u32 head, tail;
	struct ib_cqe *receives[NULL_QUEUE];
};

/* A post on it only sets last_chain. */
struct ib_device *null_device_create(const struct null_profile *profile, struct device *dma);
/* An iWARP device that connects to itself and completes every request. @netdev must outlive it. */
struct ib_device *null_device_create_loopback(struct net_device *netdev, struct device *dma);
void null_device_destroy(struct ib_device *dev);

#endif /* RDMA_RW_BENCH_NULL_DEVICE_H */
