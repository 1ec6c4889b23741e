/* SPDX-License-Identifier: GPL-2.0 */
/* The module's parameters. The kernel crate's own are hidden from sysfs, and cannot change. */
#ifndef RDMA_RW_RS_PARAMETERS_H
#define RDMA_RW_RS_PARAMETERS_H

#include <linux/types.h>

bool rs_shim_upfront_pools(void);
u32 rs_shim_mr_idle_ms(void);
/* Has @changed, which may be NULL, called after each change. Waits for a call that is running. */
void rs_shim_watch_mr_idle_ms(void (*changed)(void));

#endif /* RDMA_RW_RS_PARAMETERS_H */
