// SPDX-License-Identifier: GPL-2.0

#include <linux/cpumask.h>

#include "counters.h"

DEFINE_PER_CPU(u64[RS_COUNTER_SLOTS], rs_counters);

void rs_counter_add(size_t slot, u64 amount)
{
	this_cpu_add(rs_counters[slot], amount);
}

u64 rs_counter_sum(size_t slot)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(per_cpu(rs_counters[slot], cpu));
	return sum;
}
