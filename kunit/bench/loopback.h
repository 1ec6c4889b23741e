/* SPDX-License-Identifier: GPL-2.0 */
/* An iWARP device that connects to itself and completes every request, but moves no byte. */
#ifndef RDMA_CONN_BENCH_LOOPBACK_H
#define RDMA_CONN_BENCH_LOOPBACK_H

#include <rdma/ib_verbs.h>

#define LOOPBACK_QUEUE 512

struct ib_device *loopback_create(struct net_device *netdev, struct device *dma);

#endif /* RDMA_CONN_BENCH_LOOPBACK_H */
