// SPDX-License-Identifier: GPL-2.0

#include <linux/random.h>
#include <linux/siphash.h>

#define CREATE_TRACE_POINTS
#include "events.h"

struct rs_tracing rs_tracing = { .on = STATIC_KEY_FALSE_INIT };

static siphash_key_t name_key;

int rs_trace_enable(void)
{
	get_random_sleepable_once(&name_key, sizeof(name_key));
	static_branch_inc(&rs_tracing.on);
	return 0;
}

void rs_trace_disable(void)
{
	static_branch_dec(&rs_tracing.on);
}

/* %p would hide the address only in the text, and not in the record that perf reads. */
static u32 name(const void *ctx)
{
	return siphash_1u64((uintptr_t)ctx, &name_key);
}

void rs_trace_init(const void *ctx, const struct ib_qp *qp, const char *strategy, bool read,
		   u32 bytes, u32 wrs)
{
	trace_rs_ctx_init(name(ctx), qp, strategy, read, bytes, wrs);
}

void rs_trace_error(const void *ctx, const struct ib_qp *qp, const char *call, int error)
{
	trace_rs_ctx_error(name(ctx), qp, call, error);
}

void rs_trace_post(const void *ctx, u32 wrs, bool linked)
{
	trace_rs_ctx_post(name(ctx), wrs, linked);
}

void rs_trace_destroy(const void *ctx)
{
	trace_rs_ctx_destroy(name(ctx));
}

void rs_trace_register(const struct ib_mr *mr, u32 access)
{
	trace_rs_mr_register(mr, access);
}

void rs_trace_invalidate(const struct ib_mr *mr, const char *by)
{
	trace_rs_mr_invalidate(mr, by);
}

void rs_trace_pool(const struct ib_qp *qp, bool integrity, const char *change, u32 mrs, u32 held,
		   u32 ceiling, int error)
{
	trace_rs_pool_change(qp, integrity, change, mrs, held, ceiling, error);
}
