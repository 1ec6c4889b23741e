// SPDX-License-Identifier: GPL-2.0

#include <linux/cpumask.h>
#include <linux/minmax.h>

#include "counters.h"

static DEFINE_PER_CPU(u64[RS_COUNTER_SLOTS], static_set);

u64 __percpu *rs_counters_static(void)
{
	return &static_set[0];
}

u64 __percpu *rs_counters_alloc(void)
{
	return __alloc_percpu(sizeof(static_set), SMP_CACHE_BYTES);
}

void rs_counters_free(u64 __percpu *set)
{
	free_percpu(set);
}

void rs_counter_add(u64 __percpu *set, size_t slot, u64 amount)
{
	this_cpu_add(set[slot], amount);
}

void rs_counter_add_pair(u64 __percpu *set, size_t slot, u64 amount)
{
	this_cpu_inc(set[slot]);
	this_cpu_add(set[slot + 1], amount);
}

u64 rs_counter_sum(u64 __percpu *set, size_t slot)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(per_cpu_ptr(set, cpu)[slot]);
	return sum;
}

void rs_counter_raise(u64 __percpu *set, size_t slot, u64 value)
{
	/* Any CPU's copy will do, so the task may move meanwhile. */
	u64 *peak = raw_cpu_ptr(set) + slot;
	u64 old = READ_ONCE(*peak);

	while (old < value && !try_cmpxchg64_relaxed(peak, &old, value))
		;
}

u64 rs_counter_max(u64 __percpu *set, size_t slot)
{
	u64 peak = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		peak = max(peak, READ_ONCE(per_cpu_ptr(set, cpu)[slot]));
	return peak;
}

void rs_counter_clear(u64 __percpu *set, size_t slot)
{
	int cpu;

	for_each_possible_cpu(cpu)
		WRITE_ONCE(per_cpu_ptr(set, cpu)[slot], 0);
}
