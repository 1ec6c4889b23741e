/* SPDX-License-Identifier: GPL-2.0 */
/* Storage for stats.rs, since Rust has no per-CPU variables yet. */
#ifndef RDMA_RW_RS_COUNTERS_H
#define RDMA_RW_RS_COUNTERS_H

#include <linux/percpu.h>
#include <linux/types.h>

#define RS_COUNTER_SLOTS 32

DECLARE_PER_CPU(u64[RS_COUNTER_SLOTS], rs_counters);

void rs_counter_add(size_t slot, u64 amount);
u64 rs_counter_sum(size_t slot);

#endif /* RDMA_RW_RS_COUNTERS_H */
