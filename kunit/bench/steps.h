/* SPDX-License-Identifier: GPL-2.0 */
/* An exact profile: counts each instruction of one task, by single-stepping it. x86-64 only. */
#ifndef RDMA_RW_RS_BENCH_STEPS_H
#define RDMA_RW_RS_BENCH_STEPS_H

int steps_open(void);

/* What runs between these two is counted, but for interrupts. It must not sleep. */
void steps_resume(void);
void steps_pause(void);

/* Logs "@label FUNCTION INSTRUCTIONS" for each function, and ends the profile. */
int steps_close(const char *label);

#endif /* RDMA_RW_RS_BENCH_STEPS_H */
