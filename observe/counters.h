/* SPDX-License-Identifier: GPL-2.0 */
/* Storage for counters.rs, since Rust has no per-CPU variables yet. */
#ifndef RDMA_RW_RS_COUNTERS_H
#define RDMA_RW_RS_COUNTERS_H

#include <linux/percpu.h>
#include <linux/types.h>

#define RS_COUNTER_SLOTS 32

/* A set is RS_COUNTER_SLOTS counters on each CPU. This one is static. */
u64 __percpu *rs_counters_static(void);
u64 __percpu *rs_counters_alloc(void);
void rs_counters_free(u64 __percpu *set);

void rs_counter_add(u64 __percpu *set, size_t slot, u64 amount);
/* Adds one to @slot, and @amount to the next. */
void rs_counter_add_pair(u64 __percpu *set, size_t slot, u64 amount);
u64 rs_counter_sum(u64 __percpu *set, size_t slot);

/* For a slot that holds a peak. */
void rs_counter_raise(u64 __percpu *set, size_t slot, u64 value);
u64 rs_counter_max(u64 __percpu *set, size_t slot);
void rs_counter_clear(u64 __percpu *set, size_t slot);

#endif /* RDMA_RW_RS_COUNTERS_H */
