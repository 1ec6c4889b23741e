/* SPDX-License-Identifier: GPL-2.0 */
/* How trace.rs fires the events of events.h, which only C can define. */
#ifndef RDMA_RW_RS_TRACE_HOOKS_H
#define RDMA_RW_RS_TRACE_HOOKS_H

#include <linux/jump_label.h>
#include <rdma/ib_verbs.h>

/* One key for all events, so that a call passes one no-op however many it could fire. */
struct rs_tracing {
	struct static_key_false on;
};

extern struct rs_tracing rs_tracing;

int rs_trace_enable(void);
void rs_trace_disable(void);

void rs_trace_init(const void *ctx, const struct ib_qp *qp, const char *strategy, bool read,
		   u32 bytes, u32 wrs);
void rs_trace_error(const void *ctx, const struct ib_qp *qp, const char *call, int error);
void rs_trace_post(const void *ctx, u32 wrs, bool linked);
void rs_trace_destroy(const void *ctx);
void rs_trace_register(const struct ib_mr *mr, u32 access);
void rs_trace_invalidate(const struct ib_mr *mr, const char *by);
void rs_trace_pool(const struct ib_qp *qp, bool integrity, const char *change, u32 mrs, u32 held,
		   u32 ceiling, int error);

#endif /* RDMA_RW_RS_TRACE_HOOKS_H */
