// SPDX-License-Identifier: GPL-2.0
/* Prints the rate of the host's time stamp counter, which an emulated guest reads as its own. */

#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

/* Reads both clocks, with no preemption in between. */
static double sample(unsigned long long *ticks)
{
	double before;

	do {
		before = milliseconds();
		*ticks = __builtin_ia32_rdtsc();
	} while (milliseconds() - before > 0.1);
	return before;
}

int main(void)
{
	unsigned long long first, last;
	double start, end;

	start = sample(&first);
	sleep(1);
	end = sample(&last);
	printf("%.0f", (last - first) / (end - start));
	return 0;
}
