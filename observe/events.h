/* SPDX-License-Identifier: GPL-2.0 */
/* No event holds a key or an address. docs/operating.md explains the fields. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM rdma_rw_rs

#if !defined(RDMA_RW_RS_TRACE_EVENTS_H) || defined(TRACE_HEADER_MULTI_READ)
#define RDMA_RW_RS_TRACE_EVENTS_H

#include <linux/tracepoint.h>

#include "hooks.h"

TRACE_EVENT_FN(rs_ctx_init,
	TP_PROTO(u32 ctx, const struct ib_qp *qp, const char *strategy, bool read, u32 bytes,
		 u32 wrs),
	TP_ARGS(ctx, qp, strategy, read, bytes, wrs),
	TP_STRUCT__entry(
		__field(u32, ctx)
		__string(device, dev_name(&qp->device->dev))
		__field(u32, qp)
		__string(op, read ? "read" : "write")
		__string(strategy, strategy)
		__field(u32, bytes)
		__field(u32, wrs)
	),
	TP_fast_assign(
		__entry->ctx = ctx;
		__assign_str(device);
		__entry->qp = qp->qp_num;
		__assign_str(op);
		__assign_str(strategy);
		__entry->bytes = bytes;
		__entry->wrs = wrs;
	),
	TP_printk("ctx=%08x device=%s qp=%u op=%s strategy=%s bytes=%u wrs=%u", __entry->ctx,
		  __get_str(device), __entry->qp, __get_str(op), __get_str(strategy),
		  __entry->bytes, __entry->wrs),
	rs_trace_enable, rs_trace_disable
);

TRACE_EVENT_FN(rs_ctx_error,
	TP_PROTO(u32 ctx, const struct ib_qp *qp, const char *during, int error),
	TP_ARGS(ctx, qp, during, error),
	TP_STRUCT__entry(
		__field(u32, ctx)
		__string(during, during)
		__field(int, error)
		__string(device, dev_name(&qp->device->dev))
		__field(u32, qp)
	),
	TP_fast_assign(
		__entry->ctx = ctx;
		__assign_str(during);
		__entry->error = error;
		__assign_str(device);
		__entry->qp = qp->qp_num;
	),
	TP_printk("ctx=%08x during=%s error=%d device=%s qp=%u", __entry->ctx, __get_str(during),
		  __entry->error, __get_str(device), __entry->qp),
	rs_trace_enable, rs_trace_disable
);

TRACE_EVENT_FN(rs_ctx_post,
	TP_PROTO(u32 ctx, u32 wrs, bool linked),
	TP_ARGS(ctx, wrs, linked),
	TP_STRUCT__entry(
		__field(u32, ctx)
		__field(u32, wrs)
		__field(bool, linked)
	),
	TP_fast_assign(
		__entry->ctx = ctx;
		__entry->wrs = wrs;
		__entry->linked = linked;
	),
	TP_printk("ctx=%08x wrs=%u linked=%d", __entry->ctx, __entry->wrs, __entry->linked),
	rs_trace_enable, rs_trace_disable
);

TRACE_EVENT_FN(rs_ctx_destroy,
	TP_PROTO(u32 ctx),
	TP_ARGS(ctx),
	TP_STRUCT__entry(
		__field(u32, ctx)
	),
	TP_fast_assign(
		__entry->ctx = ctx;
	),
	TP_printk("ctx=%08x", __entry->ctx),
	rs_trace_enable, rs_trace_disable
);

TRACE_EVENT_FN(rs_mr_register,
	TP_PROTO(const struct ib_mr *mr, u32 access),
	TP_ARGS(mr, access),
	TP_STRUCT__entry(
		__string(device, dev_name(&mr->device->dev))
		__field(u32, mr)
		__field(u64, bytes)
		__field(bool, peer_reads)
		__field(bool, peer_writes)
	),
	TP_fast_assign(
		__assign_str(device);
		__entry->mr = mr->res.id;
		__entry->bytes = mr->length;
		__entry->peer_reads = access & IB_ACCESS_REMOTE_READ;
		__entry->peer_writes = access & IB_ACCESS_REMOTE_WRITE;
	),
	TP_printk("device=%s mr=%u bytes=%llu peer_reads=%d peer_writes=%d", __get_str(device),
		  __entry->mr, __entry->bytes, __entry->peer_reads, __entry->peer_writes),
	rs_trace_enable, rs_trace_disable
);

TRACE_EVENT_FN(rs_mr_invalidate,
	TP_PROTO(const struct ib_mr *mr, const char *by),
	TP_ARGS(mr, by),
	TP_STRUCT__entry(
		__string(device, dev_name(&mr->device->dev))
		__field(u32, mr)
		__string(by, by)
	),
	TP_fast_assign(
		__assign_str(device);
		__entry->mr = mr->res.id;
		__assign_str(by);
	),
	TP_printk("device=%s mr=%u by=%s", __get_str(device), __entry->mr, __get_str(by)),
	rs_trace_enable, rs_trace_disable
);

TRACE_EVENT_FN(rs_pool_change,
	TP_PROTO(const struct ib_qp *qp, bool integrity, const char *change, u32 mrs, u32 held,
		 u32 ceiling, int error),
	TP_ARGS(qp, integrity, change, mrs, held, ceiling, error),
	TP_STRUCT__entry(
		__string(device, dev_name(&qp->device->dev))
		__field(u32, qp)
		__field(bool, integrity)
		__string(change, change)
		__field(u32, mrs)
		__field(u32, held)
		__field(u32, ceiling)
		__field(int, error)
	),
	TP_fast_assign(
		__assign_str(device);
		__entry->qp = qp->qp_num;
		__entry->integrity = integrity;
		__assign_str(change);
		__entry->mrs = mrs;
		__entry->held = held;
		__entry->ceiling = ceiling;
		__entry->error = error;
	),
	TP_printk("device=%s qp=%u integrity=%d change=%s mrs=%u held=%u ceiling=%u error=%d",
		  __get_str(device), __entry->qp, __entry->integrity, __get_str(change),
		  __entry->mrs, __entry->held, __entry->ceiling, __entry->error),
	rs_trace_enable, rs_trace_disable
);

#endif /* RDMA_RW_RS_TRACE_EVENTS_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH observe
#define TRACE_INCLUDE_FILE events
#include <trace/define_trace.h>
